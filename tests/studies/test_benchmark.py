"""The benchmark's scripts, on one tiny run and on made-up results in temporary folders."""

import dataclasses
import functools
import importlib
import io
import json
import re
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from matplotlib.figure import Figure

import tianshou_like as tl
from tianshou_like.core.digests import source_digest
from tianshou_like.studies.benchmark import choose_jobs
from tianshou_like.studies.grid import read_sweep
from tianshou_like.training.provenance import library_commit

ROOT = Path(__file__).parents[2]


def script(name):
    with mock.patch.object(sys, "path", [str(ROOT / "benchmark"), *sys.path]):
        return importlib.import_module(name)


run_mujoco, time_to_score, publish = script("run_mujoco"), script("time_to_score"), script("publish")
results, pictures = script("publishing.results"), script("publishing.pictures")


@pytest.fixture
def page(tmp_path):
    names = ("the time to score", "the protocol's results")
    parts = "".join(f"{publish.BEGIN.format(name)}\nstale\n{publish.END}\n" for name in names)
    (tmp_path / "page.md").write_text(f"above\n{parts}below\n")

    def published():
        publish.main(["--results", str(tmp_path / "results"), "--page", str(tmp_path / "page.md")])
        return re.sub(" +", " ", (tmp_path / "page.md").read_text())

    return published


@pytest.fixture
def add(tmp_path):
    def add_result(algorithm, env, seed, curve, steps=None, folder="", **settings):
        facts = {"algorithm": algorithm, "env": env, "seed": seed, "total_steps": steps or max(curve)}
        facts |= {"commit": "abc", "cpu": "abacus", "versions": {"tianshou_like": "9"}, "settings": settings}
        facts |= {"cpu_seconds": 60.0, "wall_seconds": 120.0}
        lines = [f"# {name}: {json.dumps(value)}" for name, value in facts.items()]
        lines += ["env_step,return_mean", *(f"{step},{value}" for step, value in curve.items())]
        (tmp_path / "results" / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "results" / folder / f"{algorithm}-{env}-{seed}.csv").write_text("\n".join(lines))

    return add_result


def test_the_protocol_takes_the_presets_and_the_slice_keeps_its_order():
    protocol, part = (read_sweep(ROOT / f"benchmark/sweeps/{name}.toml") for name in ("protocol", "slice"))
    assert len(protocol) == 5 * 9 * 10
    assert {job.folder for job in part} < {job.folder for job in protocol}
    for job in protocol[:45]:
        assert job.settings == {"total_steps": 10**6}
        every = pytest.approx(30_000, rel=0.05) if job.algorithm in ("ppo", "a2c") else 5000
        assert (job.resolved()["eval_every"], job.resolved()["eval_episodes"]) == (every, 10)
    stages = groupby(part, lambda job: (job.algorithm in ("ppo", "a2c"), job.settings["total_steps"]))
    assert [len(list(jobs)) for _, jobs in stages] == [27, 3, 27, 6, 27, 1]
    for job in part:
        updates = job.budget() - job.resolved()["start_steps"]
        assert results.plain(job.env) in results.PUBLISHED["returns"][job.algorithm][str(updates)]


def test_filters_narrow_a_sweep():
    jobs = read_sweep(ROOT / "benchmark/sweeps/protocol.toml")
    chosen = choose_jobs(jobs, ["SAC"], ["hopper", "Ant-v4"], ["1-2"], 5e4)
    assert [(job.env, job.seed) for job in chosen] == [
        (e, s) for s in (1, 2) for e in ("Ant-v4", "Hopper-v4")
    ]
    assert {(job.algorithm, job.settings["total_steps"]) for job in chosen} == {("sac", 50_000)}
    with pytest.raises(tl.UsageError, match="did you mean 'hopper'"):
        choose_jobs(jobs, None, ["Hoper"], None, None)
    with pytest.raises(tl.UsageError, match="no seed 100"):
        choose_jobs(jobs, None, None, ["100"], None)


def test_the_recorded_results_are_those_of_todays_protocol(capsys):
    pytest.importorskip("mujoco")
    assert run_mujoco.main(["--commit", "abc", "--envs", "HalfCheetah", "--seeds", "0", "--list"]) == 0
    assert capsys.readouterr().out == "5 runs chosen, 5 already recorded\n"


class Slow(tl.TD3Policy):
    tau: float = tl.setting(0.25, "Its own default.")
    defaults = dataclasses.replace(tl.TD3Policy.defaults, batch_size=7)


