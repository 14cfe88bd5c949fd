"""A job on a Dask worker: a run directory's files go in, and come back out, as bytes.

The scheduler and the workers import this module, so it imports no torch. The run has a process of its own,
as in a local sweep: its signals, threads and generators are its own, and a crash does not take the worker.
"""

import contextlib
import hashlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from tianshou_like.experiments.processes import LOG, cause_of_death, in_one_line

__all__ = ["Outcome", "read_files", "run_on_worker", "source_digest"]

Outcome = tuple[str | None, dict[str, bytes]]
"""Why the run failed, or None; and its files by name."""

_PACKAGE = Path(__file__).resolve().parents[1]


def source_digest() -> str:
    """Tells this copy of the library from any other, which a version number does not."""
    paths = sorted((*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.toml")), key=Path.as_posix)
    # As text, since git on Windows may check the same commit out with other line ends.
    return hashlib.sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()


def read_files(folder: Path) -> dict[str, bytes]:
    """The files in and below `folder` by their relative paths, but for links and hidden ones."""
    files = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and not (is_hidden or path.is_symlink()):
            files[name.as_posix()] = path.read_bytes()
    return files


def run_on_worker(
    job: bytes, files: Mapping[str, bytes], *, digest: str, keep_checkpoint: bool, topic: str
) -> Outcome:
    """Bring a run to its end in a scratch folder.

    Args:
        job: The pickled Job.
        files: What the run's directory holds so far.
        digest: The `source_digest` of the submitting machine.
        keep_checkpoint: Whether a finished run's checkpoint is sent back.
        topic: Where the task's key is published: with None as it begins, and then with its env steps.
    """
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()
    if digest != source_digest():
        return f"the worker {worker.address} has other tianshou_like code; install the same everywhere", {}

    worker.log_event(topic, (key, None))

    def carry_on(steps: int) -> bool:
        worker.log_event(topic, (key, steps))
        # Dask cannot stop a task that has begun. It marks it when the sweep has ended or was killed.
        return worker.state.tasks[key].state != "cancelled" and not worker.status.name.startswith("clos")

    with tempfile.TemporaryDirectory(dir=worker.local_directory) as name:
        scratch = Path(name)
        run_dir = scratch / "run"
        run_dir.mkdir()
        for file, data in files.items():
            (run_dir / file).parent.mkdir(parents=True, exist_ok=True)
            (run_dir / file).write_bytes(data)
        status = _supervise(scratch, pickle.dumps((job, keep_checkpoint)), carry_on)
        if status in (None, -signal.SIGTERM, 128 + signal.SIGTERM):
            # As at a batch system's time limit, where the worker is about to end too. Dask tries again.
            raise InterruptedError(f"it was stopped on the worker {worker.address}")
        assert status is not None
        error = (scratch / "error").read_text("utf-8") if (scratch / "error").exists() else None
        return error or (cause_of_death(status) if status else None), read_files(run_dir)


def _supervise(scratch: Path, order: bytes, carry_on: Callable[[int], bool]) -> int | None:
    """The exit status of a process that carries out `order`, or None if `carry_on` said no first."""
    command = [sys.executable, "-P", "-m", __name__, str(scratch)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, os.getcwd()])}
    with (
        (scratch / "run" / LOG).open("ab") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        ) as process,
    ):
        try:
            assert process.stdin is not None
            process.stdin.write(order)
            process.stdin.flush()
            steps = 0
            while carry_on(steps):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(1.0)
                with contextlib.suppress(OSError, ValueError):  # not written yet, or half written
                    steps = int((scratch / "steps").read_text())
            return None
        finally:
            process.kill()


def _main(scratch: Path) -> None:
    job, keep_checkpoint = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with_worker, args=(os.dup(0),), daemon=True).start()
    try:
        from tianshou_like.experiments.jobs import run_job

        def tell(steps: int) -> None:
            (scratch / "steps").write_text(str(steps))

        run_job(pickle.loads(job), scratch / "run", keep_checkpoint=keep_checkpoint, tell=tell)
    except Exception as error:
        (scratch / "error").write_text(in_one_line(error), "utf-8", "replace")
        traceback.print_exc()


def _die_with_worker(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing more is sent, so this returns when the worker's end closes
    os._exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
