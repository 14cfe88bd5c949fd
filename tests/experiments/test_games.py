"""Whole runs in games, with and without opponents."""

import json
import os

import numpy as np
import pytest

import tianshou_like as tl
from tests.collect.test_games import Unequal
from tests.games import Nim, take
from tests.training.helpers import assert_same_run, in_child, signal_at, state_in, train
from tianshou_like.cli import main
from tianshou_like.core.errors import UsageError

BRAWL, NIM, SIGNS = "tests.games:Brawl", "tests.games:Nim", "tests.team_envs:Signs"


class Mine(tl.DQNPolicy):
    """A class that only a trusted run may have imported."""


class Cooling(tl.Callback):
    def __call__(self, trainer):
        trainer.policy.epsilon = 1 - trainer.env_steps / 150 % 1


def settings_in(run):
    return json.loads((run / "settings.json").read_text())["train"]["settings"]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"step_per_collect": 101, "batch_size": 101, "repeat": 4, "lr": 1e-2, "total_steps": 2000}),
        ("dqn", {"opponents": "past", "past_every": 200, "batch_size": 32, "n_step": 1, "total_steps": 1500}),
    ],
)
def test_self_play_finds_the_winning_moves(algorithm, settings):
    options = {"lr": 1e-2, "hidden_sizes": (32,), "eval_every": None} | settings
    policy = train(algorithm, env=Nim, **options).policy
    assert [policy.predict(heap) for heap in (2, 4, 5, 7, 8)] == [2, 1, 2, 1, 2]


