"""A Gymnasium vector env as a pool, in any of its three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Tree, tree_map
from tianshou_like.envs.board import MASK
from tianshou_like.envs.group import RngState, blame
from tianshou_like.envs.pool import EnvPool

__all__ = ["VectorAdapter"]


class VectorAdapter(EnvPool):
    """Steps all envs of a `VectorEnv` at once, and closes it when closed.

    Args:
        env: The vector env.
        seed: As for `EnvPool`.
    """

    can_step_subset = False

    def __init__(self, env: VectorEnv[Any, Any, Any], *, seed: int | None = None) -> None:
        super().__init__(env.single_observation_space, env.single_action_space, env.num_envs, seed=seed)
        self._env = env
        # The attribute first: vector envs of one class of env can share one metadata dict.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Resetting just the finished envs keeps all in step. In next-step mode only these two classes
        # promise it: a native vector env may reset every env instead, and a wrapper may refuse.
        self._resets_by_mask = self._mode is AutoresetMode.DISABLED or (
            self._mode is AutoresetMode.NEXT_STEP and type(env) in (SyncVectorEnv, AsyncVectorEnv)
        )

    def send(self, ids: list[int]) -> None:
        # An env that is resetting ignores its action, which is still the one that ended its episode.
        obs, rew, terminated, truncated, info = self._call("step", self.board.act.copy())
        self._write_resets(sorted(self.resetting), obs, info)
        self._land_resets(dict.fromkeys(sorted(self.resetting)))
        ended = [i for i in ids if terminated[i] or truncated[i]]
        same_step = self._mode is AutoresetMode.SAME_STEP
        for i in ids:
            try:
                if same_step and i in ended:
                    own, own_info = _final_obs(info, i), self._info(info.get("final_info", info), i)
                else:
                    own, own_info = _row(obs, i), self._info(info, i)
                self.board.write_step(i, own, rew[i], terminated[i], truncated[i], own_info)
            except Exception as error:
                raise blame(f"env {i}", "step", error) from None
        if ended and self._resets_by_mask:
            self._write_resets(ended, *self._call("reset", options={"reset_mask": np.isin(self.ids, ended)}))
        elif same_step:
            self._write_resets(ended, obs, info)
        else:
            self.resetting.update(ended)
        self._land_steps(ids, {})

    def _reset(self, origins: Mapping[int, tuple[int | None, RngState]]) -> None:
        seeds = [seed for seed, _ in origins.values()]
        takes_list = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._write_resets(self.ids, *self._call("reset", seed=seeds if takes_list else seeds[0]))
        self._land_resets(dict.fromkeys(self.ids))

    def _write_resets(self, ids: list[int], obs: Tree, info: Mapping[str, Any]) -> None:
        for i in ids:
            try:
                self.board.write_reset(i, _row(obs, i), self._info(info, i))
            except Exception as error:
                raise blame(f"env {i}", "reset", error) from None

    def _info(self, info: Mapping[str, Any], i: int) -> dict[str, Any]:
        """The wanted keys of env `i`. The array "_key" says which envs gave "key"."""
        keys = [key for key in (MASK, *self.board.info, *self.board.tallied) if key in info]
        return {key: info[key][i] for key in keys if f"_{key}" not in info or info[f"_{key}"][i]}

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            result = getattr(self._env, method)(*args, **kwargs)
        except Exception as error:
            raise blame("the vector env", method, error) from None
        if not isinstance(result[-1], Mapping):
            raise UsageError("a vector env must return info as one dict; remove the DictInfoToList wrapper")
        return result

    def _close(self) -> None:
        self._env.close()


def _row(obs: Tree, i: int) -> Tree:
    return tree_map(lambda array: array[i], obs)


def _final_obs(info: Mapping[str, Any], i: int) -> Tree:
    if "final_obs" not in info:
        raise UsageError("a vector env in same-step mode must give info['final_obs'] when an episode ends")
    return _row(info["final_obs"], i)
