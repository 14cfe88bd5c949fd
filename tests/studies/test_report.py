"""Reports on run directories whose numbers are chosen so that the answers can be worked out on paper."""

import csv
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import tianshou_like as tl
from tianshou_like import FileFormatError, UsageError
from tianshou_like.studies import figures
from tianshou_like.studies.comparison import compare, normalized_scores
from tianshou_like.studies.curves import Cell, Run, read_curve


def test_the_peak_is_that_of_the_mean_curve_and_the_final_return_that_of_the_last_tenth(add, load):
    add({50: 10, 90: 7, 95: 1, 100: 3})
    add({50: 0, 90: 5, 95: 8, 100: 4}, seed=1)
    [cell], _ = load()
    assert (cell.peak().mean, cell.peak().std) == pytest.approx((6, 2**0.5))
    assert cell.final_returns().tolist() == [2, 6]
    assert cell.wall_time() == 10


def test_unequal_grids_are_interpolated_over_what_they_share(add, load):
    add({20: 2, 60: 6, 100: 2}, eval_every=20)
    add({50: 10, 100: 20}, seed=1, eval_every=50)
    [cell], _ = load()
    grid, returns = cell.curves()
    assert grid.tolist() == [50, 60, 100]
    assert returns.tolist() == [[5, 6, 2], [10, 12, 20]]
    assert cell.curves("seconds")[0].tolist() == [5, 6, 10]


def test_unfinished_runs_neither_shorten_nor_enter_the_scores_of_finished_ones(add, load):
    add({50: 1, 100: 4})
    add({50: 99}, seed=1)
    add({10: 1, 40: 4}, name="slow")
    add({10: 3, 20: 6}, name="slow", seed=1)
    (done, slow), notes = load()
    assert (done.steps, done.final().mean, len(done.unfinished)) == (100, 4, 1)
    assert (slow.steps, slow.final_returns().tolist(), slow.finished) == (20, [2, 6], False)
    assert "1 unfinished run" in notes
    assert "scored at step 20" in notes
    assert list(compare([done, slow]).means) == ["ppo"]


def test_a_run_that_reached_its_target_counts_as_finished(add, load):
    add({10: 1, 20: 9}, target_return=8)
    [cell], _ = load()
    assert (cell.finished, cell.steps, cell.final().mean, cell.wall_time()) == (True, 100, 9, 2)


def test_runs_with_other_settings_are_never_averaged_together(add, load):
    add({100: 1}, lr=0.1)
    add({100: 2}, lr=0.2, seed=1)
    add({100: 3}, lr=0.1, env="B", gamma=0.5)
    names = [(cell.env, cell.variant) for cell in load()[0]]
    assert names == [("A", "ppo lr=0.1"), ("A", "ppo lr=0.2"), ("B", "ppo lr=0.1")]


def test_only_a_setting_that_affects_learning_splits_a_variant(add, load):
    add({100: 1}, workers=0, eval_every=10, backend="auto")
    add({100: 2}, seed=1, workers=2, eval_every=20, backend="torch", sampler=None, wrappers=[])
    add({100: 9}, seed=2, hindsight=True)  # an older run does not record that it has none
    finals = {cell.variant: cell.final_returns().tolist() for cell in load()[0]}
    assert finals == {"ppo hindsight=none": [1, 2], "ppo hindsight=true": [9]}


def test_copies_and_damaged_and_empty_runs_are_left_out_with_a_note(add, load):
    add({100: 1})
    add({100: 1})
    add({}, seed=1)
    (add({100: 1}, seed=2) / "settings.json").write_text("{")
    [cell], notes = load()
    assert len(cell.runs) == 1
    for cause in ("repeats the settings and the seed", "has no evaluation", "settings.json is damaged"):
        assert cause in notes


@pytest.mark.parametrize(
    "damage",
    [
        {"total": float("inf")},
        {"total": 10**400, "target_return": 0},
        {"total": -5},
        {"seed": float("inf")},
        {"curve": {50: -1e308, 100: 1e308}},
        {"curve": {"1e300": 1}},
    ],
    ids=lambda damage: str(damage)[:30],
)
def test_a_run_with_an_absurd_number_is_left_out_by_name(add, load, damage):
    add({100: 1})
    bad = add(
        damage.get("curve", {100: 2}), seed=damage.get("seed", 1), target_return=damage.get("target_return")
    )
    record = json.loads((bad / "settings.json").read_text())
    (bad / "settings.json").write_text(json.dumps(record | {"total_steps": damage.get("total", 100)}))
    [cell], notes = load()
    assert cell.final_returns().tolist() == [1]
    assert f"Left out: {bad}" in notes


