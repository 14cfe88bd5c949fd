"""The shell commands of the docs. Ours run in this process, and the others are checked but not run."""

import argparse
import configparser
import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest

from tianshou_like.cli import main

ROOT = Path(__file__).parent.parent

# For each verb, the budgets that replace those of a page. Replay algorithms begin to learn after 1,000 steps.
SHORT = {
    "train": {"total-steps": 1024, "total-updates": 20, "eval-episodes": 1},
    "resume": {"total-steps": 1100},
    "tune": {"total-steps": 100, "eval-episodes": 1, "trials": 2, "finalists": 1, "check-seeds": 1},
    "sweep": {"total-steps": 100, "seeds": '"0"'},
    "eval": {"episodes": 1},
    "collect": {"steps": 300},
    "check": {"steps": 1000},
}

# Packages that a page installs, and that the tests replace by a small env of the same name.
STAND_INS = {"gymnasium-robotics"}


def run(script, *, short=True):
    """Run each line of a shell block. With `short`, our commands get the budgets of SHORT."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line.removeprefix("$ "), comments=True)
        if not words:
            continue
        program, *arguments = words
        if program == "tianshou-like":
            assert _status(shortened(*arguments) if short else arguments) == 0, line
        else:
            assert Path(program).name in CHECKS, f"no test knows how to run or check: {line}"
            CHECKS[Path(program).name](*arguments)


def shortened(verb, *arguments):
    """The words of a command with the budgets of SHORT. Those of a sweep are edited in its file."""
    budgets, arguments = dict(SHORT.get(verb, {})), list(arguments)
    budgets.pop("total-steps" if "--dataset" in arguments else "total-updates", None)
    for name, value in budgets.items():
        if verb == "sweep":
            file, key = Path(arguments[0]), name.replace("-", "_")
            file.write_text(re.sub(rf"(?m)^{key} = .*", f"{key} = {value}", file.read_text()))
        elif f"--{name}" in arguments:
            arguments[arguments.index(f"--{name}") + 1] = str(value)
        else:
            arguments += [f"--{name}", str(value)]
    return [verb, *arguments]


def _status(arguments):
    if "--scheduler" in arguments:  # there is no cluster, and its address must not be contacted
        with mock.patch("distributed.Client", None):
            return main([*arguments, "--dry-run"])
    try:
        return main(arguments)
    except SystemExit as stop:  # as after --help
        return stop.code


class _Parsed(BaseException):
    """Ends a script once it has read its arguments."""


def _check_python(*arguments):
    if arguments[:2] == ("-m", "venv"):
        return
    for path in arguments:
        assert not path.endswith((".py", ".toml")) or (ROOT / path).exists() or Path(path).exists(), path
    script, parse_args = ROOT / arguments[0], argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, argv=None):
        parse_args(parser, argv)
        raise _Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Parsed):  # noqa: PT012
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", list(arguments))
        patch.syspath_prepend(script.parent)
        runpy.run_path(str(script), run_name="__main__")


def _check_make(target, *variables):
    recipe = re.search(rf"(?m)^{target}:.*\n((?:\t.*\n)*)", (ROOT / "Makefile").read_text())
    assert recipe, f"the Makefile has no target {target}"
    for variable in variables:
        name, _, value = variable.partition("=")
        assert f"$({name})" in recipe[1], f"make {target} does not use {name}"
        if script := re.search(rf"python (\S+\.py) \$\({name}\)", recipe[1]):
            _check_python(script[1], *shlex.split(value))


def _check_pip(verb, *arguments):
    assert verb == "install"
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", dest="constraints", default="constraints.txt")
    parser.add_argument("-e", action="store_true")
    parser.add_argument("package")
    parser.add_argument("pins", nargs="*")
    options = parser.parse_args(arguments)
    assert (ROOT / options.constraints).exists()
    assert all(re.fullmatch(r"mujoco<[\d.]+", pin) for pin in options.pins)
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    if ours := re.match(r"(?:\.|tianshou_like)\[([\w,]+)\]", options.package):
        assert set(ours[1].split(",")) <= set(setup["options.extras_require"])
    else:
        assert options.package in STAND_INS


def _check_source(path):
    venv = re.search(r"(?m)^VENV \?= (.*)", (ROOT / "Makefile").read_text())[1]
    assert path == f"{venv}/bin/activate"


def _check_tensorboard(flag, folder):
    assert flag == "--logdir"
    assert any(Path(folder).rglob("events.out.tfevents*"))


def _check_dask(verb, *arguments):
    command = importlib.import_module(f"distributed.cli.dask_{verb}").main
    command.make_context(verb, list(arguments))  # parses them, and starts nothing


CHECKS = {
    "python": _check_python,
    "make": _check_make,
    "pip": _check_pip,
    "source": _check_source,
    "tensorboard": _check_tensorboard,
    "dask": _check_dask,
}
