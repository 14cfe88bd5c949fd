"""The verbs that help when an agent does not learn: `check` and `tune`."""

import argparse
import shlex
import sys
from collections.abc import Callable
from typing import Any

from tianshou_like.cli.values import parse_value

__all__ = ["ALGORITHM_HELP", "VERBS", "add_parsers"]

ALGORITHM_HELP = "a name such as ppo, dqn or sac; auto; or module:Class"
_ENV_HELP = "a Gymnasium id, or package.module:factory"
_TUNE_HELP = """\
Any setting of train is a flag too. The search starts from those, and keeps the ones that it does not vary.
Run it again to carry on, or with more --trials to search further. A file for --space:
  lr = { low = 1e-4, high = 1e-2, log = true }
  hidden_sizes = [[64, 64], [256, 256]]
"""


def add_parsers(verb: Callable[..., argparse.ArgumentParser]) -> None:
    """Declare the verbs. `verb(name, text, epilog=None)` returns a new sub-parser."""

    def option(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str, **more: Any) -> None:
        more.setdefault("type", parse_value)
        # A flag that is left out takes the function's default.
        parser.add_argument(flag, metavar=metavar, help=text, default=argparse.SUPPRESS, **more)

    check = verb("check", "find the mistakes in an env that keep agents from learning")
    check.add_argument("env", help=_ENV_HELP)
    option(check, "--steps", "N", "random steps to play (default: 10000)", dest="n_step")
    option(check, "--max-seconds", "T", "stop playing after this long (default: 30)")
    option(check, "--seed", "S", "default: 0")
    option(check, "--max-episode-steps", "N", "a time limit, as for train")
    option(check, "--env-kwargs", "JSON", "the env's keyword arguments, as for train")

    tune = verb("tune", "search for good settings with Optuna", _TUNE_HELP)
    tune.add_argument("algorithm", nargs="?", help=ALGORITHM_HELP)
    tune.add_argument("env", nargs="?", help=_ENV_HELP)
    option(tune, "--config", "FILE", "a config file of train to start from", type=str)
    option(tune, "--total-steps", "N", "env steps of each trial (default: the preset's)")
    option(tune, "--trials", "N", "trials in all (default: 40)")
    option(tune, "--minutes", "T", "start no trial after this long")
    option(tune, "--trial-minutes", "T", "CPU time of each trial, in place of --total-steps")
    option(tune, "--workers", "N", "runs at a time (default: one a core)")
    option(tune, "--space", "FILE", "TOML entries that join or replace those of the search space", type=str)
    option(tune, "--fixed", "A,B", "settings that keep their starting values", type=_names, action="extend")
    option(tune, "--finalists", "N", "the best trials, which play off on three more seeds (default: 5)")
    option(tune, "--check-seeds", "N", "fresh seeds for the final check (default: 3)")
    option(tune, "--seed", "S", "of the search and its trials (default: 0)")
    option(tune, "--out", "DIR", "default: runs/tune-ALGORITHM-ENV", type=str)
    tune.add_argument("--no-prune", dest="prune", action="store_false", help="run every trial to its end")
    tune.add_argument("--no-progress", dest="progress", action="store_false", help="print the result only")


def check(env: str, **options: Any) -> int:
    """Print what is wrong with an env, and return 1 if anything is."""
    from tianshou_like.envs.check import check_env

    report = check_env(env, **options)
    print(report)
    return 0 if report.ok else 1


def tune(settings: dict[str, Any], **options: Any) -> None:
    """Run what is left of a search, and print how its best settings did on fresh seeds."""
    from tianshou_like.experiments import tuning

    try:
        result = tuning.tune(**(options | settings))
    except (KeyboardInterrupt, SystemExit):
        print("stopped; run the same command to carry on", file=sys.stderr)
        raise
    print(result)
    print(f"train with them: tianshou-like train --config {shlex.quote(str(result.config))}")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


VERBS: dict[str, Callable[..., int | None]] = {"check": check, "tune": tune}
