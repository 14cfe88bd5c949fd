"""Signals, a full disk, dead workers and parents, two writers, and divergence, in real processes."""

import errno
import fcntl
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import tianshou_like as tl
from tests.toy_envs import Counter
from tests.training.helpers import (
    ALGORITHMS,
    assert_same_run,
    at_step,
    checkpoint_step,
    compose,
    contents,
    finish,
    in_child,
    signal_at,
    start,
    steps_in,
    train,
    wait_for,
)

pytestmark = pytest.mark.filterwarnings("error:the running episodes were cut")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """What `train("sac")` leaves when nothing goes wrong."""
    return train("sac", tmp_path_factory.mktemp("whole")).run_dir


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def pause_at(step, run):
    """A callback that writes its workers' ids to the file `paused`, and waits until that is deleted."""

    def pause(trainer):
        pids = [str(worker.pid) for worker in multiprocessing.active_children()]
        run.with_name("pids").write_text(" ".join(pids))
        paused = run.with_name("pids").rename(run.with_name("paused"))
        wait_for(lambda: not paused.exists())

    return at_step(step, pause)


def start_paused(run, step, **settings):
    """A process that trains and has paused at `step`, and the ids of its workers."""
    process = start(lambda: train("sac", run, callbacks=[pause_at(step, run)], **settings))
    wait_for(run.with_name("paused").exists)
    return process, [int(pid) for pid in run.with_name("paused").read_text().split()]


def is_gone(pid):
    try:
        os.kill(pid, 0)
        return sys.platform == "linux" and Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (ProcessLookupError, FileNotFoundError):
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_signal_to_the_process_and_its_group_saves_the_run(number, workers, whole, run):
    process, pids = start_paused(run, 152, workers=workers)
    os.killpg(process.pid, number)
    run.with_name("paused").unlink()
    assert finish(process) == 128 + number
    assert (checkpoint_step(run), tl.load_policy(run).env_steps) == (152, 152)
    assert [is_gone(pid) for pid in pids] == [True] * workers
    tl.resume(run)
    assert_same_run(run, whole)


@pytest.mark.parametrize("step", [0, 400])
def test_a_signal_at_the_first_or_last_boundary(step, whole, run):
    assert in_child(lambda: train("sac", run, callbacks=[signal_at(step, signal.SIGTERM)])) == 143
    tl.resume(run)
    assert_same_run(run, whole)


@pytest.mark.parametrize(("pause", "saved"), [(0, 152), (1.1, 100)])
def test_only_a_later_second_interrupt_skips_the_checkpoint(pause, saved, run):
    def interrupt_twice(trainer):
        signal.raise_signal(signal.SIGINT)
        time.sleep(pause)
        signal.raise_signal(signal.SIGINT)

    assert in_child(lambda: train("sac", run, callbacks=[at_step(152, interrupt_twice)])) == 130
    assert checkpoint_step(run) == saved


def test_the_callers_handler_runs_after_the_checkpoint(run):
    def script():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(checkpoint_step(run)))
        train("sac", run, callbacks=[signal_at(52, signal.SIGTERM)])

    assert in_child(script) == 52


def test_a_run_outside_the_main_thread(whole, run):
    thread = threading.Thread(target=train, args=("sac", run))
    thread.start()
    thread.join()
    assert_same_run(run, whole)


