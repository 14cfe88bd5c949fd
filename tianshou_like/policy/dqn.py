"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016), dueling (Wang et al. 2016)."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.acting import Action
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    QLearningPolicy,
    Replay,
    Update,
    best_legal,
    compiled,
    epsilon_greedy,
    huber_td_loss,
    move_target,
    network_inputs,
    setting,
    to_replay,
)
from tianshou_like.nets import acting, frozen_copy, training_mode


class DQNPolicy(QLearningPolicy):
    """Learns Q(s, a) for a Discrete action space and acts epsilon-greedily.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    q_net: nn.Module = setting(
        None, "A module from observations to one value an action, and with `dueling` then the state's value."
    )
    dueling: bool = setting(False, "Learn Q as V + A - mean(A).", fixed=True)
    huber_delta: float | None = setting(
        1.0, "Beyond this TD error the loss is linear; None for never.", above=0
    )

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self._n_action = int(self.choices.counts[0])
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
        if self.optimizers["Q"].steps % self.target_every == 0:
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
