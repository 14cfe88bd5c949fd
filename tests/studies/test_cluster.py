"""What a sweep does about lost workers, with a stand-in for Dask's client."""

import json
import multiprocessing
import pickle
from concurrent.futures import Future
from types import SimpleNamespace

import distributed
import pytest

from tianshou_like.core.digests import source_digest
from tianshou_like.studies import cluster
from tianshou_like.studies.dask_worker import Delivery, run_on_worker
from tianshou_like.studies.jobs import RECORD, Job
from tianshou_like.studies.sweep import run_sweep

FINISHED = {RECORD: b'{"settings": {}, "finished": true, "cpu_seconds": 0.0, "wall_seconds": 0.0}'}


class Client:
    """Fails a task `losses` times as Dask does once four workers were lost, each after `starts` starts."""

    status = "running"

    def __init__(self, losses, starts):
        self.losses = losses
        self.starts = starts
        self.submitted = 0

    def subscribe_topic(self, topic, handler):
        self.publish = handler

    def nthreads(self):
        return {"worker": 1}

    def close(self):
        pass

    def submit(self, function, job, files, *, key, **options):
        self.submitted += 1
        future = Future()
        future.release = lambda: None
        if self.submitted > self.losses:
            future.set_result(Delivery(None, FINISHED))
            return future
        for _ in range(self.starts):
            self.publish((0.0, (key, ("worker", "folder"))))
        future.status = "error"
        future.set_exception(distributed.KilledWorker(key, SimpleNamespace(address="worker"), 3))
        return future


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    def sweep(client, **settings):
        monkeypatch.setattr(distributed, "Client", lambda *_, **__: client)
        monkeypatch.setattr(cluster, "time", SimpleNamespace(sleep=lambda seconds: None))
        job = Job("a2c", "CartPole-v1", 0, {"backend": "torch", **settings}, "a2c")
        return [reason for _, reason in run_sweep([job], tmp_path, scheduler="127.0.0.1:1", progress=False)]

    return sweep


@pytest.mark.parametrize(
    ("losses", "starts", "submitted", "fails"),
    [(5, 0, 6, False), (3, 1, 4, False), (1, 4, 1, True), (9, 2, 2, True), (99, 0, 25, True)],
)
def test_a_job_is_blamed_only_for_the_workers_that_began_it(sweep, losses, starts, submitted, fails):
    client = Client(losses, starts)
    assert sweep(client) == ["each of several workers was lost while running it"] * fails
    assert client.submitted == submitted


def test_a_device_that_only_the_workers_have_is_no_obstacle_but_a_misspelt_one_is(sweep):
    with pytest.raises(ValueError, match="cannot use device 'cdua'"):
        sweep(Client(0, 0), device="cdua")
    assert sweep(Client(0, 0), device="cuda:63") == []
    assert sweep(Client(0, 0), device="cuda:63", backend="fused", recurrent="gru") == []


def _be_a_worker(folder):
    """Run one job with a stand-in for Dask's worker, and leave its outcome in `folder`."""
    state = SimpleNamespace(tasks={"key": SimpleNamespace(state="executing")})
    worker = SimpleNamespace(state=state, status=SimpleNamespace(name="running"), local_directory=folder)
    worker.address = "worker"
    worker.get_current_task = lambda: "key"
    worker.log_event = lambda topic, event: None
    distributed.get_worker = lambda: worker
    job = Job("a2c", "CartPole-v1", 0, {"total_steps": 16, "eval_every": None, "workers": 1}, "a2c")
    outcome = run_on_worker(pickle.dumps(job), {}, digest=source_digest(), keep_checkpoint=False, topic="t")
    (folder / "outcome").write_bytes(pickle.dumps(outcome))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="the stand-in is forked")
def test_a_worker_that_is_a_daemon_as_under_dasks_nanny_runs_a_job_with_env_workers(tmp_path):
    process = multiprocessing.get_context("fork").Process(target=_be_a_worker, args=(tmp_path,), daemon=True)
    process.start()
    process.join()
    outcome = pickle.loads((tmp_path / "outcome").read_bytes())
    error, files = outcome.error, outcome.files
    assert (error, json.loads(files[RECORD])["finished"], "checkpoint.h5" in files) == (None, True, False)
