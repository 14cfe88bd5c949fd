"""TD7 (Fujimoto et al. 2023): TD3 with learned embeddings, priorities, clipped values and checkpoints."""

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor
from torch.nn import functional

from tianshou_like import learning
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import Batch, CachedReplayBuffer
from tianshou_like.learning import (
    CommonSettings,
    ContinuousPolicy,
    Judge,
    Replay,
    ReplayHooks,
    TrainingDefaults,
    Update,
    compiled,
    setting,
)
from tianshou_like.nets import ACTIVATIONS, Embeddings, WithEmbeddings, frozen_copy, training_mode


class TD7Policy(ContinuousPolicy, ReplayHooks):
    """TD3 on embeddings that predict the next state. Its greedy action is that of its best checkpoint."""

    activation = setting("elu", "That of the embeddings and the critics, as for `MLP`.")
    actor_activation: str = setting(
        "relu", "That of the actor.", choices=tuple(ACTIVATIONS), fixed=True, must_match=True
    )
    embedding_size: int = setting(256, "The numbers in an embedding.", at_least=1, fixed=True)
    tau = setting(1.0, search=None)
    target_every: int = setting(
        250, "The updates between moves of the targets and embeddings.", at_least=1, search=[50, 250]
    )
    noise_std: float | Schedule = CommonSettings.noise_std.changed(
        meaning="The standard deviation of the exploring noise, where the action range is [-1, 1]."
    )
    target_noise: float = CommonSettings.target_noise
    target_noise_clip: float = CommonSettings.target_noise_clip
    actor_every: int = setting(2, "The critic updates for each update of the actor.", at_least=1)
    bc_weight: float = setting(0.0, "The weight of cloning the stored actions; 0.1 offline.", at_least=0)
    checkpoints: bool = setting(
        True, "Judge the policy by its training episodes, and act greedily as the best one did."
    )
    judge_episodes: int = setting(20, "The episodes that judge a policy late in training.", at_least=1)
    judge_from: int = setting(750_000, "The updates until which one episode judges it.", at_least=0)
    max_held_steps: int = setting(50_000, "The most env steps that updates wait for a verdict.", at_least=1)

    defaults = TrainingDefaults(
        update_per_step=1.0,
        batch_size=256,
        start_steps=1000,
        prioritized=True,
        priority_alpha=0.4,
        priority_beta=0.0,
    )
    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        width, n_action = self.embedding_size, self.actions.size
        self.embeddings = Embeddings(
            self.network("state embedding", None, width, trains_encoder=False),
            learning.build_mlp(self, "state-action embedding", width + n_action, width),
        )
        self.add_optimizer("embeddings", "embeddings")
        self.fixed_embeddings = frozen_copy(self.embeddings)
        self.target_embeddings = frozen_copy(self.embeddings)
        self.actor = WithEmbeddings(
            self.network("actor stem", None, width, hidden_sizes=(), trains_encoder=False),
            learning.build_mlp(self, "actor", 2 * width, n_action, activation=self.actor_activation),
        )
        self.add_optimizer("actor", "actor")
        self.actor_target = frozen_copy(self.actor)
        self.add_critics(2, build=self._new_critic)
        self.checkpoint_actor = frozen_copy(self.actor)
        self.checkpoint_embeddings = frozen_copy(self.embeddings)
        # The extremes of all TD targets so far, and those that were known when the targets last moved.
        self.seen_range: Tensor
        self.value_range: Tensor
        self.register_buffer("seen_range", torch.tensor([math.inf, -math.inf]))
        self.register_buffer("value_range", torch.zeros(2))
        self.judge = Judge()

    def _new_critic(self, name: str) -> WithEmbeddings:
        width = self.embedding_size
        stem = self.network(f"{name} stem", None, width, hidden_sizes=(), extra_inputs=self.actions.size)
        head = learning.build_mlp(self, name, 3 * width, 1, hidden_sizes=learning.critic_sizes(self))
        return WithEmbeddings(stem, head)

    def explore(self, obs: Tree, noise: Tensor) -> Tensor:
        """The present actor's action, and not the checkpoint's, plus noise."""
        return self.actor(obs, self.fixed_embeddings.state(obs)).tanh() + self.now(self.noise_std) * noise

    def greedy(self, obs: Tree) -> Tensor:
        """The checkpoint's action."""
        return self.checkpoint_actor(obs, self.checkpoint_embeddings.state(obs)).tanh()

    def q_values(self, obs: Tree, act: Tensor, *, target: bool = False) -> Tensor:
        """Q(s, a, z_sa, z_s) of each critic or target, each with its own generation of embeddings."""
        embeddings = self.target_embeddings if target else self.fixed_embeddings
        return self.critics(obs, act, embeddings.both(embeddings.state(obs), act), target=target)

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The sum over critics of the mean Huber loss."""
        return len(q) * learning.huber_td_loss(q, target.expand_as(q), weight, 1.0)

    def update(self, batch: Batch) -> Update:
        """One gradient step for the embeddings and the critics. The actor and the targets move when due."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        noise = self.target_noise * learning.gaussian_noise(self.rng, replay.act.shape)
        noise = noise.clip(-self.target_noise_clip, self.target_noise_clip)
        count = self._updates() + 1
        with_actor = bool(count % self.actor_every == 0)
        metrics, priorities = self.learn(replay, noise, *learning.learning_rates(self), with_actor)
        if count % self.target_every == 0:
            self._move_targets()
        self.judge.reopen()
        if not (self.checkpoints and self.judge.has_best):  # as offline, where no episode ends
            self._take_checkpoint()
        return Update(metrics, priorities)

    @compiled(numpy=True)
    def learn(self, replay: Replay, noise: Tensor, lr: float, critic_lr: float, with_actor: bool) -> Any:
        """The metrics and priorities of one update."""
        obs, act, obs_next = replay.obs, replay.act, replay.obs_next
        live, fixed, older = self.embeddings, self.fixed_embeddings, self.target_embeddings

        # The state-action embedding predicts the next state's embedding.
        with torch.no_grad():
            next_z = live.state(obs_next)
        with training_mode(live):
            embedding_loss = functional.mse_loss(live.state_action(live.state(obs), act), next_z)
        self.optimizers["embeddings"].minimize(embedding_loss, lr)

        # The critics move towards TD3's target, with its value clipped to the range of earlier targets.
        with torch.no_grad():
            next_z = older.state(obs_next)
            next_act = (self.actor_target(obs_next, next_z).tanh() + noise).clamp(-1, 1)
            next_value = self.critics(obs_next, next_act, older.both(next_z, next_act), target=True).amin(0)
            td_target = replay.rew + replay.discount * next_value.clamp(*self.value_range.unbind())
            z = fixed.state(obs)
        with training_mode(*self.critics.networks()):
            q = self.critics(obs, act, fixed.both(z, act))
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        lowest, highest = self.seen_range.unbind()
        self.seen_range.copy_(
            torch.stack([lowest.minimum(td_target.min()), highest.maximum(td_target.max())])
        )
        metrics = {
            "embedding_loss": embedding_loss,
            "critic_loss": critic_loss,
            "q": q.mean() * self.reward_unit,
        }

        # The actor climbs the mean of the critics, also through the state-action embedding.
        if with_actor:
            with training_mode(self.actor), self.critics.judging(self.actor):
                own_act = self.actor(obs, z).tanh()
                value = self.critics(obs, own_act, fixed.both(z, own_act))
            cloning = value.abs().mean().detach() * functional.mse_loss(own_act, act)
            metrics["actor_loss"] = self.bc_weight * cloning - value.mean()
            self.optimizers["actor"].minimize(metrics["actor_loss"], lr)

        # Errors below 1 are equally likely to be sampled, as the Huber loss is quadratic there.
        return metrics, (q - td_target).abs().amax(0).clamp(min=1)

    def _updates(self) -> int:
        return self.optimizers["critic"].steps

    def _move_targets(self) -> None:
        learning.move_target(self.actor_target, self.actor, self.tau)
        self.critics.move_targets(self.tau)
        learning.move_target(self.target_embeddings, self.fixed_embeddings, self.tau)
        learning.move_target(self.fixed_embeddings, self.embeddings, self.tau)
        self.value_range.copy_(self.seen_range)

    @compiled
    def _take_checkpoint(self) -> None:
        learning.move_target(self.checkpoint_actor, self.actor, 1.0)
        learning.move_target(self.checkpoint_embeddings, self.fixed_embeddings, 1.0)

    def on_episodes(self, returns: Array, lengths: Array) -> None:
        """Take a checkpoint if the policy's worst episode is the best such so far."""
        n_episode = self.judge_episodes if self._updates() > self.judge_from else 1
        if self.checkpoints and self.judge.passes(returns, n_episode):
            self._take_checkpoint()

    def holds_updates(self, held_steps: int) -> bool:
        """The policy stays as it is while it is judged."""
        return self.checkpoints and not self.judge.has_verdict and held_steps < self.max_held_steps

    def on_update(self, buffer: CachedReplayBuffer) -> None:
        """Whenever the targets have moved, new steps get the highest priority that the buffer still holds."""
        if buffer.prioritized and self._updates() % self.target_every == 0:
            buffer.reset_top_priority()

    def get_state(self) -> State:
        """Also where the judging stands."""
        return super().get_state() | {"judge": self.judge.get_state()}

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`."""
        super().set_state(state)
        self.judge.set_state(state["judge"])
