"""Handing a sweep's jobs to a Dask scheduler, and storing what its workers send back."""

import fnmatch
import json
import re
import secrets
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tianshou_like.core.digests import source_digest
from tianshou_like.core.errors import UsageError, require
from tianshou_like.core.files import replacing, write_text
from tianshou_like.core.masking import mask_secrets
from tianshou_like.studies.dask_worker import (
    PIECE,
    Delivery,
    read_files,
    read_piece,
    run_on_worker,
    write_piece,
)
from tianshou_like.studies.jobs import RECORD, is_finished
from tianshou_like.studies.launcher import Failure, in_one_line
from tianshou_like.training.rundir import RunDir
from tianshou_like.training.trackers import EVENT_FILES
from tianshou_like.training.trust import is_signed, sign

_RETRIES = 3
_MOST_SUBMISSIONS = 25  # workers may keep being lost before the job begins
_ADDRESS = re.compile(r"((?:tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})")


def check_address(address: Any) -> str:
    """`address` with its protocol. Given less, Dask would start its own cluster or guess a host."""
    found = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if found is None or not 0 < int(found[3]) < 2**16:
        raise UsageError(f"the scheduler's address must be such as tcp://127.0.0.1:8786, got {address!r}")
    require("distributed", "dask")
    return f"{found[1] or 'tcp://'}{found[2]}:{found[3]}"


@dataclass
class _Task:
    """A job that the cluster has yet to end."""

    job: bytes
    run_dir: Path
    priority: int
    large_files: list[str] = field(default_factory=list)  # to send once a worker has begun it
    future: Any = None
    submissions: int = 0
    fetch: Future[tuple[str | None, dict[str, Any]]] | None = None
    starts: int = 0
    steps: int = 0


