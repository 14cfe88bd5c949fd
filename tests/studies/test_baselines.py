"""Reports with the benchmark's runs, other metrics, labels, bands and LaTeX."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import tianshou_like as tl
from tests.studies.test_benchmark import run_mujoco
from tianshou_like.cli import main
from tianshou_like.studies import figures
from tianshou_like.studies.baselines import RESULTS, read_result
from tianshou_like.studies.tables import Table

ROOT = Path(__file__).parents[2]
ENV = "Reacher-v4"


@pytest.fixture
def report(tmp_path):
    return lambda **options: tl.report(tmp_path / "runs", out=tmp_path / "out", format="svg", **options)


def test_a_baseline_is_cut_to_the_users_steps_and_has_each_seed_once(add, report):
    add({20_000: -9}, total=20_000, env=ENV)
    add({20_000: 1}, total=20_000, env="Mine-v0")
    found = report(baselines="SAC")
    [row] = [row for row in found.returns if row.variant == "sac (benchmark)"]
    runs = [read_result(path)[0] for path in RESULTS.glob(f"sac/{ENV}-50000-*")]
    assert (row.env, row.seeds, row.env_steps) == (ENV, len(runs), 20_000)
    assert row.final_mean == pytest.approx(np.mean([run.values[run.steps == 20_000] for run in runs]))
    assert f"The benchmark has {len(runs)} seeds of sac on {ENV}." in found.notes
    assert "no evaluation of sac on Mine-v0" in " ".join(found.notes)
    assert [duel.n_env for duel in found.improvements] == [1]


def test_a_baseline_that_is_shorter_is_compared_with_no_other(add, report):
    add({10**7: -9}, total=10**7, env=ENV)
    found = report(baselines=["sac"])
    assert ([row.finished for row in found.returns], found.improvements) == ([True, False], ())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_episode_steps": 10}, "max_episode_steps=10, so it follows another protocol"),
        ({"env_kwargs": {"frame_skip": 1}}, "env_kwargs={frame_skip=1}"),
        ({"wrappers": ["my:Cost"]}, "wrappers=my:Cost.*same_code=True"),
        ({"env": "Reacher-v5"}, "the benchmark has sac on .*Reacher-v4"),
    ],
)
def test_another_protocol_is_refused(add, report, settings, message):
    add({20_000: -9}, total=20_000, **({"env": ENV} | settings))
    with pytest.raises(tl.UsageError, match=message):
        report(baselines=["sac"])
    if "wrappers" in settings:
        assert len(report(baselines=["sac"], same_code=True).returns) == 2


def test_any_logged_column_is_scored_under_its_label(add, report, tmp_path):
    for seed in range(5):
        for name, cost in (("a lr=1", 2), ("b", 5)):
            run = add({}, seed=seed, name=name)
            (run / "eval.csv").write_text(f"env_step,return_mean,cost\n50,1,9\n100,3,{cost}\n")
            (run / "progress.csv").write_text("env_step,wall_time,return_mean\n50,1,7\n100,2,\n")
    found = report(metric=["cost", "train/return_mean"], labels=["a lr=1=Ours, x=1", "cost=Cost"])
    assert [(row.variant, row.metric, row.final_mean, row.finished) for row in found.returns] == [
        *(("Ours, x=1", "cost", 2, True), ("b", "cost", 5, True)),
        *(("Ours, x=1", "train/return_mean", 7, True), ("b", "train/return_mean", 7, True)),
    ]
    assert found.improvements[0].verdict == "b is higher"
    assert r"A & Ours, x=1 & Cost & 5 & 100 & 2.00 $\pm$ 0.00" in (tmp_path / "out/tables.tex").read_text()
    for options, message in [
        ({"metric": "cots"}, "did you mean 'cost'"),
        ({"metric": ["return_mean", "cots"]}, "did you mean 'cost'"),
        ({"labels": {"c": "C"}}, "unknown name 'c'"),
        ({"labels": {"a lr=1": "b"}}, "stands for two names"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            report(**options)


def test_evaluations_are_not_averaged_with_training_episodes(add, report):
    for seed, column in enumerate(["cost", "other"]):
        run = add({}, seed=seed)
        (run / "eval.csv").write_text(f"env_step,return_mean,{column}\n100,3,2\n")
        (run / "progress.csv").write_text("env_step,wall_time,cost\n100,1,50\n")
    found = report(metric="cost")
    assert [(row.seeds, row.final_mean) for row in found.returns] == [(1, 2)]
    assert f"Left out: {run} has cost only in progress.csv." in found.notes


@pytest.mark.parametrize(("n_seed", "t"), [(2, 12.706), (3, 4.303), (10, 2.262)])
def test_the_band_can_be_students_interval_and_the_figure_says_which(add, load, n_seed, t):
    for seed in range(n_seed):
        add({50: seed, 100: seed}, seed=seed)
    std = np.std(range(n_seed), ddof=1)
    for band, radius, text in (("std", std, "standard deviation"), ("ci", t * std / n_seed**0.5, "95%")):
        figure = Figure(layout="constrained")
        [shaded] = figures.draw_curves(figure, load()[0], figures.styles(["ppo"]), band=band)["A"].collections
        assert np.ptp(shaded.get_paths()[0].vertices[:, 1]) / 2 == pytest.approx(radius, rel=1e-3)
        assert text in figure.legends[0].get_title().get_text()


def test_a_name_stays_text_in_latex():
    row = Table(["A"], [["[x]\\input{a_b} 5% & $#^~\n--<"]]).latex().splitlines()[4]
    assert row == (
        r"{[}x{]}\textbackslash{}input\{a\_b\} 5\% \& "
        r"\$\#\textasciicircum{}\textasciitilde{} -{}-\textless{} \\"
    )


def follow_the_page(folder, run, *starts):
    """Write the page's files, shortened, and `run` the words of its commands that have these `starts`."""
    page = (ROOT / "docs/comparing.md").read_text()
    short = "5000\nstart_steps = 4950\neval_episodes = 1\nhidden_sizes = [16]\nlimit = -9"
    for text, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", page, re.DOTALL):
        (folder / name).write_text(text.replace('"0-4"', '"0"').replace("1e5", short))
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "").splitlines()
    for line in lines:
        if line.startswith((*starts, "tianshou-like report")):
            run(*shlex.split(line, comments=True))

    rows = re.findall(r"Hopper-v4 & (.*?) & (.*?) & \d+ & 5,000", (folder / "report/tables.tex").read_text())
    ours = [(name, metric) for metric in (r"return\_mean", "Speed") for name in ("No penalty", "CostSAC")]
    assert rows == [*ours, ("sac (benchmark)", r"return\_mean")]
    assert (folder / "report/curves.pdf").stat().st_size
    assert len({log.read_text() for log in folder.glob("runs/**/eval.csv")}) == 2  # the penalty has an effect


def test_the_page_works_in_a_clone_and_shows_the_example(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(program, *words):
        assert (run_mujoco.main(words[1:]) if program == "python" else main(words)) == 0

    follow_the_page(tmp_path, run, "python benchmark/run_mujoco.py --sweep")
    del sys.modules["cost_sac"]
    example = (ROOT / "examples/cost_sac.py").read_text().replace("  # noqa: RUF012", "")
    assert (tmp_path / "cost_sac.py").read_text().partition("\n")[2] in example
    assert len(list(tmp_path.glob("runs/benchmark*/results/costsac*/*.csv"))) == 2


@pytest.mark.long
def test_the_page_works_from_a_wheel(tmp_path):
    pytest.importorskip("mujoco")
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for name in ("tianshou_like", "benchmark/results"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    work.mkdir()

    def run(program, *words):
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([sys.executable, "-m", "tianshou_like", *words], cwd=work, env=environment, check=True)

    follow_the_page(work, run, "tianshou-like sweep", "tianshou-like rerun")
    [original] = work.glob("runs/*/*/*0.001/seed0/eval.csv")
    assert (work / "again/eval.csv").read_text() == original.read_text()
