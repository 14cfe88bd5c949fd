"""One run of a sweep as plain data, and the function that carries it out on any machine."""

import json
import os
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

from tianshou_like.core.errors import FileFormatError, UsageError, check_count
from tianshou_like.core.files import write_text
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.settings import differences, with_former_values
from tianshou_like.experiments.presets import resolve
from tianshou_like.experiments.runs import rehearse, resume, train
from tianshou_like.experiments.settings import declarations, defaults, policy_class, unit_of
from tianshou_like.studies.identity import (
    ChangedInputError,
    Identity,
    check_unchanged,
    digests_of,
    identity_of,
)
from tianshou_like.studies.text import folder_name
from tianshou_like.training import Trainer
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.logs import Unit, read_json
from tianshou_like.training.rundir import RunDir, as_json
from tianshou_like.training.settings import thread_limit
from tianshou_like.training.trust import check_trust, recipe_code

RECORD = "job.json"
MOST_RUNS = 100_000
"""More than any real sweep has. It keeps a mistyped range from filling the memory."""

_RECORD_TYPES = {"settings": dict, "finished": bool, "cpu_seconds": float, "wall_seconds": float}
_TELL_EVERY = 0.2  # seconds
_RECORD_EVERY = 30.0


@dataclass(frozen=True)
class Job:
    """One run of a sweep.

    Args:
        algorithm: A built-in algorithm's name in lower case, or the import path of a user's.
        env: A Gymnasium id, or "package.module:factory".
        seed: The run's seed.
        settings: Keywords of `train`, as plain data. The preset fills in the rest.
        variant: What a report calls this algorithm with these settings.
        env_label: What a report calls the env, where the sweep varies its arguments.
        suffix: Added to the name of the variant's folder.
        digests: Those of the code and the files that it was planned with. It refuses to run with others.
    """

    algorithm: str
    env: str
    seed: int
    settings: dict[str, Any]
    variant: str
    env_label: str | None = None
    suffix: str = ""
    digests: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def folder(self) -> Path:
        """The run's directory, relative to the sweep's."""
        names = (self.env_label or self.env, self.variant + self.suffix, f"seed{self.seed}")
        return Path(*map(folder_name, names))

    @property
    def title(self) -> str:
        """Such as "ppo lr=0.001 on CartPole-v1"."""
        return f"{self.variant} on {self.env_label or self.env}"

    @property
    def unit(self) -> Unit:
        """What the run's clock counts."""
        return unit_of(self.settings)

    def budget(self) -> int:
        """How long the run is, in its unit."""
        return check_count(self.unit.budget, self.resolved()[self.unit.budget])

    def resolved(self) -> dict[str, Any]:
        """Every setting that decides the run's results, the preset's included."""
        cls = policy_class(self.algorithm)
        resolved = {}
        for name, value in resolve(cls, self.env, self.settings).settings.items():
            try:
                resolved[name] = as_json(value)
            except TypeError:
                # A user's class may have an object as a default. That is code, and no setting of the run.
                if name in self.settings:
                    raise UsageError(
                        f"{name} must be plain data, with a date or a time in quotes; got {value!r:.80}"
                    ) from None
        free = {name for name, one in declarations(cls).items() if one.affects == "running"}
        return {name: value for name, value in resolved.items() if name not in free}

    def identify(self, *, remote: bool = False) -> Identity:
        """Build its run without starting it, and return its identity. If it is `remote`, on the CPU."""
        settings = self.settings
        if remote and _names_a_device(settings.get("device")):
            is_for_graphs = settings["device"] != "cpu" and settings.get("backend") == "fused"
            settings = settings | {"device": "cpu"} | ({"backend": "auto"} if is_for_graphs else {})
        self.resolved()  # which refuses what is not plain data
        with thread_limit(1):
            identity = identity_of(rehearse(self.algorithm, self.env, **settings))
        for name in differences(self.digests, digests_of(identity)):
            raise ChangedInputError(
                f"its {name.removesuffix('_digest')} is not what it was when and where the runs were planned"
            )
        own = declarations(policy_class(self.algorithm))
        return {
            name: value
            for name, value in identity.items()
            if name not in own or own[name].affects != "running"
        }

    def check_unchanged(self, old: Identity, new: Identity, subject: object, advice: str) -> None:
        """As `identity.check_unchanged`, where `old` had the default of any setting that it lacks."""
        cls = policy_class(self.algorithm)
        then = defaults(cls) | with_former_values(cls, {})
        old = {name: then[name] for name in self.settings.keys() & then} | old
        if "cache_size" not in self.settings:  # its default only orders rows, and differs between releases
            old.pop("cache_size", None)
        check_unchanged(old, new, subject, advice)

    def __str__(self) -> str:
        return f"{self.title}, seed {self.seed}"


