"""`train` on batched simulators, the preset "batched", and `batched=True`."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import tianshou_like as tl
from tests.envs.simulators import LIMIT, IsaacStyle, MjlabStyle, RslRlStyle, check_rows
from tianshou_like.cli import main
from tianshou_like.experiments.families import resolve_run
from tianshou_like.experiments.presets import settle_auto
from tianshou_like.learning import epsilon_greedy
from tianshou_like.training.logs import read_log

SMALL = {"hidden_sizes": [4], "progress": False}
PPO = SMALL | {"step_per_collect": 2 * LIMIT, "repeat": 1, "eval_every": 2 * LIMIT, "log_every": 2 * LIMIT}


def train_and_keep(*arguments, **settings):
    trainers = []
    return tl.train(*arguments, callbacks=[trainers.append], **settings), trainers[0]


def test_without_a_test_env_the_training_episodes_are_the_scores(tmp_path):
    sim = IsaacStyle(2)
    result = tl.train("ppo", sim, total_steps=4 * LIMIT, run_dir=tmp_path, **PPO)
    # Env 0 earns 3.5 in its first episode, 0.75 in its second of 3 steps; env 1 earns 10.5 in each.
    scores = [(record.env_step, record.return_mean, record.return_std) for record in result.evaluations]
    assert scores == [(14, 7, 3.5), (28, 5.625, 4.875)]
    assert [row["return_mean"] for row in read_log(tmp_path / "eval.csv")] == [7, 5.625]
    assert tl.load_policy(tmp_path / "best_policy.h5").env_steps == 14
    assert (result.policy.actor_keys, result.policy.critic_keys) == (("policy",), ("critic",))
    assert not sim.closed
    assert tl.evaluate(result.policy, sim, 2).lengths.tolist() == [3, LIMIT]
    assert not sim.closed
    assert tl.train("ppo", IsaacStyle(2), total_steps=99, target_return=7, **PPO).env_steps == 14


def test_an_episode_that_began_midway_is_in_no_mean(tmp_path):
    sim = RslRlStyle(2)
    sim.episode_length_buf += torch.tensor([0, LIMIT - 1])  # env 1 earns only 1.125 before its time is out
    result = tl.train("ppo", sim, total_steps=2 * LIMIT, run_dir=tmp_path, **PPO)
    (row,) = read_log(tmp_path / "progress.csv")
    assert (row["episodes"], row["return_mean"], row["length_mean"]) == (2, 0.75, 3)
    assert result.best.return_mean == 0.75


def test_no_evaluation_is_recorded_until_an_episode_ends():
    settings = PPO | {"step_per_collect": 4, "eval_every": 4}
    assert [
        one.env_step for one in tl.train("ppo", IsaacStyle(2), total_steps=16, **settings).evaluations
    ] == [16]


def test_the_simulators_metrics_reach_the_logs(tmp_path):
    class Kept(tl.Logger):
        def log(self, step, values):
            logged.append(values)

    logged = []
    tl.train("ppo", IsaacStyle(2), total_steps=4 * LIMIT, run_dir=tmp_path, loggers=[Kept()], **PPO)
    rows = read_log(tmp_path / "progress.csv")
    assert [(row["env/Reward/pace"], row["env/level_mean"]) for row in rows] == [(0.5, 1), (2 / 7, 1)]
    assert [row["train/env/Reward/pace"] for row in logged if "train/lr" in row] == [0.5, 2 / 7]


def test_the_logged_rate_is_the_one_that_desired_kl_chose(tmp_path):
    settings = PPO | {"desired_kl": 1e3, "lr": 1e-3, "repeat": 2}
    tl.train("ppo", IsaacStyle(2), total_steps=2 * LIMIT, run_dir=tmp_path, **settings)
    assert read_log(tmp_path / "progress.csv")[0]["lr"] == pytest.approx((1e-3 + 1.5e-3) / 2)


@pytest.mark.parametrize("shape", [(300,), (300, 1)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_epsilon_greedy_lets_each_rows_draw_pick_among_its_legal_actions(shape, is_masked):
    mask = np.random.default_rng(0).random((300, 5)) < (0.6 if is_masked else 1)
    mask[:, 3] = True
    best = np.full(shape, -1)
    epsilon_greedy(best, 5, mask if is_masked else None, 0.5, np.random.default_rng(1))
    draws, legal = np.random.default_rng(1).random(300), map(np.flatnonzero, mask)
    expected = [own[int(2 * draw * len(own))] if draw < 0.5 else -1 for draw, own in zip(draws, legal)]
    assert best.ravel().tolist() == expected


@pytest.mark.parametrize(("style", "has_final"), [(IsaacStyle, False), (MjlabStyle, True)])
def test_sac_gets_bounds_and_the_first_line_names_what_is_assumed(style, has_final, capsys):
    sim = style()
    settings = SMALL | {"start_steps": 50, "batch_size": 4, "progress": True, "test_env": style(2)}
    result, trainer = train_and_keep("sac", sim, total_steps=60, eval_episodes=2, **settings)
    first_line = capsys.readouterr().err.splitlines()[0]
    assert "within action_bound=1" in first_line
    assert ("time-out without a final observation" in first_line) != has_final
    assert result.policy.action_space == Box(-1, 1, (2,))
    check_rows(trainer.collector.buffer, sim, has_final=has_final)
    assert result.best.return_mean == tl.evaluate(result.policy, style(2), 2).mean == 7


def test_a_resumed_run_says_that_its_episodes_are_new_and_keeps_the_scores_so_far(tmp_path):
    class Failing(IsaacStyle):
        def step(self, action):
            assert len(self.steps[0]) < LIMIT
            return super().step(action)

    settings = PPO | {"eval_every": 4 * LIMIT, "checkpoint_every": 2 * LIMIT, "run_dir": tmp_path}
    with pytest.raises(tl.EnvError):
        tl.train("ppo", Failing(2), total_steps=8 * LIMIT, **settings)
    with pytest.warns(
        UserWarning, match="goes on with new ones: a batched simulator's state cannot be saved"
    ):
        result = tl.resume(tmp_path, env=IsaacStyle(2), total_steps=4 * LIMIT)
    assert [(record.env_step, record.return_mean) for record in result.evaluations] == [(28, 7)]


def test_the_preset_is_the_default_from_256_envs_and_grows_with_them():
    def settings(cls, env, **given):
        resolved = resolve_run(cls, env, given)
        return resolved.settings | {"preset": resolved.preset}

    names = "preset", "step_per_collect", "batch_size"
    for env, given, expected in [
        (IsaacStyle(255), {}, ("classic", 1275, 64)),
        (IsaacStyle(256), {}, ("batched", 6144, 1536)),
        (gym.make_vec("CartPole-v1", 4096), {"batch_size": 7}, ("batched", 98_304, 7)),
        (IsaacStyle(3), {"preset": "batched"}, ("batched", 72, 18)),
        ("Pendulum-v1", {"preset": "batched", "num_envs": 10}, ("batched", 240, 60)),
    ]:
        assert tuple(map(settings(tl.PPOPolicy, env, **given).get, names)) == expected
    assert settings(tl.SACPolicy, IsaacStyle(500))["update_per_step"] == 2 / 500
    assert settings(tl.DQNPolicy, gym.make_vec("CartPole-v1", 256))["preset"] == "classic"
    assert settle_auto("auto", sim := RslRlStyle(256), {})[0] == "ppo"
    assert not sim.closed


@pytest.mark.parametrize(("algorithm", "n_round"), [("ppo", 24), ("sac", 12)])
def test_no_line_of_a_run_is_repeated_for_each_env(algorithm, n_round):
    def lines(num_envs):
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace if "/tianshou_like/" in frame.f_code.co_filename else None

        def switch(trainer):
            sys.settrace(trace if n_round <= trainer.env_steps // num_envs < 2 * n_round else None)

        settings = SMALL | {"backend": "torch", "stagger": False, "callbacks": [switch], "preset": "batched"}
        try:
            tl.train(algorithm, IsaacStyle(num_envs), total_steps=2 * n_round * num_envs, **settings)
        finally:
            sys.settrace(None)
        return count

    lines(2)  # compiles the kernels
    assert 1000 < lines(200) < 1.1 * lines(10)


def test_fast_batches_mujoco_where_it_can_on_the_runs_threads(tmp_path):
    pytest.importorskip("mujoco.batch")
    for given, expected in [({}, True), ({"workers": 2}, False), ({"batched": False}, False)]:
        assert (
            resolve_run(tl.PPOPolicy, "Hopper-v5", {"preset": "fast", **given}).settings["batched"]
            is expected
        )
    assert not resolve_run(tl.PPOPolicy, "Pusher-v5", {"preset": "fast"}).settings["batched"]
    assert not resolve_run(tl.PPOPolicy, "Hopper-v5", {}).settings["batched"]

    short = PPO | {"total_steps": 28, "num_envs": 2, "eval_episodes": 2, "preset": "fast"}
    batched, trainer = train_and_keep("ppo", "Hopper-v5", threads=2, **short)
    assert [(envs.batched, envs.threads) for envs in (trainer.collector.envs, trainer.test_envs)] == [
        (True, 2)
    ] * 2
    plain = tl.train("ppo", "Hopper-v5", batched=False, **short)
    np.testing.assert_allclose(*([one.return_mean for one in run.evaluations] for run in (batched, plain)))
    _, trainer = train_and_keep("ppo", "Hopper-v5", test_env=lambda: gym.make("Hopper-v5"), **short)
    assert not trainer.test_envs.batched


def test_the_command_line_takes_batched(tmp_path, capsys):
    pytest.importorskip("mujoco.batch")
    short = ["--total-steps=8", "--step-per-collect=8", "--num-envs=2", "--eval-every=none", "--batched"]
    assert main(["train", "ppo", "Hopper-v5", "--run-dir", str(tmp_path), "--threads=2", *short]) == 0
    assert main(["resume", str(tmp_path), "--total-steps=16", "--batched=false"]) == 0
    assert main(["train", "ppo", "CartPole-v1", "--run-dir", str(tmp_path / "no"), *short]) != 0
    assert "batched=True cannot be used with CartPole-v1" in capsys.readouterr().err
