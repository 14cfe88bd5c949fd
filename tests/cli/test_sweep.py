"""`sweep` and `train --config`, as a user runs them."""

import csv
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import tianshou_like as tl
from tianshou_like.cli import main

SMALL = {
    "total_steps": 400,
    "num_envs": 1,
    "step_per_collect": 20,
    "eval_every": 200,
    "eval_episodes": 2,
    "hidden_sizes": [8],
    "backend": "torch",  # which spares each process the loading of kernels
}
MOODY = {"envs": ["tests.cli.sweep_envs:Moody"], "replay": True}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def toml(table):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


def write_sweep(more="", **changes):
    Path("s.toml").write_text(toml({"algorithms": ["a2c"], "envs": ["CartPole-v1"]} | SMALL | changes) + more)


def sweep(*flags):
    return main(["sweep", "s.toml", "--workers", "2", *flags])


def logs(folder="runs/s"):
    return [path.read_text() for path in sorted(Path(folder).rglob("eval.csv"))]


def finished():
    return [json.loads(path.read_text())["finished"] for path in sorted(Path("runs").rglob("job.json"))]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_sweep_gives_the_logs_of_train_on_any_number_of_workers_and_can_be_reported(capsys):
    write_sweep(seeds=[0, 1])
    assert sweep() == 0
    assert "2/2 runs finished" in capsys.readouterr().err
    assert sweep("--workers", "1", "--out", "one") == 0
    alone = tl.train("a2c", "CartPole-v1", seed=1, run_dir="alone", **SMALL)
    assert logs() == logs("one")
    assert logs()[0] != logs()[1] == logs("alone")[0]

    assert main(["report", "alone", "runs/s/CartPole-v1/a2c/seed1", "--format", "svg"]) == 0
    with open("report/returns.csv") as file:
        [row] = csv.DictReader(file)
    assert (row["env"], row["variant"], row["seeds"]) == ("CartPole-v1", "a2c", "1")
    assert float(row["final_mean"]) == alone.evaluations[-1].return_mean
    assert "<svg" in Path("report/curves.svg").read_text()


def test_finished_runs_are_skipped_without_their_checkpoints_and_never_mixed_with_others(capsys):
    write_sweep()
    assert sweep("--delete-checkpoints") == 0
    run = Path("runs/s/CartPole-v1/a2c/seed0")
    assert not (run / "checkpoint.h5").exists()
    written = (run / "policy.h5").stat().st_mtime_ns

    write_sweep(seeds=[0, 1], checkpoint_every=300)
    assert sweep() == 0
    assert "2 runs: 1 finished, 1 skipped, 0 failed" in capsys.readouterr().out
    assert (run / "policy.h5").stat().st_mtime_ns == written
    assert (run.with_name("seed1") / "checkpoint.h5").exists()

    write_sweep(seeds=[7], gamma=0.5)  # a new seed too would be averaged with the old ones
    assert sweep() == 2
    errors = capsys.readouterr().err
    assert "seed0 was run with gamma=0.99, which is now 0.5" in errors
    assert "also holds 2 runs" in errors
    assert finished() == [True, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"envs": ["CartPole-v1", "CartPol-v1"]}, "did you mean 'CartPole-v1'"),
        ({"algorithms": ["a2c", "td3"]}, "td3 on CartPole-v1"),
        ({"grid.gamma": [0.9, 1.5]}, "gamma must be"),
        ({"algorithms": ["ppo", "a2c"], "clip_range": 0.1}, "'clip_range' is a setting of ppo"),
    ],
)
def test_one_bad_combination_stops_the_sweep_before_its_first_run(capsys, changes, message):
    write_sweep(**changes)
    assert sweep() == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_dry_run_lists_the_runs_and_writes_nothing(capsys):
    write_sweep(seeds="3-4")
    assert sweep("--dry-run") == 0
    assert "a2c on CartPole-v1, seed 4, 400 env steps" in capsys.readouterr().out
    assert not Path("runs").exists()