@pytest.mark.parametrize(("room", "name"), [(20_000, "checkpoint.h5"), (100, "progress.csv")])
def test_a_full_disk_keeps_the_last_checkpoint(room, name, whole, run):
    def script():
        fill = at_step(204, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
        with pytest.raises(OSError, match=f"File too large.*{name}") as caught:
            train("sac", run, callbacks=[fill], eval_every=None)
        assert caught.value.errno == errno.EFBIG

    assert in_child(script) == 0
    assert (checkpoint_step(run), list(run.glob(".*.tmp"))) == (200, [])
    assert tl.resume(run).policy.predict([0, 1, 0]) == tl.load_policy(whole).predict([0, 1, 0])
    assert steps_in(run / "progress.csv") == steps_in(whole / "progress.csv")


def kill_a_worker(trainer):
    os.kill(trainer.collector.envs._workers[0].process.pid, signal.SIGKILL)


def test_a_killed_worker_ends_the_run_which_then_resumes(whole, run):
    with pytest.raises(tl.EnvError, match=r"worker of env 0.* died.* exit code -9"):
        train("sac", run, workers=2, callbacks=[at_step(250, kill_a_worker)])
    tl.resume(run)
    assert_same_run(run, whole)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_restarted_worker_lets_the_run_finish(algorithm, run):
    with pytest.warns(UserWarning, match="exit code -9"):
        result = train(algorithm, run, workers=2, max_restarts=1, callbacks=[at_step(250, kill_a_worker)])
    assert (result.env_steps, tl.resume(run, total_steps=440).env_steps) == (400, 440)


def test_a_killed_parent_leaves_no_worker_and_no_lock(whole, run):
    process, pids = start_paused(run, 250, workers=2)
    process.kill()
    assert (finish(process), len(pids)) == (-signal.SIGKILL, 2)
    tl.resume(run)
    assert_same_run(run, whole)
    wait_for(lambda: all(map(is_gone, pids)))


def test_a_second_writer_is_refused_and_changes_nothing(whole, run):
    process, _ = start_paused(run, 250)
    before = contents(run)
    with pytest.raises(tl.UsageError, match="being written by another run"):
        tl.resume(run)
    with pytest.raises(tl.UsageError, match=r"already holds a run.*tianshou-like resume"):
        train("sac", run)
    assert contents(run) == before
    run.with_name("paused").unlink()
    assert finish(process) == 0
    assert_same_run(run, whole)


def test_the_lock_survives_a_backup_and_no_child_keeps_it(run):
    def intrude():
        with pytest.raises(tl.UsageError, match="being written by another run"):
            tl.resume(run)

    def meddle(trainer):
        shutil.copytree(run, run.with_name("backup"))
        intrude()
        assert in_child(intrude) == 0
        lingering.append(start(lambda: (run.with_name("up").touch(), time.sleep(60))))
        wait_for(run.with_name("up").exists)

    lingering = []
    train("sac", run, callbacks=[at_step(250, meddle)])
    try:
        assert tl.resume(run, total_steps=404).env_steps == 404
    finally:
        lingering[0].kill()
        lingering[0].join()


def test_a_trainer_does_not_overwrite_what_another_has_written(run):
    first, second = (compose("CartPole-v1", run_dir=run) for _ in range(2))
    first.run(20)
    with pytest.raises(tl.UsageError, match="already holds a run"):
        second.run(20)
    third = compose("CartPole-v1", run_dir=run, resume=True)
    with pytest.raises(tl.UsageError, match="already at 20"):
        third.run(10)
    third.run(40)
    with pytest.raises(tl.UsageError, match="another run has written"):
        first.run(60)
    assert checkpoint_step(run) == 40


def test_a_file_system_without_locks_gets_a_warning(run, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(UserWarning, match="without locks"):
        assert train("ppo", run, total_steps=20).env_steps == 20


class Poisoned(Counter):
    def __init__(self, field):
        super().__init__()
        self.field = field

    def step(self, action):
        obs, rew, *rest = super().step(action)
        bad = self.t == 157
        return (
            obs * (np.inf if bad and self.field == "obs" else 1),
            np.nan if bad and self.field == "rew" else rew,
            *rest,
        )


@pytest.mark.parametrize(("field", "kind"), [("rew", "reward"), ("obs", "observation")])
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_an_env_that_diverges_is_named(algorithm, field, kind, run):
    settings = {"num_envs": 2, "max_episode_steps": None, "eval_every": None}
    with pytest.raises(tl.DivergenceError, match=f"env 1 .* {kind} .* at step 157"):
        train(algorithm, run, [Counter, partial(Poisoned, field)], **settings)
    assert checkpoint_step(run) == 300


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_loss_that_diverges_is_named_and_the_checkpoint_is_good(algorithm, backend, run):
    def poison(trainer):
        name = next(name for name in ("q_net", "critic1", "critic") if hasattr(trainer.policy, name))
        with torch.no_grad():
            getattr(trainer.policy, name).layers[-1].bias.fill_(np.nan)

    with pytest.raises(tl.DivergenceError, match=r"the (Q|critic|actor-critic) loss is nan"):
        train(algorithm, run, backend=backend, total_steps=160, callbacks=[at_step(120, poison)])
    assert checkpoint_step(run) == 100
    assert tl.resume(run).env_steps == 160


def test_a_gradient_that_diverges_is_named(run):
    class Root(torch.nn.Linear):
        def forward(self, obs):
            return (0 * super().forward(obs)).sqrt()  # 0, with an infinite slope

    with pytest.raises(tl.DivergenceError, match="the Q gradient is not finite"):
        train("dqn", run, q_net=Root(4, 2), checkpoint_every=20)
    assert checkpoint_step(run) == 40


@pytest.mark.parametrize("step", [200, 400])
def test_weights_that_are_not_finite_are_never_saved(step, run):
    poison = at_step(step, lambda trainer: trainer.policy.critic.layers[0].bias.data.fill_(np.inf))
    with pytest.raises(tl.DivergenceError, match=f"critic.layers.0.bias is not finite at env step {step}"):
        train("ppo", run, callbacks=[poison])
    assert checkpoint_step(run) == step - 100
    for name in ("policy.h5", "best_policy.h5"):
        assert all(parameter.isfinite().all() for parameter in tl.load_policy(run / name).parameters())
