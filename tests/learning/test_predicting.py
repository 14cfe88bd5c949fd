"""Looking inside a policy, its clock, and the spaces and dtypes that it serves."""

import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, BOX, CLASSES, OBS, assert_same_weights, batch_for, learn, make
from tests.training.helpers import tiny

algorithms = pytest.mark.parametrize("name", CLASSES)
LARGEST = np.finfo(np.float32).max


def test_q_values_are_those_of_the_envs_actions():
    dqn = learn(make("dqn", act=Discrete(4, start=5), dueling=True, normalize_obs=True))
    obs = batch_for(dqn).obs
    q = dqn.predict_q(obs)
    assert (5 + q.argmax(1) == dqn.predict_batch(obs)).all()
    assert (dqn.predict_q(obs, np.full(40, 7)) == q[:, 2]).all()
    assert (dqn.predict_value(obs) == q.max(1)).all()

    sac = learn(make("sac", normalize_obs=True, normalize_rewards=False))
    inputs = sac.inputs(sac.features(obs)), torch.ones(40, 3)
    wanted = torch.minimum(sac.critic1(*inputs), sac.critic2(*inputs))[:, 0].detach()
    np.testing.assert_allclose(sac.predict_q(obs, np.tile(BOX.high, (40, 1))), wanted, atol=1e-6)
    np.testing.assert_allclose(sac.predict_value(obs), sac.predict_q(obs, sac.predict_batch(obs)))
    with pytest.raises(tl.UsageError, match="needs act"):
        sac.predict_q(obs)
    with pytest.raises(tl.UsageError, match="has no Q function"):
        make("ppo").predict_q(obs)


def test_a_value_is_in_units_of_the_rewards():
    policy = make("a2c", act=Discrete(2), hidden_sizes=(), gamma=0, lr=0.05, optimizer="adam")
    batch = batch_for(policy)
    batch.rew = 100 * batch.obs[:, 0]
    for _ in range(150):
        policy.update(batch)
    np.testing.assert_allclose(policy.predict_value(batch.obs), batch.rew, atol=5)


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("sac", BOX),
        ("ppo", BOX),
        ("ppo", Discrete(3, start=-1)),
        ("a2c", MultiDiscrete([2, 4], start=[1, 0])),
        ("ppo", MultiBinary((2, 2))),
    ],
)
def test_the_distribution_is_the_one_that_exploring_draws_from(name, space):
    policy = make(
        name, act=space, **({} if name == "sac" else {"orthogonal_init": False, "initial_log_std": -2})
    )
    obs = np.full((4000, 5), 0.7, np.float32)
    taken = policy.act(obs, rng=np.random.default_rng(0))
    distribution = policy.predict_distribution(obs)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        drawn = distribution.sample().numpy()
    spread = taken.act.std(0)
    assert (abs(drawn.mean(0) - taken.act.mean(0)) < 0.1 * spread).all()
    np.testing.assert_allclose(drawn.std(0), spread, rtol=0.1)
    if name != "sac":
        log_scale = np.log((BOX.high - BOX.low) / 2).sum() if space is BOX else 0
        log_prob = distribution.log_prob(torch.tensor(taken.act).float())
        np.testing.assert_allclose(log_prob + log_scale, taken.extras["log_prob"], atol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"frame_stack": 2}])
@pytest.mark.filterwarnings("ignore:this policy remembers")
def test_a_slip_in_calling_predict_is_named(settings):
    env = gym.make("CartPole-v1")
    policy = make("dqn", env.observation_space, env.action_space, **settings).agent()
    with pytest.raises(tl.UsageError, match=r"\(obs, info\), as env.reset\(\) returns"):
        policy.predict(env.reset(seed=0))
    with pytest.raises(tl.UsageError, match="use predict_batch"):
        policy.predict(np.zeros((2, 4)))
    with pytest.raises(tl.UsageError, match="needs a batch axis"):
        policy.predict_batch(np.zeros(4))


def collecting():
    envs = tl.make_envs("CartPole-v1", seed=0)
    policy = make("dqn", envs.observation_space, envs.action_space, epsilon=tl.Schedule(1, 0, 100))
    return policy, tl.Collector(policy, envs, tl.CachedReplayBuffer(100))


