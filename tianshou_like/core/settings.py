"""The one way to declare a setting, for policies, trainers, buffers and env pools, and to compare settings.

A class declares `tau: float = setting(0.005, "How far...", above=0)` and calls `init_settings` in its
constructor. The value is then a plain attribute that is checked whenever it is assigned. If the class has a
method `_apply_setting(name, value)`, each later assignment calls it first: it hands the value to any part
that holds a copy, or raises to refuse it.
"""

import dataclasses
import inspect
import math
import sys
import textwrap
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tianshou_like.core.errors import UsageError, check_choice, check_count, check_flag, check_number, unknown
from tianshou_like.core.imports import is_path, path_of
from tianshou_like.core.other_names import refuse_other_names
from tianshou_like.core.schedule import Schedule, check_schedule

CUSTOM = "<custom>"
"""What a file holds in place of a setting that is code."""

Affects: TypeAlias = Literal["learning", "measuring", "running"]
"""What a setting changes.

- "learning": what the policy learns. Runs that differ in it are different variants.
- "measuring": what a run evaluates and logs, or how it rounds. Runs that differ in it are seeds of one
  variant.
- "running": only where and how fast a run goes. It may differ freely, also when a run is resumed.
"""

C = TypeVar("C", bound=type)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One setting of a class. `setting` describes the fields.

    It has no `__get__`, so a value is read straight from the instance's `__dict__`, at full speed.
    """

    default: Any
    meaning: str = ""
    at_least: float = -math.inf
    above: float | None = None
    at_most: float = math.inf
    choices: Sequence[str] = ()
    validate: Callable[[Any], Any] | None = None
    search: Any = None
    fixed: bool = False
    advice: str = ""
    must_match: bool = False
    affects: Affects = "learning"
    withdrawn: bool = False
    formerly: Any = ...

    name: str = ""
    kinds: tuple[Any, ...] = ()  # the members of its annotation
    may_start_as_none: bool = False  # whether the constructor replaces None with a value
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)  # as given to `setting`

    def changed(self, **options: Any) -> Any:
        """The same declaration with other options, for classes that share a setting but no base."""
        return setting(**{**self.options, **options})

    def check(self, value: Any) -> Any:
        """`value` in its usual type, if it is valid."""
        name, kinds = self.name, self.kinds
        if self.validate:
            return self.validate(value)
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

    def __set_name__(self, owner: type, name: str) -> None:
        """Complete the declaration from its annotation, and from the setting that it overrides."""
        inherited = _all_settings(owner.__mro__[1:]).get(name)
        earlier = inherited or Setting(default=self.default, kinds=(type(self.default),))
        annotation = inspect.get_annotations(owner, eval_str=True).get(name)
        complete = dataclasses.replace(
            earlier,
            **{"withdrawn": False, **self.options},
            name=name,
            kinds=earlier.kinds if annotation is None else _members(annotation),
            may_start_as_none=earlier.may_start_as_none or self.default is None,
            options=self.options,
        )
        setattr(owner, name, complete)
        owner.__settings__ = {**vars(owner).get("__settings__", {}), name: complete}  # type: ignore[attr-defined]

    def __set__(self, instance: Any, value: Any) -> None:
        name, values, owner = self.name, vars(instance), type(instance).__name__
        if self.withdrawn:
            raise UsageError(f"{owner} has no use for {name}")
        if name not in values:
            raise UsageError(
                f"{name} was assigned before {owner}'s base class was initialised; pass it there"
            )
        value = self.check(value)
        is_unset = values[name] is None and self.may_start_as_none and type(None) not in self.kinds
        if self.fixed and not is_unset:
            if not is_same(value, values[name]):
                advice = self.advice or f"give it to {owner}(...)"
                raise UsageError(f"{name} cannot be changed once a {owner} is built; {advice}")
            return
        if apply := getattr(instance, "_apply_setting", None):
            apply(name, value)
        values[name] = value


_INTERNAL = ("name", "kinds", "may_start_as_none", "options")
_OPTIONS = [field.name for field in dataclasses.fields(Setting) if field.name not in _INTERNAL]


def setting(default: Any, meaning: str | None = None, **options: Any) -> Any:
    """Declare a setting in a class: `tau: float = setting(0.005, "How far...", above=0)`.

    It becomes a keyword of the constructor and of `train`, a flag, and an attribute that is checked whenever
    it is assigned. Its annotation says what it takes: bool, int, float, str, `float | Schedule` or
    `Sequence[int]`, each perhaps `| None`. A subclass gives a setting another default by declaring it again,
    and inherits the options that it leaves out.

    Args:
        default: Its value unless one is given.
        meaning: A sentence for `help` and the docs.
        **options: `at_least`, `above` and `at_most` bound a number, and `choices` lists the strings that it
            takes. For any other kind of value, `validate` is a function that returns the value or raises.
            `search` is what `tune` tries: a list, a range such as `{"low": 1e-4, "high": 1e-2, "log":
            True}`, or a function from the run's total steps to either. `fixed=True` refuses any assignment,
            with `advice` on what to do instead. `must_match=True` says that it changes how given weights
            act, so that `load` refuses a file with another value. `affects` is "measuring" or "running" for
            a setting that does not change what is learned. `withdrawn=True` removes an inherited setting
            that the class has no use for, so that it is refused and not ignored. `formerly` is the value
            under which files and runs that are older than the setting act as they did.
    """
    given: dict[str, Any] = {"default": default, **options}
    if meaning is not None:
        given["meaning"] = meaning
    for option in options.keys() - set(_OPTIONS):
        raise unknown("option of a setting", option, _OPTIONS)
    return Setting(**given, options=given)


def declared(cls: type) -> dict[str, Setting]:
    """The settings of `cls` by name, with its own ahead of those that it inherits."""
    return {name: one for name, one in _all_settings(cls.__mro__).items() if not one.withdrawn}


def init_settings(instance: Any, given: Mapping[str, Any]) -> None:
    """Give a new `instance` its settings: those in `given`, once checked, and the defaults for the rest."""
    known = declared(type(instance))
    for name in given.keys() - known.keys():
        refuse_other_names(given, known)
        raise unknown(f"{type(instance).__name__} setting", name, known)
    for name, one in _all_settings(type(instance).__mro__).items():
        value = given.get(name, one.default)
        vars(instance)[name] = None if value is None and one.may_start_as_none else one.check(value)


def settings_of(instance: Any) -> dict[str, Any]:
    """The value of each declared setting of `instance`."""
    return {name: vars(instance)[name] for name in declared(type(instance))}


def names_affecting(cls: type, *affects: Affects) -> frozenset[str]:
    """The settings of `cls` that affect one of these."""
    return frozenset(name for name, one in declared(cls).items() if one.affects in affects)


def adjustable(cls: type) -> frozenset[str]:
    """The settings of `cls` that may be assigned a new value."""
    return frozenset(name for name, one in declared(cls).items() if not one.fixed)


def with_former_values(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The `stored` settings of a `cls`, and the `formerly` of each that is newer than they are."""
    return {name: one.formerly for name, one in declared(cls).items() if one.formerly is not ...} | dict(
        stored
    )


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], *, ignore: Collection[str] = ()
) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that differs.

    A name that only one side has is no difference: that setting is newer than the other side.
    """
    shared = (name for name in new if name in old and name not in ignore)
    return {name: (old[name], new[name]) for name in shared if not is_same(old[name], new[name])}


def is_same(first: Any, second: Any) -> bool:
    """Whether two values of a setting are equal, where one may be in the form that JSON gives it."""
    return bool(_comparable(first) == _comparable(second))


def keywords(cls: type) -> dict[str, inspect.Parameter]:
    """The parameters of `cls` that have a default, following `**kwargs` up to its declared settings."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        found = {p.name: p for p in parameters if p.default is not p.empty} | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return found
        if declared(base) and not any(map(declared, base.__bases__)):  # this one calls `init_settings`
            break
    kind = inspect.Parameter.KEYWORD_ONLY
    settings = {
        name: inspect.Parameter(name, kind, default=one.default) for name, one in declared(cls).items()
    }
    return settings | found


