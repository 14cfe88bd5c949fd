"""A policy as an ONNX model, with raw observations in and the env's actions out, checked as it is written."""

import copy
import io
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler.hooks import without_operation_hooks
from tianshou_like.core.errors import UsageError, check_flag, require
from tianshou_like.core.files import PathLike, replacing
from tianshou_like.core.spaces import Array, Leaf, assemble, leaves, space_to_json
from tianshou_like.core.version import __version__
from tianshou_like.envs.masks import MASK, mask_sizes, random_actions
from tianshou_like.learning import Policy
from tianshou_like.learning.actions import BoxActions, legal_actions
from tianshou_like.learning.agent import first_state
from tianshou_like.learning.memory import STATE
from tianshou_like.learning.observations import is_discrete
from tianshou_like.learning.on_policy import OnPolicy

OPSET = 17


def export_onnx(
    policy: Policy, path: PathLike, *, mask: bool | None = None, float32_inputs: bool = False
) -> None:
    """Write a model that gives the policy's deterministic actions, once onnxruntime has shown that it does.

    Args:
        policy: A built-in algorithm, or your own with a `greedy` method. It is not changed.
        path: An .onnx file. It appears whole or not at all, and replaces any that is there.
        mask: Add an input "mask" for the legal actions; None for wherever the policy learned with masks. An
            observation's `action_mask` is used without it.
        float32_inputs: Take float64 observations, such as MuJoCo's, as float32. Some runtimes need that.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"policy must be a Policy, such as tl.load_policy returns; got {policy!r:.80}")
    if Path(path).suffix.lower() != ".onnx":
        raise UsageError(f"the name of a model must end in .onnx, got {str(path)!r}")
    require("onnx", "onnx")
    require("onnxruntime", "onnx")
    own = _copy(policy).to("cpu", torch.float32).eval()
    own.backend = "torch"
    if mask is None:
        mask = own.masked and MASK not in getattr(own.observation_space, "spaces", ())
    graph = Traceable(
        own, mask=check_flag("mask", mask), float32_inputs=check_flag("float32_inputs", float32_inputs)
    )
    _spell_out_norms(own)
    try:
        model = _checked_model(graph, own, any_batch=True)
    except UsageError:
        model = _checked_model(graph, own, any_batch=False)
        warnings.warn(
            "the model takes one observation at a time, as a module of the policy fixes the batch size; "
            "in its forward, write x.shape[0] for len(x)",
            stacklevel=2,
        )
    with replacing(path) as temporary:
        temporary.write_bytes(model)


class Port(NamedTuple):
    """The layout of one row of an input or an output."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def input_name(leaf: Leaf, root: str = "obs") -> str:
    """Such as "obs", or "obs.arm.0" for obs["arm"][0]."""
    return ".".join(map(str, (root, *leaf.path)))


