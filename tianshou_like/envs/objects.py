"""An env object in the place of a factory: it serves as the first env, and is copied for any more."""

import io
import os
import pickle
import random
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from tianshou_like.core.errors import UsageError
from tianshou_like.envs.local import is_held
from tianshou_like.envs.simulators import count_envs

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def is_env_object(env: Any) -> bool:
    """Whether `env` is one built env, such as `gymnasium.make` returns."""
    return isinstance(env, gym.Env) and count_envs(env) is None


class ObjectFactory:
    """Gives `env` itself while no open pool holds it. Otherwise, and in a worker, it gives a copy."""

    def __init__(self, env: gym.Env[Any, Any], *, is_sent: bool = False) -> None:
        self._env, self._pid = env, None if is_sent else os.getpid()

    def __call__(self) -> gym.Env[Any, Any]:
        if os.getpid() == self._pid and not is_held(self._env.unwrapped):
            return Borrowed(self._env)
        classes: list[type] = []
        unpickler = _Unpickler(io.BytesIO(_dumps(self._env, classes)))
        unpickler.classes = classes
        return unpickler.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (_dumps(self._env, None),)


class Borrowed(gym.Wrapper[Any, Any, Any, Any]):
    """The user's own env, which a pool leaves open."""

    def close(self) -> None:
        pass


def _receive(pickled: bytes) -> ObjectFactory:
    return ObjectFactory(pickle.loads(pickled), is_sent=True)  # by this worker's parent


def _dumps(env: gym.Env[Any, Any], classes: list[type] | None) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.classes = classes
    try:
        pickler.dump(env)
    except Exception as error:
        raise UsageError(
            f"the env {env} cannot be copied ({error}), which more envs, workers and evaluation need. Give a "
            "function that builds it; or give num_envs=1, and to train a second env as test_env or "
            "eval_on_training=True"
        ) from None
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Copies more truly than `deepcopy`, whose copy of a wrapper's lambda would still read the first env."""

    classes: list[type] | None  # those that the copy shares with this process; None for another process

    def persistent_id(self, value: Any) -> int | None:
        if self.classes is None or not isinstance(value, type):
            return None
        self.classes.append(value)
        return len(self.classes) - 1

    def reducer_override(self, value: Any) -> Any:
        # Or all copies would draw the same numbers. The pool has seeded `random` for this copy.
        if self.classes is not None and type(value) in _GENERATORS:
            build = np.random.default_rng if type(value) is np.random.Generator else type(value)
            return build, (random.getrandbits(32),)
        if isinstance(value, EzPickle):  # which alone would lose every change since its construction
            changes = {name: one for name, one in vars(value).items() if _can_pickle(one)}
            return _construct, (type(value), value.__getstate__()), changes, None, None, _assign
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    classes: list[type]

    def persistent_load(self, index: int) -> type:
        return self.classes[index]


def _construct(cls: Any, arguments: dict[str, Any]) -> Any:
    return cls(*arguments["_ezpickle_args"], **arguments["_ezpickle_kwargs"])


def _assign(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
