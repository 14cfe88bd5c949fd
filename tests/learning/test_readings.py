"""A number is read for what it is, and what a policy needs in order to act is saved with it."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, assert_same_weights, batch_for, inputs, learn, make, weights
from tianshou_like.learning import files

CODES = Box(0, 255, (7, 7, 3), np.uint8)
IDS = Box(0, 1000, (2,), np.int64)
LOCKED = Box(np.float32([-1, 2, 2, -3]), np.float32([1, 2, 2, -3]))


class OneStep(gym.Env):
    def __init__(self, observation_space, action_space, observe, pay):
        self.observation_space, self.action_space = observation_space, action_space
        self.observe, self.pay = observe, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.observe(self.np_random)
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.obs, float(self.pay(self.obs, action)), True, False, {}


def bandit(action_space, pay):
    return lambda: OneStep(Box(0, 1, (1,)), action_space, lambda rng: np.ones(1, np.float32), pay)


def train(algorithm, env, **settings):
    return tl.train(algorithm, env, seed=0, eval_every=None, progress=False, **settings).policy


def as_an_older_file(policy, path, *newer):
    saved = files.describe(policy)
    saved["settings"] = {name: value for name, value in saved["settings"].items() if name not in newer}
    saved["keywords"] = [name for name in saved["keywords"] if name not in newer]
    files.write(saved, path)
    return path


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_bytes_that_hold_codes_are_normalised_as_floats_are(name):
    codes = np.random.default_rng(0).integers(11, size=(40, *CODES.shape)).astype(np.uint8)
    policy = make(name, CODES, normalize_obs=True)
    policy.update(tl.Batch(**vars(batch_for(policy)) | {"obs": codes}))
    np.testing.assert_allclose(inputs(policy, codes), (codes - codes.mean(0)) / codes.std(0), atol=1e-3)


def test_an_older_file_reads_bytes_as_it_did(tmp_path):
    old = learn(make("ppo", CODES, normalize_bytes=False))
    path, obs = as_an_older_file(old, tmp_path / "p.h5", "normalize_bytes"), batch_for(old).obs
    np.testing.assert_allclose(inputs(tl.load_policy(path), obs), obs / 255, rtol=1e-6)
    with pytest.raises(tl.UsageError, match="has normalize_bytes=False"):
        make("ppo", CODES).load(path)


class Embedded(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.table = nn.Embedding(1001, 3)

    def forward(self, obs):
        return self.table(obs.long())


@pytest.mark.parametrize("space", [IDS, Box(0, 255, (2,), np.uint8)])
def test_an_embedding_gets_the_ids_and_any_other_network_standard_scores(space, tmp_path):
    obs = np.array([[7, 200]], space.dtype)
    policy = learn(make("ppo", space, encoder=Embedded))
    policy.save(tmp_path / "p.h5")
    for one in (policy, tl.load_policy(tmp_path / "p.h5", encoder=Embedded)):
        assert inputs(one, obs).tolist() == [[7, 200]]
    assert abs(inputs(learn(make("ppo", space)), obs)).max() < 3


@pytest.mark.parametrize(
    ("low", "high", "best"), [(5, np.inf, 6.5), (-np.inf, -20, -21.5), (-50, np.inf, 0.5)]
)
def test_a_box_with_one_bound_is_explored_inside_it(low, high, best):
    env = bandit(Box(low, high, (1,)), lambda obs, act: -((act[0] - best) ** 2))
    policy = train("ppo", env, total_steps=6144, step_per_collect=512, num_envs=8)
    assert policy.predict(np.ones(1))[0] == pytest.approx(best, abs=0.15)


def test_sac_finds_the_best_action_beside_locked_dimensions():
    env = bandit(LOCKED, lambda obs, act: -4 * (act[0] - 0.3) ** 2)
    policy = train("sac", env, total_steps=2500, start_steps=200, hidden_sizes=(32, 32), batch_size=64)
    act = policy.predict_batch(np.ones((1, 1)))
    np.testing.assert_allclose(act, [[0.3, 2, 2, -3]], atol=0.07)
    assert policy.predict_q(np.ones((1, 1)), act) == pytest.approx(0, abs=0.1)
    assert policy.target_entropy == -1
    assert policy.predict_distribution(np.ones((1, 1))).sample()[0, 1:].tolist() == [2, 2, -3]


@pytest.mark.parametrize("space", [LOCKED, Box(5, np.inf, (2,))])
def test_an_older_file_scales_actions_as_it_did(space, tmp_path):
    old = learn(make("ppo", act=space, trim_actions=False, orthogonal_init=False))
    loaded, obs = tl.load_policy(as_an_older_file(old, tmp_path / "p.h5", "trim_actions")), batch_for(old).obs
    assert (loaded.predict_batch(obs) == old.predict_batch(obs)).all()


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_policy_that_learned_with_masks_asks_for_one(name, tmp_path):
    policy = make(name, act=Discrete(4))
    batch = batch_for(policy, masked=True)
    policy.update(batch)
    policy.save(tmp_path / "p.h5")
    loaded = tl.load_policy(tmp_path / "p.h5")
    for predict in (loaded.predict, loaded.agent().predict):
        with pytest.raises(tl.UsageError, match="pass mask="):
            predict(batch.obs[0])
        assert predict(batch.obs[0], mask=[False, False, True, False]) == 2
    tl.export_onnx(loaded, tmp_path / "p.onnx")
    (act,) = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(
        None, {"obs": batch.obs, "mask": batch.mask}
    )
    assert batch.mask[np.arange(40), act].all()


@pytest.mark.parametrize("settings", [{"frame_stack": 4}, {"recurrent": "gru"}])
def test_a_policy_with_memory_predicts_only_through_an_agent(settings):
    policy, obs = make("ppo", orthogonal_init=False, **settings), np.float32([[1] * 5, [0] * 5])
    for call in (lambda: policy.predict(obs[1]), lambda: policy.predict_batch(obs)):
        with pytest.raises(tl.UsageError, match=r"policy.agent\(\)"):
            call()
    agent = policy.agent()
    remembering = [agent.predict(row) for row in obs][1]
    agent.reset()
    assert (agent.predict(obs[1]) != remembering).all()


def noisy(in_size, out_size):
    return tl.MLP(in_size, (16,), out_size, norm="batch", dropout=0.5, seed=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("settings", [{"norm": "batch"}, {"actor": noisy}])
def test_ppos_ratio_is_one_until_a_weight_moves(settings, backend):
    policy = make("ppo", lr=0, orthogonal_init=False, backend=backend, **settings)
    for seed in range(3):
        metrics = policy.update(batch_for(policy, seed=seed), batch_size=10, repeat=3).metrics
        assert (metrics["clip_fraction"], metrics["approx_kl"]) == (0, pytest.approx(0, abs=1e-9))
    means = [array for key, array in weights(policy).items() if key.endswith("running_mean")]
    assert means
    assert all(array.all() for array in means)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["ppo", "a2c", "trpo", "dqn", "sac", "td3", "td7", "iql", "bc"])
def test_a_frozen_part_stays_unchanged(name, backend):
    def pretrained(observation_space):
        return noisy(5, 6).requires_grad_(False)

    policy = make(name, encoder=pretrained, backend=backend)
    before, after = weights(policy), weights(learn(policy, range(3)))
    assert [key for key in before if "encoder" in key and (before[key] != after[key]).any()] == []
    assert any((before[key] != after[key]).any() for key in before)


@pytest.mark.parametrize(("name", "setting"), [("ppo", "lr"), ("a2c", "lr"), ("trpo", "max_kl")])
def test_a_schedule_that_ends_at_zero_still_learns_from_the_last_rollout(name, setting):
    seen = []

    def note(trainer):
        seen.append(torch.cat([p.detach().flatten() for p in trainer.policy.actor.parameters()]))

    schedule = {setting: tl.Schedule(3e-3, 0, 256)}
    policy = train(name, "CartPole-v1", total_steps=256, step_per_collect=64, callbacks=[note], **schedule)
    assert [not a.equal(b) for a, b in pairwise(seen)] == [True] * 3
    assert policy.now(schedule[setting]) == 0


class WithCostCritic(tl.SACPolicy):
    def __init__(self, *spaces, **settings):
        super().__init__(*spaces, **settings)
        self.cost_critic = self.network("cost_critic", None, 1, extra_inputs=self.actions.size)
        self.add_optimizer("cost", "cost_critic")


def test_a_subclass_starts_from_its_parents_weights_with_its_own_parts_fresh(tmp_path):
    parent, fresh = learn(make("sac", normalize_obs=True)), make(WithCostCritic, seed=9, normalize_obs=True)
    parent.save(tmp_path / "p.h5")
    own = {key: array for key, array in weights(fresh).items() if key.startswith("cost")}
    np.testing.assert_equal(weights(fresh.load_weights(tmp_path / "p.h5")), weights(parent) | own)
    narrow = make(WithCostCritic, hidden_sizes=(3,), normalize_obs=True)
    with pytest.raises(tl.UsageError, match="does not fit"):
        narrow.load_weights(tmp_path / "p.h5")
    assert_same_weights(narrow, make(WithCostCritic, hidden_sizes=(3,), normalize_obs=True))
