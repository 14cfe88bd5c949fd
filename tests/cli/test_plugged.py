"""A researcher's whole study from the command line, with no Python but tests/cli/plugged.py."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import tianshou_like as tl
from tests.cli import plugged
from tests.training.helpers import rows, weights
from tianshou_like.cli import main

MY = "tests.cli.plugged"
STUDY = f"""
algorithms = [{{ path = "{MY}:Smooth", kwargs = {{ penalty = 0.5 }} }}, "sac"]
envs = ["Pendulum-v1"]
wrappers = ["{MY}:Doubles"]
callbacks = ["{MY}:Backends"]
encoder = {{ path = "{MY}:Encoder", kwargs = {{ width = 5 }} }}
share_encoder = true
backend = "fused"
hidden_sizes = [8]
total_steps = 80
start_steps = 20
batch_size = 8
max_episode_steps = 10
eval_every = 40
eval_episodes = 1
checkpoint_every = 40
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def run(capsys):
    """Runs a command line, checks its exit status, and returns what it printed."""

    def run(line, status=0):
        capsys.readouterr()
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def test_a_users_algorithm_is_swept_fused_against_sac_resumed_evaluated_and_exported(run):
    Path("study.toml").write_text(STUDY)
    run("sweep study.toml --workers 1 --out unbroken")
    Path("stumble").touch()
    run("sweep study.toml --workers 1 --out broken", status=1)
    Path("stumble").unlink()
    run("sweep study.toml --workers 1 --out broken")

    scores = {row["algorithm"]: row for row in json.loads(run("eval broken --json --episodes 1").out)}
    assert sorted(scores) == ["sac", "smooth"]
    for name, cls in (("sac", tl.SACPolicy), ("smooth", plugged.Smooth)):
        folder = Path(scores[name]["run"])
        assert [float(row["fused"]) for row in rows(folder / "eval.csv")] == [1, 1]
        code = {"cls": cls, "encoder": lambda space: plugged.Encoder(space, 5)}
        policy = tl.load_policy(folder, **code)
        assert weights(policy) == weights(tl.load_policy(Path("unbroken", *folder.parts[1:]), **code))
    assert policy.penalty == 0.5

    assert "obs: float32" in run(f"export {folder} smooth.onnx --float32").out
    obs = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    [actions] = onnxruntime.InferenceSession("smooth.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(actions, policy.predict_batch(obs), atol=1e-5)


def test_a_network_a_callback_and_a_logger_are_flags_that_a_resume_remembers(run):
    logger = json.dumps({"path": f"{MY}:Steps", "kwargs": {"name": "seen"}})
    code = f"--q-net {MY}:linear --callbacks {MY}:Backends --loggers '{logger}'"
    sizes = "--total-steps 16 --start-steps 8 --step-per-collect 4 --eval-every 16 --eval-episodes 1"
    started = run(f"train dqn CartPole-v1 {code} {sizes} --device auto --run-dir r").err
    assert "backend fused" in started
    device = json.loads(Path("r/settings.json").read_text())["settings"]["policy"]["device"]
    assert device == ("cuda:0" if torch.cuda.is_available() else "cpu")
    run("resume r --total-steps 32")
    assert Path("seen").read_text().split() == ["16", "32"]
    assert [float(row["fused"]) for row in rows("r/eval.csv")] == [1, 1]
    assert tl.load_policy("r", q_net=plugged.linear).q_net.weight.shape == (2, 4)


def test_help_shows_a_users_settings_beside_those_that_it_inherits(capsys):
    with pytest.raises(SystemExit):
        main(["train", f"{MY}:Smooth", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--penalty 0.1 The weight of the squared action. --" in shown
    assert "--gamma 0.99 The discount. --" in shown
