"""Each algorithm's page, and the script that fills in its settings and curves."""

import json
import re

import pytest
from matplotlib.figure import Figure

import tianshou_like as tl
from benchmark.publishing.results import read_protocol
from docs import algorithm_pages as pages
from tianshou_like.learning.settings import declared
from tianshou_like.policy import ALGORITHMS
from tianshou_like.training.logs import ENV_STEPS, UPDATES

ADVICE = "run: make publish"


def write_result(folder, env, seed, curve, *, unit=ENV_STEPS, algorithm="new", **facts):
    header = {"algorithm": algorithm, "env": env, "seed": seed, unit.budget: max(curve)}
    header |= {"commit": "abc", "cpu": "abacus", "versions": {}, "settings": {}}
    header |= {"cpu_seconds": 1.0, "wall_seconds": 1.0, **facts}
    lines = [f"# {name}: {json.dumps(value)}" for name, value in header.items()]
    lines += [f"{unit.column},return_mean", *(f"{step},{value}" for step, value in curve.items())]
    (folder / f"{len(list(folder.iterdir()))}.csv").write_text("\n".join(lines))


def scores(folder):
    return re.sub(" +", " ", pages.curves_section("new", pages.read_cells(folder)))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_has_a_current_page(name):
    text, overview = (path.read_text(encoding="utf-8") for path in (pages.page_path(name), pages.OVERVIEW))
    assert text == pages.current_page(name), ADVICE
    assert re.search(r"\n## The update\n.*```text\n.*\n## Settings\n.*\n## Curve\n", text, re.DOTALL)
    assert [key for key in declared(ALGORITHMS[name]) if f"\n| `{key}`" not in text + overview] == []
    assert f"\n| [`{name}`](algorithms/{name}.md) |" in overview, "add its row to docs/algorithms.md"


def test_the_shared_settings_are_current_and_a_page_repeats_only_those_that_it_changes():
    overview = pages.OVERVIEW.read_text(encoding="utf-8")
    assert overview == pages.current_overview(), ADVICE
    assert "| `gamma` | `0.99` | The discount. |" in overview
    assert "| `lr`&nbsp;↘ | `0.0007` |" in pages.settings_section("a2c")
    assert "`gamma`" not in pages.settings_section("a2c")


def test_filling_replaces_only_what_was_filled_before():
    text = "# X\n<!-- settings -->\nmine\n<!-- curves -->\nmine too\n"
    for block in ("old", "new"):
        text = pages.filled(pages.filled(text, "curves", block), "settings", block)
    section = "\n\nnew\n\n<!-- end -->\n"
    assert text == f"# X\n<!-- settings -->{section}mine\n<!-- curves -->{section}mine too\n"
    with pytest.raises(tl.UsageError, match="needs the line <!-- curves -->"):
        pages.filled("# X\n", "curves", "")


def test_scores_are_those_of_the_mean_curve(tmp_path):
    assert scores(tmp_path) == "No run has been recorded."
    write_result(tmp_path, "CartPole-v1", 0, {500: 400, 1000: 100}, settings={"lr": 2})
    write_result(tmp_path, "CartPole-v1", 1, {500: 200, 1000: 300}, settings={"lr": 2})
    assert "| CartPole-v1 | 1,000 | 2 | 300.0 ± 141.4 | 200.0 ± 141.4 |" in scores(tmp_path)
    write_result(tmp_path, "CartPole-v1", 2, {1000: 500}, settings={"lr": 1})
    with pytest.raises(tl.UsageError, match="differ in their settings"):
        scores(tmp_path)


def test_a_longer_run_counts_in_a_shorter_row_if_its_seed_is_new_and_its_settings_are_equal(tmp_path):
    write_result(tmp_path, "CartPole-v1", 0, {500: 100}, settings={"lr": 2, "betas": None})
    write_result(tmp_path, "CartPole-v1", 0, {500: 0, 1000: 0}, settings={"lr": 2})
    write_result(tmp_path, "CartPole-v1", 1, {400: 200, 1000: 800}, settings={"lr": 2})
    write_result(tmp_path, "CartPole-v1", 2, {500: 0, 2000: 0}, settings={"lr": 1})
    assert "| CartPole-v1 | 500 | 2 | 200.0 ± 141.4 |" in scores(tmp_path)


def test_offline_curves_count_updates_and_have_a_line_for_each_dataset(tmp_path):
    write_result(tmp_path, "Hopper-v4", 0, {10: 1, 20: 30}, unit=UPDATES, dataset="expert")
    write_result(tmp_path, "Hopper-v4", 0, {10: 20, 20: 2}, unit=UPDATES, settings={"dataset": "medium"})
    assert "| Env | Dataset | Updates |" in scores(tmp_path)
    assert "| Hopper-v4 | medium | 20 | 1 | 20.0 | 2.00 |" in scores(tmp_path)
    figure = Figure(layout="constrained")
    pages.draw(pages.read_cells(tmp_path), figure)
    [axes] = figure.axes
    assert axes.get_xlabel() == "Updates"
    assert [line.get_ydata().tolist() for line in axes.lines] == [[1, 30], [20, 2]]


def test_the_benchmark_takes_only_the_results_of_its_protocol(tmp_path):
    write_result(tmp_path, "Hopper-v4", 0, {10: 1}, algorithm="sac")
    write_result(tmp_path, "Hopper-v4", 0, {10: 2})
    write_result(tmp_path, "Pendulum-v1", 0, {10: 3}, algorithm="sac", settings={"lr": 1})
    write_result(tmp_path, "Hopper-v4", 0, {10: 4}, algorithm="sac", unit=UPDATES)
    assert [run.values.tolist() for run in read_protocol(tmp_path)] == [[1]]
