"""A plain function from one observation to one action, as an `Actor`."""

import inspect
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.tree import Array, tree_leaves, tree_map
from tianshou_like.envs.board import put
from tianshou_like.envs.pool import EnvPool

__all__ = ["FunctionActor"]


class FunctionActor:
    """Calls a function for each env in turn.

    Args:
        function: Takes an observation, and also the action mask if it has a parameter named `mask`.
        envs: The pool that it will act in.
    """

    on_policy = False
    seed = 0

    def __init__(self, function: Callable[..., Any], envs: EnvPool) -> None:
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.extra_columns: Mapping[str, Column] = {}
        self.state_columns: Mapping[str, Column] = {}
        self._function = function
        try:
            self._takes_mask = "mask" in inspect.signature(function).parameters
        except ValueError:  # a built-in without a signature
            self._takes_mask = False

    def act(
        self,
        obs: Any,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The function's action for each row."""
        space = self.action_space
        actions = np.empty((len(tree_leaves(obs)[0]), *(space.shape or ())), space.dtype)
        for row in range(len(actions)):
            keywords = {"mask": None if mask is None else mask[row]} if self._takes_mask else {}
            action = self._function(tree_map(itemgetter(row), obs), **keywords)
            put(actions, row, action, "the function's action")
        return Action(actions)
