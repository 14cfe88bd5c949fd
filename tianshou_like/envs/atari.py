"""Atari games from ale-py, with the preprocessing of Mnih et al. 2015."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.spaces import Box

from tianshou_like.core.errors import UsageError, check_count, check_flag, check_number, unknown
from tianshou_like.core.jit import kernel
from tianshou_like.core.spaces import Array
from tianshou_like.envs.board import LIFE_LOST
from tianshou_like.envs.faults import layers

_OWN_OPTIONS = ("frameskip", "repeat_action_probability", "noop_max", "screen_size")


def is_game(spec: EnvSpec) -> bool:
    """Whether `spec` is one of ale-py's games."""
    return str(spec.entry_point).startswith("ale_py.")


def is_atari(spec: EnvSpec) -> bool:
    """Whether `spec` is a game that is played from its screen with discrete actions, as it is registered."""
    return is_game(spec) and spec.kwargs.get("obs_type") != "ram" and not spec.kwargs.get("continuous")


def wants_frames(options: Mapping[str, Any]) -> bool:
    """Whether these `env_kwargs` leave the preprocessing on. Reading the console's RAM switches it off."""
    return check_flag("preprocess", options.get("preprocess", options.get("obs_type") != "ram"))


def build_game(spec: EnvSpec, max_episode_steps: int | None, options: Mapping[str, Any]) -> gym.Env[Any, Any]:
    """The game of `spec`, preprocessed if `options` want it, inside the id's time limit and wrappers."""
    own_options = {name: value for name, value in options.items() if name != "preprocess"}
    if not (wants_frames(options) and (is_atari(spec) or "preprocess" in options)):
        return gym.make(spec, max_episode_steps, disable_env_checker=True, **own_options)
    env: Any = make_atari(spec, **own_options)
    limit = spec.max_episode_steps if max_episode_steps is None else max_episode_steps
    if limit is not None and limit > 0:
        env = gym.wrappers.TimeLimit(env, limit)
    for wrapper in spec.additional_wrappers:
        if wrapper.kwargs is None:
            raise UsageError(
                f"{spec.id} is registered with the wrapper {wrapper.name}, but not with its kwargs"
            )
        env = load_env_creator(wrapper.entry_point)(env=env, **wrapper.kwargs)
    return env


def check_preprocessed_once(env: gym.Env[Any, Any]) -> None:
    """Refuse Gymnasium's Atari preprocessing on top of ours, which would skip frames twice."""
    kinds = (AtariFrames, gym.wrappers.AtariPreprocessing)
    if all(any(isinstance(layer, kind) for layer in layers(env)) for kind in kinds):
        raise UsageError("AtariPreprocessing needs the raw game; add preprocess=False to env_kwargs")


def make_atari(spec: EnvSpec, /, **options: Any) -> gym.Env[Any, Any]:
    """The game of `spec` as `AtariFrames`. `options` are keywords of that class or of ale-py's env."""
    creator = load_env_creator(str(spec.entry_point))
    known = [*_OWN_OPTIONS, "preprocess", *inspect.signature(creator).parameters]
    for name in options:
        if name not in known:
            raise unknown("Atari option", name, known)
        if name in ("obs_type", "continuous", "sound_obs") and options[name] not in (False, "grayscale"):
            raise UsageError(
                f"{name}={options[name]!r} needs the raw game; add preprocess=False to env_kwargs"
            )
    options = {**spec.kwargs, "frameskip": 4, **options}
    check_flag("full_action_space", options.get("full_action_space", False))
    own = {name: options.pop(name) for name in _OWN_OPTIONS if name in options}
    options |= {"frameskip": 1, "repeat_action_probability": 0.0, "obs_type": "grayscale"}
    return AtariFrames(creator(**options), **own)


class AtariFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Single small grey frames, raw rewards, and whole games as episodes, with `info["life_lost"]`.

    Every game starts from one saved state of the console, and all chance comes from `np_random`. So an
    episode can be replayed, which the emulator's own generator and leftover state would prevent.

    Args:
        env: A bare `ale_py.AtariEnv` without sticky actions. Its emulator is driven directly.
        frameskip: The frames that an action lasts. The observation is the maximum of the last two.
        repeat_action_probability: The chance in each frame that the action before stays in force
            (Machado et al. 2018).
        noop_max: A game starts with 1 to this many frames without an action; 0 for none.
        screen_size: The side of the square that the screen is averaged down to.
    """

    def __init__(
        self,
        env: Any,
        *,
        frameskip: int = 4,
        repeat_action_probability: float = 0.0,
        noop_max: int = 30,
        screen_size: int = 84,
    ) -> None:
        super().__init__(env)
        self._skip, self._noop_max = check_count("frameskip", frameskip), check_count("noop_max", noop_max, 0)
        self._sticky = check_number("repeat_action_probability", repeat_action_probability, 0, 1)
        self._ale = ale = env.ale
        height, width = ale.getScreenDims()
        side = int(
            check_number("screen_size", check_count("screen_size", screen_size), 1, min(height, width))
        )
        self.observation_space = Box(0, 255, (side, side), np.uint8)
        full = ale.getLegalActionSet()
        self._actions = full if env.action_space.n == len(full) else ale.getMinimalActionSet()
        self._noop = self._held = full[0]
        self._screens = np.zeros((2, height, width), np.uint8)
        self._taps = (*area_taps(height, side), *area_taps(width, side))
        self._start, self._lives = ale.cloneState(include_rng=True), 0
        self.metadata = {**env.metadata, "render_fps": 60 / self._skip}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        """Start a new game."""
        gym.Env.reset(self.unwrapped, seed=seed)  # seeds np_random, without ale-py's reloading of the ROM
        ale = self._ale
        ale.restoreState(self._start)
        ale.reset_game()
        for _ in range(self.np_random.integers(1, self._noop_max + 1) if self._noop_max else 0):
            ale.act(self._noop)
            if ale.game_over():
                ale.reset_game()
        self._held, self._lives = self._noop, ale.lives()
        ale.getScreenGrayscale(self._screens[1])
        return self._frame(pooled=False), {"lives": self._lives, LIFE_LOST: False}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Hold `action` for `frameskip` frames, or until the game ends."""
        if not 0 <= action < len(self._actions):
            raise UsageError(f"the action {action} is outside {self.action_space}")
        ale, wanted, reward, over = self._ale, self._actions[action], 0.0, False
        for left in range(self._skip - 1, -1, -1):
            if self._held != wanted and not (self._sticky and self.np_random.random() < self._sticky):
                self._held = wanted
            reward += ale.act(self._held)
            over = ale.game_over()
            if over or not left:
                break
            if left == 1:
                ale.getScreenGrayscale(self._screens[0])
        ale.getScreenGrayscale(self._screens[1])
        before, self._lives = self._lives, ale.lives()
        ended = over and ale.game_over(with_truncation=False)
        info = {"lives": self._lives, LIFE_LOST: self._lives < before}
        return self._frame(pooled=not left and self._skip > 1), reward, ended, over and not ended, info

    def _frame(self, *, pooled: bool) -> Array:
        frame = np.empty(self.observation_space.shape or (), np.uint8)
        shrink(self._screens[0 if pooled else 1], self._screens[1], *self._taps, frame)
        return frame


def area_taps(size: int, side: int) -> tuple[Array, Array]:
    """For each of `side` new pixels, the first of the `size` old ones under it, and the share of each."""
    edges = np.arange(side + 1) * size / side
    count = int((np.ceil(edges[1:]) - np.floor(edges[:-1])).max())
    starts = np.minimum(edges[:-1].astype(np.int64), size - count)
    old = starts[:, None] + np.arange(count)
    overlap = np.minimum(old + 1, edges[1:, None]) - np.maximum(old, edges[:-1, None])
    return starts, (overlap.clip(0) * side / size).astype(np.float32)


@kernel
def shrink(a: Array, b: Array, tops: Array, down: Array, lefts: Array, across: Array, out: Array) -> None:
    """Average max(a, b) over the area of each pixel of `out`, with the `area_taps` of rows and of columns."""
    line = np.empty(a.shape[1], np.float32)
    for i in range(len(out)):
        for j in range(len(line)):
            line[j] = 0
        for k in range(down.shape[1]):
            first, second, share = a[tops[i] + k], b[tops[i] + k], down[i, k]
            for j in range(len(line)):
                line[j] += share * np.float32(max(first[j], second[j]))
        for j in range(out.shape[1]):
            total = np.float32(0.5)
            for k in range(across.shape[1]):
                total += across[j, k] * line[np.uint64(lefts[j] + k)]
            out[i, j] = np.uint8(total)