class Cluster:
    """A connection to a scheduler, with the methods of `LocalWorkers`. Closing it stops its jobs there.

    Args:
        address: A result of `check_address`.
        keep_checkpoints: Whether a finished run's checkpoint comes back.
    """

    has_room = True  # the scheduler keeps the queue, by which an adaptive cluster grows

    def __init__(self, address: str, keep_checkpoints: bool) -> None:
        from distributed import Client

        self._address = address
        self._topic = f"sweep-{secrets.token_hex(8)}"
        self._options = {"digest": source_digest(), "keep_checkpoint": keep_checkpoints, "topic": self._topic}
        self._tasks: dict[Path, _Task] = {}
        self._by_key: dict[str, _Task] = {}
        # Fetching has threads of its own: if the worker is lost just then, it waits for the job to run again.
        self._fetcher = ThreadPoolExecutor(4)
        try:
            self._client = Client(address, set_as_default=False)
        except OSError as error:
            raise ConnectionError(f"no Dask scheduler answers at {address}: {in_one_line(error)}") from None
        self._client.subscribe_topic(self._topic, self._on_progress)
        if not self._client.nthreads():
            warnings.warn(f"the scheduler at {address} has no worker yet; waiting for one", stacklevel=2)

    @property
    def steps(self) -> dict[Path, int]:
        return {run_dir: task.steps for run_dir, task in self._tasks.items()}

    def start(self, job: bytes, run_dir: Path) -> None:
        self._tasks[run_dir] = _Task(job, run_dir, priority=-len(self._tasks))
        self._submit(run_dir)

    def ended(self) -> Iterator[tuple[Path, Failure | None]]:
        time.sleep(0.2)
        for run_dir, task in list(self._tasks.items()):
            if task.fetch is None and task.future.done():
                task.fetch = self._fetcher.submit(self._fetch, task.future)
            if task.fetch is None or not task.fetch.done():
                continue
            outcome = self._outcome(task)
            task.future.release()  # or the worker would keep every result until the sweep ends
            if outcome is None:
                self._submit(run_dir)
                continue
            del self._tasks[run_dir]
            task.fetch = None
            error, files = outcome
            try:
                store(files, run_dir)
            except UsageError as refusal:
                error = str(refusal)
            if error is None and not is_finished(run_dir):
                error = "its worker sent back no finished run"
            yield run_dir, None if error is None else Failure(error)

    def interrupt(self) -> None:
        self._tasks.clear()  # `close` stops them

    def close(self) -> None:
        self._client.close()
        self._fetcher.shutdown(wait=False, cancel_futures=True)

    def _submit(self, run_dir: Path) -> None:
        """Queue a job with what an earlier attempt left of it."""
        task = self._tasks[run_dir]
        run = RunDir(run_dir)
        files = {}
        if run.path.exists():
            with run.locked():
                files = read_files(run.path)
            for name in fnmatch.filter(files, EVENT_FILES):
                del files[name]
        key = f"{self._topic}-{len(self._by_key)}"
        self._by_key[key] = task
        task.large_files = [name for name, data in files.items() if data is None]
        task.submissions += 1
        task.fetch = None
        options = self._options | {"key": key, "priority": task.priority, "retries": _RETRIES}
        options["trust"] = run.settings.exists() and is_signed(run.read_settings())
        with warnings.catch_warnings():
            # Dask advises scattering the files, but scattered data is lost with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            task.future = self._client.submit(run_on_worker, task.job, files, **options)

    def _on_progress(self, event: tuple[float, tuple[str, Any]]) -> None:
        """Take in what `run_on_worker` publishes."""
        _, (key, news) = event
        task = self._by_key[key]
        if isinstance(news, int):
            task.steps = news
        else:
            task.starts += 1
            self._fetcher.submit(self._send_large_files, task, *news)

    def _send_large_files(self, task: _Task, worker: str, folder: str) -> None:
        try:
            for name in task.large_files:
                size = (task.run_dir / name).stat().st_size
                for start in range(0, size, PIECE):
                    piece = read_piece(task.run_dir / name, start)
                    self._call(worker, write_piece, f"{folder}/{name}", piece, start + PIECE >= size)
        except Exception:
            task.future.cancel()  # or else it would wait for them for ever

    def _fetch(self, future: Any) -> tuple[str | None, dict[str, Any]]:
        """Why a task's run failed, or None; and the contents of all its files."""
        outcome: Delivery = future.result()
        files: dict[str, Any] = dict(outcome.files)
        if large_files := [name for name, data in files.items() if data is None]:
            for name in large_files:
                data = files[name] = bytearray()
                while piece := self._call(outcome.worker, read_piece, f"{outcome.folder}/{name}", len(data)):
                    data += piece
            with suppress(OSError):
                self._call(outcome.worker, shutil.rmtree, outcome.folder)
        return outcome.error, files

    def _call(self, worker: str, function: Any, *arguments: Any) -> Any:
        return self._client.run(function, *arguments, workers=[worker])[worker]

    def _outcome(self, task: _Task) -> tuple[str | None, dict[str, Any]] | None:
        """What came of a task that has been fetched; None if it should be queued again."""
        from distributed import KilledWorker

        assert task.fetch is not None
        try:
            return task.fetch.result()
        except Exception as failure:
            if self._client.status != "running":
                raise ConnectionError(
                    f"lost the scheduler at {self._address}; run the same command to carry on"
                ) from None
            if task.future.status == "error" and not isinstance(failure, KilledWorker):
                return in_one_line(failure), {}
        # Its worker was lost. Dask blames that on every task in its queue, also on those that it never began.
        if task.starts <= _RETRIES and task.submissions < _MOST_SUBMISSIONS:
            return None
        return "each of several workers was lost while running it", {}


def store(files: Mapping[str, bytes], run_dir: Path) -> None:
    """Write the files that a worker sent, in an order that leaves a run to resume if this is cut short.

    Args:
        files: Their contents by their paths within the run. If any leads elsewhere, nothing is written.
        run_dir: The run's directory on this machine.
    """
    run = RunDir(run_dir)
    for name in files:
        is_plain = all(part and not part.startswith(".") for part in re.split(r"[/\\]", name))
        if not (is_plain and (run.path / name).resolve().is_relative_to(run.path.resolve())):
            raise UsageError(f"its worker sent back {name!r:.80}, which is no file of a run")
    if not files:
        return
    # A checkpoint follows the logs and whatever callbacks wrote, and the record that says "finished" is last.
    last = [path.name for path in (run.best, run.checkpoint, run.last)] + [RECORD]
    order = [name for name in files if name not in last] + [name for name in last if name in files]
    with run.locked():
        if is_finished(run.path):  # by another sweep meanwhile
            return
        if run.settings.name in files:
            record = json.loads(files[run.settings.name])
            if mask_secrets(record) != record:
                run.path.chmod(0o700)
            if not run.settings.exists() or is_signed(run.read_settings()):  # it is still the user's own run
                sign(record)
        if RECORD in files and not (run.path / RECORD).exists():
            write_text(
                run.path / RECORD, files[RECORD].decode().replace('"finished": true', '"finished": false')
            )
        if fnmatch.filter(files, EVENT_FILES):
            for path in run.path.glob(EVENT_FILES):
                path.write_bytes(b"")  # the new one repeats its rows
        for name in order:
            with replacing(run.path / name) as temporary:
                temporary.write_bytes(files[name])
