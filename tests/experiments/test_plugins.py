"""A user's algorithm, network, wrapper, callback and logger, by import path and as objects."""

import json
import os
from functools import partial

import pytest
from torch import nn

import tianshou_like as tl
from tests.experiments import user_code
from tests.toy_envs import Counter
from tests.training.helpers import assert_same_run, at_step, rows, tiny, train, weights
from tianshou_like.cli import main
from tianshou_like.experiments.recipe import load_run_policy, read_recipe
from tianshou_like.training.rundir import RunDir

MY = "tests.experiments.user_code"
EVEN = {"eval_every": 100, "log_every": 100, "replay": True}  # so that an extended run has no extra row


def train_own(algorithm, run_dir=None, env=f"{MY}:five", **settings):
    return tl.train(algorithm, env, run_dir=run_dir, **tiny("dqn", **EVEN | settings))


def test_a_subclass_keeps_the_defaults_that_its_constructor_sets(tmp_path):
    def trained(algorithm, **settings):
        return weights(train_own(algorithm, total_steps=200, lr=0.05, **settings).policy)

    double, single = (trained("dqn", double=flag, dueling=True, gamma=0.9) for flag in (True, False))
    assert trained(user_code.Doubled) == double != single
    assert trained(user_code.Doubled, double=False) == single
    train_own(user_code.Doubled, tmp_path, total_steps=100, lr=0.05)
    assert weights(tl.resume(tmp_path, total_steps=200).policy) == double


@pytest.mark.parametrize("as_objects", [False, True])
def test_a_run_of_a_users_code_resumes_from_its_directory_alone(as_objects, tmp_path, capsys):
    algorithm = {"path": f"{MY}:Doubled", "kwargs": {"boost": 3.0}}
    settings = {
        "wrappers": [f"{MY}:Scaled", {"path": f"{MY}:Scaled", "kwargs": {"factor": 5}}],
        "callbacks": [f"{MY}:Tally", {"path": f"{MY}:constant", "kwargs": {"value": 4}}],
        "loggers": [{"path": f"{MY}:StepsToFile", "kwargs": {"name": "seen.txt"}}],
        "table": {"a": (1, 2)},
    }
    if as_objects:
        algorithm = user_code.Doubled
        settings |= {"boost": 3.0, "env": user_code.five}
        settings["wrappers"] = [user_code.Scaled, partial(user_code.Scaled, factor=5)]
        settings["callbacks"][0] = user_code.Tally
    whole, run = tmp_path / "whole", tmp_path / "run"
    train_own(algorithm, whole, total_steps=200, **settings)
    train_own(algorithm, run, total_steps=100, **settings)

    result = tl.resume(run, total_steps=200)
    assert (result.policy.boost, result.policy.table, result.best.return_mean) == (3, {"a": (1, 2)}, 50)
    assert [(row["calls"], row["constant"]) for row in rows(run / "progress.csv")] == [
        ("13.0", "4.0"),
        ("38.0", "4.0"),
    ]
    assert (run / "seen.txt").read_text() == "100 200 "
    assert_same_run(run, whole)
    source, keywords = read_recipe(RunDir(run)).test_env_arguments()
    with tl.make_envs(source, **keywords) as envs:
        assert tl.evaluate(result.policy, envs, 1).mean == 50


