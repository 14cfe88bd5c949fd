"""A common mistake in an env gets an error that names it."""

import gymnasium as gym
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.collect.fakes import Fake, build
from tests.toy_envs import Counter
from tianshou_like.collect import Collector, evaluate
from tianshou_like.core.errors import EnvError, UsageError, unknown
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import make_envs


class OldStep(Counter):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, info


class NoReturn(Counter):
    def step(self, action):
        super().step(action)


class OldReset(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class NoSeed(Counter):
    def reset(self):
        return super().reset()


class OldWrapper(gym.Wrapper):
    def step(self, action):
        obs, reward, done, info = self.env.step(action)
        return obs, reward, done, info


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (OldStep, {}, r"step must return \(observation, reward, terminated, truncated, info\).*4 values"),
        (OldStep, {"workers": 1}, "4 values, as in the old Gym API"),
        (NoReturn, {}, "step must return.*got None"),
        (OldReset, {}, r"reset must return \(observation, info\)"),
        (NoSeed, {}, r"Declare reset\(self, \*, seed=None, options=None\) in NoSeed"),
        (NoSeed, {"max_episode_steps": 9}, "Declare reset.* in NoSeed"),
        (lambda: Counter, {}, "call the class"),
        (Counter, {"env_kwargs": {"lenght": 3}}, "Counter refuses env_kwargs.*lenght"),
        (lambda: gym.make("CartPole-v1"), {"max_episode_steps": -1}, "cannot remove a factory's own"),
        (Counter, {"max_episode_steps": -2}, "max_episode_steps must be"),
    ],
)
def test_a_mistake_in_an_env_is_named(env, options, message):
    with pytest.raises(UsageError, match=message) as caught, make_envs(env, **options) as envs:
        build(envs).collect(n_step=1)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (OldStep, {"max_episode_steps": 9}, "got 4.*step must return"),
        (OldStep, {"max_episode_steps": 9, "workers": 1}, "got 4.*step must return"),
        (SyncVectorEnv([OldStep]), {}, "got 4.*step must return"),
        (Counter, {"wrappers": [OldWrapper]}, "test_faults.py.*expected 4.*step must return"),
        (OldReset, {"wrappers": [gym.wrappers.FlattenObservation]}, r"must return \(observation, info\)"),
    ],
)
def test_a_wrapper_that_cannot_unpack_gets_its_traceback_and_a_note(env, options, message):
    with pytest.raises(EnvError, match=f"(?s)Traceback.*{message}"), make_envs(env, **options) as envs:
        build(envs).collect(n_step=1)


def test_only_an_unknown_keyword_is_blamed_on_env_kwargs():
    class Passing(Counter):
        def __init__(self, broken=False, **kwargs):
            super().__init__(**kwargs)
            if broken:
                raise TypeError("its own fault")

    with pytest.raises(UsageError, match=r"Passing refuses env_kwargs.*lenght"):
        make_envs(Passing, env_kwargs={"lenght": 3})
    with pytest.raises(EnvError, match=r"(?s)its own fault.*Traceback"):
        make_envs(Passing, env_kwargs={"length": 3, "broken": True})


def test_misplaced_arguments_are_named():
    envs = make_envs(Counter)
    with pytest.raises(UsageError, match="a policy and then the envs"):
        evaluate(envs, Fake(envs), 1)
    with pytest.raises(UsageError, match="policy must be a built Policy"):
        Collector(Fake, envs, CachedReplayBuffer(10))


FLAGS = ["--help", "-h", "--seed", "--episodes", "--best", "--env", "--log-info", "--run-dir"]
NAMES = ["replay", "gamma", "total_steps", "num_envs", "lr", "sac", "td3", "ppo", "CartPole-v1"]


@pytest.mark.parametrize(
    ("name", "valid", "nearest"),
    [
        ("--lr", FLAGS, None),
        ("--gpu", FLAGS, None),
        ("--episode", FLAGS, "--episodes"),
        ("--run_dir", FLAGS, "--run-dir"),
        ("policy", NAMES, None),
        ("Pong-v1", NAMES, None),
        ("", NAMES, None),
        ("n_envs", NAMES, "num_envs"),
        ("steps", NAMES, "total_steps"),
        ("td4", NAMES, "td3"),
        ("pop", NAMES, "ppo"),
    ],
)
def test_a_suggestion_is_near_or_absent(name, valid, nearest):
    hint = f"did you mean {nearest!r}?" if nearest else f"choose from {', '.join(valid)}"
    assert str(unknown("name", name, valid)) == f"unknown name {name!r}; {hint}"
