"""Two unpacked runs of format version 1 still open whole, and without pickle."""

import csv
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest

import tianshou_like as tl
from tests.formats.records import HERE


@pytest.fixture(params=["ppo", "sac"])
def stored(request, tmp_path):
    run = shutil.copytree(HERE / "v1" / request.param, tmp_path / "run")
    return run, json.loads((HERE / "v1" / f"{request.param}.json").read_text())


def test_files_are_still_written_in_version_1(tmp_path):
    """A release with a newer version needs stored runs of its own. See write.py."""
    tl.train("a2c", "CartPole-v1", total_steps=8, eval_every=None, run_dir=tmp_path, progress=False)
    assert json.loads((tmp_path / "settings.json").read_text())["format_version"] == 1
    for name in ("policy.h5", "checkpoint.h5"):
        with h5py.File(tmp_path / name) as file:
            assert file.attrs["format_version"] == 1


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
    logged = csv.DictReader((run / "eval.csv").read_text().splitlines())
    assert [int(row["env_step"]) for row in logged] == [record.env_step for record in result.evaluations]
