"""`tune`: search, write the best settings as a config file, and check them on fresh seeds."""

import json
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_choice, check_count, check_flag, check_number, require
from tianshou_like.core.files import PathLike, write_text
from tianshou_like.core.seeding import derive_seed
from tianshou_like.experiments.config import read_config
from tianshou_like.experiments.jobs import Job
from tianshou_like.experiments.settings import defaults
from tianshou_like.experiments.sweep import count_cores, run_sweep, validate
from tianshou_like.experiments.text import folder_name
from tianshou_like.experiments.tuning.scores import RUNGS, final_return
from tianshou_like.experiments.tuning.space import corners, make_space
from tianshou_like.policy.registry import ALGORITHMS
from tianshou_like.training.rundir import RunDir, as_json

__all__ = ["TuneResult", "tune"]

_PLAY_OFF_SEEDS = 3


@dataclass(frozen=True)
class TuneResult:
    """What a search found.

    Args:
        settings: The winning trial's keywords for `train`, with those that the search was given.
        config: The file that holds them, for `train --config`.
        trial: That trial's number.
        score: Its score, which flatters it, as it was picked for that score.
        n_trial: The trials in the study.
        seeds: The fresh seeds of the check.
        returns: The best settings' score on each of them; NaN for a run that failed.
        start_returns: The starting settings' score on each of them.
    """

    settings: dict[str, Any]
    config: Path
    trial: int
    score: float
    n_trial: int
    seeds: tuple[int, ...]
    returns: tuple[float, ...]
    start_returns: tuple[float, ...]

    def __str__(self) -> str:
        lines = [f"best of {self.n_trial}: trial {self.trial}, which scored {self.score:.1f}"]
        if self.seeds:
            lines.append(f"on the fresh seeds {', '.join(map(str, self.seeds))}:")
            for name, scores in (("best", self.returns), ("starting", self.start_returns)):
                each = ", ".join("failed" if math.isnan(score) else f"{score:.1f}" for score in scores)
                lines.append(f"  {name + ' settings':19}mean {statistics.fmean(scores):.1f} ({each})")
            if statistics.fmean(self.returns) <= statistics.fmean(self.start_returns):
                lines.append("the search did not beat the starting settings; try more trials or more steps")
        return "\n".join(lines)


