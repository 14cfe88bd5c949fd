"""`check` and `tune`, as a user runs them."""

import csv
import dataclasses
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
import types
from pathlib import Path

import pytest

import tianshou_like as tl
from tianshou_like.cli import main
from tianshou_like.core.errors import UsageError
from tianshou_like.studies.config import read_config
from tianshou_like.studies.jobs import Job
from tianshou_like.studies.tune import TuneResult, tune

optuna = pytest.importorskip("optuna")

LEVER, POLE = "tests.cli.advice_envs:Lever", "tests.cli.advice_envs:pole"
SMALL = {
    "total_steps": 100,
    "num_envs": 1,
    "step_per_collect": 10,
    "eval_episodes": 1,
    "hidden_sizes": [4],
    "backend": "torch",
}
FIXED = ["step_per_collect", "hidden_sizes"]
FLAGS = [f"--{name.replace('_', '-')}={json.dumps(value).strip(chr(34))}" for name, value in SMALL.items()]


@pytest.fixture(autouse=True, scope="module")
def _with_kernels_loaded():
    """Each trial is forked from this process, and would otherwise load them anew."""
    tl.train("a2c", LEVER, progress=False, **SMALL)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def search(env=LEVER, *, prizes=None, **options):
    space = {"env_kwargs": [{"prize": prize} for prize in prizes]} if prizes else None
    usual = {"out": "out", "fixed": FIXED, "workers": 1, "finalists": 1, "check_seeds": 0, "space": space}
    return tune("a2c", env, **(SMALL | usual | options))


def trials(folder="out"):
    return optuna.load_study(study_name="tune", storage=f"sqlite:///{folder}/study.db").trials


def returns(run):
    with open(Path(run, "eval.csv")) as file:
        return [float(row["return_mean"]) for row in csv.DictReader(file)]


def test_check_exits_with_1_only_for_a_finding(capsys):
    assert main(["check", POLE, "--steps", "300"]) == 0
    assert "No findings (300 random steps" in capsys.readouterr().out
    assert main(["check", "tests.cli.advice_envs:Swapped", "--steps", "3e2"]) == 1
    assert capsys.readouterr().out.startswith("swapped-flags: ")
    assert main(["check", LEVER, "--steps", "5", "--env-kwargs", '{"prize": 1e6}']) == 1
    assert "reward-scale" in capsys.readouterr().out
    assert main(["check", "tests.cli.advice_envs:pol"]) == 2
    assert "did you mean 'pole'" in capsys.readouterr().err


def test_the_output_of_tune_trains_the_run_that_was_checked(capsys):
    Path("space.toml").write_text("lr = { low = 0.01, high = 0.1, log = true }\ngamma = [0.5]\n")
    options = ["--trials=2", "--workers=2", "--finalists=1", "--check-seeds=1", "--seed=7"]
    options += ["--fixed", ",".join(FIXED)]
    schedule = "--lr=1e-3:1e-4:100"
    assert main(["tune", "A2C", POLE, *FLAGS, *options, schedule, "--space=space.toml", "--out=out"]) == 0
    printed = capsys.readouterr().out

    config, best = read_config("out/best.toml"), max(trials(), key=lambda trial: trial.value)
    assert (config["gamma"], config["hidden_sizes"], config["total_steps"]) == (0.5, [4], 100)
    assert config["lr"]["start"] == pytest.approx(best.params["lr"], rel=5e-3)
    assert config["lr"]["end"] == pytest.approx(config["lr"]["start"] / 10)
    assert best.value == statistics.fmean(returns(f"out/trials/00{best.number}")[-3:])

    assert main(["train", "--config", "out/best.toml", "--seed=8", "--eval-every=10", "--run-dir=run"]) == 0
    [checked] = Path("out/check").glob(f"*/a2c+trial+{best.number}/seed8")
    assert returns("run") == returns(checked)
    assert f"best settings      mean {statistics.fmean(returns('run')[-3:]):.1f}" in printed