def test_a_run_that_raises_or_is_killed_fails_alone_and_is_resumed_next_time(capsys):
    grid = 'grid.env_kwargs = [{mood = "die"}, {mood = "none"}, {mood = "raise"}]'
    write_sweep(grid, **MOODY, checkpoint_every=60)
    Path("die").touch()
    Path("raise").touch()
    assert sweep() == 1
    output = capsys.readouterr().out
    for text in ("1 finished, 0 skipped, 2 failed", "signal 9", "the pole fell off"):
        assert text in output
    assert finished() == [False, True, False]
    assert "Traceback" in next(Path("runs").glob("s/*/*raise*/*/output.log")).read_text()

    Path("die").unlink()
    Path("raise").unlink()
    assert sweep() == 0
    assert finished() == [True] * 3
    assert len(set(logs())) == 1


def sweep_in_own_group():
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(sweep())


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 143), (os.kill, signal.SIGKILL, -9)],
)
def test_a_stopped_sweep_leaves_checkpoints_and_no_process_and_carries_on_exactly(send, number, status):
    write_sweep('env_kwargs = {mood = "dawdle"}', **MOODY, seeds="0-2")
    whole = tl.train("a2c", MOODY["envs"][0], seed=1, run_dir="whole", **SMALL)
    Path("dawdle").touch()
    process = multiprocessing.get_context("fork").Process(target=sweep_in_own_group)
    process.start()
    try:
        until(lambda: len(list(Path().glob("*.pid"))) == 2)
        send(process.pid, number)
        until(lambda: process.exitcode is not None)
    finally:
        process.kill()
    assert process.exitcode == status
    pids = [path.stem for path in Path().glob("*.pid")]
    if number == signal.SIGKILL:  # the runs have to find out for themselves
        until(lambda: not any(map(is_running, pids)))
    assert not any(map(is_running, pids))
    assert finished() == [False, False]
    assert len(list(Path("runs").rglob("checkpoint.h5"))) == 2

    Path("dawdle").unlink()
    assert sweep() == 0
    assert logs()[1] == logs("whole")[0]
    resumed = tl.load_policy(next(Path("runs").rglob("seed1")))
    assert all(a.equal(b) for a, b in zip(resumed.parameters(), whole.policy.parameters(), strict=True))


def test_arguments_override_a_config_file():
    config = {"algorithm": "A2C", "env": "CartPole-v1", "seed": 5, "run_dir": "a", "lr": 0.1, "gamma": 0.5}
    Path("c.toml").write_text(toml(SMALL | config | {"total_steps": 4e1}))

    def trained(folder):
        record = json.loads(Path(folder, "settings.json").read_text())
        run = record["train"]
        return (
            run["algorithm"],
            run["seed"],
            record["total_steps"],
            run["settings"]["lr"],
            run["settings"]["gamma"],
        )

    assert main(["train", "--config", "c.toml"]) == 0
    assert trained("a") == ("a2c", 5, 40, 0.1, 0.5)
    flags = ["--lr", "0.01", "--seed", "0", "--total-steps", "20", "--run-dir", "b"]
    assert main(["train", "--config", "c.toml", *flags]) == 0
    assert trained("b") == ("a2c", 0, 20, 0.01, 0.5)
    assert main(["train", "ppo", "--config=c.toml", "--run-dir", "c"]) == 0
    assert trained("c") == ("ppo", 5, 40, 0.1, 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "no algorithm is given"),
        (["train", "ppo", "--config", "c.toml"], 'add env = "..." to c.toml'),
        (["train", "--config", "d.toml"], "d.toml does not exist"),
        (["sweep", "s.toml", "--workers", "0"], "workers must be a whole number"),
        (["sweep", "s.toml", "--out", "c.toml"], "c.toml is a file"),
        (["sweep", "s.toml", "--worker", "1"], "did you mean '--workers'"),
    ],
)
def test_a_bad_command_names_its_fault(capsys, arguments, message):
    write_sweep()
    Path("c.toml").touch()
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
