"""`tune`: search, write the best settings as a config file, and check them on fresh seeds."""

import math
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_count, check_flag, check_number, require
from tianshou_like.core.files import PathLike, write_text
from tianshou_like.core.masking import mask_secrets
from tianshou_like.experiments.presets import settle_auto
from tianshou_like.experiments.settings import algorithm_label, defaults, policy_class
from tianshou_like.learning import Policy
from tianshou_like.studies.config import as_plain, as_toml, read_config, split_algorithm
from tianshou_like.studies.jobs import MOST_RUNS, Job, check_trusted
from tianshou_like.studies.launcher import check_workers
from tianshou_like.studies.search_space import corners, make_space
from tianshou_like.studies.sweep import validate
from tianshou_like.studies.text import check_path, folder_name
from tianshou_like.training.rundir import RunDir, as_json

__all__ = ["TuneResult", "tune"]


@dataclass(frozen=True)
class TuneResult:
    """What a search found.

    Args:
        settings: The winning trial's keywords for `train`, with those that the search was given.
        config: The file that holds them, for `train --config`.
        trial: That trial's number.
        score: Its score, which is optimistic, as the trial was picked for it.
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
    algorithm: str | type[Policy] | Mapping[str, Any] | None = None,
    env: str | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    space: Mapping[str, Any] | PathLike | None = None,
    fixed: Sequence[str] = (),
    trials: int = 40,
    minutes: float | None = None,
    trial_minutes: float | None = None,
    workers: int | None = None,
    prune: bool = True,
    finalists: int = 5,
    check_seeds: int = 3,
    seed: int | None = None,
    trust: bool = False,
    progress: bool = True,
    **settings: Any,
) -> TuneResult:
    """Search for the settings that train best, and check them on fresh seeds. Call it again to carry on.

    Args:
        algorithm: A name such as "sac", a Policy subclass that can be imported, or its import path; None for
            the one in `config`.
        env: A Gymnasium id, or "package.module:factory"; None for the one in `config`.
        out: The folder for the study, its runs and best.toml; None for runs/tune-ALGORITHM-ENV.
        config: A config file of `train` to start from. Arguments override it, and its `run_dir` is not used.
        space: Entries that join or replace those of the algorithm's search space, or a TOML file of them.
            Each is a list of values, or a dict of `low`, `high` and optionally `log`.
        fixed: The settings to take out of the search space, so that they keep their starting values.
        trials: How many trials the study should hold in all, counting those of earlier calls.
        minutes: Start no trial after this long; None for no limit. The play-off and the check come on top.
        trial_minutes: Give each trial as many steps as it gets through in this much CPU time, in place of
            `total_steps`, and scale its schedules to that length. Cheaper settings then train for longer.
        workers: How many runs go at a time, each in a process of its own; None for one a core.
        prune: Stop a trial once it lags behind the median of the finished ones.
        finalists: How many of the best trials are trained on three more seeds, whose mean picks the winner.
            With 1, the best trial wins at once.
        check_seeds: On how many fresh seeds the best and the starting settings are trained; 0 for none.
        seed: Seeds the search and every trial; None for the one in `config`, or 0.
        trust: Resume unfinished runs that name code, though you did not make them. Once is enough.
        progress: Print the search space and a line for each trial.
        **settings: Settings of `train`, such as each trial's `total_steps`, or `dataset` and
            `total_updates`. They are the starting settings: trials keep those that are not in the search
            space.
    """
    began = time.monotonic()
    require("optuna", "tune")
    from tianshou_like.studies.trials import Search, check_on_seeds, open_study, play_off, trial_job

    trials = check_count("trials", trials)
    check_seeds = check_count("check_seeds", check_seeds, 0)
    check_number("check_seeds", check_seeds, high=MOST_RUNS // 2)
    finalists = check_count("finalists", finalists)
    workers = check_workers(workers)
    seconds = math.inf if minutes is None else 60 * check_number("minutes", minutes, 0, above=True)
    if trial_minutes is not None:
        trial_minutes = check_number("trial_minutes", trial_minutes, 0, above=True)
        if budgets := settings.keys() & {"total_steps", "total_updates"}:
            raise UsageError(f"trial_minutes decides each trial's {min(budgets)}; give only one of the two")
    prune = check_flag("prune", prune)
    progress = check_flag("progress", progress)
    if isinstance(fixed, str) or not all(isinstance(name, str) for name in fixed):
        raise UsageError(f'fixed must be a list of names such as ["gamma"], got {fixed!r}')

    given, start = _starting_point(config, settings, algorithm=algorithm, env=env, seed=seed)
    resolved = start.resolved()
    cls = policy_class(start.algorithm)
    dimensions = make_space(start.algorithm, resolved, defaults(cls), space, fixed)
    name = folder_name(f"tune-{algorithm_label(cls)}-{start.env}")
    folder = Path("runs", name) if out is None else check_path("out", out)
    probes = [
        replace(start, settings=start.settings | point, variant=f"point {i} of the search space")
        for i, point in enumerate(corners(dimensions), 1)
    ]
    checked, *_ = validate([replace(start, variant=algorithm_label(cls)), *probes], folder)
    start = replace(start, digests=checked.digests)
    check_trusted(folder, trust)

    def say(line: str) -> None:
        if progress:
            print(mask_secrets(line), file=sys.stderr, flush=True)

    with RunDir(folder).locked():
        searched = {name: dimension.values for name, dimension in dimensions.items()}
        if mask_secrets([given, searched]) != [given, searched]:
            folder.chmod(0o700)  # best.toml and study.db must hold those secrets
        with open_study(folder / "study.db", start, dimensions, trial_minutes) as study:
            length = f"{trial_minutes:g} min" if trial_minutes else f"{start.budget():,} {start.unit.noun}s"
            say(f"{length} a trial, in {folder}, searching:")
            for name, dimension in dimensions.items():
                say(f"  {name:22}{dimension}")
            if both := [name for name in given if name in dimensions]:
                say(f"given, and searched all the same: {', '.join(both)}; to keep one, name it as fixed")
            search = Search(study, start, dimensions, folder / "trials", prune, say)
            ranked = search.run(trials, workers, began + seconds)
            rival = search.starting_job()
            n_trial = len(study.trials)
        jobs = [trial_job(start, trial) for trial in ranked[:finalists]]
        place = 0
        if len(jobs) > 1:
            means = play_off(jobs, folder / "play-off", workers, progress)
            say("play-off: " + ", ".join(f"trial {t.number} {mean:.1f}" for t, mean in zip(ranked, means)))
            place = means.index(max(means))
        best, path = ranked[place], folder / "best.toml"
        found = given | best.user_attrs["settings"]
        table = {"algorithm": start.algorithm, "env": start.env, **found}
        write_text(path, as_toml(table))

        seeds = tuple(range(start.seed + 1, start.seed + 1 + check_seeds))
        returns = check_on_seeds([jobs[place], rival], seeds, folder / "check", workers, progress)
    assert best.value is not None
    return TuneResult(found, path, best.number, best.value, n_trial, seeds, *returns)


def _starting_point(
    config: PathLike | None, settings: dict[str, Any], **arguments: Any
) -> tuple[dict[str, Any], Job]:
    """The settings that were given, and the job that runs them."""
    if "run_dir" in settings:
        raise UsageError("a search names its runs' folders itself; give out instead of run_dir")
    given = {} if config is None else read_config(config, arguments["algorithm"])
    given |= {name: value for name, value in arguments.items() if value is not None}
    given.pop("run_dir", None)
    if "algorithm" not in given or "env" not in given:
        raise UsageError("give an algorithm and an env, or a config file that names them")
    algorithm, own_settings = split_algorithm(given.pop("algorithm"))
    env = given.pop("env")
    if not isinstance(env, str):
        raise UsageError(f'env must be an id or "package.module:factory", which a file can hold; got {env!r}')
    seed = check_count("seed", given.pop("seed", 0), 0)
    given = as_json(as_plain("settings", given | own_settings | settings))
    algorithm, given = settle_auto(algorithm, env, given)
    as_toml(given)  # so that best.toml can be written at the end
    job = Job(algorithm, env, seed, given, f"{algorithm_label(policy_class(algorithm))} start")
    given[job.unit.budget] = job.budget()
    if given.get("eval_every", 0) is None:
        raise UsageError("trials are scored by their evaluations, so eval_every cannot be none")
    return given, replace(job, settings=given)
