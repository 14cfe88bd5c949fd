"""Wrappers, and reaching the envs of a pool: `call`, `get_attr`, `set_attr` and `reset(options=)`."""

import os
import signal
import threading
import warnings

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TransformReward

from tests.collect.fakes import Fake, assert_same_rows, build, check_tagged
from tests.toy_envs import Counter, Tagged
from tianshou_like.collect import AsyncCollector, evaluate
from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.core.hdf5 import read_state, write_state
from tianshou_like.envs import changes, check_env, make_envs


class Levels(Counter):
    """Pays its level at each step, and starts at the step that the options name."""

    def __init__(self):
        super().__init__(6)
        self.level = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = (options or {}).get("start", 0)
        self.level = (options or {}).get("level", self.level)
        return np.array([self.t], np.float32), {}

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.level), *rest

    def promote(self, by=1):
        self.level += by
        return self.level

    def lock(self):
        return threading.Lock()


class Bonus(gym.RewardWrapper):
    def __init__(self, env, bonus=10):
        super().__init__(env)
        self.bonus = bonus

    def reward(self, reward):
        return reward + self.bonus


def doubled(env):
    return TransformReward(env, lambda reward: 2 * reward)


def wrapped():
    return Bonus(Levels(), 0)


POOLS = {
    "local": lambda: make_envs(wrapped, 2, seed=0, replay=True),
    "workers": lambda: make_envs(wrapped, 2, seed=0, replay=True, workers=2),
    "sync": lambda: make_envs(VectorWrapper(SyncVectorEnv([wrapped] * 2)), seed=0),
    "async": lambda: make_envs(AsyncVectorEnv([wrapped] * 2), seed=0),
}


@pytest.fixture(params=POOLS)
def envs(request):
    with POOLS[request.param]() as pool:
        yield pool


@pytest.fixture
def resume(tmp_path):
    def into_new_collector(old, pool):
        new = build(pool)
        with h5py.File(tmp_path / "state.h5", "w") as file:
            old.buffer.write_to(file.create_group("buffer"))
            write_state(file.create_group("collector"), old.get_state())
            new.buffer.restore_from(file["buffer"])
            new.set_state(read_state(file["collector"]))
        return new

    return into_new_collector


def rewards(collector, n_step):
    collector.buffer.clear()
    collector.collect(n_step=n_step)
    return collector.buffer.transitions().rew.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_wrappers_apply_in_order(workers):
    clip = {"path": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 15}}
    for wrappers, reward in [([Bonus, doubled], 22), ([doubled, Bonus], 12), ([Bonus, doubled, clip], 15)]:
        with make_envs("CartPole-v1", 2, workers=workers, max_episode_steps=3, wrappers=wrappers) as pool:
            assert evaluate(Fake(pool), pool, 2).returns.tolist() == [3 * reward] * 2


@pytest.mark.parametrize("env", [Levels, Levels()], ids=["factory", "built"])
def test_check_env_sees_the_wrappers(env):
    report = check_env(env, n_step=30, wrappers=[lambda inner: Bonus(inner, 1e5)])
    assert "reward-scale" in [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    ("env", "wrapper", "message"),
    [
        (Counter, "gymnasium.wrappers:Nothing", "gymnasium.wrappers:Nothing.*a wrapper"),
        (Counter, "FlattenObservation", "import path such as"),
        (Counter, "gymnasium.wrappers:FrameStackObservation", "FrameStackObservation.*stack_size"),
        (Counter, {"path": "gymnasium.wrappers:ClipReward", "kwargs": {"max_rewad": 1}}, "'max_reward'"),
        (Counter, gym.wrappers.vector.ClipReward, "wraps a vector env"),
        (Counter, lambda env: None, "must return an env, got None"),
        (Counter, gym.wrappers.Autoreset, "remove the Autoreset"),
        ("envpool:CartPole-v1", doubled, "wrappers cannot be used with envpool"),
        (SyncVectorEnv([Counter]), doubled, "wrappers cannot be used with envs that are already built"),
    ],
)
def test_a_bad_wrapper_is_refused_by_name(env, wrapper, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env, wrappers=[wrapper])


def test_attributes_and_methods_are_reached_through_wrappers(envs):
    collector = build(envs)
    assert rewards(collector, 2) == [1, 1]
    envs.set_attr("level", [3, 4])
    envs.set_attr("bonus", 100)
    assert envs.call("promote", by=2) == envs.get_attr("level") == envs.call("level") == (5, 6)
    collector.collect(n_step=2)
    assert [episode.rew.tolist() for episode in collector.buffer.episodes()] == [[1, 105], [1, 106]]


