"""The class that every algorithm subclasses."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError, check_count, check_number, unknown
from tianshou_like.core.files import PathLike
from tianshou_like.core.schedule import Schedule, check_schedule, value_at
from tianshou_like.core.seeding import derive_seed, generator, resolve_seed
from tianshou_like.core.state import State
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.kernels import mlp
from tianshou_like.learning import files
from tianshou_like.learning.agent import Agent
from tianshou_like.learning.backend import TwoBackends
from tianshou_like.learning.codecs import Features, ImageFeatures, ObservationCodec
from tianshou_like.learning.frames import MAX_FRAMES, StackingAct
from tianshou_like.learning.settings import TrainingDefaults, is_data, keywords
from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.mlp import MLP, Layer, check_sizes, layer_name
from tianshou_like.nets.modules import acting
from tianshou_like.nets.optim import Optimizer, to_array

IMAGE_ROWS = 128
"""The most images that are turned into floats at once, outside a minibatch."""


class Update(NamedTuple):
    """What one call of `Policy.update` did.

    Args:
        metrics: Numbers for the log, by name.
        priorities: Each row's absolute TD error, for prioritised replay; or None.
        updates: The gradient steps taken.
    """

    metrics: dict[str, float]
    priorities: Array | None = None
    updates: int = 1


class Policy(TwoBackends):
    """An algorithm: `act` turns observations into actions, and `update` learns from a batch.

    A subclass builds its networks and optimisers in `__init__` and implements those two methods.

    Args:
        observation_space: The observation space of one env.
        action_space: The action space of one env.
        hidden_sizes: The width of each hidden layer of the default networks, after the CNN if there are
            images. None for (64, 64), or for no such layer if the observations are images alone.
        activation: Their activation, as for `MLP`.
        norm: Their normalisation layer, as for `MLP`.
        lr: The learning rate: a number, or a Schedule over env steps.
        gamma: The discount.
        reward_clip: Learn from rewards clipped to plus and minus this; None for raw ones. Reports stay raw.
        frame_stack: How many of an episode's latest observations the networks see, on a new first axis.
            The buffer needs the same `frame_stack`.
        optimizer: "adam", "rmsprop" or "rmsprop_tf", as for `Optimizer`.
        optimizer_eps: The optimiser's epsilon; None for its default.
        max_grad_norm: The largest norm of an optimiser's whole gradient; None for no clipping.
        seed: Seeds the weights and all later draws; None for a fresh one.
        device: Where the networks live.
        backend: "torch"; "fused", which raises if it cannot serve; or "auto", fused wherever it can.
    """

    on_policy: bool = False
    """Whether `update` takes the latest rollout, once, instead of samples from the whole buffer."""
    defaults: ClassVar[TrainingDefaults] = TrainingDefaults()
    extra_columns: Mapping[str, Column] = {}
    """The extras that `act` returns while exploring, which the buffer stores."""
    state_columns: Mapping[str, Column] = {}
    """The state that the collector keeps for each env, all zeros when an episode starts."""
    n_step: int = 1
    """How many rewards each sampled row sums."""
    reward_clip: float | None = None
    """The size to which each reward is clipped for learning; None for no clipping."""
    recurrent: str | None = None
    """The kind of recurrent core that carries a memory from step to step, if any."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden_sizes: Sequence[int] | None = None,
        activation: Layer = "relu",
        norm: Layer | None = None,
        lr: float | Schedule = 3e-4,
        gamma: float = 0.99,
        reward_clip: float | None = None,
        frame_stack: int = 1,
        optimizer: str = "adam",
        optimizer_eps: float | None = None,
        max_grad_norm: float | None = None,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        backend: str = "auto",
    ) -> None:
        super().__init__(device, backend)
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, Space):
                raise UsageError(f"{name} must be a Gymnasium space such as envs.{name}, got {space!r}")
        self.observation_space, self.action_space = observation_space, action_space
        self.frame_stack = check_count("frame_stack", frame_stack)
        check_number("frame_stack", frame_stack, 1, MAX_FRAMES)
        self.codec = ObservationCodec(observation_space, self.frame_stack)
        if hidden_sizes is None:
            hidden_sizes = () if self.codec.images and not self.codec.size else (64, 64)
        self.hidden_sizes = check_sizes("hidden_sizes", hidden_sizes)
        self.activation, self.norm = layer_name(activation), layer_name(norm)
        self.lr, self.gamma = check_schedule("lr", lr), check_number("gamma", gamma, 0, 1)
        if reward_clip is not None:
            self.reward_clip = check_number("reward_clip", reward_clip, 0, above=True)
        self.seed = resolve_seed(seed)
        self.env_steps = 0  # the clock of every schedule, which the trainer sets
        self.rng = generator(self.seed, "update")
        self._optimizer_options: dict[str, Any] = {
            "kind": optimizer,
            "eps": optimizer_eps,
            "max_grad_norm": max_grad_norm,
        }
        self._predict_rng = generator(self.seed, "predict")
        self._arguments: dict[str, Any] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls):
            cls.__init__ = _finishing(cls.__init__)  # type: ignore[method-assign]

    # What an algorithm implements

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """Choose actions for a batch of raw observations.

        Args:
            obs: One observation a row. With `frame_stack`, callers give single frames and the method
                receives stacks.
            state: Each row's `state_columns`, or None if there are none.
            mask: Which actions are legal, of shape (rows, actions), or None.
            rng: The generator to explore with; None for the greedy action.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement act")

    def update(self, batch: Batch) -> Update:
        """Learn from `batch`: the latest rollout if `on_policy`, and otherwise a sample of the buffer."""
        raise NotImplementedError(f"{type(self).__name__} must implement update")

    # What an algorithm builds on

    def network(
        self, name: str, custom: nn.Module | None, out_size: int, *, extra_inputs: int = 0, **options: Any
    ) -> nn.Module:
        """The user's module once its output is checked, or else a default MLP, behind a CNN for images.

        Args:
            name: What errors call it. It also keys the seed, so no two networks start alike.
            custom: The user's module, or None.
            out_size: The number of outputs.
            extra_inputs: The width of a second input, such as a critic's action.
            **options: Arguments of `MLP` that differ from the policy's.
        """
        if custom is None:
            options = {"hidden_sizes": self.hidden_sizes, "activation": self.activation, **options}
            seed = derive_seed(self.seed, "weights", name)
            images, in_size = self.codec.images, self.codec.encoded_size + extra_inputs
            net = MLP(in_size, out_size=out_size, norm=self.norm, seed=seed, **options)
            orthogonal = options.get("orthogonal_gain") is not None
            return CNN(images, head=net, orthogonal=orthogonal, seed=derive_seed(seed)) if images else net
        if not isinstance(custom, nn.Module):
            raise UsageError(f"{name} must be a torch.nn.Module, got {custom!r}")
        self._custom.append(name)
        inputs = [self.inputs(self.codec.zeros(2))]
        inputs += [torch.zeros(2, extra_inputs, device=self.device)] if extra_inputs else []
        with torch.no_grad():
            out = custom.to(self.device).eval()(*inputs)
        got = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
        if got != (2, out_size) and not (out_size == 1 and got == (2,)):
            raise UsageError(
                f"{name} must return a tensor of shape (rows, {out_size}); for 2 rows it gave {got}"
            )
        return custom

    def add_optimizer(self, name: str, *attributes: str) -> Optimizer:
        """An optimiser of the policy's kind, which is saved with it.

        Args:
            name: Its key in `optimizers`, and what errors call it.
            *attributes: The names of the policy's modules or parameters that it moves.
        """
        self._optimized[name] = attributes
        self.optimizers[name] = Optimizer(name, self._parameters_of(attributes), **self._optimizer_options)
        return self.optimizers[name]

    def now(self, value: float | Schedule) -> float:
        """What `value`, a number or a schedule, is worth at this env step."""
        return value_at(value, self.env_steps)

    def features(self, obs: Tree) -> Features:
        """The raw batch `obs` as flat float32 rows, beside which any images stay as they are."""
        return self.codec(obs)

    def tensor(self, array: Array) -> Tensor:
        """`array` on the policy's device."""
        return torch.as_tensor(array, device=self.device)

    def inputs(self, features: Features | Tensor) -> Tree:
        """`features` as networks take them: tensors, nested and shaped like the observation space."""
        if isinstance(features, ImageFeatures):
            # The default CNN is faster on bytes. Any network of a user's gets floats.
            own = not self._custom and type(self).__module__.startswith("tianshou_like.")
            return self.codec.with_images(features, self.device, keep_bytes=own)
        return self.codec.unflatten(torch.as_tensor(features, device=self.device))

    def infer(self, name: str, features: Features) -> Array:
        """The outputs of the network `name` for `features`, without gradients, as float32 rows."""
        fused = self._kernels(name)
        if fused:
            return mlp.infer(fused.nets[name], features)
        if self.codec.images and len(features) > IMAGE_ROWS:
            starts = range(0, len(features), IMAGE_ROWS)
            return np.concatenate([self.infer(name, features[i : i + IMAGE_ROWS]) for i in starts])
        module = getattr(self, name)
        with acting(module):
            return to_array(module(self.inputs(features)).float()).reshape(len(features), -1)

    # What users call

    @property
    def settings(self) -> dict[str, Any]:
        """Every constructor keyword as it now stands. One that is no plain data reads "<custom>"."""
        current = {name: vars(self).get(name, given) for name, given in self._arguments.items()}
        current |= {"device": str(self.device)} if "device" in current else {}
        plain = {name: v.item() if isinstance(v, np.generic) else v for name, v in current.items()}
        return {name: value if is_data(value) else files.CUSTOM for name, value in plain.items()}

    def predict(self, obs: Tree, *, deterministic: bool = True, mask: Array | None = None) -> Any:
        """The env's action for one raw observation.

        Args:
            obs: An observation as the env returns it.
            deterministic: Take the greedy action, or else explore as in training.
            mask: Which actions are legal. It defaults to the observation's `action_mask`, if any.
        """
        if self.recurrent or self.frame_stack > 1:
            warnings.warn(
                "this policy remembers earlier steps, but predict takes each observation for an episode's "
                "first; use policy.agent()",
                stacklevel=2,
            )
        return self.agent().predict(obs, deterministic=deterministic, mask=mask)

    def agent(self) -> Agent:
        """An object with `reset` and `predict` that carries the policy's state through an episode."""
        return Agent(self, self.codec, self._predict_rng)

    def save(self, path: PathLike) -> None:
        """Write settings, weights, normalisers and optimisers to `path`, whole or not at all."""
        files.save(self, path)

    def load(self, path: PathLike) -> Self:
        """Take over the state in `path`, a policy file or a run directory, and return this policy."""
        files.load_into(self, path)
        return self

    def load_weights(self, path: PathLike) -> Self:
        """Take over only the weights and normalisers in `path`, to fine-tune them, and return this policy."""
        saved = files.read(files.locate(path))
        saved["state"] = self.get_state() | {"weights": saved["state"]["weights"]}
        files.restore(self, saved)
        return self

    def advance_clock(self, n_step: int) -> None:
        """Count `n_step` more env steps that were collected for training."""

    def set_clock(self, env_steps: int) -> None:
        """Put the clock at `env_steps`, and let collecting advance it from there."""
        self.env_steps = env_steps

    def get_state(self) -> State:
        """A copy of all that training changes. Extend it, and `set_state`, for state outside torch."""
        self._kernels()
        return {
            "weights": {name: to_array(tensor) for name, tensor in self.state_dict().items()},
            "optimizers": {name: optimizer.get_state() for name, optimizer in self.optimizers.items()},
            "rng": self.rng.bit_generator.state,
            "env_steps": self.env_steps,
        }

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`. If it does not fit, nothing changes."""
        self._kernels()
        ours = {name: tuple(tensor.shape) for name, tensor in self.state_dict().items()}
        theirs = {name: array.shape for name, array in state["weights"].items()}
        for name in sorted(ours | theirs):
            if ours.get(name) != theirs.get(name):
                raise UsageError(
                    f"the saved policy does not fit this one: {name} is {theirs.get(name, 'absent')} there "
                    f"and {ours.get(name, 'absent')} here"
                )
        self.load_state_dict({name: torch.from_numpy(array) for name, array in state["weights"].items()})
        for name, optimizer in self.optimizers.items():
            optimizer.set_state(state["optimizers"][name])
        self.rng.bit_generator.state, self.env_steps = state["rng"], state["env_steps"]


def _finishing(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor. The outermost one checks and records its keywords, then picks the backend."""

    @functools.wraps(init)
    def construct(self: Policy, *args: Any, **kwargs: Any) -> None:
        if type(self).__init__ is not construct:
            return init(self, *args, **kwargs)
        known, signature = keywords(type(self)), inspect.signature(init)
        for name in kwargs:
            if name not in known and name not in signature.parameters:
                raise unknown(f"{type(self).__name__} setting", name, known)
        init(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments | kwargs
        self._arguments = {name: given.get(name, parameter.default) for name, parameter in known.items()}
        self._arguments |= {name: files.CUSTOM for name in self._custom if name in known}
        if self.frame_stack > 1:  # here, so that it serves every algorithm and costs the others nothing
            stacking = vars(self)["act"] = StackingAct(self)
            self.state_columns = {**self.state_columns, **stacking.columns}
        self.to(self.device).eval()
        self._settle()

    return construct
