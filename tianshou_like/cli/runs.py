"""The verbs for one run: `train`, `resume`, `rerun` and `settings`."""

import inspect
import json
import os
import re
import secrets
import shlex
import sys
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tianshou_like as tl
from tianshou_like.core.errors import UsageError
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.settings import declared
from tianshou_like.experiments.compose import build_policy
from tianshou_like.experiments.families import resolve_for_built, resolve_run
from tianshou_like.experiments.presets import is_auto, settle_auto
from tianshou_like.experiments.recipe import stored
from tianshou_like.experiments.runs import announcing
from tianshou_like.experiments.settings import policy_class, policy_defaults
from tianshou_like.studies.config import read_config

_ARGUMENT = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def train(settings: dict[str, Any], config: str | None = None, **arguments: Any) -> None:
    """Train with what the command line says, and for the rest with what the config file says."""
    for name in settings.keys() & {"algorithm", "env"}:
        raise UsageError(f"--{name} is not a flag; write: tianshou-like train ALGORITHM ENV")
    options = {} if config is None else read_config(config, arguments.get("algorithm"))
    options |= arguments | settings
    for name in ("algorithm", "env") if options.get("dataset") is None else ("algorithm",):
        if options.get(name) is None:
            where = "or --config FILE" if config is None else f'or add {name} = "..." to {config}'
            raise UsageError(f"no {name} is given; run tianshou-like train ALGORITHM ENV, {where}")
    if options.get("run_dir") is None:
        name = (
            f"{options['algorithm'].lower()}-{options.get('env') or 'offline'}-seed{options.get('seed', 0)}"
        )
        # The token keeps apart the runs that a shell loop starts within one second.
        name += f"-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        options["run_dir"] = os.path.join("runs", re.sub(r"[^\w.-]+", "_", name))
    with announcing():
        _run(options["run_dir"], lambda: tl.train(**options))


def resume(run: str, settings: dict[str, Any], **flags: Any) -> None:
    """Carry a run on, with new values for the settings that are given."""
    if "run_dir" in settings:
        raise UsageError("--run-dir is not a flag of resume; write: tianshou-like resume RUN")
    _run(run, lambda: tl.resume(run, **(flags | settings)))


def rerun(run: str, **options: Any) -> None:
    """Train a run again."""
    result = tl.rerun(run, **options)
    _summarize(result, result.run_dir)


def list_settings(algorithm: str, env: str, settings: dict[str, Any]) -> None:
    """Print each setting as a flag, with the value that `train` would give it."""
    if is_auto(algorithm):
        algorithm, settings = settle_auto(algorithm, env, settings)
        print(f"auto chooses {algorithm}", file=sys.stderr)
    cls = policy_class(algorithm)
    resolved = resolve_run(cls, env, settings)
    building = {
        name: settings[name] for name in ("env_kwargs", "wrappers", "opponents") if settings.get(name)
    }
    # Built once, as the preset depends on what a factory builds, and a constructor may change defaults.
    with tl.make_envs(env, **building) as envs, suppress(UsageError):
        resolved = resolve_for_built(cls, env, envs, settings) or resolved
        listed = resolved.settings | {"preset": resolved.preset}
        built = build_policy(cls, envs, 0, resolved.settings, resolved.chosen).settings
        for name in built.keys() & listed.keys() - resolved.chosen:
            if listed[name] is not None:  # None stands for a value that depends on the env
                listed[name] = built[name]
    for name, value in sorted(listed.items()):
        if value or name not in ("callbacks", "loggers", "actor", "critic", "critic1", "critic2", "q_net"):
            print(_as_flag(name, value))


def describe_algorithm(algorithm: str) -> str:
    """Each setting of the algorithm as a flag, with its default and its meaning."""
    if is_auto(algorithm):
        return "auto chooses an algorithm for the env; `tianshou-like settings auto ENV` shows which."
    cls = policy_class(algorithm)
    meanings: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        meanings |= dict(_ARGUMENT.findall(inspect.cleandoc(base.__doc__ or "").partition("Args:")[2]))
    meanings |= {name: one.meaning for name, one in declared(cls).items() if one.meaning}
    lines = [f"The settings of {cls.__name__}, with the defaults that a preset may replace:"]
    for name, default in policy_defaults(cls).items():
        lines.append(f"  {_as_flag(name, default)}")
        meaning = " ".join(meanings.get(name, "").split())
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _as_flag(name: str, value: Any) -> str:
    """A setting as it is typed, in two columns."""
    value = mask_secrets({name: stored(name, value)})[name]
    return f"--{name.replace('_', '-'):23} {value if isinstance(value, str) else json.dumps(value)}"


def _run(run_dir: str, run: Callable[[], tl.TrainResult]) -> None:
    try:
        result = run()
    except (KeyboardInterrupt, SystemExit):
        if Path(run_dir, "settings.json").expanduser().exists():
            print(f"stopped; carry on with: tianshou-like resume {shlex.quote(run_dir)}", file=sys.stderr)
        raise
    _summarize(result, run_dir)


def _summarize(result: tl.TrainResult, run_dir: object) -> None:
    counts = f"{result.updates:,} updates"
    if result.env_steps:
        counts = f"{result.env_steps:,} env steps and {counts}"
    print(f"{counts} on the {result.policy.backend} backend")
    if result.best:
        last = result.evaluations[-1].return_mean
        best = result.best
        print(f"return: last {last:.1f}, best {best.return_mean:.1f} at {best.unit.short} {best.clock:,}")
    print(f"run directory: {run_dir}")
