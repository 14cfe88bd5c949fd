"""`check_env` names each planted mistake, and nothing else."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tests.toy_envs import Masked
from tianshou_like.core.errors import UsageError
from tianshou_like.envs.check import EnvReport, check_env


class Sound(gym.Env):
    """Fails with chance `risk` at each step, and runs out of time at `limit`. `edit` spoils its steps."""

    def __init__(self, edit=lambda *step: step, *, risk=0.05, limit=25):
        self.observation_space, self.action_space = Box(-1e9, 1e9, (2,), np.float64), Discrete(2)
        self.edit, self.risk, self.limit = edit, risk, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return self.np_random.uniform(-1, 1, 2)

    def step(self, action):
        self.t += 1
        failed = bool(self.np_random.random() < self.risk)
        return self.edit(self.observe(), float(action), failed, self.t == self.limit, {})


def observing(observe, space=None):
    env = Sound()
    env.observe = lambda: observe(env)
    env.observation_space = env.observation_space if space is None else space
    return env


def check(env, n_step=1000, **options):
    return check_env(env, n_step=n_step, **options)


def only(env, kind, **options):
    """The text of the one finding."""
    findings = check(env, **options).findings
    assert [finding.kind for finding in findings] == [kind]
    return f"{findings[0].problem} {findings[0].advice}"


STOCK = [
    spec.id
    for spec in gym.registry.values()
    if any(f".{family}." in str(spec.entry_point) for family in ("classic_control", "toy_text"))
]


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", STOCK)
def test_stock_envs_raise_no_alarm(name):
    assert check(name, 10_000 if "Cliff" in name else 700).findings == ()


@pytest.mark.parametrize("name", ["Reacher-v5", "InvertedPendulum-v5", "HumanoidStandup-v5"])
def test_mujoco_envs_raise_no_alarm(name):
    pytest.importorskip("mujoco")
    assert check(name, 200).findings == ()


@pytest.mark.parametrize(
    "env",
    [
        Sound(),
        Sound(risk=1.0),  # a bandit
        Sound(limit=None),
        Sound(lambda o, r, te, tr, i: (o, np.float32(r), np.bool_(te), np.bool_(tr), i)),
        Masked(None, n=50, start=-3),
        Masked(None, n=50, where="obs"),
    ],
)
def test_sound_envs_raise_no_alarm(env):
    assert check(lambda: env, max_episode_steps=40).findings == ()


def test_steps_and_episodes_are_counted():
    report = check(Sound(risk=0.0), 110)
    assert (report.ok, report.n_step, report.n_episode) == (True, 110, 4)
    assert str(report).endswith("No findings (110 random steps, 4 finished episodes).")


def swap(obs, reward, terminated, truncated, info):
    return obs, reward, truncated, terminated, info


def test_swapped_flags():
    assert "terminated only at step 25" in only(Sound(swap), "swapped-flags")
    assert "never terminated" in only(Sound(swap, limit=10_000), "swapped-flags")


def test_a_time_limit_that_terminates():
    assert "40 of 40 episodes were terminated at step 25" in only(Sound(swap, risk=0.0), "limit-terminates")
    one_flag = Sound(lambda o, r, te, tr, i: (o, r, te or tr, False, i), risk=0.02)
    assert "at step 25" in only(one_flag, "limit-terminates")


def test_an_env_that_never_ends():
    assert "in 1,000 random steps" in only(Sound(risk=0.0, limit=None), "never-ends", n_step=100)
    assert check(Sound(risk=0.0, limit=900), 100).ok
    assert check(lambda: Sound(risk=0.0, limit=None), 10, max_episode_steps=5000).ok


def test_a_check_that_ran_out_of_time_says_so_and_does_not_guess():
    report = check(Sound(risk=0.0, limit=None), max_seconds=1e-9)
    assert "Time ran out after 1 steps" in report.notes[0]
    assert report.ok


@pytest.mark.parametrize(("scale", "text"), [(1e4, "obs[1] has a mean size of"), (1e-5, "ever larger than")])
def test_badly_scaled_observations(scale, text):
    env = observing(lambda env: env.np_random.uniform(-1, 1, 2) * [scale / 10, scale])
    assert text in only(env, "observation-scale")


def test_an_image_of_floats():
    env = observing(lambda env: env.np_random.uniform(0, 255, (4, 4, 3)), Box(0, 255, (4, 4, 3), np.float64))
    assert "uint8" in only(env, "observation-scale")


@pytest.mark.parametrize(("scale", "factor"), [(-2e4, "0.0001"), (1e-5, "100000")])
def test_badly_scaled_rewards(scale, factor):
    env = Sound(lambda obs, reward, *rest: (obs, reward * scale, *rest))
    assert f"by about {factor}." in only(env, "reward-scale")


def test_values_outside_the_space_are_named():
    space = Dict(arm=Box(0, 10, (2,), np.float64), cell=Discrete(26))
    env = observing(lambda env: {"arm": np.array([0.0, env.t]), "cell": env.t}, space)
    assert "obs['arm'][1] ranged from 0 to 25, but its space allows 0 to 10" in only(env, "outside-space")
    env = observing(lambda env: env.t, Discrete(25))  # only the last observation is outside
    assert "obs ranged from 0 to 25, but its space allows 0 to 24" in only(env, "outside-space")


def test_nans_are_placed():
    env = observing(lambda env: np.array([env.t, np.nan if env.t == 7 else 0.0]))
    assert "obs[1] is nan at step 7" in only(env, "not-finite")
    assert "the reward is inf at step 1" in only(Sound(lambda o, r, *rest: (o, np.inf, *rest)), "not-finite")


def test_an_observation_that_never_changes():
    only(observing(lambda env: np.ones(2)), "constant-observation")


def test_a_generator_that_the_seed_does_not_reach():
    rng = np.random.default_rng(0)
    assert "two observations" in only(observing(lambda env: rng.random(2)), "seed-ignored")
    env = Sound(lambda obs, reward, *rest: (obs, rng.random(), *rest))
    assert "other results at step 1" in only(env, "seed-ignored")


def test_a_reset_that_seeds_when_it_should_not():
    class Reseeding(Sound):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed or 0)

    assert "same-start" in [finding.kind for finding in check(Reseeding()).findings]


@pytest.mark.parametrize(
    ("edit", "kind", "text"),
    [
        (lambda o, r, te, tr, i: (o, r, te, i), "wrong-api", "step returned 4 values"),
        (lambda o, r, *rest: (o, np.array([r]), *rest), "wrong-api", "Return a float"),
        (lambda o, r, te, tr, i: (o, r, te, None, i), "wrong-api", "truncated is None"),
        (lambda o, r, te, tr, i: (o, r, te, tr, None), "wrong-api", "Return a dict"),
        (lambda o, *rest: (o[:1], *rest), "wrong-shape", "has shape (1,), expected (2,), at step 1"),
        (lambda o, *rest: ("text", *rest), "wrong-shape", "must be numbers"),
        (lambda *step: 1 / 0, "raises", "test_check.py, line"),
    ],
)
def test_broken_steps(edit, kind, text):
    assert text in only(Sound(edit), kind)


def test_a_reset_without_a_seed_argument():
    class Old(Sound):
        def reset(self):
            return self.observe()

    assert "Declare reset(self, *, seed=None" in only(Old(), "raises")


def test_a_mask_that_allows_nothing():
    env = Masked(None, n=5)
    env.legal = lambda t: np.full(5, t < 3)
    assert "allows no action at step 3" in only(env, "bad-mask")


def test_what_only_gymnasium_notices_is_passed_on():
    env = observing(lambda env: env.np_random.random(2), Box(0, 1, (2,), np.float32))  # but it is float64
    assert "observation space" in only(env, "gymnasium")


@pytest.mark.parametrize(
    ("seconds", "envs", "text"),
    [(1e-5, None, "10 us. Workers would not pay"), (6e-5, 4, "4 or more envs"), (2e-3, 1, "2.0 ms")],
)
def test_whether_workers_pay(seconds, envs, text):
    report = EnvReport((), step_seconds=seconds)
    assert report.envs_per_worker == envs
    assert text in str(report)


@pytest.mark.parametrize(
    ("env", "options", "text"),
    [
        ("CartPol-v1", {}, "did you mean 'CartPole-v1'"),
        (["CartPole-v1"], {}, "one plain env"),
        ("CartPole-v1", {"n_step": 0}, "n_step must be"),
        (Sound(), {"max_episode_steps": 5}, "not a built env"),
        (observing(None, gym.spaces.Text(5)), {}, "not supported"),
    ],
)
def test_bad_input(env, options, text):
    with pytest.raises(UsageError, match=text):
        check_env(env, **options)
