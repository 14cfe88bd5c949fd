"""Sweeps and searches as on Windows, simulated: no fork, no fcntl, and no signal that a child can catch."""

import json
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tianshou_like as tl
from tests.cli.test_sweep import MOODY, SMALL, finished, until, write_sweep
from tianshou_like.cli import main

# The run's lock then has no backend on this system, and says so.
pytestmark = pytest.mark.filterwarnings("ignore:.*without locks")


@pytest.fixture(autouse=True)
def _as_on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("sitecustomize.py").write_text("import os, sys\nsys.modules['fcntl'] = None\ndel os.fork\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.delattr(os, "fork", raising=False)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", lambda process: process.kill())


def test_ctrl_c_leaves_a_sweep_with_its_checkpoints():
    write_sweep('env_kwargs = {mood = "dawdle"}', **MOODY, total_steps=10**6)
    Path("dawdle").touch()

    def press_ctrl_c():
        until(lambda: list(Path().glob("*.pid")))
        os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor() as thread:
        thread.submit(press_ctrl_c)
        assert main(["sweep", "s.toml"]) == 130
    assert finished() == [False]
    [checkpoint] = Path("runs").rglob("checkpoint.h5")
    assert tl.load_policy(checkpoint.parent).env_steps >= 100  # where the env began to dawdle


def test_a_search_trains_what_train_does():
    result = tl.tune("a2c", "CartPole-v1", out="out", trials=1, check_seeds=0, progress=False, **SMALL)
    assert json.loads(Path("out/trials/000/job.json").read_text())["finished"]
    alone = tl.train("a2c", "CartPole-v1", progress=False, **result.settings)
    assert result.score == alone.evaluations[-1].return_mean
