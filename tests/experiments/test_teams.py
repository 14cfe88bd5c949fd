"""Whole runs in PettingZoo envs."""

import json
import os
import signal

import pytest

import tianshou_like as tl
from tests.team_envs import Signs
from tests.training.helpers import assert_same_run, in_child, state_in, train
from tianshou_like.cli import main

SHIFTS, SIGNS = "tests.team_envs:Shifts", "tests.team_envs:Signs"


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"step_per_collect": 101, "lr": 1e-2}),
        ("dqn", {"update_per_step": 0.5, "batch_size": 32, "n_step": 2, "gamma": 0.5, "lr": 1e-2}),
    ],
)
def test_the_agents_learn_one_policy(algorithm, settings):
    result = train(algorithm, env=Signs, total_steps=1000, eval_every=None, **settings)
    assert result.env_steps == 1000
    scores = tl.evaluate(result.policy, Signs, 20)
    assert {agent: set(returns) for agent, returns in scores.agent_returns.items()} == {0: {5}, 1: {2}}


@pytest.mark.filterwarnings("error:the running episodes were cut", "error:there are now")
@pytest.mark.filterwarnings("ignore:this run goes on without the callbacks")
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", SHIFTS, {"env_kwargs": {"mask": "obs"}, "recurrent": "gru", "recurrent_size": 4}),
        ("dqn", SHIFTS, {"env_kwargs": {"mask": "info"}, "n_step": 3, "frame_stack": 2, "workers": 2}),
        ("sac", SIGNS, {"env_kwargs": {"actions": "box"}, "prioritized": True, "step_per_collect": 3}),
    ],
)
def test_a_run_that_is_stopped_in_mid_round_resumes_exactly(algorithm, env, settings, tmp_path):
    def change_test_envs(trainer):
        trainer.test_envs.set_attr("metadata", {"name": "changed"})

    def interrupt_in_mid_round(trainer):
        if trainer.env_steps > 60 and trainer.collector.envs.stepped:
            os.kill(os.getpid(), signal.SIGINT)

    whole, run = tmp_path / "whole", tmp_path / "run"
    settings |= {"env": env, "replay": True, "eval_num_envs": 2, "checkpoint_every": None, "total_steps": 200}
    train(algorithm, whole, callbacks=[change_test_envs], **settings)
    callbacks = [change_test_envs, interrupt_in_mid_round]
    assert in_child(lambda: train(algorithm, run, callbacks=callbacks, **settings)) == 130
    assert state_in(run / "checkpoint.h5")["collector"]["running"]["held_rows"]
    tl.resume(run, callbacks=[change_test_envs], progress=False)
    assert_same_run(whole, run)


def test_the_command_line(tmp_path, capsys):
    run = str(tmp_path / "run")
    flags = "--total-steps 101 --step-per-collect 50 --num-envs 2 --eval-episodes 2 --replay true"
    assert main(["train", "ppo", SHIFTS, "--run-dir", run, *flags.split()]) == 0
    assert main(["resume", run, "--total-steps", "150"]) == 0
    assert "150 env steps" in capsys.readouterr().out
    assert main(["eval", run, "--episodes", "3", "--json"]) == 0
    (printed,) = json.loads(capsys.readouterr().out)
    with tl.make_envs(SHIFTS, 3, seed=printed["seed"]) as envs:
        assert printed["returns"] == tl.evaluate(tl.load_policy(run), envs, 3).returns.tolist()
