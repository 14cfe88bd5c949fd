"""A policy as a deployed program uses it: one observation in, one action out."""

from typing import Any

import numpy as np

from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.tree import Array, Tree, tree_leaves
from tianshou_like.learning.codecs import ObservationCodec


class Agent:
    """Plays one env with a policy, and carries the policy's state from step to step. See `Policy.agent`."""

    def __init__(self, policy: Actor, codec: ObservationCodec, rng: np.random.Generator) -> None:
        self._policy, self._codec, self._rng = policy, codec, rng
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call it whenever the env is reset."""
        columns = self._policy.state_columns
        self._state = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in columns.items()} or None

    def predict(self, obs: Tree, *, deterministic: bool = True, mask: Array | None = None) -> Any:
        """The env's action for one raw observation.

        Args:
            obs: An observation as the env returns it.
            deterministic: Take the greedy action, or else explore as in training.
            mask: Which actions are legal. It defaults to the observation's `action_mask`, if any.
        """
        batch = self._codec.batch_of_one(obs)
        if not all(np.isfinite(leaf).all() for leaf in tree_leaves(batch)):
            raise DivergenceError("the observation holds NaN or infinity")
        if mask is None and isinstance(obs, dict) and self._policy.action_space.shape == ():
            mask = obs.get("action_mask")
        if mask is not None:
            mask = np.asarray(mask, bool)[None]
            if not mask.any():
                raise UsageError("the mask allows no action")
        rng = None if deterministic else self._rng
        action = self._policy.act(batch, state=self._state, mask=mask, rng=rng)
        self._state = action.state
        return action.act[0]
