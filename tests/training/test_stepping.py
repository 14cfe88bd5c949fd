"""Driving a run with start, step and finish, alone or by turns with another."""

import signal
from functools import partial

import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.training.helpers import (
    assert_same_run,
    at_step,
    checkpoint_step,
    compose,
    rewrite_state,
    signal_at,
    weights,
)
from tests.training.test_logging import Notebook
from tianshou_like.training.rundir import RunDir


def build(run_dir, seed=0, *, dropout=0.5, backend="torch", **settings):
    policy = {"seed": seed, "backend": backend, "activation": partial(Dropping, dropout)}
    settings |= {"eval_every": 40, "eval_episodes": 2, "log_every": 24, "checkpoint_every": 20}
    return compose("CartPole-v1", test_env="CartPole-v1", policy=policy, run_dir=run_dir, **settings)


class Dropping(nn.Sequential):
    def __init__(self, share):
        super().__init__(nn.ReLU(), nn.Dropout(share))


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return handlers, torch.get_num_threads(), torch.get_rng_state().tolist()


def assert_unlocked(run_dir):
    with RunDir(run_dir).locked():  # which raises if another writer holds the lock
        pass


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return build(tmp_path_factory.mktemp("whole")).run(100)


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_runs_that_take_turns_are_bit_identical_to_separate_ones(backend, tmp_path):
    budgets = {0: 100, 1: 60}
    alone = [build(tmp_path / f"alone{seed}", seed, backend=backend).run(n) for seed, n in budgets.items()]
    first, second = (build(tmp_path / f"turns{seed}", seed, backend=backend) for seed in budgets)
    with first.start(100), second.start(60):
        while first.step() | second.step():
            torch.rand(3)  # the caller's draws reach neither run
        results = first.finish(), second.finish()
    for ours, theirs in zip(results, alone):
        assert_same_run(ours.run_dir, theirs.run_dir)
    assert weights(build(None, dropout=0.0, backend=backend).run(100).policy) != weights(alone[0].policy)


def test_between_steps_the_process_is_the_callers(tmp_path):
    before, during = process_state(), []
    threads = before[1] + 1
    trainer = build(tmp_path, threads=threads, callbacks=[lambda _: during.append(torch.get_num_threads())])
    with trainer.start(8):
        assert (trainer.step(), trainer.env_steps, process_state()) == (True, 4, before)
        with pytest.raises(tl.UsageError, match="being written by another run"):
            assert_unlocked(tmp_path)
        assert [trainer.step(), trainer.step(), trainer.finish().env_steps] == [True, False, 8]
    assert (during, process_state()) == ([threads] * 2, before)
    assert_unlocked(tmp_path)


def test_a_setting_assigned_between_steps_takes_effect():
    trainer = build(None)
    with trainer.start(24):
        trainer.step()
        trainer.eval_every = 8
        while trainer.step():
            pass
        assert [record.env_step for record in trainer.finish().evaluations] == [8, 16, 24]


def test_a_run_that_is_left_resumes_exactly(whole, tmp_path):
    trainer = build(tmp_path)
    with trainer.start(100):
        for _ in range(7):
            trainer.step()
    assert checkpoint_step(tmp_path) == 28
    trainer = build(tmp_path, resume=True)
    with trainer.start(100):
        assert trainer.env_steps == 28
        while trainer.step():
            pass
        trainer.finish()
    assert_same_run(tmp_path, whole.run_dir)


def test_an_older_checkpoint_has_torchs_generator_in_the_trainers_part(whole, tmp_path):
    def as_older(state):
        state["trainer"]["torch_rng"] = state["policy"]["state"].pop("torch_rng")

    trainer = build(tmp_path)
    with trainer.start(100):
        trainer.step()
    rewrite_state(tmp_path / "checkpoint.h5", as_older)
    assert weights(build(tmp_path, resume=True).run(100).policy) == weights(whole.policy)


@pytest.mark.filterwarnings("ignore:this run goes on without")
@pytest.mark.parametrize(
    ("callback", "error", "saved_at"),
    [
        (partial(at_step, 52, lambda trainer: 1 / 0), ZeroDivisionError, 40),
        (partial(signal_at, 52, signal.SIGINT), KeyboardInterrupt, 52),
        (partial(signal_at, 52, signal.SIGTERM), SystemExit, 52),
    ],
)
def test_an_error_or_a_signal_in_a_step_releases_everything(callback, error, saved_at, whole, tmp_path):
    before, logger = process_state(), Notebook()
    trainer = build(tmp_path, threads=before[1] + 1, callbacks=[callback()], loggers=[logger])
    trainer.start(100)
    with pytest.raises(error):
        list(iter(trainer.step, False))
    assert (process_state(), logger.calls[-1], checkpoint_step(tmp_path)) == (before, "close", saved_at)
    with pytest.raises(tl.UsageError, match="not running; call start first"):
        trainer.step()
    build(tmp_path, resume=True).run(100)
    assert_same_run(tmp_path, whole.run_dir)


def test_a_start_that_fails_holds_nothing(tmp_path):
    class Failing(tl.Callback):
        def on_start(self, trainer):
            raise OSError("no camera")

    before, logger = process_state(), Notebook()
    with pytest.raises(OSError, match="no camera"):
        build(tmp_path, callbacks=[Failing()], loggers=[logger]).start(100)
    assert (process_state(), logger.calls[-1]) == (before, "close")
    assert_unlocked(tmp_path)


def test_a_second_start_is_refused_and_the_run_goes_on():
    trainer = build(None)
    with trainer.start(8):
        with pytest.raises(tl.UsageError, match="already running"):
            trainer.run(8)
        assert trainer.step()
