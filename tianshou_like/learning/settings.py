"""A policy's settings: each declared once, with its type, default, range, meaning and search space."""

import dataclasses
import inspect
import math
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from tianshou_like.core.errors import UsageError, check_choice, check_count, check_flag, check_number, unknown
from tianshou_like.core.imports import is_path, path_of
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.nets.mlp import check_sizes

CUSTOM = "<custom>"
"""What stands for a setting that no file can hold."""


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """What a Trainer does with a policy unless told otherwise. `Trainer` describes each field.

    `prioritized` and `priority_alpha` are for the buffer that `train` builds.
    """

    step_per_collect: int | None = None
    update_per_step: float | None = None
    batch_size: int | None = None
    repeat: int | None = None
    start_steps: int = 0
    prioritized: bool = dataclasses.field(default=False, repr=False)
    priority_alpha: float = dataclasses.field(default=0.6, repr=False)
    priority_beta: float | Schedule | None = dataclasses.field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One setting's declaration. `setting` describes the fields."""

    default: Any
    meaning: str = ""
    kinds: tuple[Any, ...] = ()  # the members of its annotation
    at_least: float = -math.inf
    above: float | None = None
    at_most: float = math.inf
    choices: Sequence[str] = ()
    search: Any = None
    fixed: bool = False
    must_match: bool = False
    hidden: bool = False
    yields: bool = False
    withdrawn: bool = False
    settles_none: bool = False  # whether the constructor turns None into a value

    @property
    def is_network(self) -> bool:
        """Whether it is a module, which the policy holds under the same name."""
        return nn.Module in self.kinds

    def key(self, name: str) -> str:
        """The attribute that holds the value."""
        if self.yields:
            return f"_{name}_setting"  # a subclass that uses the name may well use `_name` too
        return f"_{name}" if self.hidden else name

    def check(self, name: str, value: Any) -> Any:
        """`value` in its usual type, if it is valid."""
        kinds = self.kinds
        if (value is None and type(None) in kinds) or (isinstance(value, str) and value in self.choices):
            return value
        low = self.at_least if self.above is None else self.above
        if Schedule in kinds:
            return check_schedule(name, value, low, self.at_most)
        if float in kinds:
            label = f'{name}, unless "{self.choices[0]}",' if self.choices else name
            return check_number(label, value, low, self.at_most, above=self.above is not None)
        if int in kinds:
            count = check_count(name, value, int(max(low, -sys.maxsize)))
            check_number(name, count, low, self.at_most, above=self.above is not None)
            return count
        if bool in kinds:
            return check_flag(name, value)
        if kinds == (str,) and not isinstance(value, str):
            raise UsageError(f"{name} must be a string, got {value!r:.80}")
        if Sequence[int] in kinds:
            return check_sizes(name, value)
        return check_choice(name, value, self.choices) if self.choices else value


def setting(default: Any, meaning: str | None = None, **options: Any) -> Any:
    """Declare a setting in a policy's class: `tau: float = setting(0.005, "How far...", above=0)`.

    It becomes a keyword of the constructor and of `train`, a flag, and an attribute that is checked whenever
    it is assigned. Its annotation says what it takes: bool, int, float, str, `float | Schedule` or
    `Sequence[int]`, each perhaps `| None`. A subclass gives a setting another default by declaring it again,
    and inherits what it leaves out.

    Args:
        default: Its value unless one is given.
        meaning: A sentence for `help` and the docs.
        **options: `at_least`, `above` and `at_most` bound a number, and `choices` lists the strings that it
            takes. `search` is what `tune` tries: a list, a range such as `{"low": 1e-4, "high": 1e-2, "log":
            True}`, or a function from the run's total steps to either. `fixed=True` refuses an assignment
            once the policy is built. `must_match=True` says that it changes how given weights act, so
            that `load` refuses a file with another value. `hidden=True` keeps the value in `_name`, for a
            name that has another use, such as `double`. `yields=True` leaves the name to any subclass that
            already uses it for something else. `withdrawn=True` removes an inherited setting that the class
            has no use for, so that it is refused and not ignored.
    """
    given = {"default": default, **options} | ({} if meaning is None else {"meaning": meaning})
    valid = [field.name for field in dataclasses.fields(Setting)]
    for option in options.keys() - set(valid):
        raise unknown("option of a setting", option, valid)
    return _Declaration(given)


