"""A policy as a deployed program uses it: one observation in, one action out."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from tianshou_like.core.acting import Action, Actor
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.tree import Array, Tree, tree_leaves
from tianshou_like.learning.actions import Choices
from tianshou_like.learning.codecs import ObservationCodec


class Agent:
    """Plays one env with a policy, and carries the policy's state from step to step. See `Policy.agent`."""

    def __init__(self, policy: Actor, codec: ObservationCodec, rng: np.random.Generator) -> None:
        self._policy = policy
        self._codec = codec
        self._rng = rng
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call it whenever the env is reset."""
        self._state = first_state(self._policy, 1)

    def predict(self, obs: Tree, *, deterministic: bool = True, mask: Array | None = None) -> Any:
        """The env's action for one raw observation.

        Args:
            obs: An observation as the env returns it.
            deterministic: Take the greedy action, or else explore as in training.
            mask: Which actions are legal. It defaults to the observation's `action_mask`, if any.
        """
        masks = None if mask is None else np.asarray(mask)[None]
        rng = None if deterministic else self._rng
        action = checked_act(self._policy, self._codec.batch_of_one(obs), self._state, masks, rng)
        self._state = action.state
        return action.act[0]


def first_state(policy: Actor, rows: int) -> dict[str, Array] | None:
    """The policy's state at the start of `rows` episodes."""
    return {
        name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in policy.state_columns.items()
    } or None


def checked_act(policy: Actor, obs: Tree, state: Any, mask: Array | None, rng: Any) -> Action:
    """`policy.act` on observations that come from a user, and not from a collector that has checked them."""
    if not all(np.isfinite(leaf).all() for leaf in tree_leaves(obs)):
        raise DivergenceError("the observation holds NaN or infinity")
    choices = choices_of(policy)
    mask = legal_actions(choices, obs, mask)
    if mask is not None and choices and not np.logical_or.reduceat(mask, choices.bounds[:-1], 1).all():
        raise UsageError("the mask allows no action")
    return policy.act(obs, state=state, mask=mask, rng=rng)


def choices_of(policy: Actor) -> Choices | None:
    """The policy's actions as choices, if they are such."""
    space = policy.action_space
    return Choices(space) if isinstance(space, Discrete | MultiDiscrete | MultiBinary) else None


def legal_actions(choices: Choices | None, obs: Tree, mask: Array | None) -> Array | None:
    """The checked `mask`, or else the `action_mask` within a batch of observations, or None."""
    if choices is None:
        return None if mask is None else np.asarray(mask, bool)
    if mask is None and isinstance(obs, dict):
        mask = obs.get("action_mask")
    if mask is not None and np.ndim(mask) > 2:  # a row for each choice
        mask = np.reshape(mask, (len(mask), -1))
    return choices.check_mask(mask, len(tree_leaves(obs)[0]))
