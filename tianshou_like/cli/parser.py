"""The verbs and their flags, and turning the library's errors into one line."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any

import tianshou_like
from tianshou_like.cli import advice
from tianshou_like.cli.values import parse_settings, parse_value
from tianshou_like.core.errors import DivergenceError, EnvError, UsageError, unknown

_SETTINGS_HELP = """\
Any setting is a flag; `tianshou-like settings ALGORITHM ENV` lists them with their values.
  --num-envs 8 --batch-size 256 --eval-every none      numbers (1e6 and 1_000 too), true, false, none
  --preset fast                                        on MuJoCo, save time instead of env steps
  --hidden-sizes 64,64                                 a list
  --dataset data.h5 --total-updates 1e5                learn offline; ENV is then optional
  --lr 3e-4:0:1e6                                      a schedule: start, end, env steps
  --tensorboard --no-progress                          switches
  --log-info is_success,cost:sum                       keys of info to log
  --env-kwargs '{"g": 9.81}'                           JSON
  --wrappers my:Noisy my:Scaled --callbacks my:Stages  your own code, by its import path
  --loggers '{"path": "my:Log", "kwargs": {"to": "x"}}'    a path with arguments
`tianshou-like train ALGORITHM --help` describes that algorithm's settings.
"""
_RESUME_HELP = """\
Rates, schedules, evaluation, logging, threads, workers and checkpoints take new values, as flags of train:
  tianshou-like resume runs/pole --total-steps 1e6 --lr 1e-4 --eval-every 5e4
An offline run takes --total-updates, and --dataset if its file has moved.
The run records each change. Code that the run names by import paths is imported.
"""
_SWEEP_HELP = """\
Run it again to skip the finished runs and resume the others. A sweep file:
  algorithms = ["ppo", "a2c"]
  envs = ["CartPole-v1", "Acrobot-v1"]
  seeds = "0-4"
  total_steps = 1e5        # any setting of train
  [grid]
  lr = [1e-3, 3e-4]        # each value of each line is combined with all the others
With a line such as env_kwargs.g = [5.0, 10.0] on the grid, each value makes another env.
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 2 for bad input, 1 for a failed run."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if os.getcwd() not in sys.path:  # so that "module:Name" finds a module here, as under `python -m`
        sys.path.append(os.getcwd())
    try:
        options = _parse(argv)
        from tianshou_like.cli import policies, studies, verbs

        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            handlers: dict[str, Callable[..., int | None]] = {**verbs.VERBS, **policies.VERBS}
            handlers |= studies.VERBS | advice.VERBS
            return handlers[options.pop("verb")](**options) or 0
    except (UsageError, DivergenceError, EnvError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | FileNotFoundError) else 1
    except KeyboardInterrupt:
        return 130


def _parse(argv: list[str]) -> dict[str, Any]:
    parser, verbs = _parser()
    if argv and not argv[0].startswith("-") and argv[0] not in verbs:
        raise unknown("command", argv[0], verbs)
    if argv and argv[0] in ("train", "settings", "tune", "resume"):
        own, settings = _split(argv[1:], verbs[argv[0]]._option_string_actions)
        if argv[0] != "resume" and {"-h", "--help"} & set(own) and not own[0].startswith("-"):
            from tianshou_like.cli.settings_help import describe_algorithm

            verbs[argv[0]].epilog = f"{describe_algorithm(own[0])}\n\n{verbs[argv[0]].epilog}".replace(
                "%(", "%%("
            )
        args, rest = verbs[argv[0]].parse_known_intermixed_args(own)
        return vars(args) | {"verb": argv[0], "settings": parse_settings(rest + settings)}
    args, rest = parser.parse_known_args(argv)
    if rest:
        raise unknown("argument", rest[0], verbs[args.verb]._option_string_actions)
    return vars(args)