class Traceable(nn.Module):
    """A policy's greedy `act`, with its state, as a module that can be traced.

    It takes the tensors named in `inputs`, and returns those named in `outputs`, all with a batch axis.

    Args:
        policy: A policy on the CPU.
        mask: Whether there is an input "mask".
        float32_inputs: Whether float64 observations come as float32.
    """

    def __init__(self, policy: Policy, *, mask: bool, float32_inputs: bool) -> None:
        super().__init__()
        _check_greedy(policy)
        self.actions = policy.actions
        self.policy: Any = policy
        self.space = policy.codec.of_keys(policy.actor_keys and (*policy.actor_keys, MASK)).frame_space
        self.leaves = leaves(self.space)
        self.inputs = {input_name(leaf): Port(leaf.shape, leaf.dtype) for leaf in self.leaves}
        for name, (shape, dtype) in self.inputs.items():
            if float32_inputs and dtype == np.float64:
                self.inputs[name] = Port(shape, np.dtype("float32"))
        self.outputs = {input_name(x, "action"): Port(x.shape, x.dtype) for x in self.actions.leaves}
        if len(self.inputs) < len(self.leaves) or len(self.outputs) < len(self.actions.leaves):
            raise UsageError(
                "two keys of a space would give one input name or output name; avoid dots in them"
            )
        self.masks = self._masks_in_obs()  # the choices that each input with a mask covers
        space = policy.action_space
        if mask and not self.actions.choices:
            raise UsageError(f"action masks need a Discrete, MultiDiscrete or MultiBinary space, not {space}")
        if mask:
            self.masks = {"mask": mask_sizes(space)}
            self.inputs["mask"] = Port((self.actions.choices.n_output,), np.dtype(bool))
        state = {}
        if policy.frame_stack > 1:
            state["state.started"] = Port((), np.dtype("float32"))
            for leaf in self.leaves:
                state[f"state.{input_name(leaf)}"] = Port(
                    (policy.frame_stack - 1, *leaf.shape), _working(leaf)
                )
        if policy._memory or (isinstance(policy, OnPolicy) and policy.recurrent):
            column = policy.state_columns[STATE if policy._memory else "actor_state"]
            state["state.memory"] = Port(column.shape, np.dtype("float32"))
        self.inputs |= state
        self.outputs |= {f"next_{name}": port for name, port in state.items()}

    def _masks_in_obs(self) -> dict[str, list[int]]:
        """An observation's `action_mask` is one array, or is nested like the action."""
        wanted = {f"obs.{MASK}": self.actions.space}
        if f"obs.{MASK}" not in self.inputs:
            wanted = {input_name(leaf, f"obs.{MASK}"): leaf.space for leaf in self.actions.leaves}
        return {name: mask_sizes(x) for name, x in wanted.items() if name in self.inputs and mask_sizes(x)}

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
        x = self.policy.inputs(self._with_blanks(values))
        if isinstance(self.policy, OnPolicy) and (body := self.policy.body):
            x = body.encode(x)
            if self.policy.recurrent:
                x, results["next_state.memory"] = _remember(body.actor_core, x, given["state.memory"])
        if memory := self.policy._memory:
            x, after = memory.step(x, given["state.memory"])
        mask = torch.cat([given[name].bool().flatten(1) for name in self.masks], 1) if self.masks else None
        act = self.actions.decode(self.policy.greedy(x), mask)
        if memory:
            taken = (
                self.actions.one_hot(act, after.dtype) if self.actions.choices else self.actions.to_unit(act)
            )
            results["next_state.memory"] = torch.cat([after, taken], 1)
        for leaf, part in zip(self.actions.leaves, self.actions.split(act)):
            results[input_name(leaf, "action")] = part.to(_in_torch(leaf.dtype))
        return tuple(results[name] for name in self.outputs)

    def _with_blanks(self, values: list[Tensor]) -> list[Tensor]:
        """`values`, and blanks for the arrays that only the critics see."""
        codec, rows = self.policy.codec, values[0].shape[0]
        given = {leaf.path: value for leaf, value in zip(self.leaves, values)}
        blanks = (
            torch.from_numpy(array.astype(_working(leaf)))
            for leaf, array in zip(leaves(codec.space), codec.example(1).arrays)
        )
        return [
            given[leaf.path] if leaf.path in given else blank.expand(rows, *blank.shape[1:])
            for leaf, blank in zip(leaves(codec.space), blanks)
        ]


