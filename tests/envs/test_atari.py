"""Real games from ale-py: the preprocessing, what the learner sees, and what a step costs to store."""

import dataclasses
import tracemalloc

import ale_py
import gymnasium as gym
import numpy as np
import pytest

import tianshou_like as tl
from tests.toy_envs import Counter
from tests.training.helpers import compose, weights
from tianshou_like.envs.atari import make_atari

gym.register_envs(ale_py)
PONG, INVADERS = "PongNoFrameskip-v4", "SpaceInvadersNoFrameskip-v4"


def test_a_frame_is_the_area_mean_of_the_brighter_of_the_last_two_of_four():
    ours, raw = make_atari(gym.spec(INVADERS), noop_max=0), gym.make(INVADERS, obs_type="grayscale")
    ours.reset(seed=0)
    raw.reset(seed=0)
    total, flickered = 0, False
    for action in np.random.default_rng(0).integers(6, size=150).tolist():
        frame, reward, *_ = ours.step(action)
        screens, rewards, *_ = zip(*(raw.step(action) for _ in range(4)))
        fine = np.maximum(*screens[2:]).repeat(2, 0).repeat(21, 1)  # 420 x 3,360, which 84 divides
        assert np.abs(frame - fine.reshape(84, 5, 84, 40).mean((1, 3))).max() < 0.501
        assert reward == sum(rewards)
        total, flickered = total + reward, flickered or (screens[2] != screens[3]).any()
    assert total > 1
    assert flickered


@pytest.mark.parametrize(("options", "n_action"), [({}, 6), ({"full_action_space": True}, 18)])
@pytest.mark.parametrize("name", [PONG, "ALE/Pong-v5"])
def test_ids_give_single_frames_and_either_action_set(name, options, n_action):
    with tl.make_envs(name, env_kwargs=options) as envs:
        assert envs.observation_space == gym.spaces.Box(0, 255, (84, 84), np.uint8)
        assert envs.action_space.n == n_action


