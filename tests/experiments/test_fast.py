"""The preset "fast" and the algorithm "auto"."""

from pathlib import Path

import gymnasium as gym
import pytest

import tianshou_like as tl
from tianshou_like.cli import main
from tianshou_like.experiments.presets import _fast_presets, resolve, settle_auto
from tianshou_like.experiments.settings import policy_class
from tianshou_like.studies.grid import read_sweep
from tianshou_like.training.rundir import RunDir

ENVS = ["Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d"]


def resolved(algorithm, env, **settings):
    algorithm, settings = settle_auto(algorithm, env, settings)
    return resolve(policy_class(algorithm), env, settings).settings | {"algorithm": algorithm}


@pytest.mark.parametrize("name", ENVS)
def test_each_env_gets_its_own_table_in_any_version(name):
    [(algorithm, table), *_] = _fast_presets()[name].items()
    found = resolved("auto", f"{name}-v4")
    assert found["algorithm"] == algorithm
    assert {key: found[key] for key in table} == table
    assert found == resolved("auto", f"{name}-v5") == resolved(algorithm, f"{name}-v4", preset="fast")


def test_what_is_given_wins_and_the_schedule_stretches_to_a_longer_budget():
    found = resolved("auto", "Humanoid-v5", total_steps=10**7, gamma=0.5)
    assert (found["gamma"], found["gae_lambda"], found["lr"]["horizon"]) == (0.5, 0.8, 10**7)


def test_the_usual_presets_stay():
    assert resolved("ppo", "Swimmer-v5")["gamma"] == 0.99
    assert resolved("auto", "Swimmer-v5", preset="mujoco")["gamma"] == 0.99
    assert resolved("auto", "Swimmer-v5")["gamma"] == 0.9999


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("Reacher-v5", "ppo"),
        ("CartPole-v1", "ppo"),
        ("Pendulum-v1", "sac"),
        (lambda: gym.make("Pendulum-v1"), "sac"),
    ],
)
def test_other_envs_get_a_general_choice(env, algorithm):
    assert settle_auto("Auto", env, {}) == (algorithm, {"preset": "fast"})


def test_where_fast_has_nothing_the_start_line_says_so(capsys):
    result = tl.train("auto", "Pendulum-v1", total_steps=2, eval_every=None)
    assert type(result.policy) is tl.SACPolicy
    assert "classic (fast has no settings for sac on this env)" in capsys.readouterr().err
    assert resolved("auto", "Pendulum-v1") == resolved("sac", "Pendulum-v1") | {"preset": "fast"}


def test_a_dataset_needs_a_named_algorithm():
    with pytest.raises(tl.UsageError, match="for a dataset name one"):
        tl.train("auto", "Pendulum-v1", dataset="data.h5")


def test_the_command_line_trains_and_carries_on_with_the_same_settings(tmp_path, capsys):
    pytest.importorskip("mujoco")
    short = ["--eval-episodes=1", "--max-episode-steps=5", "--step-per-collect=64", "--batch-size=32"]
    run = str(tmp_path / "run")
    assert (
        main(["train", "auto", "Swimmer-v5", "--preset=fast", "--total-steps=64", "--run-dir", run, *short])
        == 0
    )
    assert main(["resume", run, "--total-steps=128"]) == 0
    assert tl.load_policy(Path(run, "policy.h5")).gamma == 0.9999
    assert RunDir(Path(run)).read_settings()["total_steps"] == 128
    assert main(["settings", "auto", "Swimmer-v5"]) == 0
    assert "auto chooses ppo" in capsys.readouterr().err


def test_a_sweep_chooses_for_each_env(tmp_path):
    path = tmp_path / "sweep.toml"
    path.write_text('algorithms = ["auto"]\nenvs = ["CartPole-v1", "Pendulum-v1"]\ngamma = 0.5\n')
    jobs = read_sweep(path)
    assert [(job.algorithm, job.variant) for job in jobs] == [("ppo", "auto"), ("sac", "auto")]
    assert all(job.settings == {"gamma": 0.5, "preset": "fast"} for job in jobs)
