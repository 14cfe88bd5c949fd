"""Where the rows of the logs go besides the CSV files: a user's loggers, TensorBoard, W&B and MLflow."""

import hashlib
import json
import posixpath
import re
import secrets
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np

from tianshou_like.core.errors import UsageError, require
from tianshou_like.core.files import blaming, naming, write_text
from tianshou_like.core.masking import mask_secrets
from tianshou_like.training.logs import ENV_STEPS, UPDATES, read_log, read_text, unit_of_record
from tianshou_like.training.rundir import RunDir

EVENT_FILES = "events.out.tfevents.*.tianshou_like"


@runtime_checkable
class Logger(Protocol):
    """Receives a run's rows as they are made. A subclass need only define `log`.

    In an offline run each `env_step` below is a count of updates. Its settings then hold "clock": "update",
    and each row has that count as "train/update" or "eval/update" too.
    """

    def set_run(self, settings: Mapping[str, Any], run_dir: Path | None) -> None:
        """Called before each `start`.

        Args:
            settings: Every setting of the run in one table, as JSON holds it, with secrets masked.
            run_dir: The run's directory, which exists; or None.
        """
        return None

    def start(self, env_step: int) -> None:
        """Called as a run begins.

        Args:
            env_step: Where the run stands. Rows that an earlier attempt logged beyond it will come again.
        """
        return None

    def log(self, env_step: int, values: Mapping[str, float]) -> None:
        """Take one row.

        Args:
            env_step: The env steps of training so far. A training row and an evaluation may share it.
            values: A row of progress.csv with "train/" before each name, or one of eval.csv with "eval/".
        """

    def close(self) -> None:
        """Called as a run ends, however it ends."""
        return None


def tagged(kind: str, row: Mapping[str, Any]) -> dict[str, float]:
    """A row of a CSV log as a logger receives it."""
    numbers = {name: value for name, value in row.items() if not isinstance(value, str | None)}
    return {f"{kind}/{name}": float(value) for name, value in numbers.items() if name != "env_step"}


class EventFile(Logger):
    """The CSV logs of the run in `folder` as TensorBoard reads them.

    Each start of a run writes the file anew from those logs, so after any crash it holds exactly their rows.
    """

    def __init__(self, folder: RunDir) -> None:
        self._folder = folder
        # Under a later name than any before, which a running TensorBoard reads from its start.
        self._path = folder.path / EVENT_FILES.replace("*", str(time.time_ns()))

    def start(self, env_step: int) -> None:
        for path in self._folder.path.glob(EVENT_FILES):
            path.write_bytes(b"")  # a running TensorBoard would wait for ever on a file that has gone
        with blaming(self._folder.path):
            rows = read_log(self._folder.progress)
            clock = unit_of_record(self._folder.read_settings()).column
            timed = [row for row in rows if isinstance(row["wall_time"], int | float)]
            steps, times = ([0.0, *(row[key] for row in timed)] for key in (clock, "wall_time"))
            origin = time.time() - times[-1]
            # A second START makes TensorBoard drop what it read before.
            events = [
                {"wall_time": origin, "file_version": "brain.Event:2"},
                {"wall_time": origin, "session_log": {"status": "START"}},
            ]
            for kind, table in (("train", rows), ("eval", read_log(self._folder.evaluations))):
                moments = origin + np.interp([row[clock] for row in table], steps, times)
                events += [_event(row[clock], tagged(kind, row), t) for row, t in zip(table, moments)]
        self._append(events)

    def log(self, env_step: int, values: Mapping[str, float]) -> None:
        self._append([_event(env_step, values, time.time())])

    def _append(self, events: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with naming(self._path), self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(**event).SerializeToString())


def _event(env_step: int, values: Mapping[str, float], wall_time: float) -> dict[str, Any]:
    scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
    return {"step": env_step, "wall_time": wall_time, "summary": {"value": scalars}}


class _Tracker(Logger):
    """Keeps the tracker's id for a run in a file of the run directory, so that a resume uses the same id."""

    def __init__(self, id_file: str) -> None:
        self._id_file = id_file
        self._id: str | None = None
        self._settings: Mapping[str, Any] = {}
        self._unit = ENV_STEPS
        self._run_dir: Path | None = None
        self._earlier_error: BaseException | None = None

    def set_run(self, settings: Mapping[str, Any], run_dir: Path | None) -> None:
        self._settings = settings
        self._unit = UPDATES if settings.get("clock") == UPDATES.column else ENV_STEPS
        self._run_dir = run_dir
        self._earlier_error = sys.exception()

    def _known_id(self, env_step: int) -> str | None:
        if self._run_dir is None:
            return self._id if env_step else None
        path = self._run_dir / self._id_file
        return read_text(path).strip() if path.exists() else None

    def _keep_id(self, run_id: str) -> None:
        self._id = run_id
        if self._run_dir is not None:
            write_text(self._run_dir / self._id_file, f"{run_id}\n")

    def _is_failing(self) -> bool:
        """Whether an error or a signal is ending the run, which is only known within `close`."""
        return sys.exception() is not self._earlier_error


