"""The sources that `make_envs` takes, its seeds, and its refusals."""

import sys
import time

import gymnasium as gym
import numpy as np
import pytest

from tests.collect.fakes import Fake
from tests.toy_envs import Counter, Tagged
from tianshou_like.collect import evaluate
from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs import EnvPool, make_envs


@pytest.mark.parametrize(
    ("env", "options", "length"),
    [
        (lambda: Counter(4), {}, 4),
        (Counter, {"env_kwargs": {"length": 3}}, 3),
        ("tests.toy_envs:Counter", {"max_episode_steps": 5}, 5),
        ([Counter, "tests.toy_envs:Counter"], {"max_episode_steps": 2}, 2),
        ("Pendulum-v1", {"max_episode_steps": 210}, 210),
        ("Pendulum", {}, 200),
    ],
)
def test_each_source_builds_its_env(env, options, length):
    with make_envs(env, 2, **options) as envs:
        assert isinstance(envs, EnvPool)
        assert evaluate(Fake(envs), envs, 2).lengths.tolist() == [length] * 2


def test_a_module_may_register_its_id(tmp_path, monkeypatch):
    code = "import gymnasium\ngymnasium.register('Mine-v0', 'tests.toy_envs:Counter', kwargs={'length': 6})"
    (tmp_path / "my_envs.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        envs = make_envs("my_envs:Mine-v0")
    finally:
        gym.registry.pop("Mine-v0", None)
        sys.modules.pop("my_envs", None)
    assert evaluate(Fake(envs), envs, 1).mean == 6
    assert envs.replay


def test_seeds_repeat_and_no_two_runs_share_one():
    first, again, other = (make_envs("CartPole-v1", 4, seed=seed) for seed in (0, 0, 1))
    obs = first.reset()
    assert first.seed == 0
    assert (obs == again.reset()).all()
    assert len(np.unique(np.vstack([obs, other.reset(), first.reset()]), axis=0)) == 12
    assert (other.reset(seed=0) == obs).all()
    assert (make_envs("CartPole-v1").reset() != make_envs("CartPole-v1").reset()).any()


ONE = Counter()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Cartpol-v1", {}, "did you mean 'CartPole-v1'"),
        ("CartPole-v7", {}, "did you mean 'CartPole-v"),
        ("Cart Pole v1", {}, "did you mean 'CartPole-v1'"),
        ("tests.toy_envs:Countr", {}, "did you mean 'Counter'"),
        ("no_such_module:Env-v0", {}, "cannot import 'no_such_module'"),
        ("CartPole-v1", {"env_kwargs": {"gravty": 1}}, "refuses env_kwargs.*gravty"),
        (
            Counter(),
            {"env_kwargs": {"length": 3}},
            "env_kwargs cannot be used with an env that is already built",
        ),
        (3, {}, "env must be an id"),
        ([], {}, "empty"),
        ([Counter] * 2, {"num_envs": 3}, "num_envs is 3, but 2"),
        ([Counter, Tagged], {}, "env 1 has the observation space"),
        ([Counter, Tagged], {"workers": 2}, "env 1 has the observation space"),
        (lambda: None, {}, "must return a gymnasium.Env"),
        (lambda: ONE, {"num_envs": 2}, "same env again"),
        (lambda: gym.wrappers.Autoreset(Counter()), {}, "remove the Autoreset wrapper"),
        (lambda: Counter(action_space=gym.spaces.Dict()), {}, "action space Dict.. is empty"),
        (lambda: Counter(action_space=gym.spaces.Text(3)), {}, "not supported"),
        (Counter, {"num_envs": 0}, "num_envs"),
        (Counter, {"seed": -1}, "seed"),
        (Counter, {"worker": 1}, "did you mean 'workers'"),
        (Counter, {"workers": -1}, "workers"),
        (Counter, {"step_timeout": 1}, "step_timeout cannot be used without workers"),
        (Counter, {"max_restarts": 1}, "max_restarts cannot be used without workers"),
        (Counter, {"workers": 1, "step_timeout": 0}, "step_timeout"),
        (Counter, {"workers": 1, "start_method": "spwan"}, "did you mean 'spawn'"),
        (gym.vector.SyncVectorEnv([Counter]), {"workers": 1}, "workers cannot be used"),
    ],
)
def test_bad_input_gets_one_line(env, options, message):
    with pytest.raises(UsageError, match=message) as caught:
        make_envs(env, **options)
    assert "\n" not in str(caught.value)


def test_a_missing_mujoco_names_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(UsageError, match=r"HalfCheetah-v5 needs.*\[mujoco\]"):
        make_envs("HalfCheetah-v5")


def test_mujoco_envs_print_nothing_and_leave_no_log(capfd, tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    make_envs("HalfCheetah-v5", 2).close()
    assert "settotalmass" not in "".join(capfd.readouterr())
    assert not list(tmp_path.iterdir())


def test_envs_are_closed_once_even_if_a_later_one_cannot_be_built():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    with pytest.raises(EnvError, match="env 1 raised ZeroDivisionError in construction"):
        make_envs([Closing, lambda: 1 / 0])
    assert len(closed) == 1
    with make_envs(Closing, 2) as envs:
        envs.close()
    assert len(closed) == 3
    with pytest.raises(UsageError, match="closed"):
        envs.reset()


def test_minus_one_takes_the_time_limit_away():
    with pytest.warns(UserWarning, match="cap"):
        assert (
            evaluate(lambda obs: [0.0], "Pendulum-v1", 1, max_episode_steps=-1, max_steps=230).lengths == 230
        )


def test_the_work_of_building_grows_linearly():
    class Asked(Counter):
        times = 0

        @property
        def unwrapped(self):
            Asked.times += 1
            return self

    make_envs(Asked, 200)
    assert Asked.times <= 3 * 200


def test_an_assigned_setting_takes_effect_or_raises():
    with make_envs(Counter, 2, seed=1) as envs:
        for name, value in {"num_envs": 3, "seed": 2, "workers": 1, "replay": True, "wrappers": [id]}.items():
            with pytest.raises(UsageError, match=f"{name} cannot be changed.*give it to make_envs"):
                setattr(envs, name, value)
        with pytest.raises(UsageError, match="step_timeout cannot be used without workers"):
            envs.step_timeout = 1
    with make_envs(lambda: Tagged(on_step=lambda _: time.sleep(60)), workers=1) as envs:
        with pytest.raises(UsageError, match="step_timeout must be"):
            envs.step_timeout = 0
        envs.step_timeout = 0.1
        with pytest.raises(EnvError, match="stuck"):
            evaluate(Fake(envs), envs, 1)
