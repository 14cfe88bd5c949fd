"""Which trials a search runs, prunes and keeps open."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

import tianshou_like as tl
from tests.cli.test_advice import SMALL, trials
from tianshou_like.training.rundir import RunDir

optuna = pytest.importorskip("optuna")

ENV = "tests.studies.scripted:Scripted"
FIXED = ["lr", "hidden_sizes", "gae_lambda", "entropy_weight", "step_per_collect", "normalize_advantages"]


@pytest.fixture(autouse=True, scope="module")
def _with_kernels_loaded():
    tl.train("a2c", ENV, progress=False, **SMALL)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def search(**options):
    usual = {"out": "out", "fixed": FIXED, "workers": 1, "finalists": 1, "check_seeds": 0, "progress": False}
    return tl.tune("a2c", ENV, **(SMALL | usual | {"space": {"gamma": [0.6, 0.7, 0.8, 0.9]}} | options))


def study():
    return optuna.load_study(study_name="tune", storage="sqlite:///out/study.db")


def states():
    return [trial.state.name for trial in trials()]


def test_a_space_of_lists_alone_is_tried_once_at_each_point():
    result = search(space={"gamma": [0.6, 0.7, 0.8]}, trials=15)
    assert result.n_trial == 3
    assert sorted(trial.user_attrs["settings"]["gamma"] for trial in trials()) == [0.6, 0.7, 0.8]


def test_an_enqueued_trial_is_run_and_pruned_by_its_latest_score_and_an_added_one_cannot_win():
    search(trials=4)
    study().enqueue_trial({"gamma": 0.65, "env_kwargs": {"first": 8, "later": 0}})
    study().add_trial(optuna.trial.create_trial(value=99.0))
    with closing(sqlite3.connect("out/study.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM trials").fetchone()
        result = search(trials=4)
    assert states() == ["COMPLETE"] * 4 + ["PRUNED", "COMPLETE"]
    assert trials()[4].intermediate_values == {1: 8, 2: 0, 3: 0}
    assert trials()[4].user_attrs["settings"]["gamma"] == 0.65
    assert result.score == 4


def test_an_infinite_return_costs_one_trial():
    search(trials=1, eval_episodes=2)
    study().enqueue_trial({"test_env_kwargs": {"first": 1e308}})  # two of these sum to infinity
    assert search(trials=3, eval_episodes=2).score == 4
    assert states() == ["COMPLETE", "PRUNED", "COMPLETE"]


def test_a_trial_stays_open_while_the_disk_is_full_or_its_old_process_lives(monkeypatch):
    Path("full").touch()
    with pytest.raises(OSError, match=r"No space left.*stays open"):
        search(trials=1)
    Path("full").unlink()

    old_process = RunDir("out/trials/000").locked()
    held, release = threading.Event(), threading.Event()

    def hold():
        with old_process:
            held.set()
            release.wait(60)

    threading.Thread(target=hold).start()
    held.wait()
    with monkeypatch.context() as patch:
        patch.setattr("tianshou_like.studies.trials._PATIENCE", 0.1)
        with pytest.raises(tl.UsageError, match="still being written"):
            search(trials=1)
    assert states() == ["RUNNING"]
    threading.Timer(1, release.set).start()
    assert (search(trials=1).score, states()) == (4, ["COMPLETE"])


def test_the_runs_of_a_deleted_study_give_no_scores_to_a_new_one():
    search(trials=1)
    Path("out/study.db").unlink()
    with pytest.raises(tl.UsageError, match=r"study\.db is gone; choose another output folder"):
        search(trials=1, env_kwargs={"later": 7})
    assert search(trials=1, env_kwargs={"later": 7}, out="other").score == 7
