"""What a sweep runs on a Dask worker. The scheduler imports this module too, so it imports no torch."""

import json
import multiprocessing
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from tianshou_like.core.digests import source_digest
from tianshou_like.studies.launcher import LOG, Child, run_pickled_job
from tianshou_like.training.trust import sign

PIECE = 2**24
"""The most bytes of a file that are sent at once. A whole checkpoint may not fit a worker's memory."""

Files: TypeAlias = dict[str, bytes | None]
"""The files of a run by their relative paths. One that is larger than `PIECE` is None, and goes in pieces."""


@dataclass(frozen=True)
class Delivery:
    """How a run on a worker ended.

    Args:
        error: Why it failed, or None.
        files: What its directory holds.
        worker: The worker's address.
        folder: Its directory there, which stays until its large files have been fetched.
    """

    error: str | None
    files: Files
    worker: str = ""
    folder: str = ""


def run_on_worker(
    job: bytes, files: Files, *, digest: str, keep_checkpoint: bool, topic: str, trust: bool = False
) -> Delivery:
    """Bring a run to its end in a scratch folder.

    Args:
        job: The pickled Job.
        files: What the run's directory holds so far.
        digest: The `source_digest` of the submitting machine.
        keep_checkpoint: Whether a finished run's checkpoint is sent back.
        topic: Where the task's key is published: with its worker and folder first, and then with its steps.
        trust: Whether the submitting user made or trusted the settings among `files`.
    """
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()
    if digest != source_digest():
        error = f"the worker {worker.address} has other tianshou_like code; install the same everywhere"
        return Delivery(error, {})

    def is_wanted(steps: int) -> bool:
        worker.log_event(topic, (key, steps))
        # Dask cannot stop a task that has begun. It marks it when the sweep has ended or was killed.
        return worker.state.tasks[key].state != "cancelled" and not worker.status.name.startswith("clos")

    # Dask starts its workers as daemons, which multiprocessing allows no children.
    multiprocessing.current_process().daemon = False
    run_dir, left = Path(tempfile.mkdtemp(dir=worker.local_directory)), Files()
    try:
        for name, data in files.items():
            if data is not None:
                write_piece(run_dir / name, data, is_last=True)
        if trust:
            sign(json.loads((run_dir / "settings.json").read_bytes()))
        worker.log_event(topic, (key, (worker.address, str(run_dir))))
        while not all((run_dir / name).exists() for name in files) and is_wanted(0):
            time.sleep(0.2)  # the sweep is sending the large ones
        # A worker has threads, so it is not safe to fork.
        with Child(
            partial(run_pickled_job, job, run_dir, keep_checkpoint), run_dir / LOG, fresh=True
        ) as child:
            child.wait_while(lambda: is_wanted(child.steps))
        if child.exit_code is None or (child.failure and child.failure.temporary):
            # As at a batch system's time limit, where the worker is about to end too. Dask tries again.
            reason = child.failure.reason if child.failure else "it was closing"
            raise InterruptedError(f"it was stopped on the worker {worker.address}: {reason}")
        left = read_files(run_dir)
        return Delivery(child.failure.reason if child.failure else None, left, worker.address, str(run_dir))
    finally:
        if None not in left.values():
            shutil.rmtree(run_dir)


def read_files(folder: Path) -> Files:
    """The files in and below `folder`, except links and hidden ones."""
    files = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and not (is_hidden or path.is_symlink()):
            files[name.as_posix()] = path.read_bytes() if path.stat().st_size <= PIECE else None
    return files


def read_piece(path: Path | str, start: int) -> bytes:
    """The piece of a file that begins at the byte `start`."""
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(PIECE)


def write_piece(path: Path | str, data: bytes, is_last: bool) -> None:
    """Add a piece to a file, which appears under its name with the last one."""
    begun = Path(f"{path}.begun")
    begun.parent.mkdir(parents=True, exist_ok=True)
    with begun.open("ab") as file:
        file.write(data)
    if is_last:
        begun.replace(path)