def test_a_subclass_gets_its_parents_protocol_and_its_own_defaults_win():
    jobs = read_sweep(ROOT / "benchmark/sweeps/protocol.toml")
    parent, own = (job.resolved() for job in choose_jobs(jobs, ["td3", f"{__name__}:Slow"], ["Ant"], ["0"]))
    assert own == parent | {"tau": 0.25, "batch_size": 7}
    assert own["start_steps"] == 25_000


@pytest.mark.parametrize(
    ("commit", "algorithm", "folder"),
    [
        ("abc", "td3", ROOT / "benchmark/results/td3"),
        ("abc", f"{__name__}:Slow", "runs/benchmark/results/slow"),
        ("abc-dirty-f00", "td3", "runs/benchmark-dirty-f00/results/td3"),
        ("source-f00", "td3", "runs/benchmark/results/td3"),
    ],
    ids=["ours", "a subclass", "an edited library", "an unknown commit"],
)
def test_only_our_own_code_gives_results_that_go_among_ours(commit, algorithm, folder):
    with mock.patch.object(run_mujoco, "run_benchmark") as run:
        run_mujoco.main(["--commit", commit, "--algorithms", algorithm])
    jobs, result_path, _ = run.call_args.args
    assert result_path(jobs[0]).parent == Path(folder)


def test_a_run_becomes_a_result_that_is_skipped_anywhere(tmp_path, capsys):
    pytest.importorskip("mujoco")
    arguments = ["--algorithms", "sac", "--envs", "InvertedPendulum", "--seeds", "3", "--steps", "10001"]
    arguments += ["--results", str(tmp_path / "results"), "--runs", str(tmp_path / "runs"), "--commit", "abc"]
    assert run_mujoco.main(arguments) == 0
    run, facts = results.read_result(tmp_path / "results/sac/InvertedPendulum-v4-10001-seed3.csv")
    [log] = tmp_path.rglob("eval.csv")
    assert run.values.tolist() == pytest.approx(
        [float(row.split(",")[1]) for row in log.read_text().split()[1:]]
    )
    assert (facts["commit"], facts["seed"], facts["settings"]["start_steps"]) == ("abc", 3, 10_000)
    assert "mujoco" in facts["versions"]
    assert min(facts["cpu_seconds"], facts["wall_seconds"]) > 0
    assert not list(tmp_path.rglob("checkpoint.h5"))

    shutil.rmtree(tmp_path / "runs")
    assert run_mujoco.main(arguments) == 0
    assert "1 run chosen, 1 already recorded" in capsys.readouterr().out
    assert not (tmp_path / "runs").exists()
    found = results.read_protocol(tmp_path / "results")
    [cell] = results.cells_of(found, {("InvertedPendulum-v4", "sac"): 10_001})
    assert (cell.peak().mean, results.made_by(cell.runs)) == (run.values[-1], f"{tl.__version__} (abc)")


def test_the_commit_is_that_of_the_library_in_use(tmp_path):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    source = tmp_path / "tianshou_like/__init__.py"
    source.parent.mkdir()
    source.touch()
    commit = functools.partial(library_commit.__wrapped__, source.parent)
    git("init")
    git("commit", "--allow-empty", "-m", "A checkout that only surrounds the library")
    assert commit() == f"source-{source_digest(source.parent)}"
    git("add", "tianshou_like")
    git("commit", "-m", "The library")
    assert commit() == git("rev-parse", "HEAD")
    source.write_text("edited = True")
    edited = commit()
    assert edited.startswith(git("rev-parse", "HEAD") + "-dirty-")
    source.write_text("edited = False")
    assert commit() != edited
    (tmp_path / "tianshou_like-1.dist-info").mkdir()
    (tmp_path / "tianshou_like-1.dist-info/direct_url.json").write_text('{"vcs_info": {"commit_id": "f00"}}')
    assert commit() == "f00"


def test_without_results_the_page_claims_none(page, tmp_path):
    (tmp_path / "page-1000.png").touch()
    text = page()
    assert "27 have not been run" in text
    assert "45 have not been run" in text
    assert (text[:5], text[-6:], "stale" in text) == ("above", "below\n", False)
    assert not list(tmp_path.glob("*.png"))


