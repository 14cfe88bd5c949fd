"""The pool over envpool's envs, which are stepped by threads in C++."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from tianshou_like.core.errors import EnvError, UsageError, require, unknown
from tianshou_like.core.spaces import Array, Tree, tree_map
from tianshou_like.envs.changes import Outcomes, Requests
from tianshou_like.envs.episodes import Origin
from tianshou_like.envs.faults import blame
from tianshou_like.envs.local import Claims
from tianshou_like.envs.pool import NO_LIMIT, EnvPool, env_seed


def is_envpool(env: object) -> bool:
    """Whether `env` is an envpool pool, found out without importing envpool."""
    return any(base.__name__ == "EnvPoolMixin" for base in type(env).__mro__)


class EnvpoolAdapter(EnvPool):
    """With a `batch_size` of all its envs, envpool steps any subset. With a smaller one it is asynchronous.

    It then answers only in whole batches, so every ready env must be sent on, and some are always under way.
    A pool from `envpool.make_gymnasium` keeps the seeds that it was made with.
    """

    def __init__(self, env: Any, **settings: Any) -> None:
        if not hasattr(env, "single_action_space") or env.config.get("max_num_players", 1) != 1:
            raise UsageError("an envpool pool must have one player and come from envpool.make_gymnasium")
        super().__init__(**settings)
        self._set_spaces(env.observation_space, env.action_space)
        self._claims = Claims(env)
        self._env = env
        self._rebuild: Callable[..., Any] | None = None
        self._batch_size = env.config["batch_size"] or self.num_envs
        self.can_step_subset = self.can_pause = self._batch_size == self.num_envs
        self._ended: list[int] = []  # waiting for the action that resets them
        self._under_way: set[int] = set()
        self._in_mid_call = False  # left True by an interrupt, after which `recv` might wait for ever

    @classmethod
    def from_id(cls, name: str, **settings: Any) -> Self:
        """Build the pool, and build it again for each seeded reset, since envpool cannot be reseeded."""
        envpool = require("envpool", "envpool")
        if name not in envpool.list_all_envs():
            raise unknown("envpool env", name, envpool.list_all_envs())
        limit = settings["max_episode_steps"]
        if limit == NO_LIMIT:
            raise UsageError("max_episode_steps=-1 cannot be used with envpool; give a large limit")
        options = ({"max_episode_steps": limit} if limit else {}) | dict(settings["env_kwargs"] or {})
        try:
            rebuild = functools.partial(
                envpool.make_gymnasium, name, num_envs=settings["num_envs"], **options
            )
            pool = cls(rebuild(), **settings)
        except (TypeError, ValueError, AssertionError) as error:
            raise UsageError(f"envpool cannot build {name} with {options}: {error!r}") from error
        pool._rebuild = rebuild
        pool._claims.release()  # nobody else has it, and a claim would keep its threads alive
        return pool

    def begin_reset(self, seed: int | None = None, **keywords: Any) -> None:
        if keywords.get("options"):
            raise UsageError("options cannot be used with envpool, whose resets take none; give env_kwargs")
        super().begin_reset(seed, **keywords)

    def time_limit(self) -> int | None:
        return self._env.config["max_episode_steps"]

    def send(self, ids: list[int]) -> None:
        self._in_mid_call = True
        self.stepping.update(ids)
        if to_send := ids + self._ended:
            rows = np.array(to_send, np.int32)
            self._env.send(tree_map(lambda array: array.take(rows, 0), self.board.actions), rows)
            self._under_way.update(to_send)
        self._ended = []
        self._receive()
        if self.can_pause and self._ended:
            obs, info = self._env.reset(np.array(self._ended, np.int32))
            self._write(self.board.write_reset, info["env_id"], None, obs, info)
            self.resetting, self._ended = set(), []
        self._in_mid_call = False

    def _take_batch(self) -> Any:
        result = self._env.recv()
        self._under_way.difference_update(result[-1]["env_id"].tolist())
        return result

    def _receive(self) -> None:
        obs, rew, terminated, truncated, info = self._take_batch()
        rows, keep = info["env_id"], None
        if self.resetting and (fresh := np.isin(rows, list(self.resetting))).any():
            self._write(self.board.write_reset, rows, fresh, obs, info)
            self._land_resets(rows[fresh].tolist(), {})
            keep = ~fresh
        ids = self._write(self.board.write_step, rows, keep, obs, rew, terminated, truncated, info)
        self._ended = rows[terminated | truncated].tolist()
        self.resetting.update(self._ended)
        self.stepping.difference_update(ids)
        self.stepped += sorted(ids)

    def _write(self, write: Callable[..., None], rows: Array, keep: Array | None, *values: Tree) -> list[int]:
        """Put the part `keep` of a batch, whose last value is its info, on the board."""
        if keep is not None:
            rows, values = rows[keep], tree_map(lambda array: array[keep], values)
        try:
            if len(rows):
                write(rows, *values)
        except UsageError as error:
            raise blame("envpool", "its result", error) from None
        return rows.tolist()

    def _settle(self) -> None:
        self._ended = []
        if not self._in_mid_call:
            self._drain()
        elif self._rebuild is None:
            raise EnvError("this envpool pool was interrupted in mid-step and cannot go on; make a new one")

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        seed = origins[0].seed
        if seed is None and self._in_mid_call:
            seed = self.seeds[0] = env_seed(self.seeds[0], "restart")
        self._in_mid_call = True
        if seed is not None and self._rebuild is not None:
            self._env.close()
            self._env = self._rebuild(seed=seed // 2)  # it adds the env's index, within 31 bits
        self._env.async_reset()
        self._under_way.update(self.ids)
        self._drain()
        self._land_resets(self.ids, {})

    def _drain(self) -> None:
        """Take all that is under way as first observations. Further resets fill up the last batch."""
        self._in_mid_call = True
        while self._under_way:
            short = 0 if self.can_pause else self._batch_size - len(self._under_way)
            if short > 0:
                idle = np.array([i for i in self.ids if i not in self._under_way][:short], np.int32)
                obs, info = self._env.reset(idle)
                self._under_way.clear()
            else:
                obs, *_, info = self._take_batch()
            self._write(self.board.write_reset, info["env_id"], None, obs, info)
        self._in_mid_call = False

    def _perform(self, requests: Requests) -> Outcomes:
        raise UsageError("call, get_attr and set_attr cannot be used with envpool, whose envs are in C++")

    def _close(self) -> None:
        self._claims.release()
        self._env.close()
        self._env = None  # its threads end when it is freed
