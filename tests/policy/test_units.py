"""A change of units does not change what an algorithm learns by default."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, BOX, OBS, batch_for, learn, make, observations, refusal, weights
from tests.raw_units import RAW, raw_units
from tianshou_like.experiments.presets import resolve
from tianshou_like.policy import ALGORITHMS

ON_A_BOX = ["sac", "td3", "ddpg", "tqc", "crossq", "td7"]
ON_CHOICES = ["dqn", "qrdqn", "rainbow", "discrete_sac"]
ROWS = observations(OBS, 6, np.random.default_rng(9))


def learn_in_units(policy, *, obs=lambda obs: obs, reward=1.0):
    """The last metrics of four updates on fixed steps."""
    for seed in range(4):
        batch = batch_for(make(type(policy)), seed=seed)
        batch.obs, batch.obs_next, batch.rew = obs(batch.obs), obs(batch.obs_next), reward * batch.rew
        metrics = policy.update(batch).metrics
    return metrics


@pytest.mark.parametrize("name", ON_A_BOX + ON_CHOICES)
def test_updates_in_other_units_give_the_same_policy_with_values_in_those_units(name):
    def moved(obs):
        return 1000 * obs + 5000

    # A large epsilon keeps Adam from magnifying gradients that are only rounding.
    plain, other = (make(name, optimizer_eps=1e-3) for _ in range(2))
    ours, theirs = learn_in_units(plain), learn_in_units(other, obs=moved, reward=100.0)
    assert plain.backend == other.backend == "fused"
    np.testing.assert_allclose(other.predict_batch(moved(ROWS)), plain.predict_batch(ROWS), atol=1e-3)
    np.testing.assert_allclose(other.predict_value(moved(ROWS)) / 100, plain.predict_value(ROWS), atol=2e-3)
    for key, value in ours.items():
        assert theirs[key] / (100 if key in ("q", "alpha") else 1) == pytest.approx(value, 1e-3, 1e-4), key


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "setting"), [("sac", "alpha"), ("discrete_sac", "alpha"), ("dqn", "huber_delta")]
)
def test_a_setting_is_in_the_envs_units_of_reward(name, setting, backend):
    small, large = (make(name, backend=backend, **{setting: value}) for value in (0.25, 16.0))
    learn_in_units(small)
    metrics = learn_in_units(large, reward=64.0)
    np.testing.assert_allclose(large.predict_value(ROWS), 64 * small.predict_value(ROWS), rtol=1e-4)
    assert metrics.get("alpha", 16) == pytest.approx(16)


def test_the_unit_leaves_out_zeros_and_a_sample_that_diverged():
    policy = make("dqn")
    batch = batch_for(policy, 4)
    for rew, unit in ([0, 0, 0, 0], 1), ([0, 7, 0, 0], 7), ([0, 0, -1, 0], 5):
        batch.rew = np.array(rew, np.float32)
        policy.update(batch)
        assert policy.reward_unit == unit
    batch.rew[0] = np.nan
    with pytest.raises(tl.DivergenceError):
        policy.update(batch)
    assert policy.reward_unit == 5


class OneStep(gym.Env):
    """It shows a cue and a useless number near 10,000, and pays `pay(cue, action, rng)`."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, action_space, pay):
        self.action_space, self.pay = action_space, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.array([self.np_random.uniform(-1, 1), self.np_random.normal(10_000, 50)], np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.pay(self.obs[0], action, self.np_random)), True, False, {}


CUES = np.array([[-0.8, 10_000], [0, 10_000], [0.8, 10_000]], np.float32)


def trained(name, action_space, pay, **settings):
    """With the constructor's defaults, but small and quick."""
    quick = {"hidden_sizes": (32, 32), "lr": tl.Schedule(5e-3, 1e-4, 4000), "batch_size": 128}
    quick |= {"total_steps": 4000, "num_envs": 8, "update_per_step": 0.5, "eval_every": None}
    env = lambda: OneStep(action_space, pay)  # noqa: E731
    return tl.train(name, env, preset="plain", progress=False, **quick | settings).policy


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg"])
def test_a_large_useless_number_does_not_hide_the_cue(name):
    policy = trained(name, Box(0, 3, (1,)), lambda cue, act, _: -((act[0] - 1.5 - cue) ** 2))
    assert policy.predict_batch(CUES)[:, 0] == pytest.approx([0.7, 1.5, 2.3], abs=0.1)


