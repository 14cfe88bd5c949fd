"""Acting on observations that come from a user, with the policy's state carried from step to step."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.spaces import Array, Tree, tree_leaves
from tianshou_like.learning.actions import Choices, legal_actions
from tianshou_like.learning.observations import ObservationCodec


class Agent:
    """Plays one env with a policy, and carries the policy's state from step to step. See `Policy.agent`."""

    def __init__(self, policy: Actor, codec: ObservationCodec, rng: np.random.Generator) -> None:
        self._policy = policy
        self._codec = codec
        self._rng = rng
        space = policy.action_space
        self._choices = Choices(space) if isinstance(space, Discrete | MultiDiscrete | MultiBinary) else None
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call it whenever the env is reset."""
        self._state: dict[str, Array] | None = None

    def predict(self, obs: Tree, *, deterministic: bool = True, mask: Array | None = None) -> Any:
        """The env's action for one raw observation.

        Args:
            obs: An observation as the env returns it.
            deterministic: Take the greedy action, or else explore as in training.
            mask: Which actions are legal. It defaults to the observation's `action_mask`, if any.
        """
        masks = None if mask is None else np.asarray(mask)[None]
        return self._predict_rows(self._codec.batch_of_one(obs), deterministic, masks)[0]

    def _predict_rows(self, obs: Tree, deterministic: bool, mask: Array | None) -> Array:
        arrays, choices = tree_leaves(obs), self._choices
        if not all(np.isfinite(array).all() for array in arrays):
            raise DivergenceError("the observation holds NaN or infinity")
        mask = legal_actions(choices, obs, mask)
        if mask is not None and choices and not np.logical_or.reduceat(mask, choices.bounds[:-1], 1).all():
            raise UsageError("the mask allows no action")
        state = self._state or first_state(self._policy, len(np.atleast_1d(arrays[0])))
        action = self._policy.act(obs, state=state, mask=mask, rng=None if deterministic else self._rng)
        self._state = action.state
        return action.act


def first_state(policy: Actor, rows: int) -> dict[str, Array] | None:
    """The policy's state at the start of `rows` episodes."""
    columns = policy.state_columns.items()
    return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in columns} or None