class WandbLogger(_Tracker):
    """Sends a run's settings and rows to Weights & Biases, with its clock as the axis of every chart.

    Args:
        **options: Keywords of `wandb.init`, such as `project`, `name`, `group`, `tags` and `mode`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__("wandb_id.txt")
        require("wandb", "wandb")
        self._options = options
        self.run: Any = None
        """The `wandb.Run`, from `start` on."""

    def start(self, env_step: int) -> None:
        import wandb

        run_id = self._known_id(env_step) or secrets.token_hex(8)
        options: dict[str, Any] = {
            "id": run_id,
            "resume": "allow",
            "reinit": "create_new",
            "dir": self._run_dir,
        }
        options |= self._options
        options["config"] = {**self._settings, **self._options.get("config", {})}
        arguments, sys.argv = sys.argv, _masked_arguments(sys.argv)  # W&B sends the command line along
        try:
            self.run = wandb.init(**options)
        finally:
            sys.argv = arguments
        self._keep_id(self.run.id)
        # W&B's own step may never go back, as the env step of a resumed run does.
        self.run.define_metric("*", step_metric=self._unit.column)

    def log(self, env_step: int, values: Mapping[str, float]) -> None:
        self.run.log({self._unit.column: env_step, **values})

    def close(self) -> None:
        self.run.finish(exit_code=int(self._is_failing()))


class MLflowLogger(_Tracker):
    """Sends a run's settings to MLflow as parameters, and its rows as metrics.

    Args:
        experiment: The name of the experiment, which is created if need be.
        tracking_uri: Where MLflow keeps its runs; None for its default, such as `MLFLOW_TRACKING_URI`.
        run_name: The run's name; None for one of MLflow's choosing.
        tags: The run's tags.
    """

    def __init__(
        self,
        *,
        experiment: str = "tianshou_like",
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__("mlflow_id.txt")
        require("mlflow", "mlflow")
        self._experiment = experiment
        self._tracking_uri = tracking_uri
        self._run_name = run_name
        self._tags = dict(tags or {})

    @property
    def run_id(self) -> str | None:
        """MLflow's id for the run, from `start` on."""
        return self._id

    def start(self, env_step: int) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        run_id = self._known_id(env_step)
        self._client = MlflowClient(self._store(is_resumed=run_id is not None))
        run_id = run_id or self._create_run()
        self._keep_id(run_id)
        try:
            self._client.update_run(run_id, status="RUNNING")
        except MlflowException as error:
            raise UsageError(
                f"MLflow cannot go on with its run {run_id}: {error}. Give the tracking_uri that it began "
                f"with, or delete {self._id_file} in the run directory to begin a new one"
            ) from error
        known = self._client.get_run(run_id).data.params
        params = {}
        for name, value in self._settings.items():
            text = value if isinstance(value, str) else json.dumps(value)
            # A parameter can never change, so a new value gets a name of its own.
            key = _mlflow_name(name)
            if known.get(key, text) != text:
                key = _mlflow_name(f"{name} from {self._unit.short} {env_step}")
            if key not in known:
                params[key] = text
        self._client.log_batch(run_id, params=[Param(key, text) for key, text in params.items()])

    def log(self, env_step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_mlflow_name(name), value, now, env_step) for name, value in values.items()]
        self._client.log_batch(str(self._id), metrics=metrics)

    def close(self) -> None:
        self._client.set_terminated(str(self._id), "FAILED" if self._is_failing() else "FINISHED")

    def _store(self, *, is_resumed: bool) -> str:
        """The tracking URI. A store on this machine is noted in the run directory by its absolute path."""
        import mlflow

        note = self._run_dir and self._run_dir / "mlflow_store.txt"
        if is_resumed and note and note.exists():
            scheme, path = _local_store(read_text(note).strip())
            if path and path.exists():
                return f"{scheme}{path}"
        uri = str(self._tracking_uri or mlflow.get_tracking_uri())
        scheme, path = _local_store(uri)
        if path is None:
            return uri
        if note:
            write_text(note, f"{scheme}{path}\n")
        return f"{scheme}{path}"

    def _create_run(self) -> str:
        from mlflow.exceptions import MlflowException

        try:
            experiment_id = self._client.create_experiment(self._experiment)
        except MlflowException:  # it exists, perhaps only since another run of a sweep began
            experiment = self._client.get_experiment_by_name(self._experiment)
            if experiment is None:
                raise
            experiment_id = experiment.experiment_id
        return self._client.create_run(experiment_id, tags=self._tags, run_name=self._run_name).info.run_id


def _masked_arguments(words: list[str]) -> list[str]:
    """A command line with secrets masked, also where a flag such as --api-key names the word after it."""
    flags = (word if word.startswith("--") and "=" not in word else "" for word in ["", *words])
    return [mask_secrets({flag: word})[flag] for flag, word in zip(flags, words)]


def _local_store(uri: str) -> tuple[str, Path | None]:
    """What precedes the path in an MLflow URI, and that path made absolute; None for a server."""
    if uri.startswith("sqlite:///"):
        return "sqlite:///", Path(uri.removeprefix("sqlite:///")).absolute()
    if uri.startswith("file:"):
        return "", Path(url2pathname(urlparse(uri).path)).absolute()
    return "", None if "://" in uri or uri.startswith("databricks") else Path(uri).absolute()


def _mlflow_name(name: str) -> str:
    """`name` as MLflow takes it: a plain relative path of at most 250 characters."""
    allowed = re.sub(r"[^\w ./-]", "_", name)
    if len(allowed) <= 250 and posixpath.normpath(allowed) == allowed:
        return allowed
    return f"{re.sub(r'[./]', '_', allowed)[:240]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
