"""The default CNN, and the stacks of frames that it is given."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import tianshou_like as tl
from tests.toy_envs import Bar, Counter
from tianshou_like.nets.cnn import CNN, Image, find_image


def picture(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "sides", "channels"),
    [
        (picture(84, 84), (84, 84), 1),
        (picture(4, 84, 84), (84, 84), 4),
        (picture(210, 160, 3), (210, 160), 3),
        (picture(3, 210, 160), (210, 160), 3),
        (picture(4, 64, 64, 3), (64, 64), 12),
        (picture(10, 10, 17), (10, 10), 17),
        (Box(0, 1, (3, 16, 20)), (16, 20), 3),
        (picture(128), None, None),
        (picture(7, 7, 3), None, None),
        (Box(0, 1, (16, 16)), None, None),
        (Box(-1, 1, (3, 16, 16)), None, None),
    ],
)
def test_what_counts_as_an_image(space, sides, channels):
    image = find_image(space.shape, space.dtype, space.low, space.high)
    assert (image and image.sides, image and image.channels) == (sides, channels)


@pytest.mark.parametrize("shape", [(4, 84, 84), (3, 37, 50)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_cnn_is_the_nature_network_in_value_and_gradient(shape, channels_last):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8))
    given = pixels.permute(0, 2, 3, 1).contiguous() if channels_last else pixels
    cnn = CNN({0: Image(tuple(given.shape[1:]), channels_last)}, seed=0)
    (tower,) = cnn.towers
    x = pixels / 255
    for layer, wanted in zip((tower.conv1, tower.conv2, tower.conv3), [(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
        assert (len(layer.weight), layer.weight.shape[-1]) == wanted[:2]
        x = nn.functional.conv2d(x, layer.weight, layer.bias, wanted[2]).relu()
    plain = tower.linear(x.permute(0, 2, 3, 1).flatten(1)).relu()
    assert plain.shape == (3, 512)
    slopes = torch.autograd.grad(plain.square().sum(), list(cnn.parameters()))
    for out in (cnn(given), cnn(given / 255)):
        torch.testing.assert_close(out, plain, atol=1e-5, rtol=0)
        got = torch.autograd.grad(out.square().sum(), list(cnn.parameters()))
        torch.testing.assert_close(got, slopes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("cls", "trunks"), [(tl.PPOPolicy, 1), (tl.A2CPolicy, 1), (tl.DQNPolicy, 2)])
def test_actor_and_critic_share_one_trunk_for_each_image_in_a_dict(cls, trunks):
    space = Dict({"front": picture(40, 40, 3), "speed": Box(-1, 1, (2,)), "top": picture(1, 12, 12)})
    policy = cls(space, Discrete(3), seed=0)
    firsts = [m.in_channels for name, m in policy.named_modules() if name.endswith("conv1")]
    assert firsts == [3, 1] * trunks  # DQN's second is its target


class Watching(tl.DQNPolicy):
    def act(self, obs, **options):
        vars(self).setdefault("seen", []).extend(obs.tolist())
        return super().act(obs, **options)


@pytest.mark.parametrize("collector", [tl.Collector, tl.AsyncCollector])
def test_stacks_read_from_a_wrapped_buffer_are_those_the_policy_acted_on(collector):
    def numbered(offset, length):
        env = Counter(length)
        return gym.wrappers.TransformObservation(env, lambda obs: obs + offset, env.observation_space)

    envs = tl.make_envs([partial(numbered, 1, 3), partial(numbered, 11, None)], seed=0)
    policy = Watching(envs.observation_space, envs.action_space, frame_stack=3, seed=0)
    buffer = tl.CachedReplayBuffer(6, 2, cache_size=2, frame_stack=3)
    collector = collector(policy, envs, buffer)
    collector.collect(n_step=6)
    assert np.squeeze(policy.seen).tolist() == [
        *([1, 1, 1], [11, 11, 11], [1, 1, 2], [11, 11, 12], [1, 2, 3], [11, 12, 13])
    ]
    collector.collect(n_step=24)
    steps = buffer.transitions()
    for env in (0, 1):
        kept = steps.obs[steps.env_id == env].tolist()
        assert 2 < len(kept) < 15
        assert kept == policy.seen[env::2][-len(kept) :]


def test_a_buffer_with_another_stack_is_refused():
    envs = tl.make_envs(Bar)
    policy = tl.DQNPolicy(envs.observation_space, envs.action_space, frame_stack=2)
    with pytest.raises(tl.UsageError, match="frame_stack"):
        tl.Collector(policy, envs, tl.CachedReplayBuffer(10))


ON_POLICY = {"step_per_collect": 64, "batch_size": 32, "num_envs": 8}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", ON_POLICY | {"total_steps": 1536, "repeat": 2}),
        ("a2c", ON_POLICY | {"total_steps": 2560, "optimizer": "adam"}),
        ("dqn", {"total_steps": 1200, "start_steps": 200, "update_per_step": 0.15, "target_every": 20}),
    ],
)
def test_the_cnn_learns_from_two_frames_which_way_a_bar_moves(algorithm, settings):
    settings = settings | (
        {"step_per_collect": 20, "batch_size": 32, "n_step": 1} if algorithm == "dqn" else {}
    )
    common = {"frame_stack": 2, "hidden_sizes": (), "lr": 1e-3, "eval_every": 10**6, "eval_episodes": 100}
    result = tl.train(algorithm, Bar, progress=False, **common | settings)
    assert result.evaluations[-1].return_mean > 0.95