def _split(tokens: list[str], flags: Container[str]) -> tuple[list[str], list[str]]:
    """A verb's own arguments, and the settings, whose values argparse would take for positionals."""
    own: list[str] = []
    settings: list[str] = []
    group = own
    for token in tokens:
        if token.startswith("--") or token in flags:
            group = own if token.partition("=")[0] in flags else settings
        group.append(token)
    return own, settings


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _add_env_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--env", help="default: the run's")
    command.add_argument("--env-kwargs", type=parse_value, metavar="JSON", help="join or replace the run's")
    command.add_argument("--max-episode-steps", type=parse_value, metavar="N", help="default: the run's")
    command.add_argument("--wrappers", nargs="+", metavar="PATH", help="replace the run's; none for none")


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="tianshou-like", description="Train and score RL policies.")
    parser.add_argument("--version", action="version", version=tianshou_like.__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")

    def verb(group: Any, name: str, text: str, epilog: str | None = None) -> argparse.ArgumentParser:
        formatter = argparse.RawDescriptionHelpFormatter
        return group.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False, formatter_class=formatter
        )

    train = verb(verbs, "train", "train a policy and write a run directory", _SETTINGS_HELP)
    settings = verb(verbs, "settings", "list the settings that train would use", _SETTINGS_HELP)
    for command, nargs in ((train, "?"), (settings, None)):
        command.add_argument("algorithm", nargs=nargs, help=advice.ALGORITHM_HELP)
        command.add_argument("env", nargs=nargs, help="a Gymnasium id, or package.module:factory")
    train.add_argument("--config", metavar="FILE", help="a TOML file of settings; arguments override it")
    train.add_argument(
        "--total-steps", type=parse_value, metavar="N", help="env steps (default: the preset's)"
    )
    train.add_argument("--seed", type=parse_value, default=argparse.SUPPRESS, metavar="S", help="default: 0")
    train.add_argument("--run-dir", metavar="DIR", help="default: a fresh folder under runs/")

    resume = verb(verbs, "resume", "carry a run on from its checkpoint", _RESUME_HELP)
    resume.add_argument("run", help="a run directory")
    resume.add_argument("--total-steps", type=parse_value, metavar="N", help="extend the run to N env steps")
    resume.add_argument("--device", help="default: the run's")
    resume.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: as the run did")
    resume.add_argument(
        "--tensorboard", action=argparse.BooleanOptionalAction, help="default: as the run did"
    )

    score = verb(verbs, "eval", "score a saved policy, and film it")
    score.add_argument("run", nargs="+", help="run directories, policy files, or folders of runs")
    score.add_argument("--episodes", type=parse_value, metavar="N", help="default: 10, or 1 with --video")
    score.add_argument("--seed", type=parse_value, default=0, metavar="S", help="default: 0")
    score.add_argument("--best", action="store_true", help="score the best policy instead of the last")
    score.add_argument("--stochastic", action="store_true", help="explore as in training")
    _add_env_flags(score)
    score.add_argument("--json", dest="as_json", action="store_true", help="print a list of results as JSON")
    score.add_argument(
        "--log-info", nargs="+", metavar="KEY", help="keys of info to average (default: the run's)"
    )
    score.add_argument("--video", metavar="FILE", help="film the episodes into a new .mp4 file")
    score.add_argument("--fps", type=parse_value, metavar="N", help="of the video (default: the env's)")

    collect = verb(verbs, "collect", "record a dataset from a saved policy")
    collect.add_argument("run", help="a run directory, or a policy file")
    collect.add_argument("target", help="an .h5 file that does not exist yet")
    collect.add_argument("--steps", type=parse_value, required=True, metavar="N", help="env steps to record")
    acting = collect.add_mutually_exclusive_group()
    acting.add_argument("--stochastic", action="store_true", help="explore as in training (default: greedy)")
    acting.add_argument("--random", action="store_true", help="take uniformly random legal actions")
    collect.add_argument("--best", action="store_true", help="play the best policy instead of the last")
    collect.add_argument("--seed", type=parse_value, default=0, metavar="S", help="default: 0")
    collect.add_argument("--num-envs", type=parse_value, default=1, metavar="N", help="default: 1")
    collect.add_argument("--workers", type=parse_value, default=0, metavar="N", help="default: 0")
    _add_env_flags(collect)

    export = verb(verbs, "export", "write a saved policy as an ONNX model")
    export.add_argument("run", help="a run directory, or a policy file")
    export.add_argument("target", help="an .onnx file that does not exist yet")
    export.add_argument("--best", action="store_true", help="export the best policy instead of the last")
    export.add_argument(
        "--mask",
        action=argparse.BooleanOptionalAction,
        help="take an action mask (default: if the run's env gave one)",
    )
    export.add_argument("--float32", action="store_true", help="take float64 observations as float32")

    sweep = verb(verbs, "sweep", "run a grid of algorithms, envs, seeds and settings", _SWEEP_HELP)
    sweep.add_argument("file", help="a TOML file")
    sweep.add_argument("--out", metavar="DIR", help="default: runs/ and the file's name")
    sweep.add_argument(
        "--workers", type=parse_value, metavar="N", help="runs at a time (default: one a core)"
    )
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="run on Dask, such as tcp://127.0.0.1:8786")
    sweep.add_argument("--delete-checkpoints", action="store_true", help="delete those of finished runs")
    sweep.add_argument("--dry-run", action="store_true", help="validate and list the runs, and start none")
    sweep.add_argument("--no-progress", dest="progress", action="store_false", help="show no progress bar")

    report = verb(verbs, "report", "plot, tabulate and compare runs")
    report.add_argument("folders", nargs="+", metavar="DIR", help="a run, or a folder with runs at any depth")
    report.add_argument("--out", default="report", metavar="DIR", help="default: report")
    report.add_argument(
        "--x", choices=("steps", "time"), default="steps", help="the runs' clock, or wall time"
    )
    report.add_argument(
        "--format",
        dest="kind",
        type=str.lower,
        choices=("png", "svg", "pdf"),
        default="png",
        help="of figures",
    )

    advice.add_parsers(functools.partial(verb, verbs))

    buffer = verb(verbs, "buffer", "inspect and convert buffers and datasets")
    actions = buffer.add_subparsers(dest="action", required=True, metavar="ACTION")
    sources = "a buffer or checkpoint of ours, or a Tianshou, Minari or D4RL dataset"
    verb(actions, "info", "describe the steps in a file").add_argument("source", help=sources)
    for name, target in (("import", "a buffer file"), ("export", "a Minari dataset")):
        action = verb(actions, name, f"write the steps in a file as {target}")
        action.add_argument("source", help=sources)
        action.add_argument("target", help=f"{target} that does not exist yet")
    return parser, verbs.choices
