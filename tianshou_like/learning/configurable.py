"""How a policy holds its settings: checked when given or assigned, and reported as they stand."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.core.imports import path_of
from tianshou_like.learning.backend import TwoBackends
from tianshou_like.learning.settings import CUSTOM, Setting, collect_settings, declared, is_data, keywords


class Configurable(TwoBackends):
    """A module whose constructor takes the settings that its class declares."""

    __settings__: ClassVar[dict[str, Setting]] = {}

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._passed = settings  # what reached this constructor
        self._arguments: dict[str, Any] = {}  # what the outermost one was given, or took by default
        self._given: list[str] = []
        self._is_built = False
        self._taken = {  # the names that a subclass uses for something of its own
            name
            for name, one in self.__settings__.items()
            if (one.hidden or one.yields) and name not in settings and _has_keyword(type(self), name)
        }
        for name in settings.keys() - self.__settings__.keys():
            raise unknown(f"{type(self).__name__} setting", name, self.__settings__)
        for name, one in self.__settings__.items():
            value = settings.get(name, one.default)
            if value is not None or not one.settles_none:
                value = one.check(name, value)
            # A value in the class's body, as in `reward_clip = 1.0`, serves where there is no other.
            if not one.is_network and not (value is None and _key(name, one) in dir(type(self))):
                vars(self)[_key(name, one)] = value

    __init__.takes_settings = True  # type: ignore[attr-defined]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited = {name: one for base in reversed(cls.__bases__) for name, one in declared(base).items()}
        cls.__settings__ = collect_settings(cls, inherited)
        if "__init__" in vars(cls):
            cls.__init__ = _finishing(cls.__init__)  # type: ignore[method-assign]
        if cls.__settings__ != inherited:
            cls.__doc__ = _with_settings(cls)

    @property
    def settings(self) -> dict[str, Any]:
        """Every constructor keyword as it now stands. One that is no plain data reads "<custom>"."""
        current = {}
        for name, given in self._arguments.items():
            one = None if name in self._taken else self.__settings__.get(name)
            if one and one.is_network:
                value = self._passed.get(name)
                is_replaced = name in self._custom and (value is None or name in self._replaced)
                value = CUSTOM if is_replaced else value
            else:
                value = vars(self).get(_key(name, one) if one else name, given)
            current[name] = _as_data(value)
        shown = {"device": str(self.device)}
        return current | {name: value for name, value in shown.items() if name in current}

    def _finish_building(self) -> None:
        """Called once the outermost constructor has returned."""
        self._is_built = True

    def _apply_setting(self, name: str, value: Any) -> None:
        """Check an assigned setting against the others, and hand it to the parts that hold a copy."""

    def __setattr__(self, name: str, value: Any) -> None:
        one = self.__settings__.get(name)
        if one is None or one.is_network or name in vars(self).get("_taken", (name,)):
            super().__setattr__(name, value)
        elif self._is_built and (is_data(_as_plain(value)) or not one.hidden):
            self._assign(name, one, value)
        elif not self._is_built and not (one.hidden or one.yields):
            super().__setattr__(name, value)
        elif not one.yields and is_data(value):
            self._assign(name, one, value)
        else:  # such as self.optimizer = self.add_optimizer(...)
            if one.yields:
                self._taken.add(name)
            super().__setattr__(name, value)

    def _assign(self, name: str, one: Setting, value: Any) -> None:
        key = _key(name, one)
        value = one.check(name, value)
        if (
            one.fixed
            and (self._is_built or self.optimizers)
            and _as_data(value) != _as_data(getattr(self, key))
        ):
            raise UsageError(
                f"{name} cannot be changed once the policy is built; give it to {type(self).__name__}(...)"
                + (", or call policy.to(device)" if name == "device" else "")
            )
        if not (one.fixed and self._is_built):
            self._apply_setting(name, value)
            vars(self)[key] = value

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in self.__settings__ and vars(self).get("_is_built") and f"_{name}" in vars(self):
                return getattr(self, f"_{name}")
            raise


def _key(name: str, one: Setting) -> str:
    return f"_{name}" if one.hidden or one.yields else name


def _has_keyword(cls: type, name: str) -> bool:
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    return any(name in inspect.signature(constructor).parameters for constructor in constructors)


def _as_plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _as_data(value: Any) -> Any:
    """`value` as a file holds it. An importable class or function is named by its path."""
    value = _as_plain(value)
    return value if is_data(value) else path_of(value) or CUSTOM


def _with_settings(cls: type) -> str:
    """The class's docstring, and under it what each setting means."""
    lines = [inspect.cleandoc(vars(cls).get("__doc__") or ""), "", "Keyword Args:"]
    for name, one in declared(cls).items():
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
        self._arguments = {name: given.get(name, parameter.default) for name, parameter in known.items()}
        self._given = [name for name in known if name in given]
        self._finish_building()

    return construct
