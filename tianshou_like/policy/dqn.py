"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016), dueling (Wang et al. 2016)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from tianshou_like.core.acting import Action
from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    Choices,
    CommonSettings,
    Policy,
    Replay,
    TrainingDefaults,
    Update,
    best_legal,
    compiled,
    epsilon_greedy,
    huber_td_loss,
    legal_actions,
    move_target,
    network_inputs,
    setting,
    to_replay,
)
from tianshou_like.nets import acting, frozen_copy, training_mode


def _epsilon_schedules(total_steps: int) -> list[dict[str, float]]:
    horizons = sorted({max(total_steps // part, 1) for part in (20, 5, 2)})
    return [{"start": 1, "end": 0.05, "horizon": horizon} for horizon in horizons]


class DQNPolicy(Policy):
    """Learns Q(s, a) for a Discrete action space and acts epsilon-greedily.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    q_net: nn.Module = setting(
        None, "A module from observations to one value an action, and with `dueling` then the state's value."
    )
    double: bool = setting(  # type: ignore[assignment]
        False,
        "Let the online network choose the action that the target scores.",
        search=[False, True],
        hidden=True,
    )
    dueling: bool = setting(False, "Learn Q as V + A - mean(A).", fixed=True)
    epsilon: float | Schedule = setting(
        Schedule(1.0, 0.05, 10_000),
        "The chance of a random action.",
        at_least=0,
        at_most=1,
        search=_epsilon_schedules,
    )
    huber_delta: float | None = setting(
        1.0, "Beyond this TD error the loss is linear; None for never.", above=0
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

    edits_itself = False
    defaults = TrainingDefaults(step_per_collect=4, update_per_step=0.25, batch_size=64, start_steps=1000)
    trainer_search: ClassVar[Mapping[str, Any]] = {"batch_size": [64, 128, 256]}

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if not isinstance(action_space, Discrete):
            raise UsageError(
                f"DQN needs a Discrete action space, not {action_space}; "
                "PPO and A2C also serve Box, MultiDiscrete and MultiBinary, and SAC, TD3 and DDPG a Box"
            )
        if self.target_every is None:
            self.target_every = 250 if self.tau == 1 else 1
        self.choices = Choices(action_space)
        self._n_action = int(action_space.n)
        self.q_net = self.network("q_net", settings.get("q_net"), self._n_action + self.dueling)
        self.q_net_target = frozen_copy(self.q_net)
        self.add_optimizer("Q", "q_net")

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The legal action of highest value; with `rng`, any legal one with chance epsilon."""
        features = self.features(obs)
        mask = self.choices.check_mask(mask, len(features))
        index = self.__best(network_inputs(self, features, keep_bytes=True), mask)
        if rng is not None:
            epsilon_greedy(index, self._n_action, mask, self.now(self.epsilon), rng)
        return Action(self.choices.to_env(index))

    @compiled(numpy=True, per_row=True)
    def __best(self, obs: Tree, mask: Tensor | None) -> Tensor:
        with acting(self.q_net):
            return best_legal(self.q_values(self.q_net, obs), mask)[:, 0]

    def greedy(self, obs: Tree) -> Tensor:
        """Q(s, .)."""
        return self.q_values(self.q_net, obs)

    def q_values(self, net: nn.Module, obs: Tree) -> Tensor:
        """Q(s, .) according to `net`, a row for each row of `obs`."""
        out = net(obs).reshape(-1, self._n_action + self.dueling)
        return out[:, -1:] + out[:, :-1] - out[:, :-1].mean(1, keepdim=True) if self.dueling else out

    def target(self, replay: Replay, mask_next: Tensor | None) -> Tensor:
        """y = r + discount * Q_target(s', a') for each row of `replay`, with the best a' in `mask_next`."""
        next_q = self.q_values(self.q_net_target, replay.obs_next)
        chooser = self.q_values(self.q_net, replay.obs_next) if self._double else next_q
        return replay.rew + replay.discount * next_q.gather(1, best_legal(chooser, mask_next))[:, 0]

    def loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The mean over rows of the importance `weight` times the Huber loss of `q` less `target`."""
        return huber_td_loss(q, target, weight, self.huber_delta)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch`, a sample of the buffer."""
        replay = to_replay(self, batch, self.choices.from_env(batch.act).reshape(-1), keep_bytes=True)
        mask_next = self.choices.check_mask(vars(batch).get("mask_next"), len(replay.rew))
        loss, mean_q, td_errors = self.__learn(replay, mask_next, self.now(self.lr))
        if self.optimizers["Q"].steps[0] % self.target_every == 0:
            self.__move_target(self.tau)
        return Update({"loss": loss, "q": mean_q, "epsilon": self.now(self.epsilon)}, td_errors)

    @compiled(numpy=True)
    def __learn(self, replay: Replay, mask_next: Tensor | None, lr: float) -> Any:
        with torch.no_grad():
            td_target = self.target(replay, mask_next)
        with training_mode(self.q_net):
            q = self.q_values(self.q_net, replay.obs).gather(1, replay.act[:, None])[:, 0]
        loss = self.loss(q, td_target, replay.weight)
        self.optimizers["Q"].minimize(loss, lr)
        return loss, q.mean(), (q - td_target).abs()

    @compiled
    def __move_target(self, tau: float) -> None:
        move_target(self.q_net_target, self.q_net, tau)

    def predict_q(self, obs: Tree, act: Array | None = None) -> Array:
        """Q(s, a) for a batch of raw observations and the env's actions; without those, every action's."""
        with acting(self.q_net):
            q = self.q_values(self.q_net, self.inputs(self.features(obs))).float().numpy(force=True)
        if act is not None and np.shape(act) != (len(q),):
            raise UsageError(f"act needs one action for each of {len(q)} rows, got the shape {np.shape(act)}")
        return q if act is None else np.take_along_axis(q, self.choices.from_env(act), 1)[:, 0]

    def predict_value(self, obs: Tree) -> Array:
        """The highest Q(s, .), among the actions that an observation's `action_mask` allows."""
        q, legal = DQNPolicy.predict_q(self, obs), legal_actions(self.choices, obs, None)
        return (q if legal is None else np.where(legal, q, -np.inf)).max(1)
