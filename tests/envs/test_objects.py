"""An env object stands in for a factory: it is the first env, and the others are true copies of it."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle

import tianshou_like as tl
from tests.toy_envs import Counter

SMALL = {"total_steps": 256, "step_per_collect": 64, "repeat": 1, "eval_every": 64, "progress": False}


class Logged(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.calls = []

    def reset(self, **options):
        self.calls.append("reset")
        return super().reset(**options)

    def step(self, action):
        self.calls.append("step")
        return super().step(action)

    def close(self):
        self.calls.append("close")


def locked(length=5):
    env = Logged(Counter(length))
    env.lock = threading.Lock()
    return env


def test_an_object_gives_the_run_that_its_id_gives():
    by_id, by_object = (tl.train("ppo", env, **SMALL) for env in ("CartPole-v1", gym.make("CartPole-v1")))
    assert by_object.evaluations == by_id.evaluations
    assert all(map(torch.equal, by_object.policy.parameters(), by_id.policy.parameters()))


def test_no_evaluation_touches_the_object_in_training_which_is_left_open():
    env, scores = Logged(Counter(100)), []

    def score(trainer):
        scores.append(tl.evaluate(trainer.policy, env, 1).mean)

    result = tl.train("ppo", env, num_envs=1, eval_episodes=2, callbacks=[score], **SMALL)
    assert env.calls == (["reset"] + ["step"] * 100) * 2 + ["reset"] + ["step"] * 56
    assert [record.return_mean for record in result.evaluations] == scores == [100] * 4
    env.calls.clear()
    tl.evaluate(result.policy, env, 1)
    assert env.calls == ["reset"] + ["step"] * 100


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": 1, "start_method": "spawn"}])
def test_a_copy_keeps_changes_to_the_model_and_a_wrapper_reads_its_own_env(options):
    pytest.importorskip("mujoco")

    def build():
        inner = gym.make("InvertedPendulum-v5")
        inner.unwrapped.model.opt.gravity[2] = -1
        return gym.wrappers.TransformReward(inner, lambda _: float(inner.unwrapped.data.qpos[1]))

    def returns(env, **options):
        with tl.make_envs(env, 3, seed=0, max_episode_steps=20, **options) as envs:
            return tl.evaluate(lambda obs: np.zeros(1), envs, 3).returns.tolist()

    expected = returns(build)
    assert len(set(expected)) == 3
    assert returns(build(), **options) == expected


def test_what_cannot_be_pickled_in_an_ezpickle_env_is_built_anew():
    class Engine(Counter, EzPickle):
        def __init__(self):
            Counter.__init__(self)
            EzPickle.__init__(self)
            self.lock, self.level = threading.Lock(), 0

    env = Engine()
    env.level = 7
    with tl.make_envs(env, 2) as envs:
        assert envs.get_attr("level") == (7, 7)
        assert [lock is env.lock for lock in envs.get_attr("lock")] == [True, False]


def test_copies_draw_other_numbers_from_a_generator_of_their_own_and_repeat():
    def draws():
        env = Counter()
        env.rng = np.random.default_rng(0)
        with tl.make_envs(env, 3, seed=0) as envs:
            return [rng.random() for rng in envs.get_attr("rng")]

    assert len(set(draws())) == 3
    assert draws() == draws()


def test_the_advice_for_an_object_that_cannot_be_copied_works():
    for settings in ({}, {"num_envs": 1}, {"num_envs": 1, "workers": 1, "eval_every": None}):
        with pytest.raises(tl.UsageError, match=r"cannot be copied.*_thread\.lock.*num_envs=1"):
            tl.train("ppo", locked(), **SMALL | settings)
    assert tl.train("ppo", locked, **SMALL).best.return_mean == 5
    assert tl.train("ppo", locked(), num_envs=1, test_env=locked(3), **SMALL).best.return_mean == 3
    assert tl.train("ppo", locked(), num_envs=1, eval_on_training=True, **SMALL).best.return_mean == 5


def test_a_run_on_an_object_resumes_with_it_and_exactly_with_replay(tmp_path):
    whole = tl.train("ppo", gym.make("CartPole-v1"), replay=True, **SMALL)
    tl.train("ppo", gym.make("CartPole-v1"), replay=True, run_dir=tmp_path, **SMALL | {"total_steps": 128})
    with pytest.raises(tl.UsageError, match=r"pass env= to tl\.resume"):
        tl.resume(tmp_path)
    resumed = tl.resume(tmp_path, env=gym.make("CartPole-v1"), total_steps=256)
    assert all(map(torch.equal, resumed.policy.parameters(), whole.policy.parameters()))
