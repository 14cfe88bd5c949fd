"""Private streams of the process-wide generators: those of `random`, `numpy.random` and torch on the CPU."""

import functools
import hashlib
import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from tianshou_like.core.seeding import derive_seed


class _Python:
    """A private stream of `random`."""

    get = staticmethod(random.getstate)
    set = staticmethod(random.setstate)
    seed = staticmethod(random.seed)
    position = staticmethod(random.getstate)  # a value that differs after any draw


class _NumPy:
    """A private stream of `numpy.random`. Its state is slow to copy, so generators are exchanged."""

    get = staticmethod(get_bit_generator)
    set = staticmethod(set_bit_generator)
    _own: np.random.MT19937 | None = None

    def seed(self, seed: int) -> None:
        self._own = self._own or np.random.MT19937(0)
        self.set(self._own)
        np.random.seed(seed % 2**32)  # noqa: NPY002

    def position(self) -> object:
        state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
        return state["pos"], state["key"].tobytes()


class _Torch:
    """A private stream of torch's default generator. Nothing here imports torch."""

    def get(self) -> Any:
        return sys.modules["torch"].default_generator.get_state()

    def set(self, state: Any) -> None:
        sys.modules["torch"].default_generator.set_state(state)

    def seed(self, seed: int) -> None:
        sys.modules["torch"].default_generator.manual_seed(seed)

    def position(self) -> object:
        return self.get().numpy().tobytes()


_STREAMS: dict[str, Callable[[], Any]] = {"random": _Python, "numpy": _NumPy, "torch": _Torch}


def _loaded() -> list[str]:
    return [name for name in _STREAMS if sys.modules.get(name)]


def seed_process(seed: int) -> None:
    """Seed every process-wide generator."""
    for name in _loaded():  # each with a seed of its own, or NumPy and torch would give the same bits
        _STREAMS[name]().seed(derive_seed(seed, name))


@contextmanager
def seeded_process(seed: int) -> Iterator[None]:
    """Seed every process-wide generator for a block, and then put the caller's streams back."""
    before = {name: _STREAMS[name]().get() for name in _loaded()}
    with _spare_normal_kept():
        try:
            seed_process(seed)
            yield
        finally:
            for name, state in before.items():
                _STREAMS[name]().set(state)


@contextmanager
def _spare_normal_kept() -> Iterator[None]:
    """NumPy draws normals in pairs, and drops the second when its generator is exchanged."""
    before = np.random.get_state(legacy=False)  # noqa: NPY002
    try:
        yield
    finally:
        if before["has_gauss"]:
            np.random.set_state(before)  # noqa: NPY002


class GeneratorUse:
    """Which generators a group's envs draw from in one method, as found in its first `n_call` calls.

    Exchanging streams takes longer than a fast env's step, so only envs that draw go on paying for it.
    """

    def __init__(self, n_call: int) -> None:
        self.left = n_call
        self.used: set[str] = set()
        self.only_numpy = False  # whether those calls are over, and drew from nothing else
        self.active = n_call > 0  # whether calls have to go through `IsolatedEnv`


class IsolatedEnv:
    """Resets and steps `env` on private streams of the generators, seeded anew for each episode."""

    def __init__(self, env: gym.Env[Any, Any], resets: GeneratorUse, steps: GeneratorUse) -> None:
        self._env, self._resets, self._steps = env, resets, steps
        self._streams = {name: stream() for name, stream in _STREAMS.items()}
        self._states: dict[str, Any] = {}  # of the streams that this episode has begun
        self._seed = 0
        self.n_reset = 0  # since the one that was given a seed

    def reset(self, seed: int | None, n_reset: int, options: dict[str, Any] | None) -> Any:
        """The result of the env's `reset`, which is number `n_reset` since it was last given a seed."""
        self._seed = self._seed if seed is None else seed
        self.n_reset = n_reset
        self._states = {}
        keywords: dict[str, Any] = {} if options is None else {"options": options}  # some envs take none
        reset = functools.partial(self._env.reset, seed=seed, **keywords)
        return self._run(self._resets, reset) if self._resets.active else reset()

    def step(self, action: Any) -> Any:
        """The result of the env's `step`."""
        own = self._states.get("numpy") if self._steps.only_numpy else None
        if own is None:
            return self._run(self._steps, functools.partial(self._env.step, action))
        theirs = get_bit_generator()  # the commonest case, with less overhead
        try:
            set_bit_generator(own)
            return self._env.step(action)
        finally:
            set_bit_generator(theirs)

    def _episode_seed(self, name: str) -> int:
        """A cheap hash: `derive_seed` takes as long as several steps of a fast env."""
        key = f"{self._seed} {self.n_reset} {name}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=7).digest())

    def _run(self, use: GeneratorUse, call: Callable[[], Any]) -> Any:
        if not use.left:
            return self._on_own_streams(use.used, call)

        def watched() -> Any:
            before = {name: self._streams[name].position() for name in names}
            result = call()
            use.used.update(name for name in names if self._streams[name].position() != before[name])
            return result

        names = _loaded()
        with _spare_normal_kept():
            result = self._on_own_streams(names, watched)
        use.left -= 1
        use.active = bool(use.left or use.used)
        use.only_numpy = not use.left and use.used == {"numpy"}
        return result

    def _on_own_streams(self, names: Collection[str], call: Callable[[], Any]) -> Any:
        streams, states = self._streams, self._states
        before = [(name, streams[name].get()) for name in names]
        try:
            for name in names:
                if name in states:
                    streams[name].set(states[name])
                else:
                    streams[name].seed(self._episode_seed(name))
            result = call()
            for name in names:
                states[name] = streams[name].get()
            return result
        finally:
            for name, theirs in before:
                streams[name].set(theirs)
