"""The pool that steps its envs in this process."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from tianshou_like.core.acting import Column
from tianshou_like.envs.board import Board
from tianshou_like.envs.changes import Outcome, Request
from tianshou_like.envs.episode import Origin
from tianshou_like.envs.group import EnvGroup, Factory, common_spaces
from tianshou_like.envs.pool import EnvPool

__all__ = ["LocalPool"]


class LocalPool(EnvPool):
    """Builds an env with each of `factories`, and steps them one after another."""

    can_reset_subset = True

    def __init__(self, factories: Sequence[Factory], **settings: Any) -> None:
        super().__init__(**settings)
        self._group = EnvGroup(dict(enumerate(factories)), self.seed)
        try:
            self._set_spaces(*common_spaces(self._group.spaces))
        except BaseException:
            self._group.close()
            raise

    def env(self, i: int) -> gym.Env[Any, Any]:
        """Env `i` itself."""
        return self._group.envs[i]

    def begin_reset(self, seed: int | None = None, **options: Any) -> None:
        if seed is not None:  # until there is a seed, envs draw from the caller's generators
            self._group.keep_draws_apart(True)
        super().begin_reset(seed, **options)

    def send(self, ids: list[int]) -> None:
        self._land_steps(ids, self._group.step(ids))

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        board = super()._make_board(info)
        self._group.attach(board)
        return board

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        self._land_resets(list(origins), self._group.reset(origins))

    def _perform(self, requests: Mapping[int, Sequence[Request]]) -> dict[int, list[Outcome]]:
        return self._group.perform(requests)

    def _close(self) -> None:
        self._group.close()
