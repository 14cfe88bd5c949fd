"""The `tianshou-like` command: the table of its verbs. Parsing imports neither torch nor numba."""

import argparse
import functools
import os
import pkgutil
import sys
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import tianshou_like
from tianshou_like.cli.values import parse_names, parse_settings, parse_value
from tianshou_like.core.errors import DivergenceError, EnvError, UsageError, unknown
from tianshou_like.core.masking import mask_secrets

__all__ = ["main"]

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
  --opponents player_2=past player_3=runs/old          who plays these agents of a game
  --wrappers my:Noisy my:Scaled --callbacks my:Stages  your own code, by its import path
  --loggers '{"path": "my:Log", "kwargs": {"to": "x"}}'    a path with arguments
`tianshou-like train ALGORITHM --help` describes that algorithm's settings.
"""
_RESUME_HELP = """\
Rates, schedules, evaluation, logging, threads, workers and checkpoints take new values, as flags of train:
  tianshou-like resume runs/pole --total-steps 1e6 --lr 1e-4 --eval-every 5e4
An offline run takes --total-updates, and --dataset if its file has moved.
The run records each change.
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
_TUNE_HELP = """\
Any setting of train is a flag too. The search starts from those, and keeps the ones that it does not vary.
Run it again to carry on, or with more --trials to search further. A file for --space:
  lr = { low = 1e-4, high = 1e-2, log = true }
  hidden_sizes = [[64, 64], [256, 256]]
"""

_Argument = tuple[str, dict[str, Any]]  # a name or a flag, and the keywords of `add_argument`


class _Verb(NamedTuple):
    """A command. Its handler takes the given arguments as keywords, and may return an exit status."""

    handler: str  # "module:function" in this package, which is imported only when it is called
    summary: str
    arguments: Sequence[_Argument]
    epilog: str | None = None
    takes_settings: bool = False  # whether any other flag is a setting of `train`


def _argument(name: str, text: str, **options: Any) -> _Argument:
    return name, {"help": text, **options}


def _text(flag: str, metavar: str, text: str, **options: Any) -> _Argument:
    return _argument(flag, text, metavar=metavar, **options)


_value = functools.partial(_text, type=parse_value)  # a flag that is read as a number, a list or JSON


def _switch(flag: str, text: str, **options: Any) -> _Argument:
    """A flag that takes no value. `--no-x` gives `x=False`."""
    if flag.startswith("--no-"):
        return _argument(flag, text, action="store_false", dest=flag.removeprefix("--no-"))
    return _argument(flag, text, **{"action": "store_true", **options})


_ON_OR_OFF = argparse.BooleanOptionalAction
_ALGORITHM = "a name such as ppo, dqn or sac; auto; or module:Class"
_ENV = "a Gymnasium id, or package.module:factory"
_SEED = _value("--seed", "S", "default: 0")
_WORKERS = _value("--workers", "N", "runs at a time (default: one a core)")
_RUN = _argument("run", "a run directory, or a policy file")
_TRUST = _switch("--trust", "import and call what the run names, though you did not make it")
_POLICY_FLAGS = [
    _switch("--best", "take the best policy instead of the last"),
    _text("--algorithm", "PATH", "the policy's module:Class (default: the run's)"),
    _TRUST,
]
_SOURCE = _argument("source", "a buffer or checkpoint of ours, or a Tianshou, Minari or D4RL dataset")
_ENV_FLAGS = [
    _text("--env", "ENV", "default: the run's"),
    _value("--env-kwargs", "JSON", "join or replace the run's"),
    _value("--max-episode-steps", "N", "default: the run's"),
    _text("--wrappers", "PATH", "replace the run's; none for none", nargs="+"),
    _text("--opponents", "AGENT=PLAYER", "replace the run's; none for none", nargs="+"),
]

