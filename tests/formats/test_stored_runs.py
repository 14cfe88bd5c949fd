"""Runs that were stored in each released format still open whole, and without pickle."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import tianshou_like as tl
from tests.training.helpers import steps_in
from tianshou_like.learning import files
from tianshou_like.training import recorder, rundir

HERE = Path(__file__).parent
STORED = sorted(HERE.glob("v*/*.json"))


@pytest.fixture(params=STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def stored(request, tmp_path):
    run = shutil.copytree(request.param.with_suffix(""), tmp_path / "run")
    return run, json.loads(request.param.read_text())


def test_the_newest_formats_are_among_those_kept():
    newest = max(files.FORMAT_VERSION, recorder.CHECKPOINT_VERSION, rundir.FORMAT_VERSION)
    assert {path.parent.name for path in STORED} == {f"v{n + 1}" for n in range(newest)}


def test_the_policy_has_its_weights_and_takes_its_actions(stored):
    run, expected = stored
    for backend in ("fused", "torch"):
        policy = tl.load_policy(run, backend=backend)
        sums = {name: weight.sum(dtype=float) for name, weight in policy.get_state()["weights"].items()}
        assert sums == pytest.approx(expected["weight_sums"], rel=1e-12)
        actions = [policy.predict(np.array(obs)) for obs in expected["observations"]]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_the_checkpoint_holds_its_steps(stored):
    run, expected = stored
    assert tl.import_dataset(run / "checkpoint.h5").transitions().rew.tolist() == expected["rewards"]


@pytest.mark.filterwarnings(
    "ignore:this run began with other versions", "ignore:the running episodes were cut"
)
def test_the_run_carries_on_with_unpickling_disabled(stored, monkeypatch):
    run, expected = stored
    tl.resume(shutil.copytree(run, run.with_name("warm-up")), total_steps=200)  # numba's cache is a pickle
    for entry in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, entry, None)
    result = tl.resume(run, total_steps=200)
    assert (result.env_steps, tl.load_policy(run).env_steps) == (200, 200)
    assert result.updates > expected["updates"]
    assert [record.return_mean for record in result.evaluations][: len(expected["returns"])] == expected[
        "returns"
    ]
    assert steps_in(run / "eval.csv") == [record.env_step for record in result.evaluations]