def test_sac_learns_the_one_action_dimension_that_is_not_locked():
    space = Box(np.array([-1, 0, 5, -2], np.float32), np.array([1, 0, 5, -2], np.float32))
    policy = trained("sac", space, lambda _, act, rng: -((act[0] - 0.3) ** 2))
    np.testing.assert_allclose(policy.predict_batch(CUES), [[0.3, 0, 5, -2]] * 3, atol=0.05)
    assert policy.predict_value(CUES) == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("name", ON_CHOICES)
def test_a_gamble_is_worth_its_mean(name):
    policy = trained(name, Discrete(2), lambda _, act, rng: 10 * (rng.random() < 0.3) if act else 1)
    assert policy.predict_batch(CUES).tolist() == [1, 1, 1]
    assert policy.predict_q(CUES).mean(0) == pytest.approx([1, 3], abs=0.6)


def test_rainbows_atoms_cover_large_returns():
    policy = trained("rainbow", Discrete(2), lambda _, act, rng: (200, 500)[act])
    assert policy.predict_q(CUES).mean(0) == pytest.approx([200, 500], abs=5)


def test_rainbows_atoms_span_the_rewards_paid_for_ever_and_gamma_1_asks_for_them():
    policy = make("rainbow", gamma=0.75)
    batch = batch_for(policy, 2)
    batch.rew, batch.terminated = np.array([-3.0, 10.0]), np.array([False, True])
    policy.update(batch)
    assert (policy.support[[0, -1]] * policy.reward_unit).tolist() == [-12, 12]
    policy.gamma = 1
    for refused in (lambda: policy.update(batch), lambda: make("rainbow", gamma=1)):
        with pytest.raises(tl.UsageError, match="give v_min and v_max"):
            refused()
    assert learn(make("rainbow", gamma=1, v_min=0, v_max=500)).support[[0, -1]].tolist() == [0, 500]
    assert make("rainbow", v_max=200).support[[0, -1]].tolist() == [-200, 200]


@pytest.mark.parametrize("name", ["sac", "dqn"])
def test_a_policy_with_the_defaults_takes_weights_that_were_learned_without_normalisers(name, tmp_path):
    raw, usual = learn(make(name, **RAW)), learn(make(name))
    raw.save(tmp_path / "raw.h5")
    usual.save(tmp_path / "usual.h5")
    policy = learn(make(name, seed=4))
    for source, file in (raw, "raw.h5"), (usual, "usual.h5"):
        policy.load(tmp_path / file).save(tmp_path / "again.h5")
        for loaded in policy, tl.load_policy(tmp_path / "again.h5"):
            np.testing.assert_array_equal(loaded.predict_value(ROWS), source.predict_value(ROWS))
        np.testing.assert_equal(weights(learn(policy)), weights(learn(source)))

    other = make(name, hidden_sizes=(7,))
    for refusing in other, make(name, normalize_rewards=True):
        with pytest.raises(tl.UsageError, match="does not fit"):
            refusing.load(tmp_path / "raw.h5")
    assert (other.normalize_obs, other.normalize_rewards) == (True, True)


def test_a_run_that_began_from_such_weights_resumes(tmp_path):
    brief = {"total_steps": 40, "batch_size": 8, "hidden_sizes": (8,), "eval_every": None, "progress": False}
    tl.train("sac", "Pendulum-v1", run_dir=tmp_path / "raw", start_steps=20, **RAW, **brief)
    tl.train("sac", "Pendulum-v1", run_dir=tmp_path / "tuned", init_from=tmp_path / "raw", **brief)
    policy = tl.resume(tmp_path / "tuned", total_steps=50).policy
    assert (policy.env_steps, policy.normalize_obs, policy.reward_unit) == (50, False, 1)


def test_rainbow_names_what_it_needs_to_take_weights_for_fixed_atoms(tmp_path):
    fixed, path = learn(make("rainbow", v_min=-5, v_max=20)), tmp_path / "fixed.h5"
    fixed.save(path)
    with pytest.raises(tl.UsageError, match=r"v_min and v_max in load_policy\(path\).settings"):
        make("rainbow").load(path)
    ends = {name: tl.load_policy(path).settings[name] for name in ("v_min", "v_max")}
    np.testing.assert_array_equal(make("rainbow", **ends).load(path).predict_q(ROWS), fixed.predict_q(ROWS))


