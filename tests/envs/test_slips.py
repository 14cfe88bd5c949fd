"""An ordinary slip gets an error of ours, which names it."""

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
        (OldStep, {"max_episode_steps": 9}, "step must return.*TimeLimit.*got 4"),
        (SyncVectorEnv([OldStep]), {}, "step must return.*got 4"),
        (Counter, {"wrappers": [OldWrapper]}, r"step must return.*OldWrapper \(.*test_slips.py, line"),
        (NoReturn, {}, "step must return.*got None"),
        (OldReset, {}, r"reset must return \(observation, info\)"),
        (
            OldReset,
            {"wrappers": [gym.wrappers.FlattenObservation]},
            r"reset must return \(observation, info\)",
        ),
        (NoSeed, {}, r"Declare reset\(self, \*, seed=None, options=None\) in NoSeed"),
        (NoSeed, {"max_episode_steps": 9}, "Declare reset.* in NoSeed"),
        (lambda: Counter, {}, "call the class"),
        (Counter, {"env_kwargs": {"lenght": 3}}, "Counter refuses env_kwargs.*lenght"),
        (lambda: gym.make("CartPole-v1"), {"max_episode_steps": -1}, "cannot remove a factory's own"),
        (Counter, {"max_episode_steps": -2}, "max_episode_steps must be"),
    ],
)
def test_a_slip_in_an_env_is_named(env, options, message):
    with pytest.raises(UsageError, match=message) as caught, make_envs(env, **options) as envs:
        build(envs).collect(n_step=1)
    assert "\n" not in str(caught.value)


def test_an_envs_own_failure_to_unpack_is_no_such_slip():
    class Broken(Counter):
        def step(self, action):
            _, _, _, _, _ = [0] * 4

    with pytest.raises(EnvError, match="Traceback"):
        build(make_envs(Broken, max_episode_steps=9)).collect(n_step=1)


def test_misplaced_arguments_are_named():
    envs = make_envs(Counter)
    with pytest.raises(UsageError, match="a policy and then the envs"):
        evaluate(envs, Fake(envs), 1)
    with pytest.raises(UsageError, match="policy must be a built Policy"):
        Collector(Fake, envs, CachedReplayBuffer(10))
    with pytest.raises(UsageError, match="an id or a factory"):
        evaluate(Fake(envs), Counter(), 1)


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
