"""Worker processes under real faults and real signals."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest

from tests.collect.fakes import Fake, Remembering, assert_same_rows, build, check_tagged
from tests.toy_envs import Counter, Tagged
from tianshou_like.collect import AsyncCollector, Collector, evaluate
from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs import make_envs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests read /proc")
both_collectors = pytest.mark.parametrize("kind", [Collector, AsyncCollector])


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def die(env):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(env):
    time.sleep(600)


def crash(env):
    raise OSError("the simulator crashed")


def once(flag, fault, step=3):
    """A hook that brings `fault` about at `step`, once over all processes."""

    def hook(env):
        if env.t == step and not flag.exists():
            flag.touch()
            fault(env)

    return hook


def uneven(n):
    return [partial(Tagged, i, 4 + i, on_step=lambda env: time.sleep(env.tag / 1000)) for i in range(n)]


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_lambdas_and_local_ids_work_under_every_start_method(start_method):
    gym.register("OnlyHere-v0", lambda: gym.make("CartPole-v1").unwrapped)
    try:
        sources = [lambda: gym.make("CartPole-v1"), "OnlyHere-v0", "CartPole-v1"]
        here = build(make_envs(sources, seed=0))
        envs = make_envs(sources, seed=0, workers=2, start_method=start_method)
    finally:
        del gym.registry["OnlyHere-v0"]
    with envs:
        there = build(envs)
        here.collect(n_step=100)
        there.collect(n_step=100)
    assert_same_rows(here.buffer, there.buffer)
    assert not any(map(alive, envs.pids))


def test_a_factory_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="factory of env 0 cannot be sent to a spawn worker"):
        make_envs(lambda: lock and Counter(), workers=1, start_method="spawn")


@pytest.mark.parametrize("workers", [2, 4])
def test_async_stores_every_step_once_with_its_own_action(workers):
    with make_envs(uneven(4), workers=workers) as envs:
        collector = build(envs, AsyncCollector, Remembering)
        for call in range(1, 7):
            assert collector.collect(n_step=10).n_step == 10
            assert len(collector.buffer) == 10 * call
    rows = check_tagged(collector.buffer)
    assert (rows.chosen == rows.act).all()
    for i in range(4):
        own = rows.obs[rows.env_id == i]
        assert (own[:, 1] * (4 + i) + own[:, 2]).tolist() == list(range(len(own)))


def test_async_leaves_no_step_under_way_for_an_on_policy_learner():
    with make_envs(uneven(4), workers=3) as envs:
        collector = build(envs, AsyncCollector, Remembering, on_policy=True)
        for version, n_step in enumerate([10, 3, 1, 17, 10]):
            collector.policy.version = version
            collector.collect(n_step=n_step)
            assert collector.buffer.transitions().version.tolist() == [version] * n_step
            collector.buffer.clear()


def test_no_async_result_outlives_a_reset():
    with make_envs(uneven(4), workers=4) as envs:
        collector = build(envs, AsyncCollector, Remembering)
        collector.reset()
        collector.collect(n_step=5)
        if not (envs.stepping or envs.stepped):  # the last results came together, and filled the count
            collector.collect(n_step=1)  # steps every idle env and stores one result
        assert envs.stepping or envs.stepped
        collector.reset()
        collector.buffer.clear()
        collector.policy.version = 2
        collector.collect(n_episode=4)
    rows = check_tagged(collector.buffer)
    assert set(rows.version) == {2}
    assert rows.obs[:, 1].min() >= 1


@pytest.mark.parametrize("episode", [0, 1])
def test_an_env_that_blocks_in_reset_holds_up_no_other_worker(episode):
    blocking = partial(Tagged, 0, 1, on_reset=lambda env: env.episode == episode and hang(env))
    with make_envs([blocking, partial(Tagged, 1, 5)], workers=2) as envs:
        collector = build(envs, AsyncCollector)
        collector.collect(n_step=200)
        assert collector.get_state()["env_steps"] == 200
        os.kill(envs.pids[0], signal.SIGKILL)  # spares the test the grace that `close` gives
    assert set(check_tagged(collector.buffer).env_id) == {1}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("phase", ["construction", "reset", "step"])
def test_an_error_brings_env_index_and_traceback(workers, phase):
    def factory():
        return crash(None) if phase == "construction" else Tagged(**{f"on_{phase}": crash})

    message = rf"(?s)env 2 raised OSError in {phase}: the simulator crashed.*Traceback.*in crash"
    with (
        pytest.raises(EnvError, match=message),
        make_envs([Tagged, Tagged, factory], workers=workers) as envs,
    ):
        build(envs).collect(n_step=3)


def test_a_death_in_construction_brings_the_exit_code():
    with pytest.raises(EnvError, match="env 1 died in construction with exit code 7"):
        make_envs([Counter, lambda: os._exit(7)], workers=2)


@both_collectors
@pytest.mark.parametrize(
    ("fault", "message"), [(die, "env 1 died in step with exit code -9"), (hang, "env 1 got stuck in step")]
)
def test_a_dead_or_stuck_worker_is_an_error_and_a_later_collect_starts_afresh(tmp_path, kind, fault, message):
    factories = [partial(Tagged, 0, 9), partial(Tagged, 1, 9, on_step=once(tmp_path / "flag", fault))]
    with make_envs(factories, workers=2, step_timeout=1 if fault is hang else None) as envs:
        collector = build(envs, kind)
        with pytest.raises(EnvError, match=message):
            collector.collect(n_episode=2)
        assert not alive(envs.pids[1])
        assert collector.collect(n_episode=2).lengths.tolist() == [9, 9]
    check_tagged(collector.buffer)


def test_a_worker_killed_between_calls_is_noticed():
    with make_envs(Counter, 4, workers=2) as envs:
        collector = build(envs)
        collector.collect(n_step=4)
        os.kill(envs.pids[1], signal.SIGKILL)
        with pytest.raises(EnvError, match=r"env 2, env 3 died.*-9"):
            collector.collect(n_step=40)


@pytest.mark.parametrize(
    ("kind", "fault"), [(Collector, die), (Collector, hang), (Collector, crash), (AsyncCollector, die)]
)
def test_a_restart_cuts_episodes_and_keeps_the_count_exact(tmp_path, kind, fault):
    factories = [partial(Tagged, i) for i in range(2)]
    factories.append(partial(Tagged, 2, on_step=once(tmp_path / "flag", fault)))
    with make_envs(factories, workers=2, max_restarts=1, step_timeout=1 if fault is hang else None) as envs:
        collector, calls = build(envs, kind, Remembering), []

        def collect_until_restarted():
            calls.append(collector.collect(n_step=7))
            return (collector.buffer.transitions().env_id == 2).sum() > 4

        with pytest.warns(UserWarning, match="restarting the worker of env 2 .*restart 1 of 1"):
            assert eventually(collect_until_restarted)
    rows = check_tagged(collector.buffer)
    assert len(rows) == collector.env_steps == 7 * len(calls)
    assert (rows.count == rows.obs[:, 2]).all()
    assert [episode.env_id[0] for episode in collector.buffer.episodes()] == [0, 1, 2, 2]
    assert collector.n_episode == 0


@both_collectors
def test_a_restart_takes_the_idle_and_unstored_envs_of_its_worker_along(kind):
    with make_envs(uneven(6), workers=2, max_restarts=9) as envs:
        collector = build(envs, kind, Remembering)

        def kill_and_collect():
            for n_step in (1, 2, 4, 5, 7, 8):
                collector.collect(n_step=n_step)
                os.kill(envs.pids[n_step % 2], signal.SIGKILL)
                collector.collect(n_step=n_step)
            return collector.collect(n_episode=6)

        with pytest.warns(UserWarning, match="restarting"):
            last = kill_and_collect()
    rows = check_tagged(collector.buffer)
    assert sorted(last.lengths) == [4, 5, 6, 7, 8, 9]
    assert len(rows) == 54 + last.n_step
    assert (rows.count == rows.obs[:, 2]).all()


def test_restarts_are_bounded_and_take_new_seeds():
    class Doomed(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            return die(self) if self.steps == 2 else super().step(action)

    with make_envs(lambda: Doomed(gym.make("CartPole-v1")), seed=0, workers=1, max_restarts=2) as envs:
        collector = build(envs)
        with pytest.warns(UserWarning, match="restarting"), pytest.raises(EnvError, match="after 2 restarts"):
            collector.collect(n_step=10)
    assert len(np.unique(collector.buffer.transitions().obs, axis=0)) == 3


def test_evaluation_replays_an_episode_lost_to_a_restart(tmp_path):
    factory = partial(Tagged, 0, 5, on_step=once(tmp_path / "flag", die))
    with make_envs(factory, workers=1, max_restarts=1) as envs, pytest.warns(UserWarning, match="restarting"):
        assert evaluate(Fake(envs), envs, 2).lengths.tolist() == [5, 5]


def test_time_between_calls_is_no_time_out():
    with make_envs(partial(Tagged, on_step=lambda _: time.sleep(0.15)), workers=1, step_timeout=0.8) as envs:
        collector = build(envs)
        collector.collect(n_step=1)
        time.sleep(0.9)
        assert collector.collect(n_step=1).n_step == 1


def test_ctrl_c_while_an_env_is_stuck_leaves_a_usable_collector(tmp_path):
    def interrupt_and_hang(env):
        os.kill(os.getppid(), signal.SIGINT)
        hang(env)

    factories = [Tagged, partial(Tagged, 1, on_step=once(tmp_path / "flag", interrupt_and_hang))]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with make_envs(factories, workers=2) as envs:
            collector = build(envs)
            with pytest.raises(KeyboardInterrupt):
                collector.collect(n_step=100)
            collector.collect(n_step=10)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(check_tagged(collector.buffer)) == 14


def test_close_ends_a_stuck_worker_and_lets_the_others_close_their_envs(tmp_path):
    class Closing(Tagged):
        def close(self):
            (tmp_path / "closed").touch()

    envs = make_envs([partial(Tagged, on_step=hang), Closing], workers=2)
    envs.reset()
    envs.send([0])
    envs.close()
    envs.close()
    assert not any(map(alive, envs.pids))
    assert (tmp_path / "closed").exists()


def test_a_dropped_pool_leaves_no_process_and_no_shared_memory():
    def shared():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:tianshou_like")

    before, envs = shared(), make_envs(Counter, 2, workers=2)
    pids = envs.pids
    assert shared() == before + 1
    del envs
    assert shared() == before
    assert not any(map(alive, pids))


@contextlib.contextmanager
def parent(code, *args):
    """Run `code` in a process group of its own. Yields the process and the pids that it prints first."""
    header = "import os, signal, sys, time\nfrom tests.toy_envs import *\nfrom tianshou_like.envs import *\n"
    command = [sys.executable, "-c", header + textwrap.dedent(code), *args]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process, [int(pid) for pid in process.stdout.readline().split()]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_workers_die_with_their_parent_even_holding_the_gil(start_method):
    code = """
        def spin(env):
            print("stuck", flush=True)
            sum(range(10**15))
        method = sys.argv[1]
        envs = make_envs([lambda: Tagged(on_step=spin), Tagged], workers=2, start_method=method)
        later = make_envs(Tagged, workers=1, start_method=method)
        envs.reset()
        print(*envs.pids, *later.pids, flush=True)
        envs.send([0])
        envs.wait()
    """
    with parent(code, start_method) as (process, pids):
        assert process.stdout.readline() == "stuck\n"
        assert [alive(pid) for pid in pids] == [True] * 3
        process.kill()
        assert eventually(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_outlast_signals_to_the_group_and_end_at_exit(start_method):
    code = """
        got = set()
        envs = make_envs(Counter, 2, workers=1, start_method=sys.argv[1])
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: got.add(number))
        envs.reset()
        print(*envs.pids, flush=True)
        after = 0
        while after < 100:
            envs.send(envs.ids)
            envs.wait()
            envs.advance(envs.ids)
            after += len(got) == 2
        print("finished")
    """
    with parent(code, start_method) as (process, pids):
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.communicate(timeout=30)[0] == "finished\n"
        assert process.returncode == 0
        assert eventually(lambda: not alive(pids[0]))


def test_workers_need_neither_fork_nor_the_rest_of_posix(tmp_path):
    """Windows, simulated in the parent and in the workers that it spawns."""
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent("""
            import os, select, signal, socket, sys
            import multiprocessing.popen_spawn_posix, multiprocessing.resource_tracker as tracker
            tracker._HAVE_SIGMASK = False
            sys.modules["fcntl"] = None
            del os.fork, os.register_at_fork, os.memfd_create, os.SCHED_BATCH, os.sched_getscheduler
            del select.poll, signal.pthread_sigmask, socket.send_fds, socket.recv_fds
        """)
    )
    code = """
        import pytest
        from tests.collect.fakes import *
        from tianshou_like.envs import make_envs
        with pytest.raises(ValueError, match="no start_method 'fork'"):
            make_envs("CartPole-v1", workers=1, start_method="fork")
        with make_envs("CartPole-v1", 2, seed=0, workers=1, step_timeout=60) as envs:
            there, here = build(envs), build(make_envs("CartPole-v1", 2, seed=0))
            there.log_info(["x"])  # a second board
            there.collect(n_step=10)
            here.collect(n_step=10)
            assert_same_rows(here.buffer, there.buffer)
            print(envs.start_method, envs.get_attr("gravity"))
    """
    root, scratch = Path(__file__).parents[2], tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{root}", "TMPDIR": str(scratch)}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout == "spawn (9.8, 9.8)\n", done.stderr
    assert not list(scratch.iterdir())


def run_script(folder, code):
    (folder / "script.py").write_text(textwrap.dedent(code))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, folder / "script.py"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_a_forked_worker_can_use_torch_after_its_parent_did_on_two_threads(tmp_path):
    code = """
        import torch
        from tests.collect.fakes import build
        from tests.toy_envs import Tagged
        from tianshou_like.envs import make_envs

        def compute(env=None):
            if env is None or env.tag:
                torch.set_num_threads(2)
            return (torch.ones(256, 256) @ torch.ones(256, 256)).exp2().numel()

        compute()
        sources = [lambda tag=tag: Tagged(tag, on_step=compute) for tag in (0, 1)]
        with make_envs(sources, workers=2, step_timeout=30) as envs:
            print(build(envs).collect(n_step=4).n_step, compute(), torch.get_num_threads())
    """
    done = run_script(tmp_path, code)
    assert done.stdout == "4 65536 2\n", done.stderr


def test_so_can_the_workers_of_a_process_that_the_user_forked(tmp_path):
    code = """
        import multiprocessing, torch

        def child():
            from tianshou_like.envs import make_envs

            with make_envs("CartPole-v1", 2, workers=2) as envs:
                print(envs.reset().shape, flush=True)

        torch.set_num_threads(2)
        (torch.ones(256, 256) @ torch.ones(256, 256)).exp2()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        process.kill()
    """
    done = run_script(tmp_path, code)
    assert done.stdout == "(2, 4)\n", done.stderr


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    code = """
        import gymnasium as gym
        from tianshou_like.envs import make_envs

        def main():
            ballast = bytes(10**6)  # more than a pipe holds
            factory = lambda: ballast and gym.make("CartPole-v1")
            with make_envs(factory, workers=1, start_method="spawn") as envs:
                print(envs.reset().shape)

        {}main()
    """
    guard = 'if __name__ == "__main__":'
    assert guard in run_script(tmp_path, code.format("")).stderr.splitlines()[-1]
    assert run_script(tmp_path, code.format(f"{guard} ")).stdout == "(1, 4)\n"


def test_workers_can_read_the_users_hdf5_file_and_do_not_keep_it_locked(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["prices"] = np.arange(5.0)
    with h5py.File(tmp_path / "data.h5") as file:

        def factory():
            env = Counter()
            env.total = lambda: file["prices"][:].sum()
            return env

        envs = make_envs(factory, workers=1)
    with envs:
        assert envs.call("total") == (10,)
        with h5py.File(tmp_path / "data.h5", "a") as file:
            file["more"] = 1


def test_an_env_that_hangs_between_async_calls_is_noticed_in_the_next():
    with make_envs([partial(Tagged, on_step=hang), partial(Tagged, 1)], workers=2, step_timeout=1) as envs:
        collector = build(envs, AsyncCollector)
        while 0 not in envs.stepping:  # the other env may fill a call before this one has been reset
            collector.collect(n_step=1)
        time.sleep(1.1)
        with pytest.raises(EnvError, match="env 0 got stuck"):
            collector.collect(n_step=1)