def _remember(core: Any, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step of a `Recurrent`: its output and its next state."""
    if core.kind == "gru":
        h = core.rnn(x.unsqueeze(1), state.unsqueeze(0))[1][0]
        return h, h.clone()
    h, c = core.rnn(x.unsqueeze(1), tuple(state.unsqueeze(0).split(core.size, 2)))[1]
    return h[0], torch.cat([h[0], c[0]], 1)


def _check_greedy(policy: Policy) -> None:
    """Refuse a policy in which NumPy code has a say in acting that `greedy` cannot know of."""
    for cls in type(policy).__mro__:
        if "greedy" in vars(cls):
            return
        for method in vars(cls).keys() & {"act", "features", "infer"}:
            raise UsageError(
                f"{type(policy).__name__} overrides {method}, which works on NumPy arrays and cannot be "
                "exported; give the same class a method greedy(obs) in torch alone"
            )


def _working(leaf: Leaf) -> np.dtype[Any]:
    """What a leaf is cast to first. Runtimes lack most operators for the other types."""
    return np.dtype("int64" if is_discrete(leaf) else "float32")


def _in_torch(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)


def _copy(policy: Policy) -> Policy:
    """A deep copy. Pruned layers hold weights computed with gradients, which torch refuses to copy."""
    held = (value for module in policy.modules() for value in vars(module).values())
    computed = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(policy, computed)


def _checked_model(graph: Traceable, policy: Policy, *, any_batch: bool) -> bytes:
    try:
        model = _trace(graph, any_batch)
        share = max(
            _disagreement(model, graph, policy, rows=rows) for rows in ((1, 32) if any_batch else (1,))
        )
    except Exception as error:  # those of torch and of onnxruntime have no common class
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise UsageError(f"this policy cannot be exported to ONNX opset {OPSET}: {cause}") from error
    # Not none: where two actions are all but tied, rounding decides.
    if share > 0.01:
        raise UsageError(
            f"the ONNX model differs from the policy in {share:.0%} of its actions, so it was not written; "
            "a module that branches on its input, draws random numbers or leaves torch cannot be exported"
        )
    return model


def _trace(graph: Traceable, any_batch: bool) -> bytes:
    import onnx

    feed = _zeros(graph.inputs, 2 if any_batch else 1)
    for leaf in filter(is_discrete, graph.leaves):
        feed[input_name(leaf)] += leaf.space.start
    example = tuple(map(torch.from_numpy, feed.values()))
    ports, file = graph.inputs | graph.outputs, io.BytesIO()
    with warnings.catch_warnings(), without_operation_hooks():  # the exporter fails under a dispatch mode
        warnings.simplefilter("ignore")  # they warn of what may go wrong, and the check finds what did
        # The tracing exporter needs no further package, and takes a small fraction of the other's time.
        torch.onnx.export(
            graph.eval(),
            example,
            file,  # type: ignore[arg-type]
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            dynamic_axes={name: {0: "batch"} for name in ports} if any_batch else None,
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    # The exporter drops inputs that are not used, and leaves some sizes unknown.
    for declared, wanted in ((model.graph.input, graph.inputs), (model.graph.output, graph.outputs)):
        del declared[:]
        for name, (shape, dtype) in wanted.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            declared.append(
                onnx.helper.make_tensor_value_info(name, kind, ["batch" if any_batch else 1, *shape])
            )
    model.producer_name, model.producer_version = "tianshou_like", __version__
    names = ("observation_space", "action_space")
    onnx.helper.set_model_props(
        model, {n: json.dumps(space_to_json(getattr(graph.policy, n))) for n in names}
    )
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _disagreement(model: bytes, graph: Traceable, policy: Policy, *, rows: int) -> float:
    """The share of the numbers in their actions on which model and policy differ, over random episodes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    rng, feed, differing = np.random.default_rng(0), _zeros(graph.inputs, rows), []
    state = first_state(policy, rows)
    for _ in range(128 // rows):
        for leaf in graph.leaves:
            feed[input_name(leaf)] = _observations(leaf, rows, rng).astype(
                graph.inputs[input_name(leaf)].dtype
            )
        for name, sizes in graph.masks.items():
            starts = np.cumsum([0, *sizes[:-1]])
            legal = rng.random((rows, sum(sizes))) < 0.5
            legal[:, starts] |= ~np.logical_or.reduceat(legal, starts, 1)
            feed[name] = legal.astype(feed[name].dtype).reshape(feed[name].shape)
        obs = assemble(graph.space, [feed[input_name(leaf)] for leaf in graph.leaves])
        obs = policy.codec.filled(obs, policy.actor_keys, (rows,)) if policy.actor_keys else obs
        expected = policy.act(obs, state=state, mask=legal_actions(graph.actions, obs, feed.get("mask")))
        got = dict(zip(graph.outputs, session.run(list(graph.outputs), feed)))
        pairs = [(got.pop(input_name(x, "action")), x.pick(expected.act), x) for x in graph.actions.leaves]
        differing.append(np.hstack([~_is_close(*pair).reshape(rows, -1) for pair in pairs]))
        feed |= {name.removeprefix("next_"): array for name, array in got.items()}
        state = expected.state
    return float(np.mean(differing))


def _is_close(ours: Array, theirs: Array, leaf: Leaf) -> Array:
    if leaf.dtype.kind != "f":
        return ours == theirs
    return np.isclose(ours, theirs, 1e-3, 1e-3 * BoxActions(leaf.space).radius.reshape(leaf.shape))


def _observations(leaf: Leaf, rows: int, rng: np.random.Generator) -> Array:
    values = random_actions(leaf.space, rows, rng)
    if leaf.dtype.kind == "f":  # a bound such as 1e38 stands for none
        usual = rng.normal(size=values.shape).clip(leaf.space.low, leaf.space.high)
        values = np.where(abs(values) > 1e4, usual, values)
    return np.asarray(values, leaf.dtype)


def _zeros(ports: Mapping[str, Port], rows: int) -> dict[str, Array]:
    return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in ports.items()}


def _spell_out_norms(policy: Policy) -> None:
    """The opset has no RMS norm, so write it in the operators that it has."""
    for norm in policy.modules():
        if type(norm) is nn.RMSNorm:

            def forward(x: Tensor, norm: Any = norm) -> Tensor:
                eps = torch.finfo(x.dtype).eps if norm.eps is None else norm.eps
                x = x * (x.square().mean(tuple(range(-len(norm.normalized_shape), 0)), True) + eps).rsqrt()
                return x if norm.weight is None else x * norm.weight

            norm.forward = forward  # type: ignore[method-assign]
