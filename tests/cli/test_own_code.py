"""A user's own classes in config files, sweeps, searches and reports, and in `eval` and `export`."""

import json
import sys
from pathlib import Path

import pytest

import tianshou_like as tl
from tests.cli import own_code
from tests.cli.test_sweep import toml
from tianshou_like.cli import main
from tianshou_like.experiments.settings import defaults
from tianshou_like.studies.config import read_config
from tianshou_like.studies.curves import find_runs, group
from tianshou_like.studies.grid import read_sweep
from tianshou_like.studies.search_space import make_space

MY = "tests.cli.own_code"
TINY = {"total_steps": 60, "num_envs": 1, "step_per_collect": 20, "eval_every": 60, "eval_episodes": 1}
TINY |= {"hidden_sizes": [4], "backend": "torch"}
CORRIDOR = {"algorithms": ["a2c"], "envs": [f"{MY}:Corridor"], **TINY}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def reported(folder):
    """Each variant and its final return, without the time that a report's figures take."""
    cells, _ = group(find_runs([Path(folder)])[0])
    return [(cell.variant, cell.final().mean) for cell in cells]


def test_a_users_class_is_swept_reported_evaluated_and_exported_under_its_own_name(capsys):
    config = CORRIDOR | {
        "algorithms": ["a2c", {"path": f"{MY}:Scaled", "kwargs": {"rate_scale": 3.0}}],
        "wrappers": [own_code.Paid],
        "grid": {"env_kwargs": {"length": [3, 5]}},
    }
    result = tl.sweep(config, out="out", progress=False)
    assert str(result) == "4 runs: 4 finished, 0 skipped, 0 failed"
    assert tl.sweep(config, out="out").skipped == result.runs
    assert tl.load_policy(result.runs[2], cls=own_code.Scaled).settings["lr"] == 3e-3

    rows = [(row.env, row.variant, row.final_mean) for row in tl.report(result.folder).returns]
    variants = ("a2c", "scaled rate_scale=3")
    assert rows == [(f"{MY}:Corridor length={n}", name, 2 * n) for n in (3, 5) for name in variants]

    capsys.readouterr()
    assert main(["eval", "out"]) == 0
    output = capsys.readouterr()
    scores = {line.partition(": ")[0]: line.split(" return ")[1][:4] for line in output.out.splitlines()}
    assert scores == dict(zip(map(str, result.runs), ["6.00", "10.0"] * 2))
    assert main(["export", str(result.runs[2]), "a.onnx"]) == 0
    assert "agrees with the policy" in capsys.readouterr().out
    for line in ("export out b.onnx", "eval out --video a.mp4"):
        assert main(line.split()) == 2
        assert "give one, such as out/" in capsys.readouterr().err


def test_a_callback_runs_once_a_collect_in_a_run_that_fails_and_is_resumed():
    config = CORRIDOR | {"callbacks": f"{MY}:stumble", "checkpoint_every": 20}
    Path("stumble").touch()
    failed = tl.sweep(config, progress=False)
    [(run_dir, reason)] = failed.failures.items()
    assert (failed.runs, "RuntimeError: stumbled" in reason) == ((), True)
    Path("stumble").unlink()
    assert tl.sweep(config, progress=False).runs == (run_dir,)
    assert Path("seen").read_text().split() == ["20", "40", "60"]


def test_runs_with_other_code_are_never_mixed():
    [run_dir] = tl.sweep(CORRIDOR, progress=False).runs
    record = json.loads((run_dir / "settings.json").read_text())
    del record["train"]["settings"]["wrappers"]  # as in a sweep from before there were any
    (run_dir / "settings.json").write_text(json.dumps(record))
    changes = {
        f"algorithm=a2c, which is now {MY}:A2CPolicy": {"algorithms": [own_code.A2CPolicy]},
        f"wrappers=none, which is now {MY}:Paid": {"wrappers": [own_code.Paid]},
        f"which is now {MY}:stumble": {"callbacks": [own_code.stumble]},
    }
    for message, change in changes.items():
        with pytest.raises(tl.UsageError, match=message):
            tl.sweep(CORRIDOR | change)

    tl.train("a2c", f"{MY}:Corridor", seed=1, run_dir="runs/paid", wrappers=[own_code.Paid], **TINY)
    assert reported("runs") == [("a2c wrappers=none", 2), (f"a2c wrappers={MY}:Paid", 4)]


def test_classes_of_one_name_are_told_apart_by_their_paths():
    jobs = read_sweep(CORRIDOR | {"algorithms": [tl.A2CPolicy, own_code.A2CPolicy, f"{MY}:Scaled"]})
    assert [job.variant for job in jobs] == ["a2c", f"{MY}:A2CPolicy", "scaled"]


