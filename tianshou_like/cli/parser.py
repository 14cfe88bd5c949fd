"""The verbs and their flags, and turning the library's errors into one line."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tianshou_like
from tianshou_like.cli.values import parse_settings, parse_value
from tianshou_like.core.errors import DivergenceError, EnvError, UsageError, unknown

_SETTINGS_HELP = """\
Any setting is a flag; `tianshou-like settings ALGORITHM ENV` lists them with their values.
  --num-envs 8 --batch-size 256 --eval-every none      numbers (1e6 and 1_000 too), true, false, none
  --hidden-sizes 64,64                                 a list
  --lr 3e-4:0:1e6                                      a schedule: start, end, env steps
  --double --no-progress                               switches
  --env-kwargs '{"g": 9.81}'                           JSON
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 2 for bad input, 1 for a failed run."""
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        parser, names = _parser()
        if argv and not argv[0].startswith("-") and argv[0] not in names:
            raise unknown("command", argv[0], names)
        args, rest = parser.parse_known_args(argv)
        options = vars(args)
        if options["verb"] in ("train", "settings"):
            options["settings"] = parse_settings(rest)
        elif rest:
            raise unknown(
                "argument", rest[0], [f"--{name.replace('_', '-')}" for name in options if name != "verb"]
            )
        from tianshou_like.cli import verbs

        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            verbs.VERBS[options.pop("verb")](**options)
    except (UsageError, DivergenceError, EnvError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | FileNotFoundError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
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
    for command in (train, settings):
        command.add_argument("algorithm", help="a2c, ddpg, dqn, ppo, sac or td3")
        command.add_argument("env", help="a Gymnasium id, or package.module:factory")
    train.add_argument(
        "--total-steps", type=parse_value, metavar="N", help="env steps (default: the preset's)"
    )
    train.add_argument("--seed", type=parse_value, default=0, metavar="S", help="default: 0")
    train.add_argument("--run-dir", metavar="DIR", help="default: a fresh folder under runs/")

    resume = verb(verbs, "resume", "carry a run on from its checkpoint")
    resume.add_argument("run", help="a run directory")
    resume.add_argument("--total-steps", type=parse_value, metavar="N", help="extend the run to N env steps")
    resume.add_argument("--device", help="default: the run's")
    resume.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: as the run did")

    score = verb(verbs, "eval", "score a saved policy")
    score.add_argument("run", help="a run directory, or a policy file")
    score.add_argument("--episodes", type=parse_value, default=10, metavar="N", help="default: 10")
    score.add_argument("--seed", type=parse_value, default=0, metavar="S", help="default: 0")
    score.add_argument("--best", action="store_true", help="score the best policy instead of the last")
    score.add_argument("--stochastic", action="store_true", help="explore as in training")
    score.add_argument("--env", help="default: the run's")

    buffer = verb(verbs, "buffer", "inspect and convert buffers and datasets")
    actions = buffer.add_subparsers(dest="action", required=True, metavar="ACTION")
    sources = "a buffer or checkpoint of ours, or a Tianshou, Minari or D4RL dataset"
    verb(actions, "info", "describe the steps in a file").add_argument("source", help=sources)
    for name, target in (("import", "a buffer file"), ("export", "a Minari dataset")):
        action = verb(actions, name, f"write the steps in a file as {target}")
        action.add_argument("source", help=sources)
        action.add_argument("target", help=f"{target} that does not exist yet")
    return parser, list(verbs.choices)
