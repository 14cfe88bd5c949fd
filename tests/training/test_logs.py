"""A run goes on whole after an editor or a spreadsheet has saved its text files."""

import re
import shutil

import pytest

import tianshou_like as tl
from tests.training.helpers import assert_same_run, contents, rows, train
from tianshou_like.training.logs import read_log

SAVED = {
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "CRLF and a mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "a title and empty rows": lambda text: f"My run\n\n{text},,\n".encode(),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).encode(),
    "whole numbers with a point": lambda text: re.sub(r"(?m)^\d+", r"\g<0>.0", text).encode(),
    "newest first": lambda text: "\n".join([text.split("\n")[0], *text.split("\n")[:0:-1], ""]).encode(),
}
SETTINGS = {"eval_every": 50, "log_every": 50}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [
        train("dqn", tmp_path_factory.mktemp("run"), total_steps=n, **SETTINGS).run_dir for n in (100, 152)
    ]


@pytest.mark.parametrize("form", SAVED)
def test_every_row_stays(form, runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    is_for_any_text = form in list(SAVED)[:3]
    for name in ("progress.csv", "eval.csv", *["settings.json"] * is_for_any_text):
        (run / name).write_bytes(SAVED[form]((run / name).read_text()))
    assert read_log(run / "eval.csv") == read_log(runs[0] / "eval.csv")
    tl.resume(run, total_steps=152)
    assert_same_run(run, runs[1])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["progress.csv", "eval.csv", "settings.json"])
def test_another_encoding_is_named_and_nothing_is_overwritten(name, encoding, runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    (run / name).write_text((run / name).read_text().replace("_", "é_", 1), encoding=encoding)
    before = contents(run)
    with pytest.raises(tl.FileFormatError, match=f"{name}.* not UTF-8 text.*save it as UTF-8"):
        tl.resume(run, total_steps=152)
    assert contents(run) == before


def test_a_column_of_notes_stays(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    header, first, second = (run / "eval.csv").read_text().splitlines()
    (run / "eval.csv").write_text(f'{header},Note\n{first},"good, so far"\n{second}')
    tl.resume(run, total_steps=152, tensorboard=True)
    notes = [(row["env_step"], row["Note"]) for row in rows(run / "eval.csv")]
    assert notes == [("52", "good, so far"), ("100", ""), ("152", "")]


def test_a_log_that_cannot_be_read_leaves_the_other_as_it_is(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    text = (run / "progress.csv").read_text() + "500,1,1,1,1\n"
    (run / "progress.csv").write_text(text)
    (run / "eval.csv").write_text("env_step,return_mean\n1.000,3\n")
    with pytest.raises(tl.FileFormatError, match="line 2: env_step must be a count in digits only"):
        tl.resume(run, total_steps=152)
    assert (run / "progress.csv").read_text() == text


def test_a_point_among_decimal_commas_is_not_taken_for_a_decimal_mark(tmp_path):
    (tmp_path / "eval.csv").write_text("env_step;return_mean\n100;9,5\n200;1.250\n")
    assert [row["return_mean"] for row in read_log(tmp_path / "eval.csv")] == [9.5, "1.250"]
    with pytest.raises(tl.FileFormatError, match="line 3: return_mean must be a plain finite number"):
        read_log(tmp_path / "eval.csv", required=["return_mean"])