def test_a_curriculum_changes_the_envs_in_two_workers_and_survives_a_resume(tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    settings = {"callbacks": [f"{MY}:Longer"], "workers": 2, "eval_num_envs": 2}
    wanted = train_own("dqn", whole, total_steps=300, **settings)
    assert [record.return_mean for record in wanted.evaluations] == [5, 6, 7]
    train_own("dqn", run, total_steps=200, **settings)
    assert tl.resume(run, total_steps=300).evaluations == wanted.evaluations
    assert_same_run(run, whole)
    with pytest.warns(UserWarning, match="now 1 test envs instead of 2, so all take"):
        assert tl.resume(run, total_steps=400, eval_num_envs=1).evaluations[-1].return_mean == 8


class Plain(tl.DQNPolicy):
    def __init__(self, observation_space, action_space, *, table=None, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.table = table


def test_a_runs_policy_is_loaded_with_the_code_that_it_names(tmp_path):
    result = train_own(Plain, tmp_path / "run", total_steps=60, table={"a": 1}, snapshot_every=60)
    for path in (result.run_dir, result.snapshots[60]):
        policy = load_run_policy(path)
        assert (type(policy), policy.table, weights(policy)) == (Plain, {"a": 1}, weights(result.policy))
    with pytest.raises(tl.UsageError, match="Plain"):
        tl.load_policy(result.run_dir)


def test_objects_without_a_path_are_asked_for_together_and_alone(tmp_path):
    class Local(tl.DQNPolicy):
        pass

    def objects():
        q_net = nn.Sequential(tl.MLP(1, (8,), 2, seed=0))
        wrappers = [lambda env: user_code.Scaled(env)]
        return {"algorithm": Local, "env": partial(Counter, 5), "wrappers": wrappers, "q_net": q_net}

    whole, run = tmp_path / "whole", tmp_path / "run"
    train_own(run_dir=whole, total_steps=200, **objects())
    train_own(run_dir=run, total_steps=100, **objects())
    with pytest.raises(
        tl.UsageError, match=r"pass algorithm= and env= and wrappers= and q_net= to tl\.resume"
    ):
        tl.resume(run)
    tl.resume(run, total_steps=200, **objects())
    assert_same_run(run, whole)
    assert "changes" not in json.loads((run / "settings.json").read_text())


def test_a_policy_built_unlike_the_runs_hears_of_every_difference(tmp_path):
    policy = train("dqn", tmp_path, total_steps=8).policy
    with pytest.raises(tl.UsageError) as caught:
        tl.resume(tmp_path, policy=tl.DQNPolicy(policy.observation_space, policy.action_space))
    assert all(f"policy's {name}=" in str(caught.value) for name in ("hidden_sizes", "lr", "n_step"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resume_that_drops_a_callback_says_so(tmp_path):
    def callbacks():
        return [at_step(0, id)]

    train_own("dqn", tmp_path, total_steps=8, callbacks=[f"{MY}:make_constant", *callbacks()])
    tl.resume(tmp_path, total_steps=12, callbacks=callbacks())
    with pytest.warns(UserWarning, match="without the callbacks that it had: at_step.<locals>.callback;"):
        tl.resume(tmp_path, total_steps=16)
    with pytest.warns(UserWarning, match="without the callbacks that it had: make_constant"):
        tl.resume(tmp_path, total_steps=20, callbacks=None)
    tl.resume(tmp_path, total_steps=24)
    assert [row["constant"] for row in rows(tmp_path / "progress.csv")] == ["7.0", "7.0", "7.0", "", ""]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"algorithm": "nowhere:Mine"},
            "cannot import 'nowhere:Mine', which should be a subclass of tl.Policy",
        ),
        ({"algorithm": f"{MY}:Scaled"}, f"'{MY}:Scaled' should be a subclass of tl.Policy"),
        ({"algorithm": {"path": f"{MY}:Doubled", "kwargs": {"bost": 1}}}, "did you mean 'boost'"),
        ({"callbacks": [f"{MY}:Tall"]}, f"cannot import '{MY}:Tall', which should be a callback"),
        ({"callbacks": ["Tally"]}, 'a callback is named as "module:Name"'),
        ({"callbacks": [f"{MY}:StepsToFile"]}, f"'{MY}:StepsToFile' should be a callback"),
        ({"callbacks": [f"{MY}:Scaled"]}, "should be a callback.*missing a required argument: 'env'"),
        ({"callbacks": [{"path": f"{MY}:Tally", "kwargs": {"nam": 1}}]}, "did you mean 'name'"),
        ({"loggers": [f"{MY}:Tally"]}, f"'{MY}:Tally' should be a logger"),
        ({"wrappers": [f"{MY}:Scale"]}, f"cannot import '{MY}:Scale'"),
    ],
)
def test_a_wrong_path_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(tl.UsageError, match=message):
        train_own(**{"algorithm": "dqn", "run_dir": tmp_path / "run"} | settings)
    assert not os.listdir(tmp_path)


def test_a_users_code_on_the_command_line(tmp_path, capsys):
    run = str(tmp_path / "run")
    scaled = json.dumps({"path": f"{MY}:Scaled", "kwargs": {"factor": 5}})
    line = "--total-steps 8 --hidden-sizes 8 --eval-episodes 1 --replay --no-progress --boost 1:0:50"
    flags = line.split()
    flags += ["--wrappers", f"{MY}:Scaled,{MY}:Scaled", scaled, "--callbacks", f"{MY}:constant"]
    assert main(["train", f"{MY}:Doubled", f"{MY}:five", "--run-dir", run, *flags]) == 0
    assert main(["resume", run, "--total-steps", "16", "--lr", "0.125", "--no-progress"]) == 0
    assert "return: last 100.0" in capsys.readouterr().out
    last = rows(tmp_path / "run" / "progress.csv")[-1]
    assert (last["env_step"], last["lr"], last["constant"]) == ("16", "0.125", "1.0")
    assert tl.resume(run).policy.boost == tl.Schedule(1, 0, 50)
    assert main(["resume", run, "--hidden-sizes", "16"]) == 2
    assert "hidden_sizes cannot change" in capsys.readouterr().err


def test_help_and_settings_show_a_users_own_settings(capsys):
    with pytest.raises(SystemExit):
        main(["train", f"{MY}:Doubled", "--help"])
    assert "--boost 1.0 How hard it tries, in %. --" in " ".join(capsys.readouterr().out.split())
    assert main(["settings", f"{MY}:Doubled", "CartPole-v1"]) == 0
    listed = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert (listed["--boost"], listed["--gamma"], listed["--preset"]) == ("1.0", "0.9", "classic")