@pytest.mark.parametrize("name", ON_A_BOX + ON_CHOICES)
@pytest.mark.parametrize("preset", [None, "fast"])
def test_the_mujoco_and_atari_presets_learn_from_raw_numbers_as_published(name, preset):
    cls, env = ALGORITHMS[name], "HalfCheetah-v5" if name in ON_A_BOX else "ALE/Pong-v5"
    tuned = {"normalize_obs": True} if (name, preset) == ("td7", "fast") else {}  # as fast.toml says
    assert (raw_units(cls) | tuned).items() <= resolve(cls, env, {"preset": preset}).settings.items()


@pytest.mark.parametrize("space", [BOX, Box(-np.inf, np.inf, (2,)), Discrete(3), MultiDiscrete([2, 3])])
def test_the_algorithms_that_a_refusal_names_take_that_space_and_that_source(space):
    messages = {refusal(name, space) for name in ALGORITHMS} - {None}
    assert messages
    for message in messages:
        online, offline = message.lower().partition("with an env use ")[2].split(", and with a dataset ")
        for name in online.split(" or "):
            assert not learn(make(name, act=space, backend="torch")).offline_only
        for name in offline.split(" or "):
            assert not learn(make(name, act=space, backend="torch")).on_policy


@pytest.mark.parametrize("name", [*ON_A_BOX, "td3_bc", "iql"])
def test_critics_may_have_other_layers_than_the_actor(name):
    shapes = {key: array.shape for key, array in weights(make(name, critic_hidden_sizes=(37, 41))).items()}
    with_them = {key.partition(".")[0] for key, shape in shapes.items() if shape == (41, 37)}
    assert with_them == {key.partition(".")[0] for key in shapes if key.startswith("critic")} != set()


class Walk(gym.Env):
    """Eight steps along a line towards a goal, with lengths and rewards in `unit`."""

    observation_space = Dict(achieved_goal=Box(-np.inf, np.inf), desired_goal=Box(-np.inf, np.inf))
    action_space = Box(-1, 1)

    def __init__(self, unit):
        self.unit = unit

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal)[..., 0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.unit * self.np_random.normal(size=(2, 1)).astype(np.float32)
        self.steps = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = self.place + self.unit * action, self.steps + 1
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, self.compute_reward(**obs, info={}), False, self.steps == 8, {}


BRIEF = {"hidden_sizes": (8,), "batch_size": 16, "lr": 1e-2, "eval_every": None, "progress": False}
BRIEF |= {"seed": 0, "backend": "torch", "optimizer_eps": 1e-3}


@pytest.mark.parametrize("feature", ["hindsight", "prioritized", "warm_start", "dataset", "init_from"])
def test_units_do_not_matter_with(feature, tmp_path):
    # Until the first update a policy has no statistics, so only the noise may decide the actions.
    brief = BRIEF | {"noise_std": 1e6}

    def run(unit):
        env, first = functools.partial(Walk, unit), tmp_path / str(unit)
        options = {"total_steps": 40, "start_steps": 30, feature: True}
        if feature == "init_from":
            tl.train("td3", env, total_steps=40, start_steps=30, run_dir=first, **brief)
            options = {"total_steps": 24, "init_from": first}
        elif feature in ("warm_start", "dataset"):
            envs, data = tl.make_envs(env, seed=0), tl.CachedReplayBuffer(64)
            tl.Collector(make("td3", envs.observation_space, envs.action_space), envs, data).collect(
                n_step=64, random=True
            )
            options = {"total_updates": 10} if feature == "dataset" else {"total_steps": 10, "start_steps": 0}
            options[feature] = data
        policy = tl.train("td3", env, **brief, **options).policy
        obs = {"achieved_goal": unit * CUES[:, :1], "desired_goal": -unit * CUES[:, :1]}
        return policy.predict_batch(obs)[:, 0], policy.predict_value(obs) / unit

    np.testing.assert_allclose(run(1024), run(1), atol=1e-4)


def test_a_resumed_run_goes_on_with_the_same_normalisers(tmp_path):
    options = BRIEF | {
        "start_steps": 20,
        "prioritized": True,
        "priority_beta": 0.5,
        "hindsight": True,
        "replay": True,
    }
    env = functools.partial(Walk, 1000)
    whole = tl.train("sac", env, total_steps=48, **options).policy
    tl.train("sac", env, total_steps=32, run_dir=tmp_path, **options)
    resumed = tl.resume(tmp_path, env=env, total_steps=48).policy
    assert resumed.reward_unit == whole.reward_unit > 500
    np.testing.assert_equal(weights(resumed), weights(whole))
