"""The class that every algorithm subclasses."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError, check_choice, check_number, unknown
from tianshou_like.core.files import PathLike
from tianshou_like.core.schedule import Schedule, check_schedule, value_at
from tianshou_like.core.seeding import derive_seed, generator, resolve_seed
from tianshou_like.core.state import State
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.kernels import mlp
from tianshou_like.nets.mlp import MLP, Layer, check_sizes, layer_name
from tianshou_like.nets.modules import acting
from tianshou_like.nets.optim import Optimizer, to_array
from tianshou_like.policy import files
from tianshou_like.policy.agent import Agent
from tianshou_like.policy.codecs import ObservationCodec
from tianshou_like.policy.fused import Fused, obstacle
from tianshou_like.policy.settings import TrainingDefaults, is_data, keywords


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


class Policy(nn.Module):
    """An algorithm: `act` turns observations into actions, and `update` learns from a batch.

    A subclass builds its networks and optimisers in `__init__` and implements those two methods.

    Args:
        observation_space: The observation space of one env.
        action_space: The action space of one env.
        hidden_sizes: The width of each hidden layer of the default networks.
        activation: Their activation, as for `MLP`.
        norm: Their normalisation layer, as for `MLP`.
        lr: The learning rate: a number, or a Schedule over env steps.
        gamma: The discount.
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
    _fused_replaces: ClassVar[frozenset[str]] = frozenset()  # the methods that the kernels stand in for

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Layer = "relu",
        norm: Layer | None = None,
        lr: float | Schedule = 3e-4,
        gamma: float = 0.99,
        optimizer: str = "adam",
        optimizer_eps: float | None = None,
        max_grad_norm: float | None = None,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, Space):
                raise UsageError(f"{name} must be a Gymnasium space such as envs.{name}, got {space!r}")
        self.observation_space, self.action_space = observation_space, action_space
        self.hidden_sizes = check_sizes("hidden_sizes", hidden_sizes)
        self.activation, self.norm = layer_name(activation), layer_name(norm)
        self.lr, self.gamma = check_schedule("lr", lr), check_number("gamma", gamma, 0, 1)
        self.seed, self.device = resolve_seed(seed), _check_device(device)
        self.env_steps = 0  # the clock of every schedule, which the trainer sets
        self.rng = generator(self.seed, "update")
        self.codec = ObservationCodec(observation_space)
        self.optimizers: dict[str, Optimizer] = {}
        self._optimizer_options: dict[str, Any] = {
            "kind": optimizer,
            "eps": optimizer_eps,
            "max_grad_norm": max_grad_norm,
        }
        self._optimized: dict[str, tuple[str, ...]] = {}
        self._custom: list[str] = []
        self._predict_rng = generator(self.seed, "predict")
        self._wanted_backend = check_choice("backend", backend, ("auto", "fused", "torch"))
        self._fused: Fused | None = None
        self._settled, self._watched = False, True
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
            obs: One observation a row.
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
        """The user's module once its output is checked, or else a default MLP.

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
            return MLP(
                self.codec.size + extra_inputs, out_size=out_size, norm=self.norm, seed=seed, **options
            )
        if not isinstance(custom, nn.Module):
            raise UsageError(f"{name} must be a torch.nn.Module, got {custom!r}")
        self._custom.append(name)
        inputs = [self.inputs(np.zeros((2, self.codec.size), np.float32))]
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
        """An optimiser of the policy's kind, saved with it, for the modules or parameters so named."""
        self._optimized[name] = attributes
        self.optimizers[name] = Optimizer(name, self._parameters_of(attributes), **self._optimizer_options)
        return self.optimizers[name]

    def now(self, value: float | Schedule) -> float:
        """What a number or a schedule is worth at this env step."""
        return value_at(value, self.env_steps)

    def features(self, obs: Tree) -> Array:
        """A batch of raw observations as flat float32 rows."""
        return self.codec(obs)

    def tensor(self, array: Array) -> Tensor:
        """`array` on the policy's device."""
        return torch.as_tensor(array, device=self.device)

    def inputs(self, features: Array | Tensor) -> Tree:
        """`features` as networks take them: tensors, nested and shaped like the observation space."""
        return self.codec.unflatten(torch.as_tensor(features, device=self.device))

    def infer(self, name: str, features: Array) -> Array:
        """The outputs of the network `name`, without gradients, as float32 rows."""
        fused = self._kernels(name)
        if fused:
            return mlp.infer(fused.nets[name], features)
        module = getattr(self, name)
        with acting(module):
            return to_array(module(self.inputs(features)).float()).reshape(len(features), -1)

    # What users call

    @property
    def backend(self) -> str:
        """The backend in use: "fused" or "torch"."""
        return "fused" if self._kernels() else "torch"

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
        return self.agent().predict(obs, deterministic=deterministic, mask=mask)

    def agent(self) -> Agent:
        """An object with `reset` and `predict` that carries the policy's state through an episode."""
        return Agent(self, self.codec, self._predict_rng)

    def save(self, path: PathLike) -> None:
        """Write settings, weights, normalisers and optimisers to `path`, whole or not at all."""
        files.save(self, path)

    def load(self, path: PathLike) -> Self:
        """Take over the state in a policy file or a run directory, and return this policy."""
        files.load_into(self, path)
        return self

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
        """Take over a result of `get_state`. If it does not fit, nothing changes."""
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

    # Choosing the backend, and choosing again whenever the networks change under it

    def _kernels(self, name: str | None = None) -> Fused | None:
        """The fused view of the networks, or None on the torch backend."""
        if not self._settled or (self._watched and self._fused and not self._fused.intact(name)):
            self._settle()
        return self._fused

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Skip the check before each action, for a caller that runs nothing but `act` and `update`."""
        self._kernels()
        self._watched = any(self._is_overridden(name) for name in ("act", "update", "features"))
        try:
            yield
        finally:
            self._watched = True

    def _is_overridden(self, method: str) -> bool:
        return method in vars(self) or not getattr(type(self), method).__module__.startswith(
            f"{__package__}."
        )

    def _settle(self) -> None:
        self._fused, self._settled = None, False
        self.device = next((parameter.device for parameter in self.parameters()), self.device)
        modules = {name: part for name, part in self.named_children() if list(part.parameters())}
        reason = self._obstacle(modules)
        if reason and self._wanted_backend == "fused":
            raise UsageError(f"backend='fused' cannot serve this policy: {reason}; use 'auto' or 'torch'")
        if reason and self._fused_replaces:
            for parameter in self.parameters():
                if parameter.ndim == 2:  # it may lie transposed in a flat vector
                    parameter.data = parameter.data.contiguous()
        for name, attributes in self._optimized.items():
            self.optimizers[name].attach(self._parameters_of(attributes))
        if not reason:
            self._fused = Fused(modules, self.optimizers)  # type: ignore[arg-type]
        self._settled = True

    def _obstacle(self, modules: dict[str, nn.Module]) -> str | None:
        if self._wanted_backend == "torch" or not self._fused_replaces:
            return f"{type(self).__name__} runs on torch"
        if self._custom:
            return f"{self._custom[0]} is a custom module"
        for name in sorted(self._fused_replaces):
            if self._is_overridden(name):
                return f"{name} is overridden"
        trained = {attribute for attributes in self._optimized.values() for attribute in attributes}
        reasons = [obstacle(name, module, trained=name in trained) for name, module in modules.items()]
        reasons += [
            f"{name} is frozen"
            for name, p in self._parameters.items()
            if p is not None and not p.requires_grad
        ]
        return next(filter(None, reasons), None)

    def _parameters_of(self, attributes: Sequence[str]) -> dict[str, nn.Parameter]:
        named = self.named_parameters(remove_duplicate=False)
        chosen = {id(p): (name, p) for name, p in named if name.split(".")[0] in attributes}
        return dict(chosen.values())  # a trunk that two networks share is moved once

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) in (int, float, bool) and name in self.__dict__:
            self.__dict__[name] = value  # the clock is set at every collect, and torch's way is slow
            return
        if name in self._fused_replaces or isinstance(value, nn.Module | nn.Parameter):
            if isinstance(value, nn.Module) and name in vars(self).get("_modules", ()):
                self._custom.append(name)
            self.__dict__["_settled"] = False
        super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._settled = False
        super()._apply(*args, **kwargs)
        self.device = next((parameter.device for parameter in self.parameters()), self.device)
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As in torch. With `assign=True` the optimisers and kernels follow the new parameters."""
        self._settled = False
        return super().load_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_fused": None,
            "_settled": False,
            "_watched": True,
        }  # a copy binds its own views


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
        self.to(self.device).eval()
        self._settle()

    return construct


def _check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"cannot use device {device!r}: {str(error).splitlines()[0]}") from None