def uneven_cell(n_run, variant="ppo", env="A"):
    """Seeds that were all evaluated at different steps and times."""
    rng = np.random.default_rng(n_run)
    runs = []
    for seed in range(n_run):
        steps = np.sort(rng.choice(10**6, 30, replace=False)).astype(float)
        runs.append(Run(Path(), env, variant, seed, {}, steps, rng.normal(size=30), steps / 7))
    return Cell(env, variant, tuple(runs))


@pytest.mark.parametrize("n_run", [1, 2, 7, 100])
def test_the_peak_of_uneven_runs_is_the_highest_of_all_their_evaluations(n_run):
    cell = uneven_cell(n_run)
    start = max(run.steps[0] for run in cell.runs)
    steps = [step for run in cell.runs for step in run.steps if start <= step <= cell.steps]
    means = np.mean([np.interp(steps, run.steps, run.values) for run in cell.runs], axis=0)
    assert cell.peak().mean == pytest.approx(means.max())


def test_memory_grows_no_faster_than_the_seeds():
    def most_bytes(n_run):
        cells = [uneven_cell(n_run, variant) for variant in ("ppo", "sac")]
        tracemalloc.start()
        try:
            cells[0].peak()
            cells[0].curves("seconds")
            compare(cells)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert most_bytes(300) < 15 * most_bytes(30)


def test_many_variants_that_share_no_env_are_set_against_the_best_of_theirs(add, load):
    for i in range(10):
        add({100: i}, name=f"v{i}", env="AB"[i % 2])
    pairs = {(duel.first, duel.second) for duel in compare(load()[0]).duels}
    assert pairs == {(f"v{8 + i % 2}", f"v{i}") for i in range(8)}


def test_a_report_from_python_holds_every_variant_and_draws_the_best(add, tmp_path, monkeypatch):
    monkeypatch.setattr("tianshou_like.studies.report._MOST_VARIANTS_DRAWN", 2)
    for name, score in (("low", 1), ("mid", 3), ("top", 5)):
        add({100: score}, name=name)
    untimed = add({100: 9}, name="untimed")
    (untimed / "progress.csv").unlink()
    report = tl.report(str(tmp_path / "runs"), out=tmp_path / "out", x="time", format="svg")

    assert [(row.variant, row.final_mean) for row in report.returns] == [("low", 1), ("mid", 3), ("top", 5)]
    assert {name: mean.value for name, mean in report.aggregate.items()} == {"top": 1, "mid": 0.5, "low": 0}
    assert (report.improvements[0].first, report.improvements[0].probability.value) == ("top", 1)
    assert f"{untimed} has no wall times" in " ".join(report.notes)
    assert "the best 2 of 3 variants" in str(report)
    assert report._repr_html_() in report.page.read_text()
    for figure in ("curves.svg", "aggregate.svg"):
        assert set(re.findall("<!-- (low|mid|top) -->", (tmp_path / "out" / figure).read_text())) == {
            "mid",
            "top",
        }


def test_each_env_is_scaled_by_its_lowest_and_highest_evaluation(add, load):
    add({50: -100, 100: 0})
    add({50: 300, 100: 100}, name="sac")
    add({50: 5, 100: 5}, env="flat")
    scores = normalized_scores(load()[0])
    assert (scores["ppo"]["A"], scores["sac"]["A"], scores["ppo"]["flat"]) == (0.25, 0.5, 1)
    comparison = compare(load()[0])
    assert comparison.envs == ["A"]
    assert "leaves out flat" in comparison.notes[0]


@pytest.mark.parametrize(
    ("seeds", "lead", "probability", "verdict"),
    [(4, 10, 1, "too few seeds to tell"), (5, 10, 1, "sac is better"), (5, 0.5, 0.6, "no clear difference")],
)
def test_a_verdict_needs_enough_seeds_and_a_clear_interval(add, load, seeds, lead, probability, verdict):
    for seed in range(seeds):
        add({100: seed}, seed=seed)
        add({100: seed + lead}, seed=seed, name="sac")
    [duel] = compare(load()[0]).duels
    assert (duel.first, duel.verdict) == ("sac", verdict)
    assert duel.probability.value == pytest.approx(probability)


