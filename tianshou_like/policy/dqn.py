"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016), dueling (Wang et al. 2016)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import QLearningPolicy, Replay, Update, compiled, setting
from tianshou_like.nets import training_mode


class DQNPolicy(QLearningPolicy):
    """Learns Q(s, a) for a Discrete action space and acts epsilon-greedily."""

    q_net: nn.Module = setting(
        None, "A module from observations to one value an action, and with `dueling` then the state's value."
    )
    dueling: bool = setting(False, "Learn Q as V + A - mean(A).", fixed=True)
    huber_delta: float | None = setting(
        None, "Beyond this TD error the loss is linear, and Q no longer a mean; None for never.", above=0
    )

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.add_q_net(self.network("q_net", self.given_networks["q_net"], self.n_action + self.dueling))

    def q_values(self, net: nn.Module, obs: Tree) -> Tensor:
        """Q(s, .) according to `net`, a row for each row of `obs`."""
        out = net(obs).reshape(-1, self.n_action + self.dueling)
        return out[:, -1:] + out[:, :-1] - out[:, :-1].mean(1, keepdim=True) if self.dueling else out

    def target(self, replay: Replay, mask_next: Tensor | None) -> Tensor:
        """y = r + discount * Q_target(s', a') for each row of `replay`, with the best a' in `mask_next`."""
        next_q = self.q_values(self.q_net_target, replay.obs_next)
        chooser = self.q_values(self.q_net, replay.obs_next) if self.double else next_q
        return replay.rew + replay.discount * next_q.gather(1, learning.best_legal(chooser, mask_next))[:, 0]

    def loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """mean(`weight` (`q` - `target`)^2) / 2; with `huber_delta`, the Huber loss."""
        if self.huber_delta is None or not self.normalize_rewards:
            return learning.huber_td_loss(q, target, weight, self.huber_delta)
        unit = self.reward_unit  # `huber_delta` is in the env's units
        return learning.huber_td_loss(q * unit, target * unit, weight, self.huber_delta) / (unit * unit)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch`, a sample of the buffer."""
        replay = learning.to_replay(self, batch, self.choices.from_env(batch.act).reshape(-1))
        mask_next = self.choices.check_mask(vars(batch).get("mask_next"), len(replay.rew))
        loss, mean_q, td_errors = self.learn(replay, mask_next, self.now(self.lr))
        self.move_target_if_due()
        return Update({"loss": loss, "q": mean_q, "epsilon": self.now(self.epsilon)}, td_errors)

    @compiled(numpy=True)
    def learn(self, replay: Replay, mask_next: Tensor | None, lr: float) -> Any:
        """The loss, the mean Q and the TD errors of one gradient step."""
        with torch.no_grad():
            td_target = self.target(replay, mask_next)
        with training_mode(self.q_net):
            q = self.q_values(self.q_net, replay.obs).gather(1, replay.act[:, None])[:, 0]
        loss = self.loss(q, td_target, replay.weight)
        self.optimizers["Q"].minimize(loss, lr)
        return loss, q.mean() * self.reward_unit, (q - td_target).abs()
