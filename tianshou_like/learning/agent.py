"""Acting on observations that come from a user, with the policy's state carried from step to step."""

from operator import itemgetter
from typing import Any

import numpy as np

from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.spaces import Array, Tree, tree_leaves, tree_map
from tianshou_like.envs.masks import is_nested_mask, joined_mask, mask_sizes
from tianshou_like.learning.actions import Actions, action_codec, legal_actions


class Agent:
    """Plays one env with a policy, and carries the policy's state from step to step. See `Policy.agent`."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self._policy = policy
        self._rng = rng
        self._actions = vars(policy).get("actions")  # a subclass may use that name for something else
        if not isinstance(self._actions, Actions):
            self._actions = action_codec(policy.action_space) if mask_sizes(policy.action_space) else None
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call it whenever the env is reset."""
        self._state: dict[str, Array] | None = None

    def predict(self, obs: Tree, *, deterministic: bool = True, mask: Tree = None) -> Any:
        """The env's action for one raw observation.

        Args:
            obs: An observation as the env returns it.
            deterministic: Take the greedy action, or else explore as in training.
            mask: Which actions are legal. It defaults to the observation's `action_mask`, if any.
        """
        if mask is not None and is_nested_mask(mask, self._policy.action_space):
            mask = joined_mask(mask, self._policy.action_space)
        masks = None if mask is None else np.asarray(mask)[None]
        obs = self._policy.codec.batch_of_one(self._filled(obs, ()))
        act = self.predict_batch(obs, deterministic=deterministic, mask=masks)
        return act[0] if type(act) is np.ndarray else tree_map(itemgetter(0), act)

    def predict_batch(self, obs: Tree, *, deterministic: bool = True, mask: Tree = None) -> Tree:
        """As `predict`, with a row for each of several envs whose episodes began together."""
        obs = obs if isinstance(obs, dict | tuple) else np.asarray(obs)
        rows = len(np.atleast_1d(tree_leaves(obs)[0]))
        arrays, choices = tree_leaves(obs), self._actions and self._actions.choices
        if not all(np.isfinite(array).all() for array in arrays):
            raise DivergenceError("the observation holds NaN or infinity")
        mask = legal_actions(self._actions, obs, mask)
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