@pytest.mark.parametrize(
    ("options", "message"), [({"noop": 3}, "noop_max"), ({"obs_type": "rgb"}, "preprocess=False")]
)
def test_bad_options(options, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.make_envs(PONG, env_kwargs=options)


def test_the_learner_sees_lives_and_clipped_rewards_and_reports_see_the_whole_game():
    envs = tl.make_envs(INVADERS, seed=0)
    policy = tl.DQNPolicy(envs.observation_space, envs.action_space, frame_stack=4, seed=0)
    columns = {"life_lost": tl.Column((), "bool")}
    buffer = tl.CachedReplayBuffer(3000, frame_stack=4, columns=columns)
    result = tl.Collector(policy, envs, buffer).collect(n_episode=1, random=True)
    steps = buffer.transitions()
    assert (steps.life_lost.sum(), steps.terminated.sum()) == (3, 1)
    assert result.returns.tolist() == [steps.rew.sum()]
    assert steps.rew.max() >= 5
    batch = buffer.sample(2000, gamma=0.5, reward_clip=1)
    assert set(batch.rew) == {0, 1}
    assert batch.life_lost.any()
    assert (batch.discount == np.where(batch.life_lost | batch.terminated, 0, 0.5)).all()


class Lives(Counter):
    """Pays 7 a step, and loses a life at its second."""

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, 7.0, terminated, truncated, {"life_lost": self.t == 2}


def test_on_policy_targets_stop_at_a_lost_life_and_sum_clipped_rewards():
    targets = []

    class Spy(tl.A2CPolicy):
        def value_loss(self, value, old_value, target):
            targets.extend(target.tolist())
            return super().value_loss(value, old_value, target)

    policy = {"gamma": 0.5, "gae_lambda": 1, "reward_clip": 1, "normalize_returns": False}
    buffer = {"columns": {"life_lost": tl.Column((), "bool")}}
    compose(lambda: Lives(5), Spy, policy=policy, buffer=buffer, step_per_collect=5).run(5)
    assert sorted(targets) == pytest.approx([1, 1, 1.5, 1.5, 1.75])


def test_pong_steps_cost_one_frame_each_and_come_back_as_the_policy_saw_them(tmp_path):
    seen = set()

    class Watching(tl.DQNPolicy):
        def act(self, obs, **options):
            seen.update(hash(stack.tobytes()) for stack in obs)
            return tl.Action(options["rng"].integers(6, size=len(obs)))

    envs, n_step = tl.make_envs(PONG, 2, seed=0, max_episode_steps=300), 2000
    policy = Watching(envs.observation_space, envs.action_space, frame_stack=4, seed=0)
    tl.Collector(policy, envs, tl.CachedReplayBuffer(9, 2, frame_stack=4)).collect(n_step=9)  # loads kernels
    tracemalloc.start()
    buffer = tl.CachedReplayBuffer(n_step, 2, frame_stack=4)
    tl.Collector(policy, envs, buffer)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    tl.Collector(policy, envs, buffer).collect(n_step=n_step)
    buffer.save_hdf5(tmp_path / "pong.h5")
    assert 1 < allocated / (n_step * 84 * 84) < 1.1
    assert 1 < (tmp_path / "pong.h5").stat().st_size / (n_step * 84 * 84) < 1.1
    stacks = tl.CachedReplayBuffer.load_hdf5(tmp_path / "pong.h5").sample(500).obs
    drawn = {hash(stack.tobytes()) for stack in stacks}
    assert len(drawn) > 300
    assert drawn <= seen


@pytest.mark.filterwarnings("error:the running episodes were cut")
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"step_per_collect": 32, "batch_size": 16, "repeat": 1}),
        ("a2c", {"step_per_collect": 16}),
        ("dqn", {"start_steps": 48, "buffer_size": 100, "batch_size": 4}),
    ],
)
def test_a_preset_trains_on_pong_and_resumes_exactly(algorithm, settings, tmp_path):
    settings = settings | {"num_envs": 2, "eval_every": None, "progress": False}
    whole = tl.train(algorithm, "ALE/Pong-v5", total_steps=96, **settings)
    part = tl.train(algorithm, "ALE/Pong-v5", total_steps=64, run_dir=tmp_path, **settings)
    assert (part.policy.frame_stack, part.policy.reward_clip) == (4, 1)
    assert weights(part.policy) != weights(whole.policy)
    assert weights(tl.resume(tmp_path, total_steps=96).policy) == weights(whole.policy)
    assert weights(tl.load_policy(tmp_path)) == weights(whole.policy)


def registered(**changes):
    return dataclasses.replace(gym.spec(PONG), id="MyPong-v0", **changes)


@pytest.mark.parametrize(("limit", "length"), [(None, 7), (3, 3)])
def test_an_id_keeps_its_time_limit_and_wrappers(limit, length):
    paying = gym.wrappers.TransformReward.wrapper_spec(func=lambda reward: reward + 2)
    spec = registered(max_episode_steps=7, additional_wrappers=(paying,))
    scaling = {"path": "gymnasium.wrappers:TransformReward", "kwargs": {"func": lambda reward: reward / 4}}
    with tl.make_envs(spec, max_episode_steps=limit, wrappers=[scaling]) as envs:
        assert envs.observation_space.shape == (84, 84)
        assert tl.evaluate(lambda obs: 0, envs, 1, max_steps=20).returns.tolist() == [length / 2]


def test_an_id_that_reads_the_ram_keeps_doing_so():
    with tl.make_envs(registered(kwargs=gym.spec(PONG).kwargs | {"obs_type": "ram"})) as envs:
        assert envs.observation_space.shape == (128,)


def test_frames_are_not_preprocessed_twice():
    class Preprocessing(gym.wrappers.AtariPreprocessing):
        __init__ = gym.Wrapper.__init__  # Gymnasium's needs OpenCV

    with pytest.raises(tl.UsageError, match="preprocess=False"):
        tl.make_envs(PONG, wrappers=[Preprocessing])


def test_an_asynchronous_vector_env_is_refused_by_name():
    with pytest.raises(tl.UsageError, match="batch_size=1 of its 2 envs"):
        tl.make_envs(gym.make_vec("ALE/Pong-v5", 2, batch_size=1, num_threads=1))
