"""The settings that a search varies, and the values that each may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tianshou_like.core.errors import UsageError, check_count, check_flag, check_number, unknown
from tianshou_like.core.files import PathLike
from tianshou_like.experiments.settings import policy_class, unit_of
from tianshou_like.learning.settings import search_space
from tianshou_like.studies.config import COUNTS, as_plain, as_toml, clean_table, read_toml
from tianshou_like.studies.text import check_path, show
from tianshou_like.training.logs import UPDATES

if TYPE_CHECKING:
    import optuna


_NOT_SEARCHABLE = (
    *("total_steps", "total_updates", "dataset"),
    *("eval_every", "eval_episodes", "target_return", "test_env", "test_env_kwargs", "test_opponents"),
)
_FORMS = "a list such as [0.9, 0.99], or a range such as { low = 1e-4, high = 1e-2, log = true }"


@dataclass(frozen=True)
class Choice:
    """One of `values`. Optuna knows each by its text, as it stores no lists."""

    values: list[Any]

    @property
    def texts(self) -> list[str]:
        """What Optuna calls the values."""
        return [show(value) for value in self.values]

    def suggest(self, trial: "optuna.Trial", name: str) -> Any:
        """The value for `trial`."""
        return self.values[self.texts.index(trial.suggest_categorical(name, self.texts))]

    def __str__(self) -> str:
        return " | ".join(self.texts)


@dataclass(frozen=True)
class Range:
    """A number from `low` to `high`, evenly spread or, with `log`, evenly in its logarithm."""

    low: float
    high: float
    log: bool
    whole: bool

    @property
    def values(self) -> list[float]:
        """Its two ends."""
        return [self.low, self.high]

    def suggest(self, trial: "optuna.Trial", name: str) -> float:
        """The value for `trial`, to as few digits as a person would write."""
        if self.whole:
            return trial.suggest_int(name, int(self.low), int(self.high), log=self.log)
        value = trial.suggest_float(name, self.low, self.high, log=self.log)
        digits = 3 if self.high - self.low > 0.5 * abs(self.high) else 6
        return min(max(float(f"{value:.{digits}g}"), self.low), self.high)

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}{', log scale' if self.log else ''}"


Space: TypeAlias = dict[str, Choice | Range]


def make_space(
    algorithm: str,
    start: Mapping[str, Any],
    defaults: Mapping[str, Any],
    changes: Mapping[str, Any] | PathLike | None,
    fixed: Sequence[str],
) -> Space:
    """An algorithm's search space.

    Args:
        algorithm: Its name, or its import path.
        start: The settings that the search starts from, all of them.
        defaults: Its settings' defaults, whose types tell counts from other numbers.
        changes: Entries to add or replace, or a TOML file of them.
        fixed: The settings to leave out.
    """
    cls = policy_class(algorithm)
    unit = unit_of(start)
    entries = search_space(cls, start[unit.budget])
    if unit is UPDATES:  # it has none of the settings of collecting
        entries = {name: entry for name, entry in entries.items() if name in start}
    if isinstance(changes, Mapping | None):
        source, table = "space", as_plain("space", changes or {})
    else:
        source, table = str(changes), read_toml(check_path("a space that is no dict", changes))
    try:
        table = clean_table(table, (), [algorithm])
        for name in table:
            if name not in defaults:
                raise UsageError(f"{name} is not a setting of {algorithm}")
            if name in _NOT_SEARCHABLE:
                raise UsageError(f"{name} cannot be searched, as it decides how trials are compared")
        space = {
            name: _dimension(name, entry, name in COUNTS or type(defaults[name]) is int)
            for name, entry in (entries | table).items()
        }
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    names = [name.replace("-", "_") for name in fixed]
    for name in names:
        if name not in defaults:
            raise unknown("setting to keep fixed", name, defaults)
    space = {name: dimension for name, dimension in space.items() if name not in names}
    if not space:
        raise UsageError(f"{algorithm} has no setting left to search; give a space, or fix fewer settings")
    return space


def suggest(
    space: Space, trial: "optuna.Trial", start: Mapping[str, Any], enqueued: Mapping[str, Any]
) -> dict[str, Any]:
    """A trial's settings. Where a number replaces a schedule in `start`, it scales the schedule.

    What was `enqueued` for the trial through Optuna is taken as it is, unless it is the text of a choice.
    """
    point = dict(enqueued)
    for name, dimension in space.items():
        if name not in enqueued or (isinstance(dimension, Choice) and enqueued[name] in dimension.texts):
            point[name] = dimension.suggest(trial, name)
        elif isinstance(dimension, Range):
            dimension.suggest(trial, name)  # so that the sampler knows the value
    for name, value in point.items():
        old = start.get(name)
        if isinstance(value, int | float) and isinstance(old, dict) and old.get("start"):
            point[name] = old | {"start": value, "end": float(f"{old['end'] * value / old['start']:.3g}")}
    return point


def corners(space: Space) -> list[dict[str, Any]]:
    """A few points that between them hold every choice and both ends of every range."""
    return [
        {name: dimension.values[min(i, len(dimension.values) - 1)] for name, dimension in space.items()}
        for i in range(max(len(dimension.values) for dimension in space.values()))
    ]


def _dimension(name: str, entry: Any, whole: bool) -> Choice | Range:
    if isinstance(entry, list | tuple) and entry:
        values = as_plain(name, entry)
        as_toml({name: values})  # any of them may win, and be written to best.toml
        return Choice(list({show(value): value for value in values}.values()))
    if not (isinstance(entry, dict) and {"low", "high"} <= entry.keys() <= {"low", "high", "log"}):
        raise UsageError(f"{name} must be {_FORMS}, got {entry!r}")
    low, high = (
        check_count(f"{name}'s {end}", entry[end], 0)
        if whole
        else check_number(f"{name}'s {end}", entry[end])
        for end in ("low", "high")
    )
    log = check_flag(f"{name}'s log", entry.get("log", False))
    if low >= high:
        raise UsageError(f"{name}'s low must be below its high, got {low:g} and {high:g}")
    if log and low <= 0:
        raise UsageError(f"{name}'s low must be above 0 for log = true, got {low:g}")
    return Range(low, high, log, whole)
