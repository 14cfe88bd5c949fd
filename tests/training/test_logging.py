"""Chosen info keys, a user's loggers, and TensorBoard."""

import functools
import sys

import gymnasium as gym
import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tianshou_like as tl
from tests.collect.fakes import Fake, build
from tests.toy_envs import Counter
from tests.training.helpers import assert_same_run, at_step, compose, in_child, rows, signal_at, train
from tianshou_like.training import Logger

NAMES = ["won", "cost", "cost:sum", "cost:mean", "cost:max"]


class Game(Counter):
    """Step t costs 1, 5, 0, 1, 5, ... Only the last step says whether it won, as episodes of length 3 do."""

    def step(self, action):
        *result, _ = super().step(action)
        info = {"cost": np.float32([0, 1, 5][self.t % 3]), "name": "text"}
        return *result, info | ({"won": self.length == 3} if self.t == self.length else {})


GAMES = [functools.partial(Game, 3), functools.partial(Game, 4)]
POOLS = {
    "local": lambda: tl.make_envs(GAMES),
    "workers": lambda: tl.make_envs(GAMES, workers=2),
    **{
        mode.name: lambda mode=mode: tl.make_envs(gym.vector.SyncVectorEnv(GAMES, autoreset_mode=mode))
        for mode in gym.vector.AutoresetMode
    },
}


class Notebook(Logger):
    def __init__(self):
        self.calls = []

    def start(self, env_step):
        self.calls.append(("start", env_step))

    def log(self, env_step, values):
        self.calls.append((env_step, values))

    def close(self):
        self.calls.append("close")


def scalars(reader):
    """What TensorBoard shows, by tag."""
    reader.Reload()
    tags = reader.Tags()["tensors"]
    return {tag: [(e.step, e.tensor_proto.float_val[0]) for e in reader.Tensors(tag)] for tag in tags}


def tables(run):
    """The CSV logs in the same form."""
    found = {}
    for kind, name in (("train", "progress.csv"), ("eval", "eval.csv")):
        for row in rows(run / name):
            step = int(row.pop("env_step"))
            for key in filter(row.get, row):
                found.setdefault(f"{kind}/{key}", []).append((step, float(np.float32(row[key]))))
    return found


@pytest.mark.parametrize("pool", POOLS)
def test_info_is_summed_up_for_each_episode_in_every_pool(pool):
    expected = {"won": [1, 0], "cost": [0, 1], "cost:sum": [6, 7], "cost:mean": [2, 1.75], "cost:max": [5, 5]}
    with POOLS[pool]() as envs:
        scores = tl.evaluate(Fake(envs), envs, 2, log_info=NAMES)
        assert {name: values.tolist() for name, values in scores.info.items()} == expected
        assert scores.info_means["won"] == 0.5

        collector = build(envs, info_keys=["cost"])
        collector.collect(n_step=2)  # episodes that began before the keys were chosen would total too little
        collector.log_info(NAMES)
        assert collector.collect(n_step=4).info == {}
        assert {
            name: values.tolist() for name, values in collector.collect(n_step=4).info.items()
        } == expected
        assert collector.buffer.transitions().info["cost"].tolist()[:4] == [1, 1, 5, 0]


def test_an_episode_without_the_key_is_left_out_with_a_warning():
    with tl.make_envs([GAMES[0], functools.partial(Counter, 2)]) as envs:
        with pytest.warns(UserWarning, match=r"gave no info\['(won|wno)'\]"):
            scores = tl.evaluate(Fake(envs), envs, 2, log_info=["won", "wno"])
        np.testing.assert_equal(scores.info["won"], [1, np.nan])
        assert scores.info_means == {"won": 1}
        with pytest.raises(tl.UsageError, match=r"env 0.*info\['name'\] must be numbers"):
            tl.evaluate(Fake(envs), envs, 2, log_info=["name"])