def document_settings(cls: C) -> C:
    """Let `help` and `inspect.signature` show the settings of `cls` in place of its `**settings`."""
    _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    named = {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD}
    others = [p.replace(kind=p.KEYWORD_ONLY) for name, p in keywords(cls).items() if name not in named]
    cls.__signature__ = _OfTheClass(cls, inspect.Signature([*named.values(), *others]))  # type: ignore[attr-defined]
    lines = [inspect.cleandoc(vars(cls).get("__doc__") or ""), "", "Keyword Args:"]
    for name, one in declared(cls).items():
        text = f"{name}: {one.meaning} Default: `{one.default!r}`."
        lines.append(textwrap.fill(text, 106, initial_indent=" " * 4, subsequent_indent=" " * 8))
    cls.__doc__ = "\n".join(lines)
    return cls


def check_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    """Return `sizes` as a tuple if it is a sequence of layer widths."""
    if isinstance(sizes, str) or not hasattr(sizes, "__iter__"):
        raise UsageError(f"{name} must be a sequence of layer widths such as (64, 64), got {sizes!r}")
    return tuple(check_count(f"each of {name}", size) for size in sizes)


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


@dataclass(frozen=True)
class _OfTheClass:
    """An attribute that only `cls` itself has. Its subclasses and its instances read None."""

    cls: type
    value: Any

    def __get__(self, instance: object, owner: type) -> Any:
        return self.value if instance is None and owner is self.cls else None


def _all_settings(classes: Sequence[type]) -> dict[str, Setting]:
    """The settings that `classes` declare, withdrawn ones included. An earlier class wins."""
    found: dict[str, Setting] = {}
    for cls in classes:
        found |= {name: one for name, one in vars(cls).get("__settings__", {}).items() if name not in found}
    return found


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _comparable(value: Any) -> Any:
    if isinstance(value, Schedule):
        return dataclasses.asdict(value)
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    return value
