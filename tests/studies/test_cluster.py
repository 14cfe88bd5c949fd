"""What a sweep does about lost workers, with a stand-in for Dask's client."""

from concurrent.futures import Future
from types import SimpleNamespace

import distributed
import pytest

from tianshou_like.studies import cluster
from tianshou_like.studies.jobs import RECORD, Job
from tianshou_like.studies.sweep import run_sweep

FINISHED = {RECORD: b'{"settings": {}, "finished": true, "cpu_seconds": 0.0, "wall_seconds": 0.0}'}


class Client:
    """Fails a task `losses` times as Dask does once four workers were lost, each after `starts` starts."""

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
            future.set_result((None, FINISHED))
            return future
        for _ in range(self.starts):
            self.publish((0.0, (key, None)))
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