def test_laggards_are_pruned_and_the_best_is_checked_beside_the_start():
    result = search(prizes=[2, 3, 5], trials=10, check_seeds=2)
    assert result.settings["env_kwargs"] == {"prize": 5}
    assert (result.score, result.n_trial, result.seeds) == (5, 10, (1, 2))
    assert (result.returns, result.start_returns) == ((5, 5), (1, 1))

    finished, pruned = [], 0
    for trial in trials():
        prize = trial.user_attrs["settings"]["env_kwargs"]["prize"]
        if len(finished) >= 4 and prize < statistics.median(finished):
            assert (trial.state.name, trial.last_step) == ("PRUNED", 3)
            pruned += 1
        else:
            assert trial.value == prize
            finished.append(prize)
    assert pruned
    assert not list(Path("out").rglob("checkpoint.h5"))


@pytest.mark.long
def test_the_play_off_unseats_a_lucky_trial_on_seeds_of_its_own():
    options = {"prizes": [2, 5], "trials": 8, "prune": False, "workers": 2}
    Path("lucky").touch()
    assert search(**options).settings["env_kwargs"] == {"prize": 2}
    Path("lucky").unlink()
    result = search(**options, finalists=8, check_seeds=1)
    assert read_config(result.config)["env_kwargs"] == {"prize": 5}
    assert (result.score, result.returns) == (25, (5,))
    seeds = {run.name for run in Path("out/play-off").glob("*/*/seed*")}
    assert len(seeds - {"seed0", "seed1"}) == 3


def test_a_search_that_finds_nothing_better_says_so():
    tie = TuneResult({}, Path(), 0, 9.0, 1, (1, 2), returns=(1.0, 3.0), start_returns=(2.0, 2.0))
    assert "did not beat the starting settings" in str(tie)
    assert "did not beat" not in str(dataclasses.replace(tie, returns=(2.0, 3.0)))


def test_failed_trials_end_a_search_only_when_five_are_all_that_it_has():
    Path("broken").touch()
    with pytest.raises(UsageError, match=r"no trial has finished.*the lever broke"):
        search(trials=100)
    Path("broken").unlink()
    assert search(trials=6).trial == 5
    assert [trial.state.name for trial in trials()] == ["FAIL"] * 5 + ["COMPLETE"]


def test_a_trial_that_diverges_counts_as_pruned_so_that_the_sampler_avoids_its_like():
    with pytest.raises(UsageError, match="DivergenceError"):
        search(prizes=[0], trials=1)
    assert trials()[0].state.name == "PRUNED"


def test_no_trial_starts_once_the_time_is_up():
    assert search(minutes=1e-9).n_trial == 1


def search_in_own_group():
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        search(trials=2)
    except KeyboardInterrupt:
        sys.exit(130)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_search_carries_on_with_the_same_trials(number):
    Path("slow").touch()
    process = multiprocessing.get_context("fork").Process(target=search_in_own_group)
    process.start()
    try:
        deadline = time.monotonic() + 60
        while not list(Path().glob("*.pid")):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        with pytest.raises(UsageError, match="being written by another"):
            search(trials=2)
    finally:
        os.killpg(process.pid, number)
        process.join()
    assert process.exitcode == (130 if number == signal.SIGINT else -number)
    assert [trial.state.name for trial in trials()] == ["RUNNING"]
    assert Path("out/trials/000/checkpoint.h5").exists() == (number == signal.SIGINT)

    Path("slow").unlink()
    search(trials=2)
    search(trials=2, out="unbroken")
    outcomes = [(trial.params, trial.value, trial.intermediate_values) for trial in trials()]
    assert outcomes == [(trial.params, 1.0, trial.intermediate_values) for trial in trials("unbroken")]
    assert outcomes[0][0] != outcomes[1][0]


