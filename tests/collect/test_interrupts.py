"""Ctrl-C at any moment leaves a collector that goes on, with true rows and counts."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import tianshou_like
from tests.collect.fakes import Remembering, build, check_tagged
from tests.toy_envs import Tagged
from tianshou_like.collect import AsyncCollector, Collector, evaluate
from tianshou_like.envs import make_envs, worker_pool

OURS = str(Path(tianshou_like.__file__).parent)
UNEVEN = [partial(Tagged, tag, length) for tag, length in enumerate((1, 3))]


def interrupt_at(line, call, within=OURS):
    """Raise KeyboardInterrupt at the `line`th line of ours that `call` runs. Returns how many it ran."""
    count, pid = 0, os.getpid()

    def trace(frame, event, _):
        nonlocal count
        if os.getpid() != pid or not frame.f_code.co_filename.startswith(within):
            return None
        count += event == "line"
        if count == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        assert count == line
    else:
        assert line is None or count < line, "the interrupt was swallowed"
    finally:
        sys.settrace(before)
    return count


class Clocked(Remembering):
    clock = 0

    def __advance_clock__(self, n_step):
        self.clock += n_step


@pytest.mark.parametrize(
    ("pool", "kind", "tries"),
    [
        (lambda: make_envs(UNEVEN), Collector, 200),
        (lambda: make_envs(SyncVectorEnv(UNEVEN)), Collector, 100),
        (lambda: make_envs(UNEVEN, workers=2), Collector, 40),
        (lambda: make_envs(UNEVEN, workers=2), AsyncCollector, 40),
    ],
    ids=["local", "vector", "workers", "async"],
)
def test_an_interrupt_on_any_line_leaves_a_collector_that_goes_on(pool, kind, tries):
    with pool() as envs:
        collector = build(envs, kind, Clocked)
        envs.set_attr("length", [2, 4])

        def work():
            collector.collect(n_step=5)
            envs.get_attr("tag")
            evaluate(collector.policy, envs, 1, log_info=["never"])  # needs another board
            collector.collect(n_episode=1)

        with pytest.warns(UserWarning, match="no info"):  # noqa: PT031
            for _ in range(20):  # past the first steps, which take another path
                work()
            for line in np.random.default_rng(0).integers(1, interrupt_at(None, work), tries).tolist():
                interrupt_at(line, work)
                assert envs.get_attr("length") == (2, 4)
                assert set(collector.collect(n_episode=2).lengths) == {2, 4}
                assert collector.env_steps == len(collector.buffer)
                assert collector.n_episode == collector.buffer.transitions().terminated.sum()
    rows = check_tagged(collector.buffer)
    assert (rows.count == rows.obs[:, 2]).all()


def test_an_interrupt_on_each_line_of_a_change_of_board_is_survived():
    with make_envs(UNEVEN, workers=1) as envs:
        collector = build(envs)
        change = partial(envs.begin_reset, info={"wide": tianshou_like.Column((99,))})
        collector.collect(n_step=1)
        for line in range(1, interrupt_at(None, change, worker_pool.__file__)):
            assert collector.collect(n_episode=2).lengths.tolist() == [1, 3]
            interrupt_at(line, change, worker_pool.__file__)
    check_tagged(collector.buffer)


def test_an_async_vector_env_outlives_an_interrupt_in_mid_step():
    def interrupt(env):
        if (env.episode, env.t) == (0, 2):
            os.kill(os.getppid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with make_envs(AsyncVectorEnv([partial(Tagged, on_step=interrupt)])) as envs:
            collector = build(envs)
            with pytest.raises(KeyboardInterrupt):
                collector.collect(n_step=100)
            collector.collect(n_step=10)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(check_tagged(collector.buffer)) == 11


def test_the_clock_counts_what_was_stored_for_training():
    envs = make_envs(partial(Tagged, length=4, on_step=lambda env: env.episode == 4 and env.t == 3 and 1 / 0))
    collector = build(envs, policy=Clocked)
    collector.collect(n_step=3, random=True)
    collector.collect(n_episode=2)
    evaluate(collector.policy, envs, 1)
    assert collector.policy.clock == 8
    with pytest.raises(tianshou_like.EnvError):
        collector.collect(n_step=10)
    assert collector.policy.clock == collector.env_steps == 10
