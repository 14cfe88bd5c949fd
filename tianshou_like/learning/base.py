"""The class that every algorithm subclasses."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor
from torch.distributions import Distribution

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike
from tianshou_like.core.recording import RECORDING
from tianshou_like.core.schedule import Schedule, value_at
from tianshou_like.core.seeding import derive_seed, generator
from tianshou_like.core.state import State
from tianshou_like.core.tree import Array, Tree, tree_leaves
from tianshou_like.data import Batch
from tianshou_like.learning import files
from tianshou_like.learning.agent import Agent, checked_act, first_state
from tianshou_like.learning.clock import Clock
from tianshou_like.learning.frames import StackingAct
from tianshou_like.learning.networks import WithNetworks, observe
from tianshou_like.learning.settings import TrainingDefaults, setting
from tianshou_like.nets.modules import TorchGenerators
from tianshou_like.nets.optim import DEFAULT_EPS, Optimizer, to_array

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


class Policy(WithNetworks):
    """An algorithm: `act` turns observations into actions, and `update` learns from a batch.

    A subclass declares its settings, builds its networks and optimisers in `__init__`, and implements those
    two methods. With `greedy` as well, it can be exported.

    Args:
        observation_space: The observation space of one env.
        action_space: The action space of one env.
    """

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
        "adam",
        "The kind of every optimiser, as for `Optimizer`.",
        choices=tuple(DEFAULT_EPS),
        fixed=True,
        hidden=True,
    )
    optimizer_eps: float | None = setting(
        None, "Its epsilon; None for that kind's own.", above=0, hidden=True
    )
    betas: Any = setting(None, "The decay of Adam's two moments; None for (0.9, 0.999).", yields=True)
    weight_decay: float | None = setting(
        None,
        'Decoupled for "adamw", where None means 0.01, and otherwise an L2 term.',
        at_least=0,
        yields=True,
    )
    max_grad_norm: float | None = setting(
        None, "The largest norm of an optimiser's whole gradient; None for no clipping.", above=0, hidden=True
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
    state_columns: Mapping[str, Column] = {}
    """The state that the collector keeps for each env, all zeros when an episode starts."""
    n_step: int = 1
    """How many rewards each sampled row sums."""
    recurrent: str | None = None
    """The kind of recurrent core that carries a memory from step to step, if any."""

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.rng = generator(self.seed, "update")
        self._predict_rng = generator(self.seed, "predict")
        self.generators = TorchGenerators(derive_seed(self.seed, "torch"))
        self._clock = Clock()

    def _finish_building(self) -> None:
        self._check_optimized()
        if self.frame_stack > 1:  # here, so that it serves every algorithm and costs the others nothing
            stacking = vars(self)["act"] = StackingAct(self, self.frame_stack)
            self.state_columns = {**self.state_columns, **stacking.columns}
        if vars(self).get("_normalize_obs_setting"):
            vars(self)["update"] = _ObservingUpdate(self)
        if type(self) is not Policy:  # which has no networks to rest
            self.eval()
        super()._finish_building()

    def _apply_setting(self, name: str, value: Any) -> None:
        if name in _OPTIMIZER_OPTIONS:
            for optimizer in self.optimizers.values():
                Optimizer.configure(optimizer, **{_OPTIMIZER_OPTIONS[name]: value})
        super()._apply_setting(name, value)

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
            mask: Which actions are legal, with a column for each value of each choice; or None.
            rng: The generator to explore with; None for the greedy action.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement act")

    def update(self, batch: Batch) -> Update:
        """Learn from `batch`: the latest rollout if `on_policy`, and otherwise a sample of the buffer."""
        raise NotImplementedError(f"{type(self).__name__} must implement update")

    def greedy(self, obs: Tree) -> Tensor:
        """What `act` does without `rng`, in torch alone, for ONNX. Define it in the same class as `act`.

        It takes the networks' inputs. For a Box it returns the action in [-1, 1], and otherwise a score for
        each value of each choice, of which the highest legal one is taken.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement greedy")

    # What an algorithm builds on

    def add_optimizer(self, name: str, *attributes: str) -> Optimizer:
        """An optimiser of the policy's kind, which is saved with it.

        Args:
            name: Its key in `optimizers`, and what errors call it.
            *attributes: The names of the policy's modules or parameters that it moves.
        """
        options = {
            option: getattr(self, self.__settings__[key].key(key))
            for key, option in _OPTIMIZER_OPTIONS.items()
        }
        parameters = self._parameters_of(attributes)
        self._optimized[name] = attributes
        self.optimizers[name] = Optimizer(name, parameters, kind=self._optimizer, **options)
        if self._is_built:
            self._check_optimized()
            self.follow_networks()
        return self.optimizers[name]

    @property
    def env_steps(self) -> int:
        """The clock of every schedule. Collecting advances it, until your own code assigns it."""
        return self._clock.read()

    @env_steps.setter
    def env_steps(self, env_steps: int) -> None:
        self._clock.take_over(env_steps)

    def __advance_clock__(self, n_step: int) -> None:
        """Count `n_step` more env steps that were collected for training. Collectors call it."""
        self._clock.advance(n_step)

    def set_clock(self, env_steps: int) -> None:
        """Put the clock at `env_steps`, and let collecting advance it from there."""
        self._clock.set(env_steps)
        self._clock.is_manual = False

    def now(self, value: float | Schedule) -> float:
        """What `value`, a number or a schedule, is worth at this env step."""
        if recording := RECORDING.get():
            if isinstance(value, Tensor):  # a float argument of the method that is being recorded
                return cast(float, value)
            return recording.number(lambda: Policy.now(self, value))
        return value_at(value, self._clock.env_steps)

    # What users call

    def predict(self, obs: Tree, *, deterministic: bool = True, mask: Array | None = None) -> Any:
        """The env's action for one raw observation.

        Args:
            obs: An observation as the env returns it.
            deterministic: Take the greedy action, or else explore as in training.
            mask: Which actions are legal. It defaults to the observation's `action_mask`, if any.
        """
        if self.recurrent or self.frame_stack > 1:
            warn_of_memory("predict")
        return self.agent().predict(obs, deterministic=deterministic, mask=mask)

    def predict_batch(self, obs: Tree, *, deterministic: bool = True, mask: Array | None = None) -> Array:
        """The env's actions for a batch of raw observations. The arguments are `predict`'s, in rows."""
        if self.recurrent or self.frame_stack > 1:
            warn_of_memory("predict_batch")
        obs = obs if isinstance(obs, dict | tuple) else np.asarray(obs)
        state = first_state(self, len(np.atleast_1d(tree_leaves(obs)[0])))
        return checked_act(self, obs, state, mask, None if deterministic else self._predict_rng).act

    def predict_value(self, obs: Tree) -> Array:
        """The expected return from each of a batch of raw observations, in units of the rewards.

        With `frame_stack`, this and the next two methods take stacks, as the buffer gives them.
        """
        raise UsageError(f"{type(self).__name__} has no value function")

    def predict_q(self, obs: Tree, act: Array | None = None) -> Array:
        """Q(s, a) for a batch of raw observations and the env's actions; without those, every action's."""
        raise UsageError(f"{type(self).__name__} has no Q function")

    def predict_distribution(self, obs: Tree, *, mask: Array | None = None) -> Distribution:
        """The torch distribution over the env's actions that exploring draws from, for raw observations."""
        raise UsageError(f"{type(self).__name__} learns no distribution over actions")

    def agent(self) -> Agent:
        """An object with `reset` and `predict` that carries the policy's state through an episode."""
        return Agent(self, self.codec, self._predict_rng)

    def save(self, path: PathLike) -> None:
        """Write settings, weights, normalisers and optimisers to `path`, whole or not at all."""
        files.write(files.describe(self), path)

    def load(self, path: PathLike) -> Self:
        """Take over the state in `path`, a policy file or a run directory, and return this policy."""
        files.load_into(self, path)
        return self

    def load_weights(self, path: PathLike) -> Self:
        """Take over only the weights and normalisers in `path`, to fine-tune them, and return this policy."""
        files.load_into(self, path, weights_only=True)
        return self

    def get_state(self) -> State:
        """A copy of all that training changes. Extend it, and `set_state`, for state outside torch."""
        self._follow_networks()
        return {
            "weights": {name: to_array(tensor) for name, tensor in self.state_dict().items()},
            "optimizers": {name: optimizer.get_state() for name, optimizer in self.optimizers.items()},
            "rng": self.rng.bit_generator.state,
            "torch_rng": self.generators.get_state(),
            "env_steps": self._clock.env_steps,
        }

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`. If it does not fit, nothing changes."""
        self._follow_networks()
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
        self.rng.bit_generator.state = state["rng"]
        self.generators.set_state(state.get("torch_rng", {}))
        self._clock.set(state["env_steps"])


class _ObservingUpdate:
    """Takes the place of `update`, so that `normalize_obs` serves any algorithm."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._policy).update.__get__(self._policy))

    def __call__(self, batch: Batch, *args: Any, **kwargs: Any) -> Update:
        policy = self._policy
        if not policy.on_policy:
            observe(policy, batch.obs)
        update = type(policy).update(policy, batch, *args, **kwargs)
        if policy.on_policy:  # only now, as the rollout's actions were drawn under the old statistics
            observe(policy, batch.obs)
        return update


def warn_of_memory(method: str) -> None:
    """Say that `method` sees no earlier steps."""
    warnings.warn(
        f"this policy remembers earlier steps, but {method} takes each observation for an episode's first; "
        "use policy.agent()",
        stacklevel=3,
    )