def test_a_study_is_carried_on_only_for_the_same_question():
    folder = "o?t 100%"
    search(trials=1, out=folder)
    with pytest.raises(UsageError, match="total_steps=100, which is now 200"):
        search(trials=2, out=folder, total_steps=200)
    with pytest.raises(UsageError, match="the space of gamma"):
        search(trials=2, out=folder, space={"gamma": [0.5]})
    assert search(trials=2, out=folder).n_trial == 2
    Path(folder, "study.db").write_text("this is not a database")
    with pytest.raises(UsageError, match="cannot be opened as a study"):
        search(out=folder)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"space": {"gamma": {"low": 0.5, "high": 2}}}, "search space.*gamma must be"),
        ({"space": {"gama": [0.5]}}, "did you mean 'gamma'"),
        ({"fixed": ["gama"]}, "did you mean 'gamma'"),
        ({"env": "CartPol-v1"}, "did you mean 'CartPole-v1'"),
        ({"env": lambda: None}, "package.module:factory"),
        ({"eval_every": None}, "eval_every cannot be none"),
        ({"callbacks": [print]}, "cannot be written in a config file"),
        ({"env_kwargs": {"prize": None}}, "cannot be written in a config file"),
        ({"run_dir": "x"}, "give out instead"),
        ({"trials": 0}, "trials must be"),
        ({"finalists": 0}, "finalists must be"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, text):
    with pytest.raises(UsageError, match=text):
        search(**options)
    assert not list(Path().iterdir())


def test_without_optuna_tune_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(["tune", "ppo", "CartPole-v1"]) == 2
    assert "pip install '.[tune]'" in capsys.readouterr().err


class Meter(tl.Callback):
    """Stands in for the CPU's clock: an env step takes a second for each unit of the hidden layer."""

    seconds = 0

    def __call__(self, trainer):
        Meter.seconds = trainer.env_steps * trainer.policy.settings["hidden_sizes"][0]


@pytest.mark.skipif(
    multiprocessing.get_start_method() != "fork", reason="the children need the patched clock"
)
@pytest.mark.long
def test_with_a_budget_of_time_cheaper_settings_train_for_longer(monkeypatch):
    monkeypatch.setattr(
        "tianshou_like.studies.trials.time",
        types.SimpleNamespace(process_time=lambda: Meter.seconds, monotonic=time.monotonic),
    )
    settings = {name: value for name, value in SMALL.items() if name != "total_steps"}
    settings |= {
        "lr": tl.Schedule(1e-3, 0, 500),
        "callbacks": ["tests.cli.test_advice:Meter"],
        "trial_minutes": 10,
    }
    options = {"out": "out", "fixed": ["step_per_collect"], "workers": 1, "finalists": 1, "prune": False}
    options |= {"space": {"hidden_sizes": [[2], [6]]}, "trials": 5, "check_seeds": 1}
    result = tune("a2c", LEVER, **settings, **options)

    lengths = {2: 10 + 300, 4: 10 + 150, 6: 10 + 100}  # the first collect, and 600 seconds
    found = set()
    for run in Path("out").rglob("eval.csv"):
        record = json.loads(run.with_name("settings.json").read_text())
        [width] = tl.load_policy(run.with_name("policy.h5")).settings["hidden_sizes"]
        found.add((width, record["total_steps"]))
    assert found == set(lengths.items())
    assert result.settings["total_steps"] == lengths[result.settings["hidden_sizes"][0]]
    usual_length = Job("a2c", LEVER, 0, {}, "").budget()
    assert result.settings["lr"]["horizon"] == max(
        1, round(500 * result.settings["total_steps"] / usual_length)
    )

    with pytest.raises(UsageError, match="trial_minutes"):
        tune("a2c", LEVER, **(settings | {"trial_minutes": 5}), **options)
    with pytest.raises(UsageError, match="give only one of the two"):
        search(trial_minutes=1)