def test_cells_stand_beside_the_published_figures(add, page, tmp_path):
    add("ppo", "Hopper-v4", 0, {500_000: 2000, 10**6: 1000})
    add("ppo", "Hopper-v4", 1, {500_000: 1800, 10**6: 2000})
    add("td3", "Ant-v4", 0, {300_000: 0, 10**6: 4300}, start_steps=25_000)
    text = page()
    assert "| 2 | ▼ 1900 ± 141 | 2609.3 ± 700.8 | 1500 ± 707 | \\~1850 | \\~2330 | 60 s | 9 (abc) |" in text
    assert "| Ant-v4 † | 1 | 4300 | 5053.9 ± 762.4 | 4300 |" in text
    assert "Of the 45 cells, 0 have at least three seeds, 2 have fewer, and 43 have not been run" in text
    assert "| 3 | 3.0 min | abacus |" in text  # each run's time counts once
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["page-1000000.png", "page-table.png"]


def test_the_table_compares_trained_policies_after_as_many_updates(add, page):
    add("sac", "Hopper-v4", 0, {100_000: 3000, 300_000: 3300, 10**6: 9000}, start_steps=10_000)
    add("sac", "Hopper-v4", 1, {100_000: 3900, 300_000: 3310}, start_steps=10_000)
    add("sac", "Hopper-v4", 2, {100_000: 3000, 300_000: 3320}, start_steps=10_000)
    add("ddpg", "Ant-v4", 0, {25_000: 1000, 30_000: -194, 300_000: -300}, start_steps=25_000)
    add("ddpg", "Hopper-v4", 0, {50_000: 3000}, start_steps=25_000)
    add("td3", "Hopper-v4", 0, {300_000: 1}, start_steps=5)
    text = page()
    assert "| Hopper-v4 | SAC | 290,000 | 3 | 3310 ± 10 | 3385.8 ± 131.3 | 3310 ± 10 | 9 (abc) |" in text
    assert "| Ant-v4 † | DDPG | 275,000 | 1 | ▼ -194.0 | -102.3 ± 91.2 |" in text
    assert "| Hopper-v4 | TD3 | 299,995 | 1 | 1.00 | | 1.00 |" in text
    assert "Of the 27 cells, 1 have at least three seeds, 2 have fewer, and 24 have not been run" in text


def test_tianshous_curve_lies_behind_ours_on_one_axis_of_updates(add, tmp_path):
    add("td3", "Hopper-v4", 0, {25_000: 9, 35_000: 1, 300_000: 2}, start_steps=25_000)
    figure = Figure(layout="constrained")
    found = results.read_protocol(tmp_path / "results")
    publish.protocol.draw_short(results.cells_of(found, publish.protocol.SHORT), figure)
    [axes] = figure.axes
    theirs, ours = (line.get_xydata().tolist() for line in axes.lines)
    assert ours == [[10_000, 1], [275_000, 2]]
    assert theirs[0] == [10_000, results.PUBLISHED_CURVES["td3"]["Hopper"]["mean"][0]]
    assert axes.get_xlim() == (0, 275_000)


SPEEDS = {"one_thread": 1000, "two_threads": 2000, "sb3": 400, "tianshou": 100 / 3}


@pytest.fixture
def add_race(add, tmp_path):
    def add_timed(env, seed, returns, minutes, speeds=SPEEDS, **settings):
        curve = {1000 * (i + 1): f"{value},{60 * t}" for i, (value, t) in enumerate(zip(returns, minutes))}
        add("ppo", env, seed, curve, folder="fast", **settings)
        path = tmp_path / f"results/fast/ppo-{env}-{seed}.csv"
        path.write_text(path.read_text().replace("return_mean", "return_mean,train_seconds"))
        path.with_name(f"{env}-speeds.json").write_text(json.dumps(speeds))

    return add_timed


def test_a_score_is_reached_when_the_mean_of_three_seeds_has_it_in_time(add_race, page):
    add_race("Swimmer-v4", 0, [360, 360, 360], [1, 3, 6])
    add_race("Swimmer-v4", 1, [0, 330, 360], [1, 4, 6])
    add_race("Swimmer-v4", 2, [360, 330, 330], [1, 8, 9])
    for seed in range(3):
        add_race("Hopper-v4", seed, [3000, 3541], [1, 2])  # short of it
        add_race("Walker2d-v4", seed, [0, 6000], [1, 51], {"one_thread": 9, "tianshou": 40})  # late
    add_race("Ant-v4", 0, [6000], [1], lr=0.1)  # too few
    text = page()
    assert "**1 of the 6 scores are reached" in text
    assert "| Swimmer-v4 | PPO | 340 | 2,000 | 5.0 | 2.5 | 12.5 | 500 |" in text
    assert "| Swimmer-v4 | 3 | 340 | 350.0 ± 17.3 | 350.0 ± 17.3 | 3,000 | 7.0 |" in text
    assert "| Walker2d-v4 | PPO | 5007 | 2,000 | 51.0 | | | 417 |" in text
    assert "| Hopper-v4 | PPO | 3542 | not reached | | | | 500 |" in text
    assert "| Hopper-v4 | 3 | 3542 | 3541 ± 0 |" in text
    assert "45 have not been run" in text  # of the protocol
    add_race("Ant-v4", 1, [6000], [1], lr=1)
    with pytest.raises(tl.UsageError, match="differ in their settings"):
        page()


