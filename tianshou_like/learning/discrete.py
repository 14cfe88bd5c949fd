"""What off-policy algorithms on a Discrete space share: the space's check, and values Q(s, .)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from tianshou_like.compiler import compiled
from tianshou_like.core.acting import Action
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import setting
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.learning.actions import Choices, legal_actions
from tianshou_like.learning.critics import move_target
from tianshou_like.learning.exploration import best_legal, epsilon_greedy, gaussian_noise
from tianshou_like.learning.memory import MEMORY_SETTINGS, add_memory
from tianshou_like.learning.policy import Policy, network_inputs
from tianshou_like.learning.replay import add_reward_scale, normalizing_as, reward_unit
from tianshou_like.learning.settings import CommonSettings, TrainingDefaults, wrong_actions
from tianshou_like.nets.modules import acting, frozen_copy
from tianshou_like.nets.noisy import perturbed


def _epsilon_schedules(total_steps: int) -> list[dict[str, float]]:
    horizons = sorted({max(total_steps // part, 1) for part in (20, 5, 2)})
    return [{"start": 1, "end": 0.05, "horizon": horizon} for horizon in horizons]


class QLearningPolicy(Policy):
    """The base of DQN and its relatives, which act epsilon-greedily on `q_values`.

    A subclass calls `add_q_net`, and does all the learning.
    """

    q_net: nn.Module = setting(None, "A module from observations to one value an action; None for an MLP.")
    double: bool = setting(  # type: ignore[assignment]
        False,
        "Let the online network choose the action that the target scores.",
        search=[False, True],
    )
    epsilon: float | Schedule = setting(
        Schedule(1.0, 0.05, 10_000),
        "The chance of a random action.",
        at_least=0,
        at_most=1,
        search=_epsilon_schedules,
    )
    n_step: int = CommonSettings.n_step
    tau: float = CommonSettings.tau.changed(default=1.0)
    target_every: int = setting(
        None,
        "The updates between the target's moves; None for 250 with `tau` at 1, and otherwise 1.",
        at_least=1,
        search={"low": 30, "high": 3000, "log": True},
    )
    lr = setting(1e-3)
    hidden_sizes = CommonSettings.hidden_sizes
    normalize_obs = CommonSettings.normalize_obs
    normalize_rewards: bool = CommonSettings.normalize_rewards
    recurrent, recurrent_size, seq_len, burn_in = MEMORY_SETTINGS

    reward_unit = property(reward_unit)
    defaults = TrainingDefaults(step_per_collect=4, update_per_step=0.25, batch_size=64, start_steps=1000)
    trainer_search: ClassVar[Mapping[str, Any]] = {"batch_size": [64, 128, 256]}

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.choices = discrete_choices(self)
        self.n_action = self.choices.n_output
        self.noise_size = 0  # the numbers that perturb any noisy layers of `q_net`
        if self.target_every is None:
            self.target_every = 250 if self.tau == 1 else 1
        add_reward_scale(self)
        add_memory(self, "q_net")

    def add_q_net(self, net: nn.Module) -> None:
        """Make `net` the policy's `q_net`, with a target `q_net_target` and an optimiser "Q"."""
        self.q_net = net
        self.q_net_target = frozen_copy(net)
        self.add_optimizer("Q", "q_net")

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The legal action of highest value. With `rng`, noisy layers are perturbed, and epsilon applies."""
        features = self.features(obs)
        mask = self.choices.check_mask(mask, len(features))
        is_noisy = rng is not None and self.noise_size
        noise = gaussian_noise(rng, (len(features), self.noise_size)) if is_noisy else None
        index = self._best(network_inputs(self, features, state), mask, noise)
        if rng is not None:
            drawn = index if type(index) is np.ndarray else np.full(len(index), -1)
            epsilon_greedy(drawn, self.n_action, mask, self.now(self.epsilon), rng)
            index = index if drawn is index else self._overrule(index, drawn)
        return Action(self.choices.to_env(index))

    @compiled(per_row=True)
    def _overrule(self, best: Tensor, drawn: Tensor) -> Tensor:
        """For indices on a GPU: those that epsilon drew on the host, where it drew any."""
        return drawn.where(drawn >= 0, best)

    @compiled(numpy=True, per_row=True, keep_on_device=True)
    def _best(self, obs: Tree, mask: Tensor | None, noise: Tensor | None) -> Any:
        with acting(self.q_net), perturbed(self.q_net, noise):
            return best_legal(self.greedy(obs), mask)[:, 0]

    def greedy(self, obs: Tree) -> Tensor:
        """Q(s, .)."""
        return self.q_values(self.q_net, obs)

    def q_values(self, net: nn.Module, obs: Tree) -> Tensor:
        """Q(s, .) according to `net`, a row for each row of `obs`."""
        return net(obs).reshape(-1, self.n_action)

    def move_target_if_due(self) -> None:
        """After every `target_every`-th step of the optimiser, move the target by `tau`."""
        if self.optimizers["Q"].steps % self.target_every == 0:
            self._move_target(self.tau)

    @compiled
    def _move_target(self, tau: float) -> None:
        move_target(self.q_net_target, self.q_net, tau)

    def predict_q(self, obs: Tree, act: Array | None = None) -> Array:
        """Q(s, a) for a batch of raw observations and the env's actions; without those, every action's."""
        with acting(self.q_net):
            q = self.greedy(self.inputs(self.features(obs)))
        return q_of_actions(self.choices, q, act) * self.reward_unit

    def predict_value(self, obs: Tree) -> Array:
        """The highest Q(s, .), among the actions that an observation's `action_mask` allows."""
        q, legal = self.predict_q(obs), legal_actions(self.choices, obs, None)
        return (q if legal is None else np.where(legal, q, -np.inf)).max(1)

    def set_state(self, state: State) -> None:
        """As for any policy. A normaliser that `state` lacks goes off, unless it was asked for."""
        with normalizing_as(self, state):
            super().set_state(state)


def discrete_choices(policy: Policy) -> Choices:
    """The actions of `policy`. Any space but a Discrete one is refused."""
    if not isinstance(policy.action_space, Discrete):
        raise wrong_actions(policy, "a Discrete action space")
    return Choices(policy.action_space)


def q_of_actions(choices: Choices, q: Tensor, act: Array | None) -> Array:
    """The result of `predict_q`: `q`, of shape (rows, actions), at the env's actions `act`, or all of it."""
    values = q.float().numpy(force=True)
    if act is None:
        return values
    if np.shape(act) != (len(q),):
        raise UsageError(f"act needs one action for each of {len(q)} rows, got the shape {np.shape(act)}")
    return np.take_along_axis(values, choices.from_env(act), 1)[:, 0]


def at_actions(values: Tensor, index: Tensor) -> Tensor:
    """Of `values`, of shape (rows, actions, N), the N that belong to each row's action in `index`."""
    return values.gather(1, index.reshape(-1, 1, 1).expand(-1, 1, values.shape[2]))[:, 0]
