"""A policy's greedy `act` in torch alone, which can be traced. The policy's own runs in NumPy and kernels."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Leaf, assemble, leaves
from tianshou_like.core.tree import Tree
from tianshou_like.envs.board import MASK
from tianshou_like.learning.actions import BoxActions, Choices, action_codec
from tianshou_like.learning.networks import obs_moments_in_use
from tianshou_like.learning.on_policy import OnPolicy
from tianshou_like.policy import Policy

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
        policy: A policy on the CPU.
        mask: Whether there is an input "mask".
        float32_inputs: Whether float64 observations come as float32.
    """

    def __init__(self, policy: Policy, *, mask: bool, float32_inputs: bool) -> None:
        super().__init__()
        self._greedy = _find_greedy(policy)
        self.actions = action_codec(policy.action_space)
        self.policy: Any = policy
        self.leaves = leaves(policy.observation_space)
        self.inputs = {input_name(leaf): Port(leaf.shape, leaf.dtype) for leaf in self.leaves}
        for name, (shape, dtype) in self.inputs.items():
            if float32_inputs and dtype == np.float64:
                self.inputs[name] = Port(shape, np.dtype("float32"))
        if len(self.inputs) < len(self.leaves):
            raise UsageError(
                "two keys of the observation space would give one input name; avoid dots in them"
            )
        space: Any = policy.action_space
        if mask and not isinstance(self.actions, Choices):
            raise UsageError(f"action masks need a Discrete, MultiDiscrete or MultiBinary space, not {space}")
        if mask and isinstance(self.actions, Choices):
            self.inputs["mask"] = Port((int(self.actions.bounds[-1]),), np.dtype(bool))
        state = {}
        if policy.frame_stack > 1:
            state["state.started"] = Port((), np.dtype("float32"))
            for leaf in self.leaves:
                state[f"state.{input_name(leaf)}"] = Port(
                    (policy.frame_stack - 1, *leaf.shape), _working(leaf)
                )
        if isinstance(policy, OnPolicy) and policy.recurrent:
            state["state.memory"] = Port(policy.state_columns["actor_state"].shape, np.dtype("float32"))
        self.inputs |= state
        self.outputs = {"action": Port(space.shape, np.dtype(space.dtype))}
        self.outputs |= {f"next_{name}": port for name, port in state.items()}
        observed = policy.observation_space
        in_obs = isinstance(self.actions, Choices) and isinstance(observed, Dict) and MASK in observed.spaces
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
        if isinstance(self.policy, OnPolicy) and (body := self.policy.body):
            x = body.encode(x)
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
                repeated = x.reshape(-1, choices.size).index_select(1, torch.tensor(source))
                x = (repeated == torch.tensor(wanted)).float()
                shape = source.shape
            else:
                x = (x / 255 if codec.is_scaled(leaf) else x).reshape(-1, *shape)
            if place not in codec.images:
                if moments := obs_moments_in_use(self.policy):
                    table = moments.table[:, column : column + math.prod(shape)]
                    mean, scale, limit = (torch.tensor(row.reshape(shape)) for row in table)
                    x = torch.minimum(torch.maximum((x - mean) * scale, -limit), limit)
                column += math.prod(shape)
            parts.append(x)
        return parts

    def _act(self, x: Tree, mask: Tensor | None) -> Tensor:
        actions, (shape, dtype) = self.actions, self.outputs["action"]
        out = self._greedy(self.policy, x)
        if isinstance(actions, BoxActions):
            precision = torch.float32 if dtype == np.float32 else torch.float64
            centre, radius, low, high = (torch.tensor(row, dtype=precision) for row in actions.table)
            act = centre + radius * out.reshape(-1, actions.size).to(precision)
            act = torch.minimum(torch.maximum(act, low), high)
            act = act if dtype.kind == "f" else act.round()
        elif out.is_floating_point():
            out = out.reshape(-1, int(actions.bounds[-1]))
            if mask is not None:
                out = torch.where(mask.bool().flatten(1), out, torch.tensor(-math.inf, dtype=out.dtype))
            spans = out.split(actions.counts.tolist(), 1)
            act = torch.stack([span.argmax(1) for span in spans], 1) + torch.tensor(actions.starts)
        else:
            act = out.reshape(-1, actions.size) + torch.tensor(actions.starts)
        return act.to(_in_torch(dtype)).reshape(-1, *shape)


def _remember(core: Any, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step of a `Recurrent`: its output and its next state."""
    if core.kind == "gru":
        h = core.rnn(x.unsqueeze(1), state.unsqueeze(0))[1][0]
        return h, h.clone()
    h, c = core.rnn(x.unsqueeze(1), tuple(state.unsqueeze(0).split(core.size, 2)))[1]
    return h[0], torch.cat([h[0], c[0]], 1)


def _find_greedy(policy: Policy) -> Callable[..., Tensor]:
    """The `greedy` that belongs to the policy's `act`, if nothing else has a say in acting."""
    name = type(policy).__name__
    for method in ("features", "inputs", "infer"):
        if inspect.getattr_static(policy, method) is not getattr(Policy, method):
            raise UsageError(f"{name} overrides {method}, which works on NumPy arrays and cannot be exported")
    author = next(cls for cls in type(policy).__mro__ if "act" in vars(cls))
    if "greedy" not in vars(author):
        raise UsageError(
            f"{name} overrides act, which works on NumPy arrays and cannot be exported; "
            "give the same class a method greedy(obs) in torch alone"
        )
    return inspect.unwrap(vars(author)["greedy"])


def _is_categorical(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Discrete | MultiDiscrete)


def _working(leaf: Leaf) -> np.dtype[Any]:
    """What a leaf is cast to first. Runtimes lack most operators for the other types."""
    return np.dtype("int64" if _is_categorical(leaf) else "float32")


def _in_torch(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)