@dataclass(frozen=True)
class _Declaration:
    given: dict[str, Any]

    def changed(self, **options: Any) -> Any:
        """The same declaration with other options, for classes that share a setting but no base."""
        return setting(**self.given | options)


def collect_settings(cls: type) -> dict[str, Setting]:
    """The settings of a new class. Its declarations leave the class, as each instance holds the values."""
    inherited: dict[str, Setting] = {}
    for base in reversed(cls.__mro__[1:]):
        own = vars(base).get("__own_settings__")
        inherited = _overlaid(_declared_in(base, inherited) if own is None else own, inherited)  # or a mixin
    cls.__own_settings__ = own = _declared_in(cls, inherited)  # type: ignore[attr-defined]
    for name in own:
        delattr(cls, name)
    return {name: one for name, one in _overlaid(own, inherited).items() if not one.withdrawn}


def _overlaid(own: dict[str, Setting], inherited: dict[str, Setting]) -> dict[str, Setting]:
    """`own` comes first, and wins."""
    return own | {name: one for name, one in inherited.items() if name not in own}


def _declared_in(cls: type, inherited: Mapping[str, Setting]) -> dict[str, Setting]:
    declarations = {name: value for name, value in vars(cls).items() if isinstance(value, _Declaration)}
    annotations = inspect.get_annotations(cls, eval_str=True) if declarations else {}
    own = {}
    for name, declaration in declarations.items():
        default = declaration.given["default"]
        earlier = inherited.get(name) or Setting(default=default, kinds=(type(default),))
        kinds = _members(annotations[name]) if name in annotations else earlier.kinds
        settles_none = earlier.settles_none or default is None
        given: dict[str, Any] = {"withdrawn": False} | declaration.given
        own[name] = dataclasses.replace(earlier, kinds=kinds, settles_none=settles_none, **given)
    return own


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def declared(cls: type) -> dict[str, Setting]:
    """The declared settings of `cls`."""
    return getattr(cls, "__settings__", {})


def keywords(cls: type) -> dict[str, inspect.Parameter]:
    """The parameters of `cls` that have a default, following `**kwargs` up to its declared settings."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if base in (nn.Module, object):
            break
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            found = {p.name: p for p in parameters if p.default is not p.empty} | found
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
            if getattr(vars(base)["__init__"], "takes_settings", False):
                kind = inspect.Parameter.KEYWORD_ONLY
                return {
                    n: inspect.Parameter(n, kind, default=s.default) for n, s in declared(cls).items()
                } | found
    return found


def adjustable(cls: type) -> frozenset[str]:
    """The settings of `cls` that may be assigned a new value once a policy is built."""
    return frozenset(name for name, one in declared(cls).items() if not (one.fixed or one.is_network))


def search_space(cls: type, total_steps: int) -> dict[str, Any]:
    """What `tune` tries for each setting of `cls` that declares it, and for its trainer."""
    known = keywords(cls)
    entries = {name: one.search for name, one in declared(cls).items() if one.search and name in known}
    entries = {name: entry(total_steps) if callable(entry) else entry for name, entry in entries.items()}
    return entries | dict(getattr(cls, "trainer_search", {}))


def as_data(value: Any) -> Any:
    """`value` as a file holds it. An importable class or function is named by its path."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if is_data(value) else path_of(value) or CUSTOM


def is_data(value: Any) -> bool:
    """Whether a file can hold this setting."""
    if isinstance(value, list | tuple):
        return all(is_data(item) for item in value)
    if isinstance(value, Mapping) and is_path(value):
        return all(map(is_data, value.get("kwargs", {}).values()))
    return value is None or isinstance(value, bool | int | float | str | Schedule)
