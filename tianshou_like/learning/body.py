"""What may lie between the observations and the MLPs of an on-policy actor and critic."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.tree import Array, Tree, tree_leaves
from tianshou_like.learning.codecs import ObservationCodec
from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.recurrent import Recurrent, sequence_starts

STATES = ("actor_state", "critic_state")


class Memory(NamedTuple):
    """Which rows begin a sequence, and the actor's and the critic's state before each row."""

    first: Array
    actor_state: Array
    critic_state: Array

    def take(self, rows: Array | slice) -> "Memory":
        """The memory of some rows, which must be whole sequences."""
        return Memory(*(column[rows] for column in self))


class Body(nn.Module):
    """One CNN that actor and critic share if there are images, and then a recurrent core each if wanted.

    Args:
        codec: Describes the observations.
        recurrent: "lstm", "gru" or None.
        size: The units of each core.
        compiled: Whether the cores may use the compiled kernels.
        orthogonal: Whether the CNN starts orthogonal.
        seed: Seeds the weights.
    """

    def __init__(
        self,
        codec: ObservationCodec,
        recurrent: str | None,
        size: int,
        *,
        compiled: bool,
        orthogonal: bool,
        seed: int,
    ) -> None:
        super().__init__()
        self.cnn = None
        if codec.images:
            self.cnn = CNN(codec.images, orthogonal=orthogonal, seed=derive_seed(seed, "cnn"))
        self.out_size, self.columns = codec.encoded_size, {}
        if recurrent:
            self.actor_core, self.critic_core = (
                Recurrent(recurrent, self.out_size, size, compiled=compiled, seed=derive_seed(seed, name))
                for name in STATES
            )
            self.out_size, self.columns = size, dict.fromkeys(STATES, Column((self.actor_core.state_size,)))

    def encode(self, obs: Tree) -> Tensor:
        """One flat row for each observation."""
        if self.cnn is not None:
            return self.cnn(obs)
        if type(obs) is Tensor and obs.ndim == 2:
            return obs
        return torch.cat([leaf.reshape(len(leaf), -1) for leaf in tree_leaves(obs)], 1)

    def forward(self, obs: Tree, memory: Memory | None) -> tuple[Tensor, Tensor, dict[str, Array] | None]:
        """The actor's inputs, the critic's, and the next states if each row is a sequence of its own."""
        x = self.encode(obs)
        if memory is None:
            return x, x, None
        for_actor, actor_state = self.actor_core(x, memory.first, memory.actor_state)
        for_critic, critic_state = self.critic_core(x, memory.first, memory.critic_state)
        states = None if actor_state is None else dict(zip(STATES, (actor_state, critic_state)))
        return for_actor, for_critic, states

    def memory(self, states: Mapping[str, Array] | None, first: Array) -> Memory | None:
        """The checked states of the rows of `first`, or zeros for None. None if there are no cores."""
        if not self.columns:
            return None
        shape = (len(first), *self.columns[STATES[0]].shape)
        found = [np.zeros(shape, np.float32) if states is None else states.get(name) for name in STATES]
        for name, state in zip(STATES, found):
            if not isinstance(state, np.ndarray) or state.shape != shape:  # the kernels check no bounds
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
