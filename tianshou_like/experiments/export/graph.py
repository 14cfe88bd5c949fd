"""A policy's greedy `act` in torch alone, which can be traced. The policy's own runs in NumPy and kernels."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Leaf, assemble, leaves
from tianshou_like.core.tree import Tree
from tianshou_like.envs.board import MASK
from tianshou_like.learning.codecs import BoxActions, Choices
from tianshou_like.learning.on_policy import OnPolicy
from tianshou_like.policy import DQNPolicy, Policy, SACPolicy
from tianshou_like.policy.registry import ALGORITHMS

__all__ = ["Graph", "Port", "input_name"]


class Port(NamedTuple):
    """The layout of one row of an input or an output."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def input_name(leaf: Leaf) -> str:
    """Such as "obs", or "obs.arm.0" for obs["arm"][0]."""
    return ".".join(map(str, ("obs", *leaf.path)))


class Graph(nn.Module):
    """Takes the tensors named in `inputs`, and returns those named in `outputs`, all with a batch axis.

    Args:
        policy: One of the six algorithms or a subclass, on the CPU.
        mask: Whether there is an input "mask".
    """

    def __init__(self, policy: Policy, *, mask: bool) -> None:
        super().__init__()
        _check(policy, mask)
        self.policy: Any = policy
        self.leaves = leaves(policy.observation_space)
        self.inputs = {input_name(leaf): Port(leaf.shape, leaf.dtype) for leaf in self.leaves}
        if len(self.inputs) < len(self.leaves):
            raise UsageError(
                "two keys of the observation space would give one input name; avoid dots in them"
            )
        space: Any = policy.action_space
        if mask:
            self.inputs["mask"] = Port((int(space.n),), np.dtype(bool))
        state = {}
        if policy.frame_stack > 1:
            state["state.started"] = Port((), np.dtype("float32"))
            for leaf in self.leaves:
                state[f"state.{input_name(leaf)}"] = Port(
                    (policy.frame_stack - 1, *leaf.shape), _working(leaf)
                )
        if policy.recurrent:
            state["state.memory"] = Port(policy.state_columns["actor_state"].shape, np.dtype("float32"))
        self.inputs |= state
        self.outputs = {"action": Port(space.shape, np.dtype(space.dtype))}
        self.outputs |= {f"next_{name}": port for name, port in state.items()}
        observed = policy.observation_space
        in_obs = isinstance(space, Discrete) and isinstance(observed, Dict) and MASK in observed.spaces
        self.mask_name = "mask" if mask else f"obs.{MASK}" if in_obs else None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, results = dict(zip(self.inputs, tensors)), dict[str, Tensor]()
        values = [given[input_name(leaf)].to(_in_torch(_working(leaf))) for leaf in self.leaves]
        if self.policy.frame_stack > 1:
            started = given["state.started"]
            results["next_state.started"] = torch.ones_like(started)
            for i, name in enumerate(map(input_name, self.leaves)):
                frame = values[i].unsqueeze(1)  # it also pads the stack at the start of an episode
                earlier = torch.where(
                    started.reshape(-1, *[1] * (frame.ndim - 1)) > 0, given[f"state.{name}"], frame
                )
                values[i] = torch.cat([earlier, frame], 1)
                results[f"next_state.{name}"] = values[i][:, 1:]
        parts = self._encode(values)
        x = assemble(self.policy.codec.space, parts)
        if body := getattr(self.policy, "body", None):
            x = body.cnn(x) if body.cnn else torch.cat([part.flatten(1) for part in parts], 1)
            if self.policy.recurrent:
                x, results["next_state.memory"] = _remember(body.actor_core, x, given["state.memory"])
        results["action"] = self._act(x, given[self.mask_name] if self.mask_name else None)
        return tuple(results[name] for name in self.outputs)

    def _encode(self, values: list[Tensor]) -> list[Tensor]:
        """The leaves of `Policy.inputs(Policy.features(obs))`."""
        codec, parts, column = self.policy.codec, [], 0
        for place, (leaf, x) in enumerate(zip(leaves(codec.space), values)):
            shape = leaf.shape or (1,)
            if _is_categorical(leaf):
                choices = Choices(leaf.space)
                source = np.repeat(np.arange(choices.size), choices.counts)
                wanted = np.arange(len(source)) - choices.bounds[source] + choices.starts[source]
                x = (
                    x.reshape(-1, choices.size).index_select(1, torch.tensor(source)) == torch.tensor(wanted)
                ).float()
                shape = source.shape
            else:
                x = (x / 255 if leaf.path in codec._bytes else x).reshape(-1, *shape)
            if place not in codec.images:
                if getattr(self.policy, "normalize_obs", False):
                    table = self.policy.obs_moments.table[:, column : column + math.prod(shape)]
                    mean, scale, limit = (torch.tensor(row.reshape(shape)) for row in table)
                    x = torch.minimum(torch.maximum((x - mean) * scale, -limit), limit)
                column += math.prod(shape)
            parts.append(x)
        return parts

    def _act(self, x: Tree, mask: Tensor | None) -> Tensor:
        policy, (shape, dtype) = self.policy, self.outputs["action"]
        actions = policy.choices if isinstance(policy, DQNPolicy) else policy.actions
        if isinstance(policy, DQNPolicy):
            out = policy.q_values(policy.q_net, x)
        elif isinstance(policy, SACPolicy):
            out = policy.sample_actions(x, torch.zeros(1, actions.size))[0]
        else:
            out = policy.actor(x) if isinstance(policy, OnPolicy) else policy.actor(x).tanh()
        if isinstance(actions, BoxActions):
            precision = torch.float32 if dtype == np.float32 else torch.float64
            centre, radius, low, high = (torch.tensor(row, dtype=precision) for row in actions.table)
            act = centre + radius * out.reshape(-1, actions.size).to(precision)
            act = torch.minimum(torch.maximum(act, low), high)
            act = act if dtype.kind == "f" else act.round()
        else:
            out = out.reshape(-1, int(actions.bounds[-1]))
            out = out if mask is None else torch.where(mask.bool(), out, torch.tensor(-math.inf))
            spans = out.split(actions.counts.tolist(), 1)
            act = torch.stack([span.argmax(1) for span in spans], 1) + torch.tensor(actions.starts)
        return act.to(_in_torch(dtype)).reshape(-1, *shape)