def test_collecting_advances_the_clock():
    policy, collector = collecting()
    for _ in range(3):
        collector.collect(n_step=10)
    deadline = policy.env_steps
    deadline += 5
    assert (policy.env_steps, deadline, copy.deepcopy(deadline)) == (30, 35, 35)
    assert policy.update(collector.buffer.sample(8)).metrics["epsilon"] == pytest.approx(0.7)


def test_the_clock_is_set_and_never_assigned_so_that_no_loop_counts_a_step_twice():
    policy, collector = collecting()
    collector.collect(n_step=100)
    with pytest.raises(tl.UsageError, match=r"policy.set_clock"):
        policy.env_steps += 10
    assert (type(policy.env_steps), policy.env_steps) == (int, 100)
    policy.set_clock(7)
    collector.collect(n_step=10)
    assert policy.env_steps == 17


def test_assigned_statistics_take_effect_in_acting_and_are_saved(tmp_path):
    policy, plain = (make("ppo", orthogonal_init=False, normalize_obs=on) for on in (True, False))
    obs = batch_for(plain).obs
    for _ in range(3):
        policy.predict_batch(obs)
    policy.obs_moments.mean, policy.obs_moments.var = np.arange(5), np.full(5, 4)
    wanted = plain.predict_batch((obs - np.arange(5)) / 2)
    policy.save(tmp_path / "p.h5")
    for one in (policy, tl.load_policy(tmp_path / "p.h5")):
        np.testing.assert_allclose(one.predict_batch(obs), wanted, atol=1e-5)
    with pytest.raises(ValueError, match="read-only"):
        policy.obs_moments.mean[0] = 3
    with pytest.raises(AttributeError):
        policy.obs_moments.std = np.ones(5)
    assert policy.backend == "fused"


class OneWay(gym.Env):
    """Each part of an action has one legal value, which changes with the observation."""

    observation_space = Discrete(2)

    def __init__(self, action_space, counts):
        self.action_space, self.counts = action_space, counts

    def action_masks(self):
        return np.concatenate([np.arange(count) == self.legal for count in self.counts])

    def reset(self, *, seed=None, options=None):
        self.legal = 0
        return self.legal, {}

    def step(self, action):
        assert (action == self.legal).all()
        self.legal = 1 - self.legal
        return self.legal, 1.0, False, False, {}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("space", "counts"), [(MultiDiscrete([3, 4]), [3, 4]), (MultiBinary(3), [2] * 3)])
def test_masks_for_several_choices_hold_in_training_predict_and_onnx(space, counts, backend, tmp_path):
    env = OneWay(space, counts)
    policy = tl.train(
        "ppo", lambda: OneWay(space, counts), backend=backend, **tiny("ppo", total_steps=60)
    ).policy
    tl.export_onnx(policy, tmp_path / "p.onnx", mask=True)
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    for env.legal in (0, 1):
        mask = env.action_masks()
        assert (policy.predict(0, mask=mask) == env.legal).all()
        assert (policy.predict(0, mask=mask, deterministic=False) == env.legal).all()
        assert (policy.predict_distribution(np.array([0]), mask=mask[None]).sample() == env.legal).all()
        assert (session.run(None, {"obs": np.array([0]), "mask": mask[None]})[0] == env.legal).all()
    with pytest.raises(tl.UsageError, match="allows no action"):
        policy.predict(0, mask=np.arange(sum(counts)) == 0)


@algorithms
def test_bounds_that_give_no_scale_are_taken_for_none(name):
    space = Box(-LARGEST, LARGEST, (2,))
    if CLASSES[name].on_policy:
        assert_same_weights(learn(make(name, act=space)), learn(make(name, act=Box(-np.inf, np.inf, (2,)))))
        assert abs(batch_for(make(name, act=space)).act).max() < 5
    else:
        with pytest.raises(tl.UsageError, match=r"needs a (bounded Box|Discrete)"):
            make(name, act=space)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CLASSES),
        ("ppo", {"act": Discrete(3), "recurrent": "lstm"}),
        ("dqn", {"obs": Box(0, 255, (12, 12, 3), np.uint8)}),
    ],
)
def test_float64_as_the_default_dtype(name, settings):
    single = make(name, **{"obs": OBS} | settings)
    torch.set_default_dtype(torch.float64)
    try:
        double = make(name, **settings)
        double.set_state(single.get_state())
        learn(double)
    finally:
        torch.set_default_dtype(torch.float32)
    assert {parameter.dtype for parameter in double.parameters()} == {torch.float64}
    assert_same_weights(double, learn(single), atol=3e-4)