@pytest.mark.filterwarnings("error:the running episodes were cut")
@pytest.mark.filterwarnings("ignore:this run goes on without the callbacks")
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", BRAWL, {"env_kwargs": {"mask": "obs"}, "recurrent": "gru", "recurrent_size": 4}),
        ("ppo", BRAWL, {"opponents": "past", "past_every": 20, "frame_stack": 2, "backend": "torch"}),
        ("dqn", BRAWL, {"opponents": {"b": "past"}, "past_every": 30, "workers": 2, "callbacks": [Cooling]}),
        ("sac", SIGNS, {"env_kwargs": {"actions": "box"}, "opponents": {1: "past"}, "past_every": 90}),
        ("dqn", NIM, {"opponents": {"first": "stored"}}),
    ],
)
@pytest.mark.long
def test_a_killed_run_resumes_exactly(algorithm, env, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if env == NIM:
        tl.PPOPolicy(Nim.space, Nim.actions, seed=0).save("stored")
    whole, run = tmp_path / "whole", tmp_path / "run"
    settings |= {"env": env, "replay": True, "total_steps": 200}
    train(algorithm, whole, **settings)
    killing = {"callbacks": [*settings.get("callbacks", ()), signal_at(140)]}
    assert in_child(lambda: train(algorithm, run, **settings | killing)) == -9
    monkeypatch.chdir(whole)  # the opponent's path was relative
    tl.resume(run, progress=False)
    assert_same_run(whole, run)
    np.testing.assert_equal(*(state_in(one / "checkpoint.h5")["collector"] for one in (whole, run)))


@pytest.mark.parametrize(
    ("env", "settings", "recorded", "played"),
    [
        (NIM, {}, "random", "random"),
        (NIM, {"env_kwargs": {"loser_gets": 0.0}}, "random", "random"),
        (NIM, {"opponents": "past"}, None, "random"),
        (NIM, {"opponents": {"second": take}}, None, {"second": take}),
        (NIM, {"opponents": "past", "test_opponents": take}, "tests.games:take", take),
        (NIM, {"test_opponents": {}}, {}, None),
        (BRAWL, {}, None, None),
        (SIGNS, {}, None, None),
    ],
)
def test_whom_a_run_is_evaluated_against(env, settings, recorded, played, tmp_path):
    class Compare(tl.Callback):
        def on_evaluation(self, trainer, record):
            options = {"opponents": played, "env_kwargs": settings.get("env_kwargs")}
            with tl.make_envs(env, 10, **options) as envs:
                ours, theirs = (
                    tl.evaluate(trainer.policy, one, 20, seed=0) for one in (trainer.test_envs, envs)
                )
            compared.append(ours.returns.tolist() == theirs.returns.tolist())

    compared = []
    train("dqn", tmp_path, env, total_steps=60, eval_episodes=10, callbacks=[Compare()], **settings)
    assert compared == [True]
    assert settings_in(tmp_path)["test_opponents"] == recorded


def test_a_team_of_other_spaces_trains_against_a_stored_run(tmp_path):
    options = {"env": Unequal, "total_steps": 40, "eval_every": 40}
    train("ppo", tmp_path / "box", opponents={0: "random"}, **options)
    result = tl.train("auto", opponents={1: tmp_path / "box"}, progress=False, **options)
    assert result.policy.action_space == Unequal().action_space(0)
    with pytest.raises(UsageError, match="agent 0 has the action space"):
        train("ppo", opponents={0: tmp_path / "box"}, **options)


def test_resuming_asks_for_a_player_that_no_path_names(tmp_path):
    opponents = {"second": lambda heap: 1}
    train("dqn", tmp_path, NIM, total_steps=50, opponents=opponents, replay=True)
    with pytest.raises(UsageError, match=r"pass opponents= to tl\.resume"):
        tl.resume(tmp_path, total_steps=60)
    assert tl.resume(tmp_path, total_steps=60, opponents=opponents).env_steps == 60
    assert main(["eval", str(tmp_path)]) != 0
    assert main(["eval", str(tmp_path), "--opponents", "second=random"]) == 0
    assert (
        tl.resume(tmp_path, total_steps=70, opponents=opponents, test_opponents="random").first_comparable
        == 2
    )
    assert "best_policy_until_000000060.h5" in os.listdir(tmp_path)


def test_a_strangers_code_needs_trust(tmp_path, monkeypatch):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    options = {"env": NIM, "total_steps": 50, "replay": True}
    tl.train(Mine, run_dir=theirs, progress=False, eval_every=None, **options)
    train("dqn", ours, opponents={"second": theirs}, **options)
    openers = [
        lambda **trust: tl.make_envs(NIM, opponents=theirs, **trust).close(),
        lambda **trust: train("dqn", opponents={"first": theirs}, **options, **trust),
        lambda **trust: tl.resume(ours, **trust),
    ]
    for k, opener in enumerate(openers):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / f"stranger{k}"))
        with pytest.raises(UsageError, match="trust=True"):
            opener()
        opener(trust=True)
        opener()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "stranger"))
    assert main(["eval", str(ours)]) != 0
    assert main(["eval", str(ours), "--trust"]) == 0
    assert tl.training.trust.code_named({"opponents": {"path": "random", "b": "my:player"}}) == ["my:player"]


def test_the_command_line(tmp_path, capsys):
    run = str(tmp_path / "run")
    flags = "--total-steps 100 --step-per-collect 50 --num-envs 2 --eval-episodes 2 --replay true"
    opponents = "--opponents a=past b=random --past-every 50 --test-opponents a=random b=random"
    assert main(["train", "ppo", BRAWL, "--run-dir", run, *flags.split(), *opponents.split()]) == 0
    assert main(["resume", run, "--total-steps", "150"]) == 0
    for words, played in [
        ([], {"a": "random", "b": "random"}),
        (["--opponents", "none"], None),
        (["--opponents", run], run),
    ]:
        capsys.readouterr()
        assert main(["eval", run, "--episodes", "3", "--json", *words]) == 0
        (printed,) = json.loads(capsys.readouterr().out)
        with tl.make_envs(BRAWL, 3, seed=printed["seed"], opponents=played) as envs:
            assert printed["returns"] == tl.evaluate(tl.load_policy(run), envs, 3).returns.tolist()
