"""The pool that steps its envs in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from tianshou_like.core.acting import Column
from tianshou_like.envs.board import Board
from tianshou_like.envs.group import EnvGroup, Factory, RngState, common_spaces
from tianshou_like.envs.pool import EnvPool

__all__ = ["LocalPool"]


class LocalPool(EnvPool):
    """Steps its envs one after another.

    Args:
        factories: What builds each env.
        seed: As for `EnvPool`.
        replay: As for `EnvPool`.
    """

    def __init__(self, factories: Sequence[Factory], *, seed: int | None = None, replay: bool = False):
        self._group = EnvGroup(dict(enumerate(factories)))
        try:
            super().__init__(*common_spaces(self._group.spaces), len(factories), seed=seed, replay=replay)
        except BaseException:
            self._group.close()
            raise

    def wrap(self, wrapper: Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]) -> None:
        """Replace each env with `wrapper(env)`, which must keep its spaces."""
        self._group.envs.update({i: wrapper(env) for i, env in self._group.envs.items()})

    def send(self, ids: list[int]) -> None:
        self._land_steps(ids, self._group.step(ids))

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        board = super()._make_board(info)
        self._group.attach(board)
        return board

    def _reset(self, origins: Mapping[int, tuple[int | None, RngState]]) -> None:
        self._land_resets(self._group.reset(origins))

    def _close(self) -> None:
        self._group.close()
