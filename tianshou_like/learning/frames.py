"""Acting on the last few observations, which travel in the policy's state."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tianshou_like.core.acting import Action, Actor, Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import assemble, leaves
from tianshou_like.core.tree import Array, Tree

MAX_FRAMES = 1024  # as in the buffer
_STARTED = "has_frames"


def stacked_space(space: Any, count: int) -> Space[Any]:
    """`space` with an axis of `count` frames in front of each array."""

    def stack(values: Any) -> Array:
        return np.stack([values] * count)

    if isinstance(space, Dict):
        return Dict([(key, stacked_space(child, count)) for key, child in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([stacked_space(child, count) for child in space.spaces])
    if isinstance(space, Box):
        return Box(stack(space.low), stack(space.high), dtype=np.dtype(space.dtype).type)
    if isinstance(space, MultiBinary):
        return MultiBinary((count, *space.shape))
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return MultiDiscrete(stack(counts), start=stack(space.start))


class StackingAct:
    """Takes the place of a policy's `act`, and hands the class's own `act` a stack for each observation.

    A stack is oldest first, and padded with the episode's first frame, as the buffer's are.
    """

    def __init__(self, policy: Actor, count: int) -> None:
        self._policy = policy
        self._count = count
        self._leaves = {f"frames{i}": leaf for i, leaf in enumerate(leaves(policy.observation_space))}
        self.columns = {key: Column((self._count - 1, *x.shape), x.dtype) for key, x in self._leaves.items()}
        self.columns[_STARTED] = Column((), "bool")

    def __call__(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        policy, stacks = self._policy, {}
        for key, leaf in self._leaves.items():
            frame = np.asarray(leaf.pick(obs))
            if frame.ndim == 0 or frame.shape[1:] != leaf.shape:
                hint = "give single frames, which the policy stacks itself"
                raise UsageError(
                    f"{leaf.name('obs')} has shape {frame.shape[1:]}, but its space has {leaf.shape}; "
                    + ("it needs a batch axis in front" if frame.shape == leaf.shape else hint)
                )
            stack = stacks[key] = frame[:, None].repeat(self._count, 1)
            if state:
                started = state[_STARTED]
                rows = slice(None) if started.all() else started
                stack[rows, :-1] = state[key][rows]
        own = {key: value for key, value in (state or {}).items() if key not in self.columns}
        obs = assemble(policy.observation_space, stacks.values())
        action = type(policy).act(policy, obs, state=own or None, mask=mask, rng=rng)
        kept = {key: stack[:, 1:] for key, stack in stacks.items()}
        return action._replace(state={**(action.state or {}), **kept, _STARTED: np.ones(len(stack), bool)})