def test_logs_evaluations_and_loggers_get_the_means(tmp_path):
    options = {"num_envs": 2, "test_env": GAMES, "eval_every": 24, "log_every": 24, "eval_episodes": 4}
    options["log_info"] = ["won", "cost:sum"]
    result = compose(GAMES, run_dir=tmp_path, **options).run(24)  # 4 episodes of length 3, and 3 of length 4
    assert result.evaluations == (tl.EvalRecord(24, 3.5, 0.5, {"won": 0.5, "cost:sum": 6.5}),)
    header = "env_step,return_mean,return_std,info/won,info/cost:sum"
    assert (tmp_path / "eval.csv").read_text() == f"{header}\n24,3.5,0.5,0.5,6.5\n"
    [row] = rows(tmp_path / "progress.csv")
    assert (float(row["info/won"]), float(row["info/cost:sum"])) == (4 / 7, 45 / 7)

    notebook = Notebook()
    compose(GAMES, loggers=[notebook], **options).run(24)
    start, evaluation, (step, training), end = notebook.calls
    assert (start, step, end) == (("start", 0), 24, "close")
    means = {"return_mean": 3.5, "return_std": 0.5, "info/won": 0.5, "info/cost:sum": 6.5}
    assert evaluation == (24, {f"eval/{name}": value for name, value in means.items()})
    for name in row.keys() - {"env_step", "wall_time", "steps_per_second"}:
        assert training[f"train/{name}"] == float(row[name])


def test_a_logger_learns_where_a_run_resumes_and_is_closed_after_an_error(tmp_path):
    notebook = Notebook()
    with pytest.raises(ZeroDivisionError):
        train("a2c", tmp_path, loggers=[notebook], callbacks=[at_step(180, lambda _: 1 / 0)])
    assert notebook.calls[-1] == "close"
    notebook = Notebook()
    tl.resume(tmp_path, loggers=[notebook], total_steps=200)
    assert [call[0] for call in notebook.calls[:-1]] == ["start", 140, 180, 200, 200]
    assert notebook.calls[0] == ("start", 100)


def test_a_killed_run_resumes_to_the_same_info_and_tensorboard_holds_each_row_once(tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    options = {"env": "tests.training.test_logging:Game", "env_kwargs": {"length": 14}, "replay": True}
    options["log_info"] = NAMES
    train("a2c", whole, **options)
    assert in_child(lambda: train("a2c", run, tensorboard=True, callbacks=[signal_at(180)], **options)) == -9
    watching = EventAccumulator(str(run))
    assert [step for step, _ in scalars(watching)["eval/info/won"]] == [100, 180]

    tl.resume(run)
    assert scalars(watching) == scalars(EventAccumulator(str(run))) == tables(run)
    assert scalars(watching)["eval/info/cost:sum"] == [(step, 30) for step in (100, 180, 280, 360, 400)]
    for events in run.glob("*tfevents*"):
        events.unlink()
    assert_same_run(whole, run)


def test_tensorboard_can_be_switched_on_later_but_the_info_keys_cannot_change(tmp_path):
    options = {"run_dir": tmp_path, "log_every": 10, "step_per_collect": 1, "resume": True}
    compose(GAMES[0], **options, log_info=["won"]).run(30)
    compose(GAMES[0], **options, log_info=["won"], tensorboard=True).run(40)
    assert scalars(EventAccumulator(str(tmp_path)))["train/info/won"] == [(10, 1), (20, 1), (30, 1), (40, 1)]
    with pytest.raises(tl.UsageError, match="log_info"):
        compose(GAMES[0], **options).run(50)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log_info": [1]}, "log_info must be a list of info keys"),
        ({"log_info": ["cost:total"]}, "one of last, sum, mean, max"),
        ({"loggers": Notebook()}, "loggers must be a list"),
        ({"loggers": [Notebook]}, "a logger is an object"),
        ({"loggers": [print]}, "a logger is an object"),
        ({"tensorboard": True, "run_dir": None}, "needs a run_dir"),
        ({"tensorboard": True}, r"pip install '.\[tensorboard\]'"),
    ],
)
def test_bad_logging_settings_are_refused_before_anything_is_written(
    tmp_path, monkeypatch, settings, message
):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(tl.UsageError, match=message):
        compose(GAMES[0], **{"run_dir": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()
