"""`get_state` and `set_state`, by way of a real file."""

import time
import warnings

import gymnasium as gym
import h5py
import numpy as np
import pytest

from tests.collect.fakes import Remembering, assert_same_rows, build
from tests.toy_envs import Counter, Masked, Tagged
from tianshou_like.collect import AsyncCollector, Collector
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import read_state, write_state
from tianshou_like.envs import make_envs
from tianshou_like.envs.pool import MAX_REPLAY_STEPS


@pytest.fixture
def resume(tmp_path):
    def into_new_collector(old, envs, kind=Collector):
        new = build(envs, kind, Remembering, seed=99)
        with h5py.File(tmp_path / "state.h5", "w") as file:
            old.buffer.write_to(file.create_group("buffer"))
            write_state(file.create_group("collector"), old.get_state())
            new.buffer.restore_from(file["buffer"])
            new.set_state(read_state(file["collector"]))
        return new

    return into_new_collector


@pytest.mark.filterwarnings("error:the running episodes")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stops", [(0,), (2,), (40, 1, 130)], ids=["unused", "first episode", "repeatedly"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Hopper-v5", Masked])
def test_a_resumed_collector_equals_one_never_stopped(resume, env, stops, workers):
    if env == "Hopper-v5":
        pytest.importorskip("mujoco")

    def pool():
        replay = None if isinstance(env, str) else True
        return make_envs(env, 3, seed=0, workers=workers, max_episode_steps=25, replay=replay)

    steady, stopped = (build(pool(), policy=Remembering) for _ in range(2))
    for n_step in stops:
        if n_step:
            steady.collect(n_step=n_step)
            stopped.collect(n_step=n_step)
        with stopped.envs:
            stopped = resume(stopped, pool())
    with steady.envs, stopped.envs:
        assert steady.collect(n_step=100).returns.tolist() == stopped.collect(n_step=100).returns.tolist()
    assert_same_rows(steady.buffer, stopped.buffer)
    assert (steady.env_steps, steady.n_episode) == (stopped.env_steps, stopped.n_episode)


def test_taking_the_state_disturbs_nothing_and_it_stays_as_taken():
    plain, watched = (build(make_envs("CartPole-v1", 2, seed=0), policy=Remembering) for _ in range(2))
    states = []
    for _ in range(10):
        plain.collect(n_step=7)
        watched.collect(n_step=7)
        states.append(watched.get_state())
    assert_same_rows(plain.buffer, watched.buffer)
    assert states[0]["policy_state"]["count"].tolist() == [4, 3]
    assert [len(episode["act"]) for episode in states[0]["running"]["episodes"]] == [4, 3]


@pytest.mark.filterwarnings("error:the running episodes")
def test_steps_under_way_are_no_part_of_an_async_state(resume):
    def pool():
        return make_envs(lambda: Counter(7), 4, workers=2, replay=True)

    with pool() as first, pool() as second:
        old = build(first, AsyncCollector, Remembering)
        old.collect(n_episode=4)
        old.collect(n_step=9)
        assert first.stepping or first.stepped
        new = resume(old, second, AsyncCollector)
        assert set(new.collect(n_episode=8).lengths) == {7}
    assert [e.obs[:, 0].tolist() for e in new.buffer.episodes()] == [list(range(7))] * 12
    rows = new.buffer.transitions()
    assert (rows.count == rows.obs[:, 0]).all()


def pendulum():
    return gym.make("Pendulum-v1")


def unrepeatable():
    return gym.wrappers.TransformObservation(pendulum(), lambda obs: obs + time.perf_counter() % 1, None)


@pytest.mark.parametrize(
    ("pool", "reason"),
    [
        (lambda: make_envs(pendulum, 2, seed=0), "replay is off"),
        (lambda: make_envs("Pendulum-v1", 2, seed=0, replay=False), "replay is off"),
        (lambda: make_envs(gym.make_vec("Pendulum-v1", 2), seed=0), "state cannot be saved"),
        (lambda: make_envs(unrepeatable, 2, seed=0, replay=True), "env 0 did not repeat"),
    ],
)
def test_without_a_replay_episodes_are_cut_and_the_run_goes_on(resume, pool, reason):
    old = build(pool(), policy=Remembering)
    old.collect(n_step=7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        new = resume(old, pool())
        new.collect(n_step=4)
    assert [reason in str(warning.message) for warning in caught] == [True]
    episodes = new.buffer.episodes()
    assert [e.count.tolist() for e in episodes] == [[0, 1, 2, 3], [0, 1], [0, 1, 2], [0, 1]]
    assert len({episode.obs[0, 2] for episode in episodes}) == 4
    assert new.env_steps == 11


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (lambda: Tagged(length=2), "ended early"),
        (lambda: Tagged(on_step=lambda _: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_a_replay_that_goes_wrong_is_survived(resume, changed, reason):
    old = build(make_envs(Tagged, replay=True), policy=Remembering)
    old.collect(n_step=5)
    with pytest.warns(UserWarning, match=reason):
        assert resume(old, make_envs(changed, replay=True)).env_steps == 5


def test_recording_stops_in_a_very_long_episode(resume):
    old = build(make_envs(Counter, replay=True), policy=Remembering)
    old.collect(n_step=MAX_REPLAY_STEPS)
    assert len(old.get_state()["running"]["episodes"][0]["act"]) == MAX_REPLAY_STEPS
    old.collect(n_step=2)
    assert old.envs.episodes[0].actions is None
    with pytest.warns(UserWarning, match="longer than 10,000 steps"):
        new = resume(old, make_envs(Counter, replay=True))
    new.collect(n_step=1)
    np.testing.assert_array_equal(new.buffer.transitions().obs[-2:, 0], [MAX_REPLAY_STEPS + 1, 0])


def test_a_state_of_other_parts_is_refused():
    state = build(make_envs(Counter, 2)).get_state()
    with pytest.raises(UsageError, match="2 envs, not of 3"):
        build(make_envs(Counter, 3)).set_state(state)
    with pytest.raises(UsageError, match="policy state"):
        build(make_envs(Counter, 2), policy=Remembering).set_state(state)