_VERBS = {
    "train": _Verb(
        "runs:train",
        "train a policy and write a run directory",
        [
            _argument("algorithm", _ALGORITHM, nargs="?"),
            _argument("env", _ENV, nargs="?"),
            _text("--config", "FILE", "a TOML file of settings; arguments override it"),
            _value("--total-steps", "N", "env steps (default: the preset's)"),
            _SEED,
            _text("--run-dir", "DIR", "default: a fresh folder under runs/"),
        ],
        _SETTINGS_HELP,
        takes_settings=True,
    ),
    "settings": _Verb(
        "runs:list_settings",
        "list the settings that train would use",
        [_argument("algorithm", _ALGORITHM), _argument("env", _ENV)],
        _SETTINGS_HELP,
        takes_settings=True,
    ),
    "resume": _Verb(
        "runs:resume",
        "carry a run on from its checkpoint",
        [
            _argument("run", "a run directory"),
            _value("--total-steps", "N", "extend the run to N env steps"),
            _TRUST,
            _text("--device", "DEVICE", "default: the run's"),
            _switch("--progress", "default: as the run did", action=_ON_OR_OFF),
            _switch("--tensorboard", "default: as the run did", action=_ON_OR_OFF),
        ],
        _RESUME_HELP,
        takes_settings=True,
    ),
    "rerun": _Verb(
        "runs:rerun",
        "train a run again from its settings, and say what differs in code and versions",
        [
            _argument("run", "a run directory"),
            _text("--run-dir", "DIR", "default: runs/rerun- and the run's name"),
            _TRUST,
            _text("--dataset", "FILE", "where the run's data lie now"),
            _text("--device", "DEVICE", "default: the run's"),
            _switch("--progress", "default: as the run did", action=_ON_OR_OFF),
        ],
    ),
    "eval": _Verb(
        "policies:score",
        "score a saved policy, and film it",
        [
            _argument("run", "run directories, policy files, or folders of runs", nargs="+"),
            _value("--episodes", "N", "default: 10, or 1 with --video"),
            _SEED,
            *_POLICY_FLAGS,
            _switch("--stochastic", "explore as in training"),
            *_ENV_FLAGS,
            _switch("--json", "print a list of results as JSON", dest="as_json"),
            _text("--log-info", "KEY", "keys of info to average (default: the run's)", nargs="+"),
            _text("--video", "FILE", "film the episodes into a new .mp4 file"),
            _value("--fps", "N", "of the video (default: the env's)"),
        ],
    ),
    "collect": _Verb(
        "policies:collect",
        "record a dataset from a saved policy",
        [
            _RUN,
            _argument("target", "an .h5 file that does not exist yet"),
            _value("--steps", "N", "env steps to record", required=True),
            _switch("--stochastic", "explore as in training (default: greedy)"),
            _switch("--random", "take uniformly random legal actions"),
            *_POLICY_FLAGS,
            _SEED,
            _value("--num-envs", "N", "default: 1"),
            _value("--workers", "N", "default: 0"),
            *_ENV_FLAGS,
        ],
    ),
    "export": _Verb(
        "policies:export",
        "write a saved policy as an ONNX model",
        [
            _RUN,
            _argument("target", "an .onnx file that does not exist yet"),
            *_POLICY_FLAGS,
            _switch("--mask", "take an action mask (default: if the run's env gave one)", action=_ON_OR_OFF),
            _switch("--float32", "take float64 observations as float32"),
        ],
    ),
    "import-sb3": _Verb(
        "policies:import_sb3",
        "write a model of Stable-Baselines3 as a policy file",
        [
            _argument("model", "the zip that model.save wrote"),
            _argument("env", _ENV),
            _argument("target", "an .h5 file that does not exist yet"),
            _text("--vec-normalize", "FILE", "what VecNormalize.save wrote, if the model had one"),
        ],
    ),
    "sweep": _Verb(
        "studies:sweep",
        "run a grid of algorithms, envs, seeds and settings",
        [
            _argument("file", "a TOML file"),
            _text("--out", "DIR", "default: runs/ and the file's name"),
            _WORKERS,
            _text("--scheduler", "ADDRESS", "run on Dask, such as tcp://127.0.0.1:8786"),
            _switch("--delete-checkpoints", "delete those of finished runs"),
            _switch("--same-code", "go on though your code was edited, as that changes no result"),
            _TRUST,
            _switch("--dry-run", "validate and list the runs, and start none"),
            _switch("--no-progress", "show no progress bar"),
        ],
        _SWEEP_HELP,
    ),
    "report": _Verb(
        "studies:report",
        "plot, tabulate and compare runs",
        [
            _argument("folders", "a run, or a folder with runs at any depth", nargs="+", metavar="DIR"),
            _text("--out", "DIR", "default: report"),
            _argument("--x", "the runs' clock, or wall time", choices=("steps", "time")),
            _argument("--format", "of figures", type=str.lower, choices=("png", "svg", "pdf")),
            _text("--baselines", "NAME", "add the benchmark's runs of these algorithms", nargs="+"),
            _text("--metric", "COLUMN", "of eval.csv or progress.csv (default: return_mean)", nargs="+"),
            _text("--labels", "NAME=LABEL", "what to call variants, envs and metrics", nargs="+"),
            _argument("--band", "a standard deviation, or the mean's 95%% interval", choices=("std", "ci")),
            _switch("--same-code", "take runs for the same though your own code differs"),
        ],
    ),
    "check": _Verb(
        "data:check",
        "find the mistakes in an env that keep agents from learning",
        [
            _argument("env", _ENV),
            _value("--steps", "N", "random steps to play (default: 10000)", dest="n_step"),
            _value("--max-seconds", "T", "stop playing after this long (default: 30)"),
            _SEED,
            _value("--max-episode-steps", "N", "a time limit, as for train"),
            _value("--env-kwargs", "JSON", "the env's keyword arguments, as for train"),
        ],
    ),
    "tune": _Verb(
        "studies:tune",
        "search for good settings with Optuna",
        [
            _argument("algorithm", _ALGORITHM, nargs="?"),
            _argument("env", _ENV, nargs="?"),
            _text("--config", "FILE", "a config file of train to start from"),
            _value("--total-steps", "N", "env steps of each trial (default: the preset's)"),
            _value("--trials", "N", "trials in all (default: 40)"),
            _value("--minutes", "T", "start no trial after this long"),
            _value("--trial-minutes", "T", "CPU time of each trial, in place of --total-steps"),
            _WORKERS,
            _text("--space", "FILE", "TOML entries that join or replace those of the search space"),
            _text("--fixed", "A,B", "settings to leave out of the search", type=parse_names, action="extend"),
            _value("--finalists", "N", "the best trials, which play off on three more seeds (default: 5)"),
            _value("--check-seeds", "N", "fresh seeds for the final check (default: 3)"),
            _value("--seed", "S", "of the search and its trials (default: 0)"),
            _text("--out", "DIR", "default: runs/tune-ALGORITHM-ENV"),
            _TRUST,
            _switch("--no-prune", "run every trial to its end"),
            _switch("--no-progress", "print the result only"),
        ],
        _TUNE_HELP,
        takes_settings=True,
    ),
    "buffer info": _Verb("data:describe_buffer", "describe the steps in a file", [_SOURCE]),
    "buffer import": _Verb(
        "data:import_buffer",
        "write the steps in a file as a buffer file",
        [_SOURCE, _argument("target", "a buffer file that does not exist yet")],
    ),
    "buffer export": _Verb(
        "data:export_buffer",
        "write the steps in a file as a Minari dataset",
        [_SOURCE, _argument("target", "a Minari dataset that does not exist yet"), _TRUST],
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 2 for bad input, 1 for a failed run."""
    if os.getcwd() not in sys.path:  # so that "module:Name" finds a module here, as under `python -m`
        sys.path.append(os.getcwd())
    try:
        options = _parse(list(sys.argv[1:] if argv is None else argv))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            return _handler(options.pop("handler"))(**options) or 0
    except (UsageError, DivergenceError, EnvError, OSError, MemoryError) as error:
        _complain(f"error: {error}", *getattr(error, "__notes__", ()))
        return 2 if isinstance(error, UsageError | FileNotFoundError) else 1
    except KeyboardInterrupt:
        return 130


def _complain(*lines: str) -> None:
    print(*mask_secrets(lines), sep="\n", file=sys.stderr)


def _handler(path: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{path}")


def _parse(argv: list[str]) -> dict[str, Any]:
    parser, commands = _parser()
    name = argv[0] if argv else "-"
    if not name.startswith("-") and name not in commands:
        raise unknown("command", name, commands)
    if name not in _VERBS or not _VERBS[name].takes_settings:
        args, rest = parser.parse_known_args(argv)
        if rest:
            raise unknown("argument", rest[0], commands.get(name, parser)._option_string_actions)
        return vars(args)
    command = commands[name]
    own, settings = _split(argv[1:], command._option_string_actions)
    if name != "resume" and {"-h", "--help"} & set(own) and not own[0].startswith("-"):
        described = _handler("runs:describe_algorithm")(own[0])
        command.epilog = f"{described}\n\n{command.epilog}".replace("%(", "%%(")
    args, rest = command.parse_known_intermixed_args(own)
    return vars(args) | {"settings": parse_settings(rest + settings)}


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


def _parser() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The parser, and that of each command."""
    parser = argparse.ArgumentParser(prog="tianshou-like", description="Train and score RL policies.")
    parser.add_argument("--version", action="version", version=tianshou_like.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    groups = {"": commands}
    for words, verb in _VERBS.items():
        group, _, name = words.rpartition(" ")
        if group not in groups:
            buffer = commands.add_parser(group, help="inspect and convert buffers and datasets")
            groups[group] = buffer.add_subparsers(required=True, metavar="ACTION")
        command = groups[group].add_parser(
            name,
            help=verb.summary,
            description=verb.summary,
            epilog=verb.epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,  # a flag that is left out takes the handler's default
        )
        command.set_defaults(handler=verb.handler)
        for flag, options in verb.arguments:
            command.add_argument(flag, **options)
    return parser, commands.choices