def run_job(
    job: Job, run_dir: Path, *, keep_checkpoint: bool = True, tell: Callable[[int], object] | None = None
) -> None:
    """Bring a run to its end on one thread, from wherever it stands.

    Args:
        job: The run.
        run_dir: Its directory.
        keep_checkpoint: Whether the checkpoint stays once the run has finished.
        tell: Called with where the run's clock stands, a few times a second.
    """
    run = RunDir(run_dir)
    if not is_finished(run_dir):
        started = run.settings.exists()
        if job.digests:
            job.identify()
        fresh = mask_secrets(
            vars(job) | {"settings": job.resolved(), "cpu_seconds": 0.0, "wall_seconds": 0.0}
        )
        tracker = _JobTracker(run_dir, read_record(run_dir) if started else fresh, tell)
        try:
            with thread_limit(1):
                if started:
                    resume(run_dir, callbacks=[tracker])
                else:
                    tracker.write(finished=False)
                    settings: dict[str, Any] = {"threads": 1, **job.settings, "progress": False}
                    settings["callbacks"] = [*as_list(settings.get("callbacks")), tracker]
                    train(job.algorithm, job.env, seed=job.seed, run_dir=run_dir, **settings)
        except BaseException:
            if tracker.has_run:  # or else the directory may be another process's
                tracker.write(finished=False)
            raise
        tracker.write(finished=True)
    if not keep_checkpoint:
        run.checkpoint.unlink(missing_ok=True)


def check_runs(job: Job, identity: Identity, folder: Path, *, same_code: bool) -> None:
    """Refuse to add `job`, which has `identity`, to runs of its variant in `folder` that have another."""
    advice = "choose another output folder, or delete the old runs"
    for run in map(RunDir, sorted((folder / job.folder.parent).glob("seed*"))):
        if run.holds_run() and not (run.path / RECORD).exists():
            raise UsageError(f"{run.path} holds a run that no sweep made; {advice}")
        if run.holds_run():
            record = run.read_settings()
            old = identity_of(record, same_code=True)
            job.check_unchanged(old, identity, run.path, advice)
            # One that has yet to save anything starts again, as after a bug was mended.
            if not same_code and run.last.exists():
                hint = "; if the edit changes no result, give sweep same_code=True or --same-code"
                job.check_unchanged(identity_of(record), identity, run.path, advice + hint)


def check_trusted(folder: Path, trust: bool) -> None:
    """Refuse a folder with an unfinished run that names code and is not the user's own, unless `trust`."""
    for run in (RunDir(path.parent) for path in folder.rglob(RECORD)):
        if run.settings.exists() and not is_finished(run.path):
            record = run.read_settings()
            check_trust(run.path, record, recipe_code(record), trust)


def is_finished(run_dir: Path) -> bool:
    """Whether `run_job` has brought the run in `run_dir` to its end."""
    return (run_dir / RECORD).exists() and read_record(run_dir)["finished"]


def read_record(run_dir: Path) -> dict[str, Any]:
    """The job in `run_dir` with all its settings, whether it has finished, its time and its machine."""
    record = read_json(run_dir / RECORD)
    for key, kind in _RECORD_TYPES.items():
        if not isinstance(record.get(key), kind):
            raise FileFormatError(f"{run_dir / RECORD} is damaged: {key!r} is missing or of the wrong type")
    return record


def _names_a_device(value: Any) -> bool:
    """Whether `value` is a device's name, whether or not this machine has such a device."""
    try:
        torch.device(value)
    except (RuntimeError, TypeError):
        return False
    return True


class _JobTracker:
    """A trainer's callback that passes on its progress, and adds up the time of all attempts at a run."""

    is_recorded = False  # a resume by hand is complete without it

    def __init__(self, run_dir: Path, record: dict[str, Any], tell: Callable[[int], object] | None) -> None:
        self.has_run = False
        self._path = run_dir / RECORD
        self._record = record | _machine()
        self._tell = tell
        self._cpu_start = sum(os.times()[:4])  # with that of the env workers that have been closed
        self._wall_start = time.monotonic()
        self._told_at = self._wall_start - _TELL_EVERY
        self._written_at = self._wall_start

    def __call__(self, trainer: Trainer) -> None:
        now = time.monotonic()
        if now - self._told_at >= _TELL_EVERY:
            self._told_at = now
            self.has_run = True
            if self._tell:
                self._tell(trainer.run_state.clock)
            if now - self._written_at >= _RECORD_EVERY:  # a killed process cannot write at its end
                self.write(finished=False)

    def write(self, *, finished: bool) -> None:
        self._written_at = time.monotonic()
        news = {
            "finished": finished,
            "cpu_seconds": round(self._record["cpu_seconds"] + sum(os.times()[:4]) - self._cpu_start, 2),
            "wall_seconds": round(self._record["wall_seconds"] + self._written_at - self._wall_start, 2),
        }
        write_text(self._path, json.dumps(self._record | news, indent=2) + "\n")


def _machine() -> dict[str, Any]:
    """The processor and the BLAS kernels here, on which a run's speed and last digits depend."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    blas = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    return {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "blas": sorted({f"{pool['internal_api']} {pool.get('architecture', '')}".strip() for pool in blas}),
    }