def test_the_figure_shows_each_variants_mean_in_a_style_of_its_own(add, load):
    add({50: 1, 100: 2})
    add({50: 3, 100: 6}, seed=1)
    add({50: 9, 100: 9}, name="sac")
    panels = figures.draw_curves(Figure(layout="constrained"), load()[0], figures.styles(["ppo", "sac"]))
    ppo, sac = panels["A"].lines
    assert ppo.get_xydata().tolist() == [[50, 2], [100, 4]]
    assert len(panels["A"].collections) == 1  # one seed has no band
    for name in ("color", "linestyle", "marker"):
        assert getattr(ppo, f"get_{name}")() != getattr(sac, f"get_{name}")()


def test_names_stay_text_and_decide_no_path(add, tmp_path):
    name, env = "=1+1|<script>alert(1)</script> $\\bad$", "../../<img src=x>"
    add({100: -1}, name=name, env=env)
    add({100: -2}, name="_plain", env=env)
    out = tmp_path / "deep" / "er" / "out"
    markdown = tl.report([tmp_path / "runs"], out=out).markdown

    assert sorted(path.name for path in (tmp_path / "deep").rglob("*") if path.is_file()) == [
        *("aggregate.csv", "aggregate.png", "curves.png", "improvement.csv", "index.html", "returns.csv"),
        *("tables.md", "tables.tex"),
    ]
    page = (out / "index.html").read_text()
    assert "<script" not in page + markdown
    assert "&lt;script&gt;" in page
    assert re.findall(r'<img [^>]*src="?(\w+)', page) == ["data", "data"]
    assert "too few seeds to tell" in page
    assert r"=1+1\|" in markdown
    with (out / "returns.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (row["variant"], row["final_mean"], row["final_std"]) == ("'" + name, "-1.0", "")


def test_the_command_writes_under_the_current_folder_without_torch_or_numba(add, tmp_path):
    add({50: 1, 100: 2})
    code = (
        "import sys; from tianshou_like.cli import main\n"
        "assert main(['report', 'runs', '--x', 'time', '--format', 'pdf']) == 0\n"
        "assert not {'torch', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "report" / "curves.pdf").read_bytes().startswith(b"%PDF")


def test_what_is_missing_is_named(add, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="holds no run"):
        tl.report([tmp_path], out=tmp_path / "out")
    (add({100: 1}) / "progress.csv").unlink()
    with pytest.raises(UsageError, match="no wall times"):
        tl.report([tmp_path], out=tmp_path / "out", x="time")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UsageError, match=r"\[plot\]"):
        tl.report([tmp_path], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text",
    [
        "env_step,return_mean,return_std\n1000,1.5,0\n2000,-2,0",
        "env_step,return_mean,return_std\n1000,1.5,0\n2000,-2,0\n3000,12",  # killed within a line
        "\ufeffenv_step;return_mean;return_std\r\n2000;-2;0\r\n;;\r\n1000;1,5;0\r\n",
        "env_step,return_mean,return_std\r1000,1.5,0\r2000,-2,0\r",
        'My run\n\n"Return_Mean", "env_step"\n1.5, 1e3\n-2, 2000.0\n',
    ],
)
def test_a_log_reads_alike_however_it_was_saved(tmp_path, text):
    (tmp_path / "eval.csv").write_bytes(text.encode())
    steps, returns = read_curve(tmp_path / "eval.csv", "return_mean")
    assert (steps.tolist(), returns.tolist()) == ([1000, 2000], [1.5, -2])


@pytest.mark.parametrize("row", ["9,nan", "9,", "9,1,5", "5.000,1", "1,2"])
def test_a_doubtful_row_is_refused_by_its_line(tmp_path, row):
    (tmp_path / "eval.csv").write_text(f"env_step,return_mean\n1,1\n{row}\n")
    with pytest.raises(FileFormatError, match="line 3"):
        read_curve(tmp_path / "eval.csv", "return_mean")
