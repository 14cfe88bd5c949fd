"""The class that every algorithm subclasses."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.compiler import Deferred, Executor, compiled, live_number
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.files import PathLike
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.seeding import derive_seed, generator, resolve_seed
from tianshou_like.core.settings import (
    Setting,
    as_data,
    init_settings,
    setting,
    settings_of,
)
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import files
from tianshou_like.learning.actions import action_codec, needs_trimming
from tianshou_like.learning.agent import Agent
from tianshou_like.learning.networks import FromFile, NetworkBuilder, attach, check_optimized, parameters_of
from tianshou_like.learning.observations import (
    MAX_FRAMES,
    Features,
    FrameStack,
    ObservationCodec,
    check_keys,
    chosen_keys,
)
from tianshou_like.learning.settings import (
    TrainingDefaults,
    has_float64,
    is_network,
)
from tianshou_like.learning.subclassing import prepare_class
from tianshou_like.nets.gpu import PRECISIONS, check_device
from tianshou_like.nets.mlp import MLP, Layer, layer_name
from tianshou_like.nets.modules import TorchGenerators, acting
from tianshou_like.nets.normalize import RunningMoments
from tianshou_like.nets.optim import DEFAULT_EPS, Optimizer, to_array

IMAGE_ROWS = 128
"""The most images that are turned into floats at once, outside a minibatch."""
SUMMARY = "summary"
"""The key under which `act` of a policy with `add_memory` finds its networks' inputs in the state."""
_SHAPES_WEIGHTS: dict[str, Any] = {"fixed": True, "must_match": True}
_OPTIMIZER_OPTIONS = {  # by the setting that holds each
    "optimizer_eps": "eps",
    "max_grad_norm": "max_grad_norm",
    "betas": "betas",
    "weight_decay": "weight_decay",
}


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

    A subclass declares its settings, builds its networks and optimisers in `__init__`, and implements
    `update`. To act, it implements `greedy`, `draw_noise` and `explore`, or else `act` itself.

    Args:
        observation_space: The observation space of one env.
        action_space: The action space of one env.

    Attributes:
        given_networks: What the user gave for each setting that is a network, or None.
        rng: The NumPy generator that updates draw from.
        generators: The streams that torch draws from during an update, as for dropout.
        masked: Whether it last learned from steps with action masks, so that `predict` needs one.
        executor: What runs the compiled methods.
    """

    hidden_sizes: Sequence[int] = setting(
        None,
        "The width of each hidden layer of the default networks, after any CNN or encoder. None for "
        "(64, 64), or for no such layer if the observations are images alone.",
        fixed=True,
    )
    activation: Layer = setting(
        "relu", "Their activation, as for `MLP`.", validate=layer_name, **_SHAPES_WEIGHTS
    )
    norm: Layer | None = setting(
        None, "Their normalisation layer, as for `MLP`.", validate=layer_name, **_SHAPES_WEIGHTS
    )
    lr: float | Schedule = setting(
        3e-4, "The learning rate.", at_least=0, search={"low": 5e-5, "high": 3e-3, "log": True}
    )
    gamma: float = setting(
        0.99, "The discount.", at_least=0, at_most=1, search=[0.9, 0.95, 0.98, 0.99, 0.995]
    )
    reward_clip: float | None = setting(
        None, "Learn from rewards clipped to plus and minus this. Reported returns stay raw.", above=0
    )
    optimizer: Any = setting(
        "adam", "The kind of every optimiser, as for `Optimizer`.", choices=tuple(DEFAULT_EPS), fixed=True
    )
    optimizer_eps: float | None = setting(None, "Its epsilon; None for that kind's own.", above=0)
    betas: Any = setting(None, "The decay of Adam's two moments; None for (0.9, 0.999).")
    weight_decay: float | None = setting(
        None, 'Decoupled for "adamw", where None means 0.01, and otherwise an L2 term.', at_least=0
    )
    max_grad_norm: float | None = setting(
        None, "The largest norm of an optimiser's whole gradient; None for no clipping.", above=0
    )
    encoder: nn.Module | None = setting(
        None,
        "A factory from the observation space to a module that encodes observations ahead of each network.",
    )
    share_encoder: bool | None = setting(
        None,
        "Whether one encoder, or default CNN, serves all networks. Off-policy, only the critics then train "
        "it. None shares only the default CNN of PPO, A2C and TRPO.",
        **_SHAPES_WEIGHTS,
    )
    normalize_obs: bool = setting(
        False, "Standardise Box observations by their running statistics.", **_SHAPES_WEIGHTS
    )
    obs_clip: float = setting(10.0, "The largest size of such a standard score.", above=0, **_SHAPES_WEIGHTS)
    normalize_bytes: bool = setting(
        None,
        "Let `normalize_obs` also cover a uint8 Box that is no image. None for wherever there is one.",
        formerly=False,
        **_SHAPES_WEIGHTS,
    )
    integer_ids: bool = setting(
        None,
        "Hand integer Boxes to the networks unchanged. None for wherever a network has an `nn.Embedding`.",
        formerly=False,
        **_SHAPES_WEIGHTS,
    )
    trim_actions: bool = setting(
        None,
        "Leave out action dimensions whose bounds are equal, and explore inside a one-sided bound. None for "
        "wherever there are such.",
        formerly=False,
        **_SHAPES_WEIGHTS,
    )
    actor_keys: Sequence[str] = setting(
        None,
        'The keys of a Dict observation that acting sees; () for all. None for "policy" or "actor" beside a '
        'key "critic", and otherwise all.',
        validate=check_keys,
        formerly=(),
        **_SHAPES_WEIGHTS,
    )
    critic_keys: Sequence[str] = setting(
        None,
        'Those that the critics see. None for "critic" in that case, and otherwise all.',
        validate=check_keys,
        formerly=(),
        **_SHAPES_WEIGHTS,
    )
    frame_stack: int = setting(
        1,
        "How many of an episode's latest observations the networks see, on a new first axis. The buffer "
        "needs the same.",
        at_least=1,
        at_most=MAX_FRAMES,
        **_SHAPES_WEIGHTS,
    )
    freeze_actor_steps: int | None = setting(
        None,
        "For this many env steps only the critics learn. None for 5,000 if the actor comes from another "
        "algorithm and the critics are fresh, and otherwise 0.",
        at_least=0,
    )
    seed: int = setting(
        None,
        "Seeds the weights and all later draws; None for a fresh one.",
        at_least=0,
        fixed=True,
        affects="running",  # a checkpoint replaces all that it seeded
    )
    device: torch.device = setting(
        "cpu",
        'Where the networks live; "auto" for CUDA if there is one.',
        validate=check_device,
        fixed=True,
        advice="call policy.to(device)",
        affects="running",
    )
    precision: str = setting(
        "float32",
        'Of the products in compiled methods on CUDA: "float32", "tf32" or "bfloat16". Weights stay float32.',
        choices=PRECISIONS,
    )
    backend: str = setting(
        "auto",
        '"auto" compiles what is safe to replay; "fused" compiles all, and raises where it cannot; "torch". '
        'On CUDA only "fused" replays, as graphs.',
        choices=("auto", "fused", "torch"),
        affects="running",
    )

    on_policy: bool = False
    """Whether `update` takes the latest rollout, once, instead of samples from the whole buffer."""
    offline_only: bool = False
    """Whether it makes no sense without a dataset, so that `train` refuses it without one."""
    defaults: ClassVar[TrainingDefaults] = TrainingDefaults()
    trainer_search: ClassVar[Mapping[str, Any]] = {}
    """The values of the trainer's settings that `tune` tries."""
    edits_itself: ClassVar[bool] = True
    """False in a class's own body promises that its methods change no module, list or array from Python."""
    extra_columns: Mapping[str, Column] = {}
    """The extras that `act` returns while exploring, which the buffer stores."""
    info_keys: Mapping[str, Column] = {}
    """The values of the envs' `info` that `update` needs, which the buffer stores."""
    state_columns: Mapping[str, Column] = {}
    """The state that the collector keeps for each env, all zeros when an episode starts."""
    n_step: int = 1
    """How many rewards each sampled row sums."""
    recurrent: str | None = None
    """The kind of recurrent core that carries a memory from step to step, if any."""

    _declared: ClassVar[dict[str, Setting]]
    _keywords: ClassVar[dict[str, inspect.Parameter]]
    _outermost: ClassVar[set[Callable[..., Any]]]
    _is_built = False
    _memory: Any = None  # the `EpisodeMemory` from `add_memory`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        prepare_class(cls)

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        from_file = vars(self).pop("_from_file", FromFile())
        super().__init__()
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, Space):
                raise UsageError(f"{name} must be a Gymnasium space such as envs.{name}, got {space!r}")
        saved = {name: value for name, value in from_file.settings.items() if settings.get(name) is None}
        init_settings(self, settings | saved)
        self.given_networks = {
            name: vars(self)[name] for name, one in self._declared.items() if is_network(one)
        }
        self.observation_space = observation_space
        self.action_space = action_space
        self.codec = codec = ObservationCodec(observation_space, self.frame_stack)
        self.seed = resolve_seed(self.seed)
        if self.hidden_sizes is None:
            self.hidden_sizes = () if codec.images and not codec.size else (64, 64)
        if self.share_encoder and self.encoder is None and not codec.images:
            raise UsageError("share_encoder needs an encoder, or images for the default CNN")
        if self.normalize_bytes is None:
            self.normalize_bytes = bool(codec.bytes & codec.integers)
        if self.trim_actions is None:
            self.trim_actions = needs_trimming(action_space)
        self.actor_keys, self.critic_keys = chosen_keys(observation_space, self.actor_keys, self.critic_keys)
        if self.share_encoder and self.actor_keys != self.critic_keys:
            raise UsageError("share_encoder needs actor_keys and critic_keys to be the same")

        self.optimizers: dict[str, Optimizer] = {}
        self.rng = generator(self.seed, "update")
        self.generators = TorchGenerators(derive_seed(self.seed, "torch"))
        self.executor = Executor(vars(self)["backend"])
        self._builder = NetworkBuilder(
            settings_of(self), codec, action_space, self._example_inputs, from_file
        )
        self._arguments: dict[str, Any] = {}  # the keywords of the outermost constructor
        self._optimized: dict[str, tuple[str, ...]] = {}  # the attributes that each optimiser moves
        self._frames = FrameStack(observation_space, self.frame_stack) if self.frame_stack > 1 else None
        self._predict_rng = generator(self.seed, "predict")
        self._dtype = torch.get_default_dtype()
        self._env_steps = 0
        self.masked = False
        self._was_frozen = False  # whether the last update fell within `freeze_actor_steps`
        self._rollout_steps = 0  # of the on-policy update that is running
        if self.normalize_obs or not self._declared["normalize_obs"].fixed:
            self._builder.reserve("normalising these observations", codec.size, 0)
            self._add_obs_moments()

    # What an algorithm implements

    @property
    def takes_tensors(self) -> bool:
        """Whether `act` and `update` take tensors on the policy's device. A subclass may set it to True."""
        return files.is_registered(type(self))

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
                receives stacks. For tensors on the policy's GPU, the actions are tensors there too.
            state: Each row's `state_columns`, or None if there are none.
            mask: Which actions are legal, with a column for each value of each choice; or None.
            rng: The generator to explore with; None for the greedy action.
        """
        features = self.features(obs)
        mask = self.actions.check_mask(mask, len(features))
        noise = None if rng is None else self.draw_noise(rng, len(features))
        return Action(self.actions.cast(self._decide(network_inputs(self, features, state), mask, noise)))

    @compiled(numpy=True, per_row=True, keep_on_device=True)
    def _decide(self, obs: Tree, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        with acting(self):
            return self.actions.decode(self.greedy(obs) if noise is None else self.explore(obs, noise), mask)

    def update(self, batch: Batch) -> Update:
        """Learn from `batch`: the latest rollout if `on_policy`, and otherwise a sample of the buffer."""
        raise NotImplementedError(f"{type(self).__name__} must implement update")

    def greedy(self, obs: Tree) -> Tensor:
        """What `act` does without `rng`, in torch alone. ONNX export needs it beside any `act` of your own.

        It takes the networks' inputs. For a Box it returns the action in [-1, 1], and otherwise a score for
        each value of each choice, of which the highest legal one is taken.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement greedy")

    def draw_noise(self, rng: np.random.Generator, rows: int) -> Array:
        """Rows of float32 noise for `explore`: standard normal for a Box, and otherwise Gumbel."""
        box, choices = self.actions.box, self.actions.choices
        normal = rng.standard_normal((rows, box.size), np.float32) if box else None
        if not choices:
            return cast(Array, normal)
        gumbel = rng.gumbel(size=(rows, choices.n_output)).astype(np.float32)
        return gumbel if normal is None else np.hstack([normal, gumbel])

    def explore(self, obs: Tree, noise: Tensor) -> Tensor:
        """As `greedy`, but while exploring. Gumbel noise on logits gives a sample of their softmax."""
        return self.greedy(obs) + noise

    # Building

    @functools.cached_property
    def actions(self) -> Any:
        """What converts the networks' actions to the env's: `BoxActions`, `Choices` or `MixedActions`."""
        return action_codec(self.action_space, trim=self.trim_actions)

    def network(
        self,
        name: str,
        custom: Any,
        out_size: int,
        *,
        extra_inputs: int = 0,
        trains_encoder: bool = True,
        **options: Any,
    ) -> nn.Module:
        """The user's module once its output is checked, or else a default MLP; behind any encoder or CNN.

        Args:
            name: What errors call it. It also keys the seed, so no two networks start alike.
            custom: The user's module, or None. Or a factory of one, or its import path, which gets whichever
                of `observation_space`, `action_space`, `in_size` and `out_size` it has parameters for.
            out_size: The number of outputs.
            extra_inputs: The width of a second input, such as a critic's action.
            trains_encoder: Whether this network's gradient reaches an encoder that it shares.
            **options: Arguments of `MLP` that differ from the policy's. Or `default`, a function from the
                name and the numbers of inputs and outputs to a module that takes the MLP's place.
        """
        builder = self._memory or self._builder
        return builder.network(name, custom, int(out_size), extra_inputs, trains_encoder, **options)

    def add_optimizer(self, name: str, *attributes: str) -> Optimizer:
        """An optimiser of the policy's kind, which is saved with it.

        Args:
            name: Its key in `optimizers`, and what errors call it.
            *attributes: The names of the policy's modules or parameters that it moves.
        """
        options = {option: getattr(self, key) for key, option in _OPTIMIZER_OPTIONS.items()}
        self.optimizers[name] = Optimizer(
            name, parameters_of(self, attributes), kind=self.optimizer, **options
        )
        self.optimizers[name].follow(self._refresh)
        self._optimized[name] = attributes
        if self._is_built:
            check_optimized(self, self._optimized)
        return self.optimizers[name]

    # From observations to the networks' inputs

    def features(self, obs: Tree) -> Features:
        """A batch of raw observations once checked, for `inputs`, `infer` or `network_inputs`."""
        return self.codec.check(obs, self.device)

    def inputs(self, features: Features | Sequence[Tensor]) -> Tree:
        """`features` as networks take them: encoded, normalised if that is on, and nested like the space."""
        parts = list(map(self.tensor, features.arrays)) if isinstance(features, Features) else features
        moments = self.obs_moments if self.normalize_obs else None
        # Only the default CNN takes images as bytes, so any code of the user's gets floats.
        keep_bytes = bool(self.codec.images) and files.is_registered(type(self)) and not self._builder.custom
        return self.codec.encode(parts, self._dtype, moments, keep_bytes=keep_bytes)

    def tensor(self, array: Array) -> Tensor:
        """`array` on the policy's device, with float32 numbers in the networks' dtype."""
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            array = array.copy()
        tensor = torch.as_tensor(array)
        dtype = tensor.dtype
        if dtype == torch.float32 or (dtype == torch.float64 and not has_float64(self.device)):
            dtype = self._dtype
        if dtype == tensor.dtype and self.device == tensor.device:
            return tensor
        # CUDA reads an array before it returns, so the copy need not wait for the work that is queued.
        return tensor.to(self.device, dtype, non_blocking=self.device.type == "cuda" and tensor is not array)

    def infer(self, name: str, features: Features) -> Array:
        """The outputs of the network `name` for `features`, without gradients, as float32 rows."""
        if not self.codec.images:
            return self._infer(name, network_inputs(self, features))
        parts = (features[start : start + IMAGE_ROWS] for start in range(0, len(features), IMAGE_ROWS))
        return np.concatenate([self._infer(name, network_inputs(self, part)) for part in parts])

    @compiled(numpy=True, per_row=True)
    def _infer(self, name: str, obs: Tree) -> Any:
        module = getattr(self, name)
        with acting(module):
            out = module(obs).float()
        return out[:, None] if out.ndim == 1 else out.flatten(1)

    # The clock

    @property
    def env_steps(self) -> int:
        """The clock of every schedule. Collecting advances it, and `set_clock` sets it."""
        return self._env_steps

    @env_steps.setter
    def env_steps(self, env_steps: int) -> None:
        raise UsageError(
            "env_steps cannot be assigned, as a collector advances it already; to put the clock somewhere "
            "else, or in a loop without a collector, call policy.set_clock(env_steps)"
        )

    def set_clock(self, env_steps: int) -> None:
        """Put the clock at `env_steps`. Collecting advances it from there."""
        vars(self)["_env_steps"] = check_count("env_steps", env_steps, 0)

    def __advance_clock__(self, n_step: int) -> None:
        """Count `n_step` more env steps that were collected for training. Collectors call it."""
        vars(self)["_env_steps"] += n_step

    def now(self, value: float | Schedule) -> float:
        """What `value`, a number or a schedule, is worth at this env step; when compiled, as a 0-d tensor.

        A schedule that has just reached 0 gives an on-policy update its value at the start of the rollout, so
        that the last rollout of a run is learned from too.
        """
        if isinstance(value, Tensor):  # a float argument of a compiled method
            return cast(float, value)
        return live_number(lambda: self._scheduled(value) if isinstance(value, Schedule) else value)

    def _scheduled(self, schedule: Schedule) -> float:
        return schedule(self._env_steps) or schedule(max(self._env_steps - self._rollout_steps, 0))

    # What users call

    def predict(self, obs: Tree, *, deterministic: bool = True, mask: Tree = None) -> Any:
        """The env's action for one raw observation.

        Args:
            obs: An observation as the env returns it.
            deterministic: Take the greedy action, or else explore as in training.
            mask: Which actions are legal. It defaults to the observation's `action_mask`, if any.
        """
        if self.recurrent or self._frames:
            raise needs_history("predict")
        return self.agent().predict(obs, deterministic=deterministic, mask=mask)

    def predict_batch(self, obs: Tree, *, deterministic: bool = True, mask: Tree = None) -> Tree:
        """The env's actions for a batch of raw observations. The arguments are `predict`'s, in rows."""
        if self.recurrent or self._frames:
            raise needs_history("predict_batch")
        return self.agent().predict_batch(obs, deterministic=deterministic, mask=mask)

    def predict_value(self, obs: Tree) -> Array:
        """The expected return from each of a batch of raw observations, in units of the rewards.

        With `frame_stack`, this and the next two methods take stacks, as the buffer gives them.
        """
        raise UsageError(f"{type(self).__name__} has no value function")

    def predict_q(self, obs: Tree, act: Tree = None) -> Array:
        """Q(s, a) for a batch of raw observations and the env's actions; without those, every action's."""
        raise UsageError(f"{type(self).__name__} has no Q function")

    def predict_distribution(self, obs: Tree, *, mask: Tree = None) -> Tree:
        """The torch distribution over the env's actions that exploring draws from, for raw observations.

        For a Dict or Tuple, there is one for each part, nested like the space. The parts are independent.
        """
        raise UsageError(f"{type(self).__name__} learns no distribution over actions")

    def agent(self) -> Agent:
        """An object with `reset` and `predict` that carries the policy's state through an episode."""
        return Agent(self, self._predict_rng)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting and constructor keyword as it now stands. One that is code reads "<custom>"."""
        given = {name: self._arguments.get(name, one.default) for name, one in self._keywords.items()}
        names = [*self._declared, *self._keywords]
        current = {name: vars(self).get(name, given.get(name)) for name in names} | self.given_networks
        return {name: as_data(value) for name, value in current.items()} | {"device": str(self.device)}

    @property
    def backend_reason(self) -> str | None:
        """Why the policy runs in torch; None if it is fused. What a method does shows at its first call."""
        return self.executor.reason(self)

    def save(self, path: PathLike) -> None:
        """Write settings, weights, normalisers and optimisers to `path`, whole or not at all."""
        files.write(files.describe(self), path)

    def load(self, path: PathLike) -> Self:
        """Take over the state in `path`, a policy file or a run directory, and return this policy."""
        files.load_into(self, path)
        return self

    def load_weights(self, path: PathLike) -> Self:
        """Take over only the weights and normalisers in `path`, to fine-tune them, and return this policy.

        A subclass may have more parts than the saved policy, and those stay as they are. From another
        algorithm it takes the actor, and the critics if they are of the same kind.
        """
        files.load_into(self, path, weights_only=True)
        return self

    def get_state(self) -> State:
        """A copy of all that training changes. Extend it, and `set_state`, for state outside torch."""
        self._refresh()
        return {
            "weights": {name: to_array(tensor) for name, tensor in self.state_dict().items()},
            "optimizers": {name: optimizer.get_state() for name, optimizer in self.optimizers.items()},
            "rng": self.rng.bit_generator.state,
            "torch_rng": self.generators.get_state(),
            "env_steps": self._env_steps,
            "masked": self.masked,
            "was_frozen": self._was_frozen,
        }

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`. If it does not fit, nothing changes."""
        self._refresh()
        files.check_shapes(self, state["weights"])
        self.load_state_dict({name: torch.from_numpy(array) for name, array in state["weights"].items()})
        for name, optimizer in self.optimizers.items():
            optimizer.set_state(state["optimizers"][name])
        self.rng.bit_generator.state = state["rng"]
        self.generators.set_state(state.get("torch_rng", {}))
        self.masked = state.get("masked", False)
        self._was_frozen = state.get("was_frozen", False)
        self.set_clock(state["env_steps"])

    # Keeping the optimisers and the executor in step with assignments

    def check_staleness_once(self) -> AbstractContextManager[None]:
        """For a block that only acts and updates. Recordings are checked once, if `edits_itself` is False."""
        return self.executor.check_staleness_once(self)

    def follow_networks(self) -> None:
        """Give each optimiser the parameters that its networks now have. The executor calls it."""
        self._note_device()
        for name, attributes in self._optimized.items():
            attach(self.optimizers[name], parameters_of(self, attributes))

    def __setattr__(self, name: str, value: Any) -> None:
        is_module = isinstance(value, nn.Module)
        if name in self._declared and not is_network(self._declared[name]):
            if is_module:
                raise UsageError(f"{name} is a setting of {type(self).__name__}; name the module otherwise")
        elif is_module and vars(self).get("_modules", {}).get(name, value) is not value:
            self._note_replaced(name, value)
        elif name in self._declared and (self._is_built or self.optimizers) and not is_module:
            raise UsageError(
                f"{name} cannot be changed once the networks are built; give it to the constructor"
            )
        super().__setattr__(name, value)
        if self._is_built:
            self.executor.note_edit()

    def _note_replaced(self, name: str, module: nn.Module) -> None:
        self._builder.custom.add(name)
        if name in self.given_networks:
            self.given_networks[name] = module
            if self._is_built:  # the constructor needs it to build this policy again
                self._arguments[name] = module

    def _apply_setting(self, name: str, value: Any) -> None:
        if name in _OPTIMIZER_OPTIONS:
            for optimizer in self.optimizers.values():
                optimizer.configure(**{_OPTIMIZER_OPTIONS[name]: value})
        elif name == "backend":
            self.executor.set_backend(self, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._note_device()
        return self

    def _refresh(self) -> None:
        self.executor.refresh(self)

    def _note_device(self) -> None:
        if (first := next(self.parameters(), None)) is not None:
            vars(self)["device"] = first.device
            vars(self)["_dtype"] = first.dtype if first.is_floating_point() else self._dtype

    def _add_obs_moments(self) -> None:
        columns = self.codec.measurements(with_bytes=self.normalize_bytes)
        self.obs_moments = RunningMoments(columns, self.obs_clip).to(self.device)

    def _example_inputs(self, extra_inputs: int) -> list[Any]:
        extra = [self.tensor(np.zeros((2, extra_inputs), np.float32))] if extra_inputs else []
        return [self.inputs(self.codec.example(2)), *extra]


prepare_class(Policy)


def network_inputs(policy: Policy, features: Features, state: dict[str, Array] | None = None) -> Any:
    """`features` as an argument for a compiled method, which receives `policy.inputs(features)`.

    In `act`, pass its `state` too. After `add_memory`, that has the summary which the networks then take.
    """
    if state and policy._memory:
        return state[SUMMARY]
    return Deferred("inputs", (features.arrays,))


def build_mlp(policy: Policy, name: str, in_size: int, out_size: int, **options: Any) -> MLP:
    """An MLP with the policy's layers, for inputs other than observations, which `policy.network` takes.

    Args:
        policy: The policy.
        name: It keys the seed, so no two networks start alike.
        in_size: The number of inputs.
        out_size: The number of outputs.
        **options: Arguments of `MLP` that differ from the policy's.
    """
    return policy._builder.mlp(name, in_size, out_size, **options)


def needs_history(method: str) -> UsageError:
    """The error for a `method` that sees no earlier steps."""
    return UsageError(
        f"this policy acts on earlier observations too, which {method} does not have; call "
        "agent = policy.agent(), and then agent.reset() for each episode and agent.predict(obs) for each step"
    )
