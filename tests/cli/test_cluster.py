"""`sweep --scheduler`, against a real scheduler and real workers."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import psutil
import pytest

import tianshou_like as tl
from tests.cli.cluster import cluster
from tests.cli.test_sweep import MOODY, finished, is_running, logs, until, write_sweep
from tianshou_like.cli import main
from tianshou_like.studies.cluster import store
from tianshou_like.studies.dask_worker import read_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "there").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(sys, "path", list(sys.path))


def sweep(address, *flags):
    return main(["sweep", "s.toml", "--scheduler", address, *flags])


def dawdlers(there, count):
    """The process ids of `count` runs, once they are past step 100."""
    until(lambda: len(list(there.glob("*.pid"))) == count)
    return [int(path.stem) for path in there.glob("*.pid")]


def test_a_sweep_gives_the_local_logs_and_weights_though_a_worker_is_killed_midway(tmp_path):
    there = tmp_path / "there"
    write_sweep('env_kwargs = {mood = "dawdle"}', **MOODY, algorithms=["ppo", "a2c"], tensorboard=True)
    assert main(["sweep", "s.toml", "--out", "local"]) == 0

    def kill_a_worker():
        try:
            pid = dawdlers(there, 2)[0]
            [worker] = [process for process in processes if process.pid == psutil.Process(pid).ppid()]
            worker.kill()
            until(lambda: not is_running(pid))
        finally:
            (there / "dawdle").unlink()

    (there / "dawdle").touch()
    with cluster(there) as (address, processes), ThreadPoolExecutor() as thread:
        killing = thread.submit(kill_a_worker)
        assert sweep(address, "--delete-checkpoints") == 0
        killing.result()
    assert logs() == logs("local")
    assert len(set(logs())) == 2
    for run in Path("runs/s").glob("*/*/seed0"):
        policies = tl.load_policy(run), tl.load_policy(Path("local", run.relative_to("runs/s")))
        assert all(a.equal(b) for a, b in zip(*(policy.parameters() for policy in policies), strict=True))
        assert not (run / "checkpoint.h5").exists()
        assert len(list(run.glob("*tfevents*"))) == 1
    assert main(["sweep", "s.toml", "--out", "runs/s", "--dry-run"]) == 0
    assert finished() == [True, True]


@pytest.mark.long
def test_a_failed_run_comes_back_and_resumes_and_a_stopped_sweep_stops_its_runs(
    tmp_path, capsys, monkeypatch
):
    there = tmp_path / "there"
    write_sweep('env_kwargs = {mood = "raise"}', **MOODY, checkpoint_every=60)
    assert main(["sweep", "s.toml", "--out", "local"]) == 0
    with cluster(there, 1) as (address, processes), ThreadPoolExecutor() as thread:
        (there / "raise").touch()
        assert sweep(address) == 1
        assert "the pole fell off" in capsys.readouterr().out
        [run] = Path("runs/s").glob("*/*/seed0")
        assert "Traceback" in (run / "output.log").read_text()
        (there / "raise").unlink()
        before = json.loads((run / "job.json").read_text())["cpu_seconds"]
        with monkeypatch.context() as patch:
            patch.setattr("tianshou_like.studies.cluster.source_digest", lambda: "another")
            assert sweep(address) == 1
            assert "has other tianshou_like code" in capsys.readouterr().out
        assert sweep(address) == 0
        assert logs() == logs("local")
        assert "Traceback" in (run / "output.log").read_text()  # so it went there and back
        assert json.loads((run / "job.json").read_text())["cpu_seconds"] > before

        write_sweep('env_kwargs = {mood = "dawdle"}', **MOODY, total_steps=10**6)
        (there / "dawdle").touch()
        thread.submit(lambda: (dawdlers(there, 1), os.kill(os.getpid(), signal.SIGINT)))
        assert sweep(address, "--out", "stopped") == 130
        until(lambda: not is_running(dawdlers(there, 1)[0]))

        processes[1].kill()
        until(lambda: "Lost all workers" in (there / "dask.log").read_text())
        monkeypatch.setattr("tianshou_like.studies.sweep._Display.show", lambda *_, **__: processes[0].kill())
        assert sweep(address, "--out", "stopped") == 1
        errors = capsys.readouterr().err
        assert "has no worker yet" in errors
        assert "lost the scheduler" in errors


@pytest.mark.long
def test_a_large_checkpoint_goes_both_ways_without_filling_a_workers_memory(tmp_path):
    there = tmp_path / "there"
    callbacks = ["tests.cli.sweep_envs:Ballast"]
    write_sweep('env_kwargs = {mood = "raise"}', **MOODY, checkpoint_every=60, callbacks=callbacks)
    with cluster(there, 1) as (address, processes):
        (there / "raise").touch()
        assert sweep(address) == 1
        (there / "raise").unlink()
        assert sweep(address) == 0
        status = Path(f"/proc/{processes[1].pid}/status").read_text()
        assert not list(there.rglob("checkpoint.h5"))
    [checkpoint] = Path("runs").rglob("checkpoint.h5")
    assert 1000 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < checkpoint.stat().st_size
    assert (there / "starts").read_text().split() == ["0", "60"]


@pytest.mark.long
def test_a_worker_with_other_data_or_code_at_the_same_path_trains_on_neither(tmp_path, monkeypatch):
    monkeypatch.setattr("tianshou_like.studies.cluster._RETRIES", 0)  # each attempt imports torch
    there = tmp_path / "there"
    for folder, seed in ((Path(), 0), (there, 1)):
        with tl.make_envs("CartPole-v1", seed=seed) as envs:
            policy = tl.BCPolicy(envs.observation_space, envs.action_space, seed=0)
            tl.record_dataset(policy, envs, 20, seed=seed).save_hdf5(folder / "data.h5")
        (folder / "on_a_cluster.py").write_text(f"def nothing(trainer):\n    return {seed}")
    config = {"algorithms": ["bc"], "envs": ["CartPole-v1"], "dataset": "data.h5", "total_updates": 2}
    config |= {"eval_episodes": 1, "backend": "torch", "callbacks": ["on_a_cluster:nothing"]}
    sys.path.append(os.getcwd())
    with cluster(there, 1) as (address, _):
        for file, cause in (("data.h5", "its dataset"), ("on_a_cluster.py", "its callbacks")):
            [reason] = tl.sweep(config, scheduler=address, progress=False).failures.values()
            assert f"{cause} is not what it was" in reason
            assert not Path("runs").exists()
            shutil.copy(file, there)
        [run] = tl.sweep(config, scheduler=address, progress=False).runs
    assert tl.resume(run, total_updates=3).updates == 3  # it is the user's own, and needs no trust


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "..", "", ".lock", "events.out.tfevents.1/../x.tianshou_like"]
)
def test_no_name_from_a_worker_leads_out_of_the_run(tmp_path, name):
    for bad in (name, str(tmp_path / "absolute")):
        with pytest.raises(tl.UsageError, match="no file of a run"):
            store({"eval.csv": b"1", bad: b"2"}, tmp_path / "here/run")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["here", "there"]


def test_snapshots_and_what_a_users_logger_wrote_come_back(tmp_path):
    files = {"eval.csv": b"1", "snapshot_000000100.h5": b"2", "tracker/run-1/log.txt": b"3"}
    store(files, tmp_path / "here/run")
    assert read_files(tmp_path / "here/run") == files


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([""], "address must be such as"),
        (["127.0.0.1"], "address must be such as"),
        (["127.0.0.1:99999"], "address must be such as"),
        (["127.0.0.1:1", "--workers", "2"], "start Dask workers instead"),
        (["127.0.0.1:1"], "pip install '.[dask]'"),
    ],
)
def test_a_bad_address_or_a_missing_extra_is_named_before_connecting(capsys, monkeypatch, flags, message):
    write_sweep()
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert sweep(*flags) == 2
    assert message in capsys.readouterr().err


def test_an_absent_scheduler_is_one_line(capsys):
    write_sweep()
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        assert sweep(f"127.0.0.1:{deaf.getsockname()[1]}") == 1
    assert capsys.readouterr().err.startswith("error: no Dask scheduler answers at tcp://127.0.0.1:")
