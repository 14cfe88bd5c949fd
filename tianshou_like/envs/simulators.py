"""The pools over batched simulators that are no Gymnasium vector envs: Isaac Lab's, mjlab's and rsl_rl's."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode

from tianshou_like.core.errors import UsageError
from tianshou_like.core.seeding import generator
from tianshou_like.core.spaces import Tree
from tianshou_like.envs.episodes import MISSED, Origin
from tianshou_like.envs.tensors import like, to_host
from tianshou_like.envs.vector import VectorAdapter


def count_envs(env: Any) -> int | None:
    """How many envs a vector env or a batched simulator steps at once. None for anything else."""
    if isinstance(env, type) or not hasattr(env, "step"):
        return None
    count = getattr(env, "num_envs", getattr(getattr(env, "unwrapped", None), "num_envs", None))
    return int(count) if isinstance(count, int | np.integer) else None


def adapter_for(env: Any) -> type[VectorAdapter]:
    """The pool for something that `count_envs` can count."""
    if hasattr(env, "get_observations") and hasattr(env, "num_actions"):
        return RslRlAdapter
    is_plain = isinstance(env, gym.vector.VectorEnv) and not hasattr(env.unwrapped, "episode_length_buf")
    return VectorAdapter if is_plain else SimulatorAdapter


class SimulatorAdapter(VectorAdapter):
    """For Isaac Lab's and mjlab's style: Gymnasium's five results, and resets within the step."""

    def __init__(self, env: Any, **settings: Any) -> None:
        super().__init__(env, **settings)
        self._mode = self._mode or AutoresetMode.SAME_STEP
        self._overridden: dict[str, bool] = {}  # the options of its cfg that were switched, as they were
        self._cfg: Any = getattr(self._core, "cfg", None)
        if hasattr(self._cfg, "compute_final_obs"):  # Isaac Lab
            self._override("compute_final_obs", True)
        elif hasattr(self._cfg, "auto_reset") and _takes(self._partial_reset(), "env_ids"):  # mjlab
            self._override("auto_reset", False)
            self._mode = AutoresetMode.DISABLED

    @property
    def may_lack_final_obs(self) -> bool:
        return super().may_lack_final_obs and not self._overridden

    def time_limit(self) -> int | None:
        return int(np.max(to_host(getattr(self._holder("max_episode_length"), "max_episode_length", 0))))

    def _override(self, name: str, value: bool) -> None:
        self._overridden[name] = getattr(self._cfg, name)
        setattr(self._cfg, name, value)

    def _holder(self, name: str) -> Any:
        """The wrapper that was given if it has this attribute, or else the simulator inside it."""
        return self._env if hasattr(self._env, name) else self._core

    def _partial_reset(self) -> Any:
        return self._env.reset

    def _find_spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        holder = self._holder("single_action_space")
        if not hasattr(holder, "single_action_space"):
            return super()._find_spaces()
        return _as_gymnasium(holder.single_observation_space), _as_gymnasium(holder.single_action_space)

    def _invoke(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if "auto_reset" in self._overridden and "reset_mask" in kwargs.get("options", ()):
            ids = np.flatnonzero(kwargs["options"]["reset_mask"])
            return self._partial_reset()(env_ids=like(self._example, ids))
        if method == "reset" and not _takes(self._env.reset, "seed"):
            del kwargs["seed"]
        return super()._invoke(method, *args, **kwargs)

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        super()._reset(origins)
        holder = self._holder("episode_length_buf")
        if not hasattr(holder, "episode_length_buf"):
            return
        elapsed = np.asarray(to_host(holder.episode_length_buf))
        if self.stagger and not elapsed.any():
            limits = to_host(self._holder("max_episode_length").max_episode_length)
            rng = generator(self.seeds[0], "stagger")
            elapsed = (rng.random(self.num_envs) * limits).astype(elapsed.dtype)
            holder.episode_length_buf = like(holder.episode_length_buf, elapsed.copy())
        self.totals.running[:, MISSED] = elapsed

    def _close(self) -> None:
        for name, value in self._overridden.items():
            setattr(self._cfg, name, value)
        super()._close()


class RslRlAdapter(SimulatorAdapter):
    """For rsl_rl's `VecEnv`, which has no spaces, need not have a reset, and gives one flag for endings."""

    def _partial_reset(self) -> Any:
        return getattr(self._core, "reset", None)

    def _find_spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        obs = self._env.get_observations()
        if isinstance(obs, tuple):
            raise UsageError(
                "get_observations returned a tuple, as before rsl_rl 3; have it and step return the "
                'observation groups, such as {"policy": obs, "critic": privileged_obs}'
            )
        return _space_of(to_host(obs)), Box(-np.inf, np.inf, (self._env.num_actions,), np.float32)

    def _invoke(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "step":
            obs, rew, dones, extras = self._env.step(*args)
            time_outs = extras.get("time_outs")  # it may be stale for an env that has not ended
            dones = dones.reshape(-1) != 0
            truncated = dones & (False if time_outs is None else time_outs.reshape(-1) != 0)
            return obs, rew, dones & ~truncated, truncated, extras
        if kwargs.get("seed") is not None and callable(getattr(self._env, "seed", None)):
            self._env.seed(kwargs["seed"])
        result = super()._invoke(method, **kwargs) if hasattr(self._env, "reset") else None
        has_extras = isinstance(result, tuple) and isinstance(result[-1], dict)
        return self._env.get_observations(), result[-1] if has_extras else {}  # type: ignore[index]


def _takes(function: Any, keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def _as_gymnasium(space: Any) -> gym.Space[Any]:
    """`space` as one of Gymnasium's. mjlab has a Box and a Dict of its own."""
    if isinstance(space, gym.Space):
        return space
    if hasattr(space, "spaces"):
        return Dict({key: _as_gymnasium(part) for key, part in space.spaces.items()})
    low, high = (np.broadcast_to(bound, space.shape).astype(space.dtype) for bound in (space.low, space.high))
    return Box(low, high, dtype=low.dtype.type)


def _space_of(obs: Tree) -> gym.Space[Any]:
    """The widest space that holds a row of `obs`."""
    if isinstance(obs, dict):
        return Dict({key: _space_of(part) for key, part in obs.items()})
    if obs.dtype.kind == "f":
        return Box(-np.inf, np.inf, obs.shape[1:], obs.dtype)
    low, high = (0, 1) if obs.dtype == bool else (np.iinfo(obs.dtype).min, np.iinfo(obs.dtype).max)
    return Box(low, high, obs.shape[1:], obs.dtype)