def test_slips_leave_the_pool_working(envs):
    with pytest.raises(AttributeError, match="unknown attribute 'levl'"):
        envs.get_attr("levl")
    with pytest.raises(UsageError, match="3 values for 2 envs"):
        envs.set_attr("level", [1, 2, 3])
    with pytest.raises(UsageError, match="step is the pool's to call"):
        envs.call("step", 0)
    with pytest.raises(UsageError, match="reset_mask"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.warns(UserWarning, match="had no attribute 'levl'"):
        envs.set_attr("levl", 2)
    assert rewards(build(envs), 2) == [1, 1]
    envs.close()
    with pytest.raises(UsageError, match="closed"):
        envs.get_attr("level")


def test_options_reach_one_reset_and_the_collector_plays_from_it(envs):
    assert envs.reset(options={"start": 4}).tolist() == [[4], [4]]
    collector = build(envs)
    assert sorted(collector.collect(n_episode=4).lengths) == [2, 2, 6, 6]
    collector.reset(options={"start": 5})
    assert collector.collect(n_episode=2).lengths.tolist() == [1, 1]


def test_a_native_vector_env_is_refused_by_name():
    pool = make_envs(gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point"))
    with pytest.raises(UsageError, match="set_attr cannot be used with CartPoleVectorEnv"):
        pool.set_attr("gravity", 1.0)
    assert np.allclose(pool.reset(options={"low": 0.03, "high": 0.03}), 0.03)


def test_a_failing_call_costs_neither_a_worker_nor_an_episode():
    with make_envs(Levels, 2, workers=2, max_restarts=1) as pool:
        collector = build(pool)
        collector.collect(n_step=4)
        with pytest.raises(EnvError, match=r"env 0 raised TypeError in call\('promote'\)"):
            pool.call("promote", "one")
        with pytest.raises(UsageError, match="cannot be sent to a worker"):
            pool.set_attr("level", threading.Lock())
        with pytest.raises(UsageError, match="cannot leave its worker"):
            pool.call("lock")
        assert collector.collect(n_step=8).lengths.tolist() == [6, 6]
        assert pool.restarts == 0


def test_a_call_loses_no_step_under_way():
    with make_envs([lambda i=i: Tagged(i, 5) for i in range(4)], workers=2) as pool:
        collector = build(pool, AsyncCollector)
        for _ in range(20):
            collector.collect(n_step=3)
            assert pool.get_attr("tag") == (0, 1, 2, 3)
    assert len(check_tagged(collector.buffer)) == 60


@pytest.mark.parametrize("noticed_in", ["collect", "call"])
def test_changes_survive_a_restart(noticed_in):
    with make_envs(Levels, 2, workers=2, max_restarts=1, replay=True) as pool:
        collector = build(pool)
        pool.reset(options={"level": 10})
        collector.collect(n_step=2)
        pool.call("promote")
        pool.set_attr("length", [7, 8])
        os.kill(pool.pids[1], signal.SIGKILL)
        notice = {"collect": lambda: collector.collect(n_step=2), "call": lambda: pool.call("promote", 0)}
        with pytest.warns(UserWarning, match="restarting") as caught:
            notice[noticed_in]()
        assert len(caught) == 1
        assert sorted(collector.collect(n_episode=2).returns) == [10 + 6 * 11, 8 * 11]
    assert [len(episode) for episode in collector.buffer.episodes()] == [7, 1, 8]


def test_without_replay_a_restart_sets_values_again_and_names_the_calls():
    with make_envs(Levels, workers=1, max_restarts=1) as pool:
        pool.set_attr("level", 5)
        pool.call("promote")
        os.kill(pool.pids[0], signal.SIGKILL)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert pool.get_attr("level") == (5,)
    assert "lack these changes: call('promote')" in str(caught[-1].message)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["local", "workers"])
def test_changes_in_mid_episode_are_replayed_at_their_step(resume, kind):
    def pool():
        made = POOLS[kind]()
        made.call("promote", 100)  # as a script would, which runs again when it resumes
        return made

    steady, stopped = build(pool()), build(pool())
    for turn in range(9):
        for collector in (steady, stopped):
            if turn == 4:
                collector.reset(options={"start": 1})
            collector.collect(n_step=3)
            collector.envs.call("promote")
            collector.envs.set_attr("bonus", [turn, -turn])
        with stopped.envs:
            stopped = resume(stopped, pool())
    with steady.envs, stopped.envs:
        assert stopped.envs.get_attr("level") == (110, 110)
        assert steady.collect(n_step=20).returns.tolist() == stopped.collect(n_step=20).returns.tolist()
    assert_same_rows(steady.buffer, stopped.buffer)


@pytest.mark.filterwarnings("ignore:the running episodes were cut")
def test_values_survive_a_resume_that_cuts_episodes_and_objects_are_named(resume):
    for pool in (lambda: make_envs(wrapped, 2), POOLS["sync"]):
        old = build(pool())
        old.collect(n_step=2)
        level = np.array(7.0)
        old.envs.set_attr("level", level)
        old.envs.set_attr("end", object())
        level += 1  # too late to count
        with pytest.warns(UserWarning, match=r"lack these changes: set_attr\('end'\)"):
            assert rewards(resume(old, pool()), 2) == [7, 7]


def test_the_record_of_changes_is_bounded(monkeypatch):
    monkeypatch.setattr(changes, "MAX_CHANGES", 10)
    collector = build(make_envs(Levels, replay=True))
    for level in range(60):
        collector.envs.set_attr("level", level)
        collector.collect(n_step=1)
    assert len(collector.envs.get_changes()[0]["changes"]) == 1
    for _ in range(60):
        collector.envs.call("promote")
        collector.collect(n_step=1)
    saved = collector.envs.get_changes()
    assert len(saved[0]["changes"]) <= 10
    with pytest.warns(UserWarning, match=r"older uses of call\('promote'\)"):
        make_envs(Levels, replay=True).apply_changes(saved)
