"""A buffer's options as attributes: an assignment is checked, and then takes effect or is refused."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.core.seeding import generator, resolve_seed
from tianshou_like.data.layout import Layout, check_columns, check_info_keys, check_obs_dtype
from tianshou_like.data.storage import Storage

__all__ = ["SPACES", "STORAGE_OPTIONS", "FixedColumns", "Options", "check_seed"]

SPACES = ("observation_space", "action_space")
STORAGE_OPTIONS = ("size", "num_envs", "cache_size", "prioritized", "store_obs_next", "frame_stack")
_ARGUMENTS = (*STORAGE_OPTIONS, "seed", *SPACES, "obs_dtype", "columns", "info_keys", "alpha")
_FIXED = frozenset(_ARGUMENTS) - {"prioritized", "seed", "alpha"}  # the arrays are laid out by these


class Options:
    """The attributes of CachedReplayBuffer, which documents them."""

    size: int
    num_envs: int
    cache_size: int
    seed: int | None
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
    obs_dtype: Any
    columns: dict[str, Column]
    info_keys: dict[str, Column]
    prioritized: bool
    alpha: float
    store_obs_next: bool
    frame_stack: int = 1
    env_spec_json: str | None = None
    bind: Callable[..., None]
    _storage: Storage | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CHECKS:
            value = _CHECKS[name](value)
        if name in _FIXED and self._storage is not None:
            if value != getattr(self, name):
                raise _refusal(name)
            return
        if name == "store_obs_next" and value and self.frame_stack > 1:
            raise UsageError(f"store_obs_next cannot be True with frame_stack={self.frame_stack}")
        if name == "prioritized" and value and self._storage is not None:
            self._storage.keep_priorities()
        super().__setattr__(name, value)
        if name == "seed":
            self._rng = generator(resolve_seed(value), "buffer")
            self._seeded = value is not None
        elif name == "frame_stack" and value > 1:
            self.store_obs_next = False
        elif name in SPACES:
            constructed = "_storage" in vars(self)  # a subclass may assign before it calls the constructor
            if constructed and self.observation_space is not None and self.action_space is not None:
                self.bind(self.observation_space, self.action_space)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARGUMENTS}

    def _check_spaces_unedited(self) -> None:
        """A Dict space can be edited in place, which the arrays would not follow."""
        if self._storage is None or self.observation_space is None or self.action_space is None:
            return
        spaces = self.observation_space, self.action_space
        if (
            Layout(*spaces, self.obs_dtype, self.columns, self.info_keys).fields
            != self._storage.layout.fields
        ):
            raise UsageError(
                "the buffer's observation_space or action_space was edited in place, and no longer describes "
                "its steps; undo that, and edit a copy of the space"
            )


class FixedColumns(dict[str, Column]):
    """The `columns` or `info_keys` of a buffer that has arrays for them."""

    def __init__(self, option: str, columns: dict[str, Column]) -> None:
        super().__init__(columns)
        self._option = option

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedColumns, (self._option, dict(self))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(self._option)

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def check_seed(seed: Any) -> int | None:
    """Return `seed` if it is None or a whole number from 0 on."""
    return None if seed is None else check_count("seed", seed, 0)


def _refusal(name: str) -> UsageError:
    remedies = {
        "frame_stack": "add its transitions() to a new buffer",
        "columns": "bind(observation_space, action_space, columns=...) adds some",
    }
    remedy = remedies.get(name, f"resized({name}=...) makes a copy with another")
    return UsageError(f"a buffer's {name} cannot change once it has its spaces; {remedy}")


def _check_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _check_frame_stack(value: Any) -> int:
    frames = check_count("frame_stack", value)
    check_number("frame_stack", frames, 1, 1024)
    return frames


def _check_env_spec(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise UsageError(f"env_spec_json must be None or the text from env.spec.to_json(), got {value!r:.80}")
    return value


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "size": partial(check_count, "size"),
    "num_envs": partial(check_count, "num_envs"),
    "cache_size": partial(check_count, "cache_size"),
    "seed": check_seed,
    "obs_dtype": check_obs_dtype,
    "columns": check_columns,
    "info_keys": check_info_keys,
    "prioritized": partial(_check_switch, "prioritized"),
    "alpha": partial(check_number, "alpha", low=0, high=1),
    "store_obs_next": partial(_check_switch, "store_obs_next"),
    "frame_stack": _check_frame_stack,
    "env_spec_json": _check_env_spec,
}