def tune(
    algorithm: str | None = None,
    env: str | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    space: Mapping[str, Any] | PathLike | None = None,
    fixed: Sequence[str] = (),
    trials: int = 40,
    minutes: float | None = None,
    workers: int | None = None,
    prune: bool = True,
    finalists: int = 5,
    check_seeds: int = 3,
    seed: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> TuneResult:
    """Search for the settings that train best, and check them on fresh seeds. Call it again to carry on.

    Args:
        algorithm: "a2c", "ddpg", "dqn", "ppo", "sac" or "td3"; None for the one in `config`.
        env: A Gymnasium id, or "package.module:factory"; None for the one in `config`.
        out: The folder for the study, its runs and best.toml; None for runs/tune-ALGORITHM-ENV.
        config: A config file of `train` to start from. Arguments override it, and its `run_dir` is not used.
        space: Entries that join or replace those of the algorithm's search space, or a TOML file of them.
            Each is a list of values, or a dict of `low`, `high` and optionally `log`.
        fixed: The settings to take out of the search space, so that they keep their starting values.
        trials: How many trials the study should hold in all, counting those of earlier calls.
        minutes: Start no trial after this long; None for no limit. The play-off and the check come on top.
        workers: How many runs go at a time, each in a process of its own; None for one a core.
        prune: Stop a trial once it lags behind the median of the finished ones.
        finalists: How many of the best trials are trained on three more seeds, whose mean picks the winner.
            With 1, the best trial wins at once.
        check_seeds: On how many fresh seeds the best and the starting settings are trained; 0 for none.
        seed: Seeds the search and every trial; None for the one in `config`, or 0.
        progress: Print the search space and a line for each trial.
        **settings: Settings of `train`, such as each trial's `total_steps`. They are the starting settings:
            trials keep those that are not in the search space.
    """
    began = time.monotonic()
    require("optuna", "tune")
    from tianshou_like.experiments.tuning.study import Search, open_study

    trials, check_seeds = check_count("trials", trials), check_count("check_seeds", check_seeds, 0)
    finalists = check_count("finalists", finalists)
    workers = count_cores() if workers is None else check_count("workers", workers)
    seconds = math.inf if minutes is None else 60 * check_number("minutes", minutes, 0, above=True)
    prune, progress = check_flag("prune", prune), check_flag("progress", progress)
    if isinstance(fixed, str) or not all(isinstance(name, str) for name in fixed):
        raise UsageError(f'fixed must be a list of names such as ["gamma"], got {fixed!r}')
    if not isinstance(space, Mapping | str | os.PathLike | None):
        raise UsageError(f"space must be a dict or the path of a TOML file, got {space!r:.80}")

    given, start = _starting_point(config, settings, algorithm=algorithm, env=env, seed=seed)
    resolved = start.resolved()
    dimensions = make_space(start.algorithm, resolved, defaults(ALGORITHMS[start.algorithm]), space, fixed)
    name = folder_name(f"tune-{start.algorithm}-{start.env}")
    folder = Path("runs", name) if out is None else Path(out).expanduser()
    probes = [
        replace(start, settings=start.settings | point, variant=f"point {i} of the search space")
        for i, point in enumerate(corners(dimensions), 1)
    ]
    validate([replace(start, variant=start.algorithm), *probes], folder)

    def say(line: str) -> None:
        if progress:
            print(line, file=sys.stderr, flush=True)

    question = {"algorithm": start.algorithm, "env": start.env, "seed": start.seed} | resolved
    question |= {"search space": sorted(dimensions)}
    question |= {f"the space of {name}": str(dimension) for name, dimension in dimensions.items()}
    with RunDir(folder).locked():
        with open_study(folder / "study.db", question, prune=prune) as study:
            say(f"{resolved['total_steps']:,} env steps a trial, in {folder}, searching:")
            for name, dimension in dimensions.items():
                say(f"  {name:22}{dimension}")
            if both := [name for name in given if name in dimensions]:
                say(f"given, and searched all the same: {', '.join(both)}; to keep one, name it as fixed")
            ranked = Search(study, start, dimensions, folder / "trials", say).run(
                trials, workers, began + seconds
            )
            n_trial = len(study.trials)
        jobs = [
            replace(
                start,
                settings=start.settings | trial.user_attrs["settings"],
                variant=f"{start.algorithm} trial {trial.number}",
            )
            for trial in ranked[:finalists]
        ]
        place = 0
        if len(jobs) > 1:
            means = _play_off(jobs, folder / "play-off", workers, progress)
            say("play-off: " + ", ".join(f"trial {t.number} {mean:.1f}" for t, mean in zip(ranked, means)))
            place = means.index(max(means))
        best, path = ranked[place], folder / "best.toml"
        found = given | best.user_attrs["settings"]
        table = {"algorithm": start.algorithm, "env": start.env, **found}
        write_text(path, "".join(f"{key} = {_toml(value)}\n" for key, value in table.items()))

        seeds = tuple(range(start.seed + 1, start.seed + 1 + check_seeds))
        returns = _check([jobs[place], start], seeds, folder / "check", workers, progress)
    assert best.value is not None
    return TuneResult(found, path, best.number, best.value, n_trial, seeds, *returns)


def _starting_point(
    config: PathLike | None, settings: dict[str, Any], **arguments: Any
) -> tuple[dict[str, Any], Job]:
    """The settings that were given, and the job that runs them with the evaluations that a trial needs."""
    if "run_dir" in settings:
        raise UsageError("a search names its runs' folders itself; give out instead of run_dir")
    given = {} if config is None else read_config(config)
    given |= {name: value for name, value in arguments.items() if value is not None} | settings
    given.pop("run_dir", None)
    algorithm, env, seed = given.pop("algorithm", None), given.pop("env", None), given.pop("seed", 0)
    if algorithm is None or env is None:
        raise UsageError("give an algorithm and an env, or a config file that names them")
    if not isinstance(env, str):
        raise UsageError(f'env must be an id or "package.module:factory", which a file can hold; got {env!r}')
    algorithm = check_choice(
        "algorithm", algorithm.lower() if isinstance(algorithm, str) else algorithm, ALGORITHMS
    )
    for name, value in given.items():
        try:
            given[name] = as_json(value)
            _toml(given[name], nones=name != "env_kwargs")
        except (TypeError, ValueError):
            raise UsageError(f"{name}={value!r:.80} cannot be written in a config file") from None
    job = Job(algorithm, env, check_count("seed", seed, 0), given, f"{algorithm} start")
    total_steps = given["total_steps"] = check_count("total_steps", job.resolved()["total_steps"])
    if given.get("eval_every", 0) is None:
        raise UsageError("trials are scored by their evaluations, so eval_every cannot be none")
    return given, replace(job, settings={"eval_every": math.ceil(total_steps / RUNGS)} | given)


def _play_off(finalists: list[Job], folder: Path, workers: int, progress: bool) -> list[float]:
    """Each one's mean score on seeds that are neither the search's nor the check's; -inf if a run failed."""
    seeds = [derive_seed(finalists[0].seed, "play-off", i) % 2**31 for i in range(_PLAY_OFF_SEEDS)]
    means = map(statistics.fmean, _check(finalists, seeds, folder, workers, progress))
    return [-math.inf if math.isnan(mean) else mean for mean in means]


def _check(
    variants: list[Job], seeds: Sequence[int], folder: Path, workers: int, progress: bool
) -> list[tuple[float, ...]]:
    """Each variant's score on each seed."""
    rows = [[replace(variant, seed=seed) for seed in seeds] for variant in variants]
    jobs = [job for row in rows for job in row]
    failures = run_sweep(jobs, folder, workers=workers, keep_checkpoints=False, progress=progress)
    failed, total = [job for job, _ in failures], variants[0].settings["total_steps"]
    return [
        tuple(math.nan if job in failed else final_return(folder / job.folder, total) for job in row)
        for row in rows
    ]


def _toml(value: Any, *, nones: bool = True) -> str:
    """Plain data as a TOML value. None is written "none", except where that would be read back as text."""
    if isinstance(value, dict):
        keys = [key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _toml(key) for key in value]
        pairs = (f"{key} = {_toml(item, nones=nones)}" for key, item in zip(keys, value.values()))
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(_toml(item, nones=nones) for item in value) + "]"
    if value is None and not nones:
        raise ValueError("TOML has no null")
    if isinstance(value, float):
        return repr(value)
    return json.dumps("none" if value is None else value, ensure_ascii=False)
