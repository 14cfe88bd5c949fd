"""The benchmark's scripts, on one tiny run and on made-up results in temporary folders."""

import importlib.util
import io
import json
import re
import shutil
import subprocess
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

import tianshou_like as tl
from tianshou_like.experiments.config import read_sweep

ROOT = Path(__file__).parents[2]


def script(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "benchmark" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


run_mujoco, publish = script("run_mujoco"), script("publish")


@pytest.fixture
def page(tmp_path):
    (tmp_path / "page.md").write_text(f"above\n{publish.BEGIN}\nstale\n{publish.END}\nbelow\n")

    def published():
        publish.main(["--results", str(tmp_path / "results"), "--page", str(tmp_path / "page.md")])
        return re.sub(" +", " ", (tmp_path / "page.md").read_text())

    return published


@pytest.fixture
def add(tmp_path):
    def add_result(algorithm, env, seed, curve, steps=None, folder="", **settings):
        facts = {"algorithm": algorithm, "env": env, "seed": seed, "total_steps": steps or max(curve)}
        facts |= {"commit": "abc", "cpu": "abacus", "versions": {}, "settings": settings}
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
    assert [len(list(jobs)) for _, jobs in stages] == [45, 3, 27, 6, 27, 1]
    assert all(publish.published(job.algorithm, job.env, job.settings["total_steps"]) for job in part)


def test_filters_narrow_a_sweep():
    jobs = read_sweep(ROOT / "benchmark/sweeps/protocol.toml")
    chosen = run_mujoco.choose(jobs, ["SAC"], ["hopper", "Ant-v4"], ["1-2"], 5e4)
    assert [(job.env, job.seed) for job in chosen] == [
        (e, s) for s in (1, 2) for e in ("Ant-v4", "Hopper-v4")
    ]
    assert {(job.algorithm, job.settings["total_steps"]) for job in chosen} == {("sac", 50_000)}
    with pytest.raises(tl.UsageError, match="did you mean 'hopper'"):
        run_mujoco.choose(jobs, None, ["Hoper"], None, None)
    with pytest.raises(tl.UsageError, match="no seed 100"):
        run_mujoco.choose(jobs, None, None, ["100"], None)


def test_a_run_becomes_a_result_that_is_skipped_anywhere_and_published(tmp_path, page, capsys):
    pytest.importorskip("mujoco")
    arguments = ["--algorithms", "sac", "--envs", "InvertedPendulum", "--seeds", "3", "--steps", "50"]
    arguments += ["--results", str(tmp_path / "results"), "--runs", str(tmp_path / "runs"), "--commit", "abc"]
    assert run_mujoco.main(arguments) == 0
    run, facts = publish.read_result(tmp_path / "results/sac/InvertedPendulum-v4-50-seed3.csv")
    [log] = tmp_path.rglob("eval.csv")
    assert run.returns.tolist() == pytest.approx([float(log.read_text().split()[1].split(",")[1])])
    assert (facts["commit"], facts["seed"], facts["settings"]["start_steps"]) == ("abc", 3, 10_000)
    assert "mujoco" in facts["versions"]
    assert min(facts["cpu_seconds"], facts["wall_seconds"]) > 0
    assert not list(tmp_path.rglob("checkpoint.h5"))

    shutil.rmtree(tmp_path / "runs")
    assert run_mujoco.main(arguments) == 0
    assert "1 run chosen, 1 already in" in capsys.readouterr().out
    assert not (tmp_path / "runs").exists()
    assert "| InvertedPendulum-v4 | 50 | 1 |" in page()


def test_the_commit_is_that_of_the_library_in_use(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    source = tmp_path / "tianshou_like/__init__.py"
    source.parent.mkdir()
    source.touch()
    monkeypatch.setattr(tl, "__file__", str(source))
    git("init")
    git("commit", "--allow-empty", "-m", "A checkout that only surrounds the library")
    with pytest.raises(tl.UsageError, match="--commit"):
        run_mujoco.library_commit()
    git("add", "tianshou_like")
    git("commit", "-m", "The library")
    assert run_mujoco.library_commit() == git("rev-parse", "HEAD")
    source.write_text("edited = True")
    assert run_mujoco.library_commit() == git("rev-parse", "HEAD") + "-dirty"
    (tmp_path / "tianshou_like-1.dist-info").mkdir()
    (tmp_path / "tianshou_like-1.dist-info/direct_url.json").write_text('{"vcs_info": {"commit_id": "f00"}}')
    assert run_mujoco.library_commit() == "f00"


def test_without_results_the_page_claims_none(page, tmp_path):
    (tmp_path / "page-1000.png").touch()
    text = page()
    assert "No run has been recorded" in text
    assert text.count("not run") == 45
    assert (text[:5], text[-6:], "stale" in text) == ("above", "below\n", False)
    assert not list(tmp_path.glob("*.png"))


def test_cells_stand_beside_the_published_figure_at_their_own_length(add, page, tmp_path):
    add("ppo", "Hopper-v4", 0, {500_000: 2000, 10**6: 1000})
    add("ppo", "Hopper-v4", 1, {500_000: 1800, 10**6: 2000})
    add("td3", "Ant-v4", 0, {10**6: 3600})
    add("sac", "Reacher-v4", 0, {50_000: -4.2})
    add("sac", "Reacher-v4", 1, {50_000: -4.3})
    text = page()
    time = "2.0 min (60 s)"
    assert f"| 2 | 1900 ± 141 | 1500 ± 707 | {time} | 2609.3 ± 700.8 (v3) | \\~1850 |" in text
    assert f"| Ant-v4 † | 1,000,000 | 1 | 3600 | 3600 | {time} | 5116.4 ± 799.9 (v3) |" in text
    assert f"| 50,000 | 2 | -4.25 ± 0.07 | -4.25 ± 0.07 | {time} | -3.9 ± 0.2 (v2) |" in text
    assert text.count("not run") == 43
    assert "2 of the 45 cells" in text
    assert "the peak is above Tianshou's mean in 0, equal to it in 0 and below it in 3." in text
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["page-1000000.png", "page-50000.png"]


def test_a_game_that_stopped_at_its_target_stands_apart_from_the_protocol(add, page):
    game = {"steps": 5000, "folder": "atari/ppo", "target_return": 15}
    add("ppo", "PongNoFrameskip-v4", 0, {1000: -21}, **game)
    with pytest.raises(tl.FileFormatError, match="cut off"):
        page()
    add("ppo", "PongNoFrameskip-v4", 0, {1000: -21, 2000: 16.5}, **game)
    text = page()
    assert "| PPO | PongNoFrameskip-v4 | 0 | 2,000 | 16.5 | 2.0 min (60 s) |" in text
    assert text.count("not run") == 45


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

    entries = publish.read_entries(ROOT / "benchmark/results/td3")[:2]
    full = publish.figures.render(lambda figure: publish.draw(entries, figure), "png")
    small = publish.compact(full)
    before, after = (imread(io.BytesIO(png))[..., :3] for png in (full, small))
    assert len(small) < 0.6 * len(full)
    assert np.abs(after - before).mean() < 0.5 / 255


def test_the_tables_in_the_docs_are_those_of_the_recorded_results():
    entries, text = publish.read_entries(ROOT / "benchmark/results"), (ROOT / "docs/benchmark.md").read_text()
    tables = [publish.table(algorithm, entries).markdown() for algorithm in publish.PROTOCOL["algorithms"]]
    assert all(block in text for block in [publish.headline(entries), *tables]), "run benchmark/publish.py"
