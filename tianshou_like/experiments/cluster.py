"""Handing a sweep's jobs to a Dask scheduler, and storing what its workers send back."""

import pickle
import re
import secrets
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, require
from tianshou_like.core.files import replacing, write_text
from tianshou_like.experiments.jobs import RECORD, Job, is_finished
from tianshou_like.experiments.processes import LOG, in_one_line
from tianshou_like.experiments.remote import Outcome, read_files, run_on_worker, source_digest
from tianshou_like.training.loggers import EVENT_FILES
from tianshou_like.training.rundir import RunDir

__all__ = ["Cluster", "check_address", "store"]

_RETRIES = 3
_ADDRESS = re.compile(r"((?:tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})")


def check_address(address: Any) -> str:
    """`address` with its protocol. Given less, Dask would start a cluster of its own or guess a host."""
    found = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if found is None or not 0 < int(found[3]) < 2**16:
        raise UsageError(f"the scheduler's address must be such as tcp://127.0.0.1:8786, got {address!r}")
    require("distributed", "dask")
    return f"{found[1] or 'tcp://'}{found[2]}:{found[3]}"


class Cluster:
    """A sweep's connection to a scheduler. Closing it stops the sweep's jobs there.

    Args:
        address: A result of `check_address`.
        folder: The sweep's directory.
        keep_checkpoints: Whether a finished run's checkpoint comes back.
    """

    def __init__(self, address: str, folder: Path, *, keep_checkpoints: bool) -> None:
        from distributed import Client

        self._address, self._folder = address, folder
        self._topic = f"sweep-{secrets.token_hex(8)}"
        self._options = {"digest": source_digest(), "keep_checkpoint": keep_checkpoints, "topic": self._topic}
        self._pending: dict[Any, Job] = {}
        self._steps: dict[str, int] = {}
        # Fetching has threads of its own: if the worker is lost just then, it waits for the job to run again.
        self._fetcher, self._fetches = ThreadPoolExecutor(4), dict[Any, Future[Outcome]]()
        try:
            self._client = Client(address, set_as_default=False)
        except OSError as error:
            raise ConnectionError(f"no Dask scheduler answers at {address}: {in_one_line(error)}") from None
        self._client.subscribe_topic(self._topic, lambda event: self._steps.update([event[1]]))

    @property
    def busy(self) -> bool:
        """Whether any job has yet to end."""
        return bool(self._pending)

    @property
    def steps(self) -> list[int]:
        """The env steps so far of each job that has yet to end."""
        return [self._steps.get(future.key, 0) for future in self._pending]

    def submit(self, jobs: Iterable[Job]) -> None:
        """Queue `jobs` in their order, each with what an earlier attempt left of it."""
        if not self._client.nthreads():
            warnings.warn(
                f"the scheduler at {self._address} has no worker yet; waiting for one", stacklevel=2
            )
        for place, job in enumerate(jobs):
            run, files = RunDir(self._folder / job.folder), {}
            if run.path.exists():
                with run.locked():
                    files = {name: data for name, data in read_files(run.path).items() if name in _names(run)}
            options = self._options | {
                "key": f"{self._topic}-{place}",
                "priority": -place,
                "retries": _RETRIES,
            }
            with warnings.catch_warnings():
                # Dask advises scattering a checkpoint, but scattered data is lost with its worker.
                warnings.filterwarnings("ignore", "Sending large graph")
                self._pending[self._client.submit(run_on_worker, pickle.dumps(job), files, **options)] = job

    def ended(self) -> Iterator[tuple[Job, str | None]]:
        """Wait briefly, and yield each job that has ended, once stored, with why it failed or None."""
        from distributed import KilledWorker

        time.sleep(0.2)
        for future in self._pending:
            if future.done() and future not in self._fetches:
                self._fetches[future] = self._fetcher.submit(future.result)
        for future in [future for future, fetch in self._fetches.items() if fetch.done()]:
            job, run_dir = self._pending[future], self._folder / self._pending[future].folder
            try:
                error, files = self._fetches.pop(future).result()
            except KilledWorker:
                error, files = "each of several workers was lost while running it", {}
            except Exception as failure:
                if future.cancelled() or self._client.status != "running":
                    raise ConnectionError(
                        f"lost the scheduler at {self._address}; run the same command to carry on"
                    ) from None
                error, files = in_one_line(failure), {}
            del self._pending[future]
            future.release()  # or the worker would keep every result until the sweep ends
            try:
                store(files, run_dir)
            except UsageError as refusal:
                error = str(refusal)
            yield job, error or (None if is_finished(run_dir) else "its worker sent back no finished run")

    def close(self) -> None:
        """Disconnect."""
        self._client.close()
        self._fetcher.shutdown(wait=False, cancel_futures=True)


def store(files: Mapping[str, bytes], run_dir: Path) -> None:
    """Write the files that a worker sent, in an order that leaves a run to resume if this is cut short.

    Args:
        files: Their contents by name. If any name is not that of a run's file, nothing is written.
        run_dir: The run's directory on this machine.
    """
    run = RunDir(run_dir)
    events = [
        name for name in files if re.fullmatch(re.escape(EVENT_FILES).replace(r"\*", r"\d{1,30}"), name)
    ]
    order = [*events, *_names(run)]
    for name in files:
        if name not in order:
            raise UsageError(f"its worker sent back {name!r:.80}, which is no file of a run")
    if not files:
        return
    with run.locked():
        if is_finished(run.path):  # by another sweep meanwhile
            return
        if RECORD in files and not (run.path / RECORD).exists():
            write_text(
                run.path / RECORD, files[RECORD].decode().replace('"finished": true', '"finished": false')
            )
        for path in run.path.glob(EVENT_FILES) if events else ():
            path.write_bytes(b"")  # the new one repeats its rows
        for name in filter(files.__contains__, order):
            with replacing(run.path / name) as temporary:
                temporary.write_bytes(files[name])


def _names(run: RunDir) -> list[str]:
    """A run's files. A checkpoint follows its logs, and the record that says "finished" is last."""
    paths = (run.settings, run.progress, run.evaluations, run.best, run.checkpoint, run.last)
    return [LOG, *(path.name for path in paths), RECORD]
