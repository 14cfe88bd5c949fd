"""Results are skipped, merged and compared only if they come from the same task, data, code and settings."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import tianshou_like as tl
from tests.cli.advice_envs import Lever
from tests.studies.test_benchmark import run_mujoco
from tianshou_like.cli import main
from tianshou_like.studies.curves import find_runs, group

LEVER = "tests.cli.advice_envs:Lever"
SMALL = {"total_steps": 40, "num_envs": 1, "step_per_collect": 10, "eval_every": 10, "eval_episodes": 1}
SMALL |= {"hidden_sizes": [4], "backend": "torch", "replay": True}
SOURCE = "import tianshou_like as tl\n\nclass Mine(tl.A2CPolicy):\n    sign = 1\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_idea", None)


def write_idea(source=SOURCE):
    """As if in a new process."""
    Path("my_idea.py").write_text(source)
    sys.modules.pop("my_idea", None)


def train(name, env=LEVER, algorithm="a2c", **settings):
    return tl.train(algorithm, env, run_dir=f"runs/{name}", progress=False, **(SMALL | settings))


def rows(folder="runs", **options):
    cells, _ = group(find_runs([Path(folder)], **options)[0])
    return [(cell.env.removeprefix(LEVER), cell.variant, len(cell.runs), cell.final().mean) for cell in cells]


def test_a_sweep_goes_on_after_a_new_comment_but_not_after_a_flipped_sign():
    def sweep(seeds, **options):
        config = {"algorithms": ["my_idea:Mine"], "envs": [LEVER], "seeds": seeds, **SMALL}
        return tl.sweep(config, progress=False, **options)

    write_idea()
    sweep([0])
    write_idea(f"# A comment\n{SOURCE}")
    assert len(sweep([0, 1]).skipped) == 1
    assert rows() == [("", "mine", 2, 1)]

    write_idea(SOURCE.replace("= 1", "= -1"))
    with pytest.raises(tl.UsageError, match=r"other code of its algorithm.*same_code=True"):
        sweep("0-2")
    assert len(sweep("0-2", same_code=True).runs) == 3
    report = tl.report("runs")
    assert sorted(row.seeds for row in report.returns) == [1, 2]
    assert "the code of their algorithm differs" in " ".join(report.notes)
    assert rows(same_code=True) == [("", "mine", 3, 1)]


def test_a_search_is_not_carried_on_with_other_code():
    options = {"trials": 1, "check_seeds": 0, "progress": False, "fixed": ["step_per_collect"], **SMALL}
    write_idea()
    tl.tune("my_idea:Mine", LEVER, **options)
    write_idea(SOURCE.replace("= 1", "= -1"))
    with pytest.raises(tl.UsageError, match="other code of its algorithm"):
        tl.tune("my_idea:Mine", LEVER, **options)


def test_a_run_that_recorded_no_digest_is_a_seed_like_the_others():
    write_idea()
    for seed in (0, 1):
        train(seed, algorithm="my_idea:Mine", seed=seed)
    record = json.loads(Path("runs/0/settings.json").read_text())
    del record["digests"], record["commit"]
    Path("runs/0/settings.json").write_text(json.dumps(record))
    assert rows() == [("", "mine", 2, 1)]


def test_a_run_from_before_a_default_changed_is_a_seed_of_the_former_behaviour(add):
    add({100: 1})
    add({100: 3}, seed=1, normalize_rewards=False)
    add({100: 9}, seed=2, normalize_rewards=True)
    assert rows() == [("A", "ppo normalize_rewards=false", 2, 2), ("A", "ppo normalize_rewards=true", 1, 9)]


def test_a_run_that_was_resumed_with_another_rate_or_other_code_is_a_variant_of_its_own():
    write_idea()
    for seed, (lr, steps) in enumerate([(1e-3, 40), (1e-3, 30), (0.0, 30)]):
        train(seed, algorithm="my_idea:Mine", seed=seed, lr=lr, total_steps=steps)
        tl.resume(f"runs/{seed}", total_steps=40, lr=1e-3, eval_episodes=2)
    names = [("mine before_resume=lr=0.0 until 30", 1), ("mine before_resume=none", 2)]
    assert [row[1:3] for row in rows()] == names

    shutil.rmtree("runs/2")
    train(2, algorithm="my_idea:Mine", seed=2, lr=1e-3, total_steps=30)
    write_idea(SOURCE.replace("= 1", "= -1"))
    tl.resume("runs/2", total_steps=40)
    assert sorted(row[2] for row in rows()) == [1, 2]
    assert rows(same_code=True) == [("", "mine", 3, 1)]


def test_runs_composed_by_hand_record_their_envs():
    def compose(name, env, **options):
        with tl.make_envs(env, **options) as envs, tl.make_envs(env, **options) as test_envs:
            policy = tl.A2CPolicy(envs.observation_space, envs.action_space, seed=name, backend="torch")
            collector = tl.Collector(policy, envs, tl.CachedReplayBuffer(10))
            settings = {"step_per_collect": 10, "eval_episodes": 1, "progress": False}
            tl.Trainer(policy, collector, test_envs=test_envs, run_dir=f"runs/{name}", **settings).run(10)

    compose(0, "CartPole-v1", max_episode_steps=5)
    compose(1, lambda: gym.make("CartPole-v1", max_episode_steps=5))
    compose(2, "MountainCar-v0", max_episode_steps=5)
    compose(3, lambda: gym.make("MountainCar-v0", max_episode_steps=3))
    compose(4, lambda: Lever(7))
    assert rows() == [
        ("CartPole-v1", "a2c", 2, 5),
        ("Lever", "a2c", 1, 7),
        ("MountainCar-v0 max_episode_steps=3", "a2c", 1, -3),
        ("MountainCar-v0 max_episode_steps=5", "a2c", 1, -5),
    ]


def test_algorithms_that_are_scored_on_other_tasks_are_not_compared():
    train("a", env_kwargs={"prize": 2})
    train("b", algorithm="ppo", env_kwargs={"prize": 9}, batch_size=10)
    assert [row[0] for row in rows()] == [" env_kwargs={prize=2}", " env_kwargs={prize=9}"]


def test_seeds_that_a_callback_stopped_count_with_their_last_return():
    def stop_if_told(trainer):
        if trainer.evaluations and trainer.policy.seed < 2:
            trainer.stop()
        elif trainer.policy.seed == 2:
            trainer.test_envs.set_attr("prize", 63)

    for seed in range(3):
        train(seed, seed=seed, callbacks=[stop_if_told], env_kwargs={"prize": 3})
    assert rows() == [("", "a2c", 3, 23)]


class Keyed(Lever):
    def __init__(self, api_key):
        super().__init__(len(api_key))


def test_no_secret_is_in_a_sweeps_names_a_report_or_an_error(capsys):
    config = {"algorithms": ["a2c"], "envs": [f"{__name__}:Keyed"], **SMALL}
    result = tl.sweep(config | {"grid": {"env_kwargs": {"api_key": ["hunter2", "hunter22"]}}})
    assert [row.final_mean for row in tl.report(result.folder).returns] == [7, 8]
    tl.sweep(config | {"env_kwargs": {"api_key": "hunter2"}}, out="fixed")
    with pytest.raises(tl.UsageError, match="env_kwargs") as error:
        tl.sweep(config | {"env_kwargs": {"api_key": "hunter3"}}, out="fixed")
    files = [path for path in Path().rglob("*") if path.is_file()]
    holders = {path.name for path in files if b"hunter" in path.read_bytes()}
    assert holders <= {"settings.json"}
    assert "hunter" not in f"{files} {error.value} {capsys.readouterr()}"


def test_a_strangers_unfinished_sweep_is_resumed_only_with_trust(monkeypatch, tmp_path):
    config = {"algorithms": ["a2c"], "envs": [LEVER], **SMALL}
    [run] = tl.sweep(config, progress=False).runs
    (run / "job.json").write_text(
        (run / "job.json").read_text().replace('"finished": true', '"finished": false')
    )
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    with pytest.raises(tl.UsageError, match="trust=True"):
        tl.sweep(config, progress=False)
    assert tl.sweep(config, progress=False, trust=True).runs == (run,)


def benchmark(*flags, **settings):
    table = {"algorithms": ["a2c"], "envs": [LEVER], "seeds": "0-1"} | SMALL | settings
    Path("s.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))
    return run_mujoco.main(["--sweep", "s.toml", "--commit", "abc", *flags])


def test_the_benchmark_takes_no_old_curve_for_an_ablation_and_keeps_a_users_results_apart():
    write_idea()
    assert benchmark("--seeds", "0") == 0
    for seed in "01":
        with pytest.raises(tl.UsageError, match=r"gamma=0\.99, which is now 0\.5.*give the variant a name"):
            benchmark("--seeds", seed, gamma=0.5)
    assert benchmark("--seeds", "0", "--algorithms", "my_idea:Mine", "a2c", gamma=0.5, name="short") == 0
    folders = sorted(path.parent.name for path in Path("runs/benchmark/results").rglob("*.csv"))
    assert folders == ["a2c", "a2c+short", "mine+short"]
    assert [row[1] for row in rows()] == ["a2c", "a2c short", "mine short"]


def test_the_benchmark_records_no_untrained_policy():
    with pytest.raises(tl.UsageError, match="would make no update, as it begins with 40 random steps"):
        benchmark(algorithms=["dqn"], start_steps=40)
    assert not Path("runs").exists()


def test_a_run_that_was_handed_over_is_trained_again_with_its_changes(monkeypatch, tmp_path, capsys):
    write_idea()
    train("a", "CartPole-v1", "my_idea:Mine", seed=3, lr=0.1, total_steps=20)
    first = tl.resume("runs/a", total_steps=60, lr=0.01)
    Path("handed").mkdir()
    shutil.copy("runs/a/settings.json", "handed")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    assert main(["rerun", "handed", "--run-dir", "again"]) == 2
    assert not Path("again").exists()
    capsys.readouterr()

    assert main(["rerun", "handed", "--run-dir", "again", "--trust"]) == 0
    assert capsys.readouterr().err.startswith("no code or version is known to differ")
    assert Path("again/eval.csv").read_text() == Path("runs/a/eval.csv").read_text()
    write_idea(SOURCE.replace("= 1", "= -1"))
    second = tl.rerun("handed")
    assert "algorithm_digest: was " in capsys.readouterr().err
    assert all(a.equal(b) for a, b in zip(first.policy.parameters(), second.policy.parameters(), strict=True))