def test_a_default_that_no_file_can_hold_is_no_setting_of_a_job():
    [job] = read_sweep({"algorithms": [own_code.Plain], "envs": ["CartPole-v1"]})
    assert (job.resolved()["lr"], "hook" in job.resolved()) == (0.1, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithms": ["no_such:Thing"]}, "cannot import 'no_such:Thing'"),
        ({"algorithms": [f"{MY}:Paid"]}, "Paid' should be a subclass of tl.Policy"),
        ({"algorithms": [{"path": f"{MY}:Scaled", "kwargs": {"rate_scal": 1}}]}, "did you mean 'rate_scale'"),
        ({"algorithms": [own_code.Scaled, "a2c"], "rate_scale": 2}, "a2c on .*rate_scale"),
        ({"algorithms": [type("Local", (tl.A2CPolicy,), {})]}, "in a module of its own"),
        ({"wrappers": [f"{MY}:Payed"]}, "cannot import .*Payed"),
        ({"wrappers": [{"path": f"{MY}:Paid", "kwargs": {"wag": 1}}]}, "did you mean 'wage'"),
        ({"callbacks": [f"{MY}:Corridor"]}, "Corridor' should be a callback"),
        ({"loggers": [f"{MY}:Corridor"]}, "Corridor' should be a logger"),
        ({"env_kwargs": {"pay": own_code.Paid}}, "cannot be written in a config file"),
        ({"seeds": range(10**12)}, "at most 100,000"),
    ],
)
def test_a_wrong_path_kind_or_argument_is_an_error_before_anything_runs(change, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.sweep(CORRIDOR | change)
    assert not list(Path().iterdir())


def test_a_config_file_names_a_module_in_the_current_folder_and_keeps_its_arguments_as_written(monkeypatch):
    Path("beside_config.py").write_text(f"from {MY} import Paid, Scaled")
    monkeypatch.delitem(sys.modules, "beside_config", raising=False)
    config = toml(TINY | {"algorithm": "beside_config:Scaled", "env": f"{MY}:Corridor", "rate-scale": 2})
    Path("c.toml").write_text(
        config + 'wrappers = [{ path = "beside_config:Paid", kwargs = { wage = 4.0 } }]'
    )
    assert main(["train", "--config", "c.toml", "--run-dir", "r"]) == 0
    assert tl.load_policy("r", cls=own_code.Scaled).settings["lr"] == 2e-3
    assert Path("r/eval.csv").read_text().splitlines()[1].startswith("60,8.0,")
    assert repr(read_config("c.toml")["wrappers"][0]["kwargs"]) == "{'wage': 4.0}"


def test_a_users_class_is_tuned_under_its_own_name_and_its_best_settings_train():
    space = {"rate_scale": [5.0], "wrappers": [[{"path": f"{MY}:Paid", "kwargs": {"wage": 3.0}}]]}
    options = {"trials": 1, "check_seeds": 0, "fixed": ["step_per_collect"], "progress": False}
    result = tl.tune(own_code.Scaled, f"{MY}:Corridor", space=space, **options, **TINY)
    assert result.score == 6
    assert result.config.parent.name.startswith("tune-scaled-")
    assert reported(result.config.parent) == [("scaled trial 0", 6)]
    assert main(["train", "--config", str(result.config), "--run-dir", "r"]) == 0
    assert tl.load_policy("r", cls=own_code.Scaled).settings["lr"] == 5e-3


def test_a_class_searches_what_its_nearest_built_in_ancestor_does_or_the_shared_settings_that_it_has():
    def searched(algorithm, cls):
        return make_space(algorithm, {"total_steps": 1000}, defaults(cls), None, ())

    assert searched(f"{MY}:Scaled", own_code.Scaled) == searched("a2c", tl.A2CPolicy)
    assert list(searched(f"{MY}:Plain", own_code.Plain)) == ["lr"]


def test_eval_gives_each_env_its_own_arguments_and_names_those_that_it_leaves_behind(capsys):
    envs = {"env_kwargs": {"length": 3}, "test_env": f"{MY}:Hall", "test_env_kwargs": {"length": 7}}
    tl.train("a2c", f"{MY}:Corridor", run_dir="r", wrappers=[own_code.Paid], progress=False, **envs, **TINY)

    def scored(*flags):
        capsys.readouterr()
        assert main(["eval", "r", *flags]) == 0
        output = capsys.readouterr()
        return float(output.out.split(" return ")[1].split()[0]), output.err

    assert scored()[0] == scored("--env", f"{MY}:Hall")[0] == 14
    assert scored("--env", f"{MY}:Corridor")[0] == 6
    score, errors = scored("--env", f"{MY}:Alley")
    assert score == 4
    assert "is built without the run's env_kwargs={'length': 7}" in errors


def test_eval_goes_on_past_a_run_that_has_no_policy(capsys):
    for name in "ab":
        tl.train("a2c", f"{MY}:Corridor", run_dir=f"runs/{name}", progress=False, **TINY)
    for path in Path("runs/a").glob("*policy.h5"):
        path.unlink()
    assert main(["eval", "runs"]) == 1
    output = capsys.readouterr()
    assert output.out.startswith(f"runs/b: {MY}:Corridor: return 2.00")
    assert "error: runs/a: " in output.err


def test_eval_scores_several_runs_on_a_changed_env_as_json(capsys):
    options = {"wrappers": [own_code.Paid], "progress": False, **TINY}
    for name, length in (("a", 3), ("b", 5)):
        tl.train("a2c", f"{MY}:Corridor", run_dir=name, env_kwargs={"length": length}, **options)

    def scored(*flags):
        capsys.readouterr()
        assert main(["eval", "a", "b", "--json", "--episodes", "2", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert [(row["run"], row["returns"]) for row in scored()] == [("a", [6, 6]), ("b", [10, 10])]
    first, _ = scored("--env-kwargs", '{"pay": 7}', "--wrappers", "none")
    assert (first["env_kwargs"], first["return_mean"]) == ({"length": 3, "pay": 7}, 21)
    assert [row["lengths"] for row in scored("--max-episode-steps", "4")] == [[3, 3], [4, 4]]
    assert scored("--env", f"{MY}:Alley", "--env-kwargs", '{"pay": 7}')[0]["env_kwargs"] == {"pay": 7}
    assert main(["eval", "a", "--env-kwargs", "pay=7"]) == 2
    assert "--env-kwargs must be JSON" in capsys.readouterr().err
