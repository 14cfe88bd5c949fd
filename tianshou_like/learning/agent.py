"""Acting on observations that come from a user, with the policy's state carried from step to step."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.spaces import Array, Tree, tree_leaves
from tianshou_like.learning.actions import Choices, legal_actions


class Agent:
    """Plays one env with a policy, and carries the policy's state from step to step. See `Policy.agent`."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self._policy = policy
        self._rng = rng
        is_discrete = isinstance(policy.action_space, Discrete | MultiDiscrete | MultiBinary)
        self._choices = Choices(policy.action_space) if is_discrete else None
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
        obs = self._policy.codec.batch_of_one(self._filled(obs, ()))
        return self.predict_batch(obs, deterministic=deterministic, mask=masks)[0]

    def predict_batch(self, obs: Tree, *, deterministic: bool = True, mask: Array | None = None) -> Array:
        """As `predict`, with a row for each of several envs whose episodes began together."""
        obs = obs if isinstance(obs, dict | tuple) else np.asarray(obs)
        rows = len(np.atleast_1d(tree_leaves(obs)[0]))
        arrays, choices = tree_leaves(obs), self._choices
        if not all(np.isfinite(array).all() for array in arrays):
            raise DivergenceError("the observation holds NaN or infinity")
        mask = legal_actions(choices, obs, mask)
        if mask is None and self._policy.masked:
            raise UsageError('this policy learned with action masks; pass mask=, such as info["action_mask"]')
        if mask is not None and choices and not np.logical_or.reduceat(mask, choices.bounds[:-1], 1).all():
            raise UsageError("the mask allows no action")
        state = self._state or first_state(self._policy, rows)
        obs = self._filled(obs, (rows,))
        action = self._policy.act(obs, state=state, mask=mask, rng=None if deterministic else self._rng)
        self._state = action.state
        return action.act

    def _filled(self, obs: Tree, rows: tuple[int, ...]) -> Tree:
        """`obs` with blanks for any missing keys that only the critics see."""
        keys = self._policy.actor_keys
        if not (keys and isinstance(obs, dict)):
            return obs
        return self._policy.codec.filled(obs, (*keys, "action_mask"), rows)


def first_state(policy: Actor, rows: int) -> dict[str, Array] | None:
    """The policy's state at the start of `rows` episodes."""
    columns = policy.state_columns.items()
    return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in columns} or None
