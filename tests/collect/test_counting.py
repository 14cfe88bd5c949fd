"""Exact counts, episode totals and episode ends, in every collector and pool."""

from functools import partial

import numpy as np
import pytest

from tests.collect.fakes import Fake, Remembering, assert_same_rows, build, check_tagged
from tests.toy_envs import Counter, Tagged
from tianshou_like.collect import AsyncCollector, Collector
from tianshou_like.envs import make_envs

everywhere = pytest.mark.parametrize(
    ("kind", "workers"), [(Collector, 0), (Collector, 2), (AsyncCollector, 0), (AsyncCollector, 2)]
)


def tagged(*lengths):
    return [partial(Tagged, tag, length) for tag, length in enumerate(lengths)]


@everywhere
def test_an_endless_env_carries_on_across_calls(kind, workers):
    with make_envs(Counter, workers=workers) as envs:
        collector = build(envs, kind)
        for start in (0, 32):
            result = collector.collect(n_step=32)
            assert (result.n_step, result.n_episode) == (32, 0)
            assert collector.buffer.transitions().obs[:, 0].tolist() == list(range(start, start + 32))
            assert set(collector.buffer.sample(2000).obs[:, 0]) == set(range(start, start + 32))
            collector.buffer.clear()
        assert collector.env_steps == 64


@everywhere
def test_any_count_is_stored_exactly(kind, workers):
    with make_envs(tagged(2, 3, 5, None), workers=workers) as envs:
        collector, total = build(envs, kind), 0
        for n_step in [1, 7, 10] * 5:
            total += n_step
            assert collector.collect(n_step=n_step).n_step == n_step
            rows = check_tagged(collector.buffer)
            assert len(rows) == collector.env_steps == total
            assert collector.n_episode == rows.terminated.sum()
            if kind is Collector:
                assert np.ptp(np.bincount(rows.env_id, minlength=4)) <= 1


def test_envs_take_no_step_that_is_not_stored():
    steps = []
    collector = build(make_envs(lambda: Tagged(on_step=steps.append), 4))
    collector.collect(n_step=7)
    assert len(steps) == 7


@everywhere
def test_episode_totals_outlive_a_cleared_buffer(kind, workers):
    with make_envs(lambda: Counter(10), workers=workers) as envs:
        collector, seen = build(envs, kind), []
        for _ in range(3):
            result = collector.collect(n_step=4)
            seen.append((result.n_episode, result.returns.tolist(), result.lengths.tolist()))
            collector.buffer.clear()
    assert seen == [(0, [], []), (0, [], []), (1, [10.0], [10])]


@everywhere
def test_episodes_are_shared_out_beforehand(kind, workers):
    with make_envs(tagged(1, 10), workers=workers) as envs:
        collector = build(envs, kind)
        result = collector.collect(n_episode=10)
        assert sorted(result.lengths) == [1] * 5 + [10] * 5
        assert (result.n_step, result.n_episode, result.returns.mean()) == (55, 10, 5.5)
        assert [collector.collect(n_episode=1).n_step for _ in range(4)] == [1, 10, 1, 10]
        assert len(check_tagged(collector.buffer)) == 77


@everywhere
def test_counting_episodes_finishes_those_that_are_running(kind, workers):
    with make_envs(tagged(5, 5, 5), workers=workers) as envs:
        collector = build(envs, kind)
        collector.collect(n_step=4)
        assert collector.collect(n_episode=3).lengths.tolist() == [5, 5, 5]
        assert len(check_tagged(collector.buffer)) == 15


@everywhere
@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_an_ending_keeps_its_flags_and_its_final_observation(kind, workers, end):
    with make_envs(lambda: Counter(3, end=end), workers=workers) as envs:
        collector = build(envs, kind)
        collector.collect(n_step=4)
    rows = collector.buffer.transitions()
    assert rows.obs[:, 0].tolist() == [0, 1, 2, 0]
    assert rows.obs_next[:, 0].tolist() == [1, 2, 3, 1]
    assert rows.terminated.tolist() == [False, False, end != "truncated", False]
    assert rows.truncated.tolist() == [False, False, end != "terminated", False]


@everywhere
def test_state_follows_its_env_and_starts_at_zero(kind, workers):
    with make_envs(tagged(3, 5, 4), workers=workers) as envs:
        collector = build(envs, kind, Remembering)
        for n_step in (2, 7, 1, 20):
            collector.collect(n_step=n_step)
        collector.reset()
        collector.collect(n_step=11)
    rows = check_tagged(collector.buffer)
    assert (rows.count == rows.obs[:, 2]).all()
    assert (rows.chosen == rows.act).all()


def test_random_steps_store_blank_extras_and_keep_the_state_going():
    collector = build(make_envs(Tagged), policy=Remembering)
    collector.collect(n_step=2, random=True)
    collector.collect(n_step=2)
    rows = collector.buffer.transitions()
    np.testing.assert_array_equal(rows.count, [np.nan, np.nan, 2, 3])
    assert rows.version.tolist() == [0, 0, 1, 1]


def test_reset_cuts_the_running_episode():
    collector = build(make_envs(lambda: Counter(5)))
    collector.collect(n_step=3)
    collector.reset()
    assert collector.collect(n_step=5).returns.tolist() == [5]
    cut, whole = collector.buffer.episodes()
    assert (len(cut), len(whole)) == (3, 5)
    assert not (cut.terminated | cut.truncated).any()


def test_two_collectors_on_one_buffer_do_not_continue_each_other():
    first = build(make_envs(Counter))
    second = Collector(Fake(first.envs), make_envs(Counter), first.buffer)
    for collector in (first, second, first):
        collector.collect(n_step=2)
    assert [e.obs[:, 0].tolist() for e in first.buffer.episodes()] == [[0, 1], [0, 1], [2, 3]]


def test_a_reset_behind_the_collectors_back_is_noticed():
    collector = build(make_envs(Tagged), policy=Remembering)
    collector.collect(n_step=3)
    collector.envs.reset()
    collector.collect(n_step=2)
    assert check_tagged(collector.buffer).count.tolist() == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_seed_fixes_the_steps_in_process_and_in_workers(env):
    def run(workers, env_seed=0, seed=0):
        with make_envs(env, 3, seed=env_seed, workers=workers, max_episode_steps=9) as envs:
            collector = build(envs, seed=seed)
            collector.collect(n_step=20, random=True)
            return collector.buffer, collector.collect(n_step=100).returns.tolist()

    buffer, returns = run(0)
    for workers in (0, 2, 3):
        again, returns_again = run(workers)
        assert_same_rows(buffer, again)
        assert returns == returns_again
    for other in (run(0, env_seed=1), run(0, seed=1)):
        with pytest.raises(AssertionError):
            assert_same_rows(buffer, other[0])
