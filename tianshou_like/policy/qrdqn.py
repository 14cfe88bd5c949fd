"""Quantile regression DQN (Dabney et al. 2018)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import QLearningPolicy, Replay, Update, compiled, setting
from tianshou_like.nets import training_mode


class QRDQNPolicy(QLearningPolicy):
    """Learns quantiles of the return of each Discrete action, and acts epsilon-greedily on their mean."""

    q_net: nn.Module = setting(
        None, "A module from observations to `n_quantiles` numbers for each action in turn; None for an MLP."
    )
    n_quantiles: int = setting(
        32,
        "The quantiles of each action's return. An update's loss has the square of this in terms a row.",
        at_least=1,
        fixed=True,
        search=[10, 25, 50],
    )
    optimizer_eps = setting(0.01 / 32)

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.add_q_net(self.network("q_net", self.given_networks["q_net"], self.n_action * self.n_quantiles))

    def quantiles(self, net: nn.Module, obs: Tree) -> Tensor:
        """theta(s, .) according to `net`, of shape (rows, actions, quantiles). They are never sorted."""
        return net(obs).reshape(-1, self.n_action, self.n_quantiles)

    def q_values(self, net: nn.Module, obs: Tree) -> Tensor:
        """Q(s, .) according to `net`: the mean of each action's quantiles."""
        return self.quantiles(net, obs).mean(2)

    def target(self, replay: Replay, mask_next: Tensor | None) -> Tensor:
        """y_j = r + discount * theta_target_j(s', a'), with the best a' in `mask_next`; a row of j a step."""
        next_quantiles = self.quantiles(self.q_net_target, replay.obs_next)
        chooser = self.q_values(self.q_net, replay.obs_next) if self.double else next_quantiles.mean(2)
        next_return = learning.at_actions(next_quantiles, learning.best_legal(chooser, mask_next))
        return replay.rew[:, None] + replay.discount[:, None] * next_return

    def loss(self, quantiles: Tensor, td_target: Tensor, weight: Tensor) -> Tensor:
        """The quantile Huber loss, summed over the `quantiles` and averaged over the targets and rows."""
        delta = 0.1 if self.normalize_rewards else 1.0  # well below a typical reward, or it would bias Q
        return self.n_quantiles * learning.quantile_huber_loss(quantiles, td_target, weight, delta)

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
            quantiles = learning.at_actions(self.quantiles(self.q_net, replay.obs), replay.act)
        loss = self.loss(quantiles, td_target, replay.weight)
        self.optimizers["Q"].minimize(loss, lr)
        q = quantiles.mean(1)
        return loss, q.mean() * self.reward_unit, (q - td_target.mean(1)).abs()
