"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import CommonSettings, DeterministicPolicy, Replay, Update, compiled, setting
from tianshou_like.nets import training_mode


class DDPGPolicy(DeterministicPolicy):
    """One critic learns the value of a deterministic actor, which climbs that critic's gradient."""

    critic: nn.Module = CommonSettings.critic
    lr = setting(1e-3)

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.add_critics({"critic": self.given_networks["critic"]})

    def actor_loss(self, obs: Tree) -> Tensor:
        """Minus the critic's mean value of the actor's actions."""
        return -self.critic(obs, self.greedy(obs)).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critic, and one for the actor."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        return Update(*self.learn(replay, *learning.learning_rates(self), self.tau))

    @compiled(numpy=True)
    def learn(self, replay: Replay, lr: float, critic_lr: float, tau: float) -> Any:
        """The metrics and TD errors of one update."""
        critics = self.critics

        # The critic moves towards the Bellman target of the target networks (algorithm 1).
        with torch.no_grad():
            next_value = self.target_value(replay.obs_next, torch.zeros_like(replay.act))
            td_target = replay.rew + replay.discount * next_value
        with training_mode(*critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)

        # The actor follows the deterministic policy gradient (equation 6).
        with training_mode(self.actor), critics.judging(self.actor):
            actor_loss = self.actor_loss(replay.obs)
        self.optimizers["actor"].minimize(actor_loss, lr)

        learning.move_target(self.actor_target, self.actor, tau)
        critics.move_targets(tau)
        metrics = {"critic_loss": critic_loss, "q": q.mean() * self.reward_unit, "actor_loss": actor_loss}
        return metrics, (q - td_target).abs().mean(0)