def test_a_timed_run_becomes_a_result(tmp_path, page, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    monkeypatch.setattr(time_to_score, "time_briefly", lambda python, env: SPEEDS)
    arguments = f"--envs Swimmer --seeds 11 --steps 64 --peers none --commit abc --runs {tmp_path}/runs"
    assert time_to_score.main([*arguments.split(), "--results", str(tmp_path / "results/fast")]) == 0
    [race] = publish.scores.read_races(tmp_path / "results")
    assert 0 < race.cell.wall_time() < race.facts[0]["cpu_seconds"]
    assert "| Swimmer-v4 | PPO | 340 | not reached | | | | 500 |" in page()
    (tmp_path / "results/fast/Swimmer-v4-speeds.json").unlink()
    with pytest.raises(tl.FileFormatError, match=r"speeds\.json is missing"):
        page()


def test_the_stopwatch_leaves_out_evaluations_and_carries_on_after_a_resume(monkeypatch):
    stopwatch, now, trainer = script("timing.stopwatch"), [100], mock.Mock()
    monkeypatch.setattr(stopwatch, "time", mock.Mock(process_time=lambda: now[0]))
    watch = stopwatch.Stopwatch()
    for _ in range(2):
        watch.on_start(trainer)
        now[0] += 3
        watch.before_evaluation(trainer)
        now[0] += 50
        watch.on_evaluation(trainer, None)
        now[0] += 1
        state, watch = watch.get_state(), stopwatch.Stopwatch()
        watch.set_state(state)
        now[0] += 20
    assert [call.args[1] for call in trainer.record.call_args_list] == [3, 7]


def test_a_game_that_stopped_at_its_target_stands_apart_from_the_protocol(add, page):
    game = {"steps": 5000, "folder": "atari/ppo", "target_return": 15}
    add("ppo", "PongNoFrameskip-v4", 0, {1000: -21}, **game)
    with pytest.raises(tl.FileFormatError, match="cut off"):
        page()
    add("ppo", "PongNoFrameskip-v4", 0, {1000: -21, 2000: 16.5}, **game)
    text = page()
    assert "| PPO | PongNoFrameskip-v4 | 0 | 2,000 | 16.5 | 60 s | 9 (abc) |" in text
    assert "45 have not been run" in text


def test_results_that_are_cut_off_or_of_mixed_settings_are_refused(add, page):
    add("ppo", "Hopper-v4", 0, {10: 1}, steps=20)
    with pytest.raises(tl.FileFormatError, match="cut off"):
        page()
    add("ppo", "Hopper-v4", 0, {10: 1}, lr=0.1)
    add("ppo", "Ant-v4", 0, {10: 1}, lr=0.2)
    with pytest.raises(tl.UsageError, match=r"lr=0\.1 and .* has 0\.2"):
        page()


def test_a_compact_figure_is_smaller_and_looks_the_same():
    from matplotlib.image import imread

    cells = results.cells_of(results.read_protocol(ROOT / "benchmark/results/td3"), publish.protocol.FULL)
    draw = functools.partial(publish.protocol.draw_full, cells[:2])
    full, small = publish.figures.render(draw, "png"), pictures.small_png(draw)
    before, after = (imread(io.BytesIO(png))[..., :3] for png in (full, small))
    assert len(small) < 0.6 * len(full)
    assert np.abs(after - before).mean() < 0.5 / 255


def test_the_tables_in_the_docs_are_those_of_the_recorded_results():
    text = (ROOT / "docs/benchmark.md").read_text()
    for part in (publish.score_blocks, publish.protocol_blocks):
        blocks = part(ROOT / "benchmark/results", lambda suffix, *_: f"(benchmark-{suffix}.png)")
        assert all(block in text for block in blocks), "run: make publish"
