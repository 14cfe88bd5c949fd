"""The loggers for Weights & Biases and MLflow, against the real clients, offline and without telemetry."""

import json
import sys

import pytest

import tianshou_like as tl
from tests.training.helpers import at_step, rows, train
from tests.training.test_logging import Game

pytestmark = pytest.mark.filterwarnings("ignore:this run goes on without")
SETTINGS = {"env": Game, "env_kwargs": {"length": 3}, "log_info": ["cost:sum"], "replay": True}
SETTINGS |= {"eval_every": 100, "log_every": 100}


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    switches = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    switches |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    switches |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in switches.items():
        monkeypatch.setenv(name, value)


def wandb_records(path):
    """The records in the file of an offline run, which is laid out as a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, block, position, pending = path.read_bytes(), 32768, 7, b""
    while position + 7 <= len(data):
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending += data[position + 7 : position + 7 + size]
        position += 7 + size
        if -position % block < 7:
            position += -position % block
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_weights_and_biases_gets_the_settings_and_every_row_under_one_id(tmp_path, request):
    import wandb

    request.addfinalizer(wandb.teardown)
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "disable_git": True, "console": "off"}
    options = {"project": "toys", "config": {"note": "mine"}, "settings": quiet}
    run = tmp_path / "run"
    train(
        "dqn",
        run,
        total_steps=100,
        loggers=[{"path": "tianshou_like:WandbLogger", "kwargs": options}],
        **SETTINGS,
    )
    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    records = [list(wandb_records(path)) for path in files]
    (run / "wandb").rename(run / "first")
    tl.resume(run, total_steps=200)
    records += [list(wandb_records(path)) for path in run.glob("wandb/offline-run-*/*.wandb")]

    first, second = (next(record.run for record in part if record.HasField("run")) for part in records)
    assert (first.project, first.run_id) == ("toys", second.run_id)
    config = values(first.config.update)
    assert (config["algorithm"], config["batch_size"], config["note"]) == ("dqn", 8, "mine")
    history = [
        values(record.history.item) for part in records for record in part if record.HasField("history")
    ]
    assert [(row["env_step"], row["train/loss"]) for row in history if "train/loss" in row] == [
        (int(row["env_step"]), float(row["loss"])) for row in rows(run / "progress.csv")
    ]
    assert [row["eval/info/cost:sum"] for row in history if "eval/return_mean" in row] == [6, 6]


def test_mlflow_gets_the_settings_every_row_and_the_changes_of_a_resume(tmp_path):
    from mlflow import MlflowClient

    run, uri = tmp_path / "run", (tmp_path / "mlruns").as_uri()
    logger = tl.MLflowLogger(experiment="toys", tracking_uri=uri, run_name="first")
    with pytest.raises(ZeroDivisionError):
        train("dqn", run, loggers=[logger], callbacks=[at_step(120, lambda _: 1 / 0)], **SETTINGS)
    client = MlflowClient(uri)
    assert client.get_run(logger.run_id).info.status == "FAILED"
    tl.resume(
        run, total_steps=200, batch_size=4, loggers=[tl.MLflowLogger(experiment="toys", tracking_uri=uri)]
    )

    [tracked] = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    params = tracked.data.params
    assert (tracked.info.status, tracked.info.run_name) == ("FINISHED", "first")
    assert (params["algorithm"], params["batch_size"], params["batch_size from step 100"]) == (
        "dqn",
        "8",
        "4",
    )
    assert [(m.step, m.value) for m in client.get_metric_history(logger.run_id, "train/loss")] == [
        (int(row["env_step"]), float(row["loss"])) for row in rows(run / "progress.csv")
    ]
    assert tracked.data.metrics["eval/info/cost_sum"] == 6

    train("dqn", total_steps=4, loggers=[logger])  # another run, in the same experiment
    assert len(client.search_runs([tracked.info.experiment_id])) == 2


@pytest.mark.parametrize(("name", "extra"), [("WandbLogger", "wandb"), ("MLflowLogger", "mlflow")])
def test_without_the_extra_it_says_what_to_install(name, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(tl.UsageError, match=rf"pip install '.\[{extra}\]'"):
        train("dqn", tmp_path / "run", loggers=[f"tianshou_like:{name}"])
    assert not (tmp_path / "run").exists()


def test_mlflow_goes_on_in_its_relative_store_from_another_folder_and_takes_any_name(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    def odd(trainer):
        for value, name in enumerate(("a//b", "a/../b", "x" * 300 + "1", "x" * 300 + "2")):
            trainer.record(name, value)

    run, logger = (
        tmp_path / "run",
        {"path": "tianshou_like:MLflowLogger", "kwargs": {"tracking_uri": "store"}},
    )
    train("dqn", run, total_steps=100, loggers=[logger], callbacks=[odd], **SETTINGS)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    tl.resume(run, total_steps=200)
    client, run_id = MlflowClient(str(tmp_path / "store")), (run / "mlflow_id.txt").read_text().strip()
    assert [metric.step for metric in client.get_metric_history(run_id, "eval/return_mean")] == [100, 200]
    metrics = client.get_run(run_id).data.metrics
    assert sorted(value for name, value in metrics.items() if name.startswith("train_")) == [0, 1, 2, 3]
    assert not list((tmp_path / "elsewhere").iterdir())


def test_wandb_gets_no_secret_from_the_command_line(tmp_path, monkeypatch):
    words = ["train", "--env-kwargs", '{"api_key": "hunter2", "g": "visible"}', "--token", "hunter2"]
    monkeypatch.setattr(sys, "argv", words)
    train("dqn", tmp_path / "run", total_steps=8, loggers=[tl.WandbLogger()])
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert (b"visible" in path.read_bytes(), b"hunter2" in path.read_bytes()) == (True, False)
    assert sys.argv is words
