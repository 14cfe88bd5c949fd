"""Recording a dataset, and training, sweeping and tuning on it, as a user types it."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tianshou_like as tl
from tests.training.helpers import rows
from tianshou_like.cli import main

TINY = "--hidden-sizes 8 --batch-size 8 --no-progress"
EVALUATED = "--max-episode-steps 5 --eval-episodes 1"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("teacher")
    settings = {"hidden_sizes": (8,), "max_episode_steps": 20, "eval_every": None, "progress": False}
    tl.train("td3", "Pendulum-v1", total_steps=5, run_dir=run_dir, **settings)
    return run_dir


@pytest.fixture(scope="module")
def data(teacher, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.h5"
    assert main(f"collect {teacher} {path} --steps 50 --random".split()) == 0
    return path


def test_collect_records_greedy_exploring_or_random_steps(teacher, capsys):
    policy = tl.load_policy(teacher)
    spreads = []
    for name, flags in {"a": "", "b": "--stochastic", "c": "--random", "d": "--stochastic"}.items():
        assert main(f"collect {teacher} {name}.h5 --steps 301 --num-envs 2 {flags}".split()) == 0
        steps = tl.import_dataset(f"{name}.h5").transitions()
        assert (len(steps), steps.truncated.sum(), steps.last.sum()) == (301, 14, 16)
        spreads.append((steps.act - policy.predict_batch(steps.obs)).std())
    np.testing.assert_allclose(spreads[:3], [0, 0.2, 4 / 12**0.5], rtol=0.15, atol=1e-6)
    assert spreads[3] == spreads[1]
    assert "wrote 301 steps of Pendulum-v1" in capsys.readouterr().out
    assert main(f"collect {teacher} a.h5 --steps 5".split()) == 2


def test_recording_leaves_the_policy_alone_and_keeps_none_of_its_extras():
    with tl.make_envs("CartPole-v1", seed=0) as envs:
        policy = tl.PPOPolicy(envs.observation_space, envs.action_space, hidden_sizes=(8,), seed=0)
        dataset = tl.record_dataset(policy, envs, 10, deterministic=False)
    assert (len(dataset), dataset.columns, policy.env_steps) == (10, {}, 0)


def test_train_resume_and_eval(data, capsys):
    assert main(f"train td3 --dataset {data} --total-updates 1e1 --run-dir run {TINY}".split()) == 0
    assert main(["resume", "run", "--total-updates", "20"]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "backend" in line] == [
        f"{n} updates on the fused backend" for n in (10, 20)
    ]
    assert main(["eval", "run"]) == 2
    assert "give --env" in capsys.readouterr().err
    assert main(["eval", "run", "--env", "Pendulum-v1", "--episodes", "1"]) == 0


def test_a_sweep_and_its_benchmark_curves(data, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmark")
    import run_mujoco

    Path("sweep.toml").write_text(
        f'algorithms = ["td3"]\nenvs = ["Pendulum-v1"]\ndataset = "{data}"\ntotal_updates = 20\n'
        "hidden_sizes = [8]\nbatch_size = 8\nmax_episode_steps = 5\neval_every = 10\neval_episodes = 1\n"
    )
    assert main(["sweep", "sweep.toml", "--dry-run"]) == 0
    assert "seed 0, 20 updates" in capsys.readouterr().out
    arguments = "--sweep sweep.toml --workers 1 --runs runs --results results --commit abc"
    assert run_mujoco.main(arguments.split()) == 0
    text = Path("results/td3/Pendulum-v1-20-seed0.csv").read_text()
    assert [line.split(",")[0] for line in text.splitlines() if line[0] != "#"] == ["update", "10", "20"]
    assert "# total_updates: 20\n" in text
    assert str(data.parent) not in text


def test_tune(data, capsys):
    search = (
        "--trials 1 --workers 1 --finalists 1 --check-seeds 0 --out study --fixed hidden_sizes,batch_size"
    )
    command = (
        f"tune td3 Pendulum-v1 --dataset {data} --total-updates 20 {search} {EVALUATED} --hidden-sizes 8"
    )
    assert main(command.split()) == 0
    assert "20 updates a trial" in capsys.readouterr().err
    assert [int(row["update"]) for row in rows("study/trials/000/eval.csv")] == list(range(2, 21, 2))
    assert main(["train", "--config", "study/best.toml", "--no-progress"]) == 0
    assert "at update 20" in capsys.readouterr().out
