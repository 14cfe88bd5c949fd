"""What may lie between the observations and the MLPs of an on-policy actor and critic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.tree import Array, Tree, tree_leaves
from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.recurrent import Recurrent, sequence_starts

STATES = ("actor_state", "critic_state")


@dataclass(frozen=True)
class Memory:
    """Which rows begin a sequence, and the actor's and the critic's state before each row."""

    first: Array
    actor_state: Array
    critic_state: Array

    def take(self, rows: Array | slice) -> "Memory":
        """The memory of some rows, which must be whole sequences."""
        return Memory(self.first[rows], self.actor_state[rows], self.critic_state[rows])


class Body(nn.Module):
    """Any encoders of the actor and the critic, and then a recurrent core each if wanted.

    Args:
        encoders: None at all, one that both share, or the actor's and the critic's.
        width: The number of features in a row, after any encoder.
        recurrent: "lstm", "gru" or None.
        size: The units of each core.
        seed: Seeds the cores' weights.
    """

    def __init__(
        self, encoders: Sequence[nn.Module], width: int, recurrent: str | None, size: int, *, seed: int
    ) -> None:
        super().__init__()
        first = encoders[0] if encoders else None
        self.cnn = first if isinstance(first, CNN) else None  # the name that its weights are saved under
        self.encoder = None if isinstance(first, CNN) else first
        self.critic_encoder = encoders[1] if len(encoders) > 1 else None
        self.out_size = size if recurrent else width
        self.columns = {}
        if recurrent:
            self.actor_core, self.critic_core = (
                Recurrent(recurrent, width, size, seed=derive_seed(seed, name)) for name in STATES
            )
            self.columns = dict.fromkeys(STATES, Column((self.actor_core.state_size,)))

    def encode(self, obs: Tree, *, for_critic: bool = False) -> Tensor:
        """One flat row for each observation."""
        encoders = (self.critic_encoder if for_critic else None, self.cnn, self.encoder)
        if (encoder := next((one for one in encoders if one is not None), None)) is not None:
            return encoder(obs).flatten(1)
        if type(obs) is Tensor and obs.ndim == 2:
            return obs
        return torch.cat([leaf.flatten(1) for leaf in tree_leaves(obs)], 1)

    def forward(self, obs: Tree, memory: Memory | None) -> tuple[Tensor, Tensor, dict[str, Array] | None]:
        """The actor's inputs, the critic's, and the next states if each row is a sequence of its own."""
        for_actor = self.encode(obs)
        for_critic = for_actor if self.critic_encoder is None else self.encode(obs, for_critic=True)
        if memory is None:
            return for_actor, for_critic, None
        for_actor, actor_state = self.actor_core(for_actor, memory.first, memory.actor_state)
        for_critic, critic_state = self.critic_core(for_critic, memory.first, memory.critic_state)
        states = None if actor_state is None else dict(zip(STATES, (actor_state, critic_state)))
        return for_actor, for_critic, states

    def memory(self, states: Mapping[str, Array] | None, first: Array) -> Memory | None:
        """The checked states of the rows of `first`, or zeros for None. None if there are no cores."""
        if not self.columns:
            return None
        shape = (len(first), *self.columns[STATES[0]].shape)
        found = [np.zeros(shape, np.float32) if states is None else states.get(name) for name in STATES]
        for name, state in zip(STATES, found):
            if not isinstance(state, np.ndarray) or state.shape != shape:
                raise UsageError(f"{name} must be an array of shape {shape}, got {state!r:.60}")
        return Memory(first, *found)  # type: ignore[arg-type]

    def critic_inputs(self, x: Tensor, x_next: Tensor, last: Array, state: Array) -> Tensor:
        """The critic's core on the rows of `x` and then of `x_next`, which follow the `last` rows in time.

        So a time limit bootstraps from the memory of the episode that it ended.
        """
        ends = np.flatnonzero(last)
        order = np.insert(np.arange(len(x)), ends + 1, len(x) + np.arange(len(ends)))
        first = sequence_starts(order >= len(x), None)
        out, _ = self.critic_core(torch.cat([x, x_next])[order], first, state.take(order, 0, mode="clip"))
        return out[np.argsort(order)]
