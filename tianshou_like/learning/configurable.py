"""How a policy holds its settings: checked when given or assigned, and reported as they stand."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.learning.backend import TwoBackends
from tianshou_like.learning.settings import CUSTOM, Setting, as_data, collect_settings, is_data, keywords

_ABSENT = object()


class _Signature:
    """Lets `inspect.signature` and `help` show a class's settings in place of its `**settings`."""

    def __get__(self, instance: object, cls: type[Any]) -> inspect.Signature | None:
        if instance is not None:
            return None
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        named = {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD}
        inherited = [p.replace(kind=p.KEYWORD_ONLY) for name, p in keywords(cls).items() if name not in named]
        return inspect.Signature([*named.values(), *inherited])


class Configurable(TwoBackends):
    """A module whose constructor takes the settings that its class declares."""

    __settings__: ClassVar[dict[str, Setting]] = {}
    __signature__ = _Signature()

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._passed = settings  # what reached this constructor
        self._given: dict[str, Any] = {}  # what the outermost one was given
        for name in settings.keys() - self.__settings__.keys():
            raise unknown(f"{type(self).__name__} setting", name, self.__settings__)
        for name, one in self.__settings__.items():
            value = settings.get(name, one.default)
            if value is not None or not one.settles_none:
                value = one.check(name, value)
            # A value in the class's body, as in `reward_clip = 1.0`, serves where there is no other.
            is_in_class = value is None and is_data(getattr(type(self), one.key(name), _ABSENT))
            if not (one.is_network or is_in_class):
                vars(self)[one.key(name)] = value
        # The settings whose names a subclass does not use for keywords or attributes of its own.
        self._in_force = {
            name
            for name, one in self.__settings__.items()
            if name in settings or one.key(name) == name or not _has_keyword(type(self), name)
        }

    __init__.takes_settings = True  # type: ignore[attr-defined]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherited = cls.__settings__
        cls.__settings__ = collect_settings(cls)
        if "__init__" in vars(cls) or not hasattr(cls.__init__, "finishes"):  # or else it is a mixin's
            cls.__init__ = _finishing(cls.__init__)  # type: ignore[method-assign]
        if cls.__settings__ != inherited:
            cls.__doc__ = _with_settings(cls)

    @property
    def settings(self) -> dict[str, Any]:
        """Every constructor keyword as it now stands. One that is no plain data reads "<custom>"."""
        return {name: as_data(value) for name, value in self._current().items()}

    def _current(self) -> dict[str, Any]:
        values = {}
        for name, parameter in keywords(type(self)).items():
            if name not in self._in_force:
                values[name] = vars(self).get(name, self._given.get(name, parameter.default))
            elif (one := self.__settings__[name]).is_network:
                values[name] = CUSTOM if name in self._replaced else self._passed.get(name)
            else:
                values[name] = getattr(self, one.key(name))
        if "device" in values:
            values["device"] = str(self.device)
        return values

    def _rebuilding_arguments(self) -> dict[str, Any]:
        """The keywords with which the class's constructor builds this policy again."""
        arguments, known = {}, keywords(type(self))
        for name, current in self._current().items():
            given = self._given.get(name, known[name].default if _has_keyword(type(self), name) else _ABSENT)
            is_passed_on = name in self._in_force and self._passed.get(name, _ABSENT) is given
            if name in self._replaced:
                if self._replaced[name] or name in self._given:
                    arguments[name] = CUSTOM
            elif is_passed_on:
                arguments[name] = current
            elif name in self._given or is_data(given):  # a subclass's constructor will do the same again
                arguments[name] = given
        return arguments

    def _finish_building(self) -> None:
        """Called once the outermost constructor has returned."""
        self._in_force -= {
            name for name, one in self.__settings__.items() if one.hidden and name in vars(self)
        }
        self._is_built = True

    def _apply_setting(self, name: str, value: Any) -> None:
        """Check an assigned setting against the others, and hand it to the parts that hold a copy."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_in_force", ()) and self._means_the_setting(name, value):
            self._assign(name, value)
        else:
            super().__setattr__(name, value)

    def _means_the_setting(self, name: str, value: Any) -> bool:
        """Whether assigning `value` asks for a new value of the setting, and not for a plain attribute."""
        one = self.__settings__[name]
        if one.is_network:
            return False
        if one.hidden:  # it does not in `self.optimizer = None` or `self.optimizer = self.add_optimizer(...)`
            is_plain = is_data(value) or isinstance(value, np.generic)
            return is_plain and (value is not None or type(None) in one.kinds)
        if one.yields and name in dir(self):
            return False
        return self._is_built  # until then, constructors settle the values

    def _assign(self, name: str, value: Any) -> None:
        one = self.__settings__[name]
        value = one.check(name, value)
        if not (one.fixed and (self._is_built or self.optimizers)):
            self._apply_setting(name, value)
            vars(self)[one.key(name)] = value
            self.executor.note_edit()
        elif str(value) != str(getattr(self, one.key(name))):  # as text, so that a device equals its name
            advice = (
                "call policy.to(device)" if name == "device" else f"give it to {type(self).__name__}(...)"
            )
            raise UsageError(f"{name} cannot be changed once the policy is built; {advice}")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self._is_built and name in self._in_force and self.__settings__[name].key(name) != name:
                return getattr(self, self.__settings__[name].key(name))
            raise


def _has_keyword(cls: type, name: str) -> bool:
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    return any(name in _parameter_names(constructor) for constructor in constructors)


@functools.lru_cache(256)
def _parameter_names(function: Callable[..., None]) -> frozenset[str]:
    """Cached, as each save asks for every setting, and reading a signature is slow."""
    return frozenset(inspect.signature(function).parameters)


def _with_settings(cls: type[Configurable]) -> str:
    """The class's docstring, and under it what each setting means."""
    lines = [inspect.cleandoc(vars(cls).get("__doc__") or ""), "", "Keyword Args:"]
    for name, one in cls.__settings__.items():
        text = f"{name}: {one.meaning} Default: `{one.default!r}`."
        lines.append(textwrap.fill(text, 106, initial_indent=" " * 4, subsequent_indent=" " * 8))
    return "\n".join(lines)


def _finishing(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor. The outermost one checks and records its keywords, and then finishes the policy."""

    @functools.wraps(init)
    def construct(self: Configurable, *args: Any, **kwargs: Any) -> None:
        if type(self).__init__ is not construct:
            return init(self, *args, **kwargs)
        known, signature = keywords(type(self)), inspect.signature(init)
        for name in kwargs:
            if name not in known and name not in signature.parameters:
                raise unknown(f"{type(self).__name__} setting", name, known)
        init(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments | kwargs
        self._given = {name: value for name, value in given.items() if name in known}
        self._finish_building()

    construct.finishes = True  # type: ignore[attr-defined]
    return construct