def _remember(core: Any, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step of a `Recurrent`: its output and its next state."""
    if core.kind == "gru":
        h = core.rnn(x.unsqueeze(1), state.unsqueeze(0))[1][0]
        return h, h.clone()
    h, c = core.rnn(x.unsqueeze(1), tuple(state.unsqueeze(0).split(core.size, 2)))[1]
    return h[0], torch.cat([h[0], c[0]], 1)


def _check(policy: Policy, mask: bool) -> None:
    name = type(policy).__name__
    if not isinstance(policy, tuple(ALGORITHMS.values())):
        raise UsageError(f"only {', '.join(ALGORITHMS)} and their subclasses can be exported, not a {name}")
    for method in ("act", "features", "inputs", "infer"):
        if not getattr(type(policy), method).__module__.startswith("tianshou_like."):
            raise UsageError(f"{name} overrides {method}, which works on NumPy arrays and cannot be exported")
    if mask and not isinstance(policy.action_space, Discrete):
        raise UsageError(f"action masks need a Discrete action space, not {policy.action_space}")


def _is_categorical(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Discrete | MultiDiscrete)


def _working(leaf: Leaf) -> np.dtype[Any]:
    """What a leaf is cast to first. Runtimes lack most operators for the other types."""
    return np.dtype("int64" if _is_categorical(leaf) else "float32")


def _in_torch(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)
