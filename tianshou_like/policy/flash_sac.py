"""FlashSAC (arXiv 2604.04539): SAC with residual networks of bounded weights, and categorical critics."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array, Tree, tree_map
from tianshou_like.data import Batch, CachedReplayBuffer
from tianshou_like.learning import CommonSettings, Replay, SoftPolicy, Update, compiled, setting
from tianshou_like.nets import acting, join_rows, training_mode
from tianshou_like.nets.normalize import ReturnMoments

LOG_STD_MIN, LOG_STD_MAX = -10.0, 2.0


class ResidualNet(nn.Module):
    """Batch norm, residual blocks, RMS norm and a linear head, which is the only linear layer with a bias.

    Args:
        policy: The policy that seeds and counts the layers.
        name: The network's name.
        sizes: The number of inputs, the width of each block, and the number of outputs.
    """

    def __init__(self, policy: SoftPolicy, name: str, sizes: Sequence[int]) -> None:
        super().__init__()

        def mlp(part: str, n_in: int, *hidden: int, n_out: int) -> nn.Sequential:
            options = {"hidden_sizes": hidden, "orthogonal_gain": 1.0}
            return learning.build_mlp(policy, f"{name} {part}", n_in, n_out, **options).layers

        self.stems, self.blocks = nn.ModuleList(), nn.ModuleList()
        for i, (before, width) in enumerate(pairwise(sizes[:-1])):
            needs_stem = i == 0 or before != width
            self.stems.append(mlp(f"stem {i}", before, n_out=width) if needs_stem else nn.Identity())
            block = mlp(f"block {i}", width, 4 * width, n_out=width)
            self.blocks.append(block.extend([nn.BatchNorm1d(width), copy.deepcopy(block[2])]))
        head = mlp("head", sizes[-2], n_out=sizes[-1])[0]
        self.input_norm, self.output_norm = nn.BatchNorm1d(sizes[0]), nn.RMSNorm(sizes[-2], eps=1e-6)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.register_parameter("bias", None)
            elif isinstance(layer, nn.BatchNorm1d):
                layer.momentum = 0.01
        self.head = head
        self.project()

    def forward(self, *inputs: Tree) -> Tensor:
        """The outputs for all tensors in `inputs`, flattened and joined."""
        x = self.input_norm(join_rows(inputs))
        for stem, block in zip(self.stems, self.blocks):
            x = stem(x)
            x = x + block(x)
        return self.head(self.output_norm(x))

    def project(self) -> None:
        """Give each row of weights the norm 1, and each normalisation's parameters the root of its width."""
        with torch.no_grad():
            for layer in self.modules():
                if isinstance(layer, nn.Linear):
                    layer.weight.mul_((layer.weight.square().sum(1, keepdim=True) + 1e-16).rsqrt())
                elif isinstance(layer, nn.BatchNorm1d | nn.RMSNorm):
                    parameters = tuple(layer.parameters())
                    factor = (torch.stack(parameters).square().sum(0).mean() + 1e-16).rsqrt()
                    for parameter in parameters:
                        parameter.mul_(factor)


class ResidualActor(ResidualNet):
    """Its outputs are the means, and then the log standard deviations, which a tanh holds in [-10, 2]."""

    def forward(self, *inputs: Tree) -> Tensor:
        """Both halves, side by side."""
        mean, raw = super().forward(*inputs).chunk(2, 1)
        return torch.cat([mean, LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (1 + raw.tanh())], 1)


class ReturnScale(learning.RewardScale):
    """The unit in which the running discounted returns have a std of at most 1, and stay within `v_max`."""

    def __init__(self, v_max: float) -> None:
        super().__init__()
        self.v_max = v_max
        self.returns = ReturnMoments()

    @property
    def unit(self) -> float:
        """What rewards are divided by. `total` is the size of the largest return."""
        std = self.returns.std.item() if self.count else 0.0
        return max(std, self.total / self.v_max) if self.total else 1.0

    def follow(self, steps: Batch, gamma: float) -> None:
        """Take in a result of the buffer's `newest_rewards`."""
        largest = np.abs(self.returns.observe(steps.rew, steps.ended, steps.env_id, gamma)).max()
        self.total = max(self.total if self.count else 0.0, float(largest))
        self.count += len(steps)

    def observe(self, rew: Array, discount: Array) -> None:
        """In a loop that calls no hooks, the largest return is estimated from the sampled rewards."""
        if not self.count and self.total < (bound := (abs(rew) / (1 - discount).clip(1e-3)).max()) < math.inf:
            self.total = float(bound)


class FlashSACPolicy(SoftPolicy, learning.ReplayHooks):
    """SAC with large normalised networks that learn the return's distribution, and noise that is held."""

    actor = setting(None, "A module from observations to means and log stds; None for a residual network.")
    critic1: nn.Module = setting(
        None, "A module from observations and actions in [-1, 1] to `n_atoms` logits; None likewise."
    )
    critic2: nn.Module = CommonSettings.twin
    hidden_sizes = setting((128, 128), "The width of each residual block of the actor.", search=None)
    critic_hidden_sizes = setting((256, 256), "Those of the critics; None for `hidden_sizes`.")
    n_atoms: int = setting(101, "The evenly spaced returns that have a probability.", at_least=2, fixed=True)
    v_max: float = setting(
        5.0,
        "The highest atom, and minus the lowest, in the critics' unit.",
        above=0,
        fixed=True,
        must_match=True,
    )
    actor_every: int = setting(2, "The critic updates for each of the actor and the temperature.", at_least=1)
    target_std: float = setting(0.15, "The entropy aims at that of a Gaussian with this std.", above=0)
    max_noise_steps: int = setting(
        16, "The most steps for which exploring holds its noise.", at_least=1, at_most=1000
    )
    normalize_rewards = setting(True, "Let the critics learn in a unit that fits the returns to the atoms.")
    normalize_obs = setting(False)
    initial_alpha = setting(0.01)
    tau = setting(0.01)
    norm = setting("batch", "Always batch norm.", choices=("batch",))
    target_entropy = setting(0.0, withdrawn=True)

    defaults = learning.TrainingDefaults(update_per_step=1.0, batch_size=512, start_steps=1000)
    edits_itself = False

    support: Tensor
    """The atoms, in `reward_unit`."""

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        given = self.given_networks
        self.actor = self.network(
            "actor", given["actor"], 2 * self.actions.size, trains_encoder=False, default=self._new_net
        )
        self.add_optimizer("actor", "actor")
        self.add_critics(learning.critic_ensemble(2, given), out_size=self.n_atoms, default=self._new_net)
        for net in _residual_nets(*self.critics.networks(target=True)):
            for layer in net.modules():
                if isinstance(layer, nn.BatchNorm1d):  # without running statistics it uses each batch's own
                    layer.track_running_stats = False
                    layer.running_mean = layer.running_var = layer.num_batches_tracked = None
        learning.add_temperature(self, self.initial_alpha)
        self.register_buffer(
            "support", torch.linspace(-self.v_max, self.v_max, self.n_atoms), persistent=False
        )
        self.state_columns = {"noise": Column((self.actions.size,)), "noise_steps": Column()}
        if self.normalize_rewards:
            del self.reward_scale
            self.reward_scale: ReturnScale = ReturnScale(self.v_max)

    def _new_net(self, name: str, in_size: int, out_size: int, **options: Any) -> ResidualNet:
        sizes = [in_size, *options.get("hidden_sizes", self.hidden_sizes), out_size]
        return (ResidualActor if name == "actor" else ResidualNet)(self, name, sizes)

    greedy = SoftPolicy.greedy  # what `act` below does without `rng`

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The squashed mean; with `rng`, a sample whose noise lasts k steps, with P(k) ~ 1 / k^2."""
        if rng is None:
            return Action(super().act(obs, mask=mask).act, state)
        features = self.features(obs)
        self.actions.check_mask(mask, len(features))
        noise = self.draw_noise(rng, len(features))
        chances = np.cumsum(np.arange(1.0, self.max_noise_steps + 1) ** -2)
        steps = (1 + chances.searchsorted(chances[-1] * rng.random(len(noise)))).astype(np.float32)
        held = (state["noise"], state["noise_steps"]) if state else (noise, steps)
        act, noise, steps = self._explore_held(learning.network_inputs(self, features), *held, noise, steps)
        return Action(self.actions.cast(act), {"noise": noise, "noise_steps": steps})

    @compiled(numpy=True, per_row=True, keep_on_device=True)
    def _explore_held(self, obs: Tree, noise: Tensor, left: Tensor, fresh: Tensor, steps: Tensor) -> Any:
        noise = torch.where(left[:, None] > 0, noise, fresh)
        with acting(self):
            return (
                self.actions.decode(self.explore(obs, noise)),
                noise,
                torch.where(left > 0, left, steps) - 1,
            )

    def q_values(self, obs: Tree, act: Tensor, *, target: bool = False) -> Tensor:
        """The mean of each critic's distribution, of shape (critics, rows)."""
        return (self.critics(obs, act, target=target).softmax(2) * self.support).sum(2)

    def alpha_loss(self, entropy: Tensor) -> Tensor:
        """alpha (entropy - target), where the target is the entropy of a Gaussian with `target_std`."""
        target = self.actions.size / 2 * math.log(2 * math.pi * math.e * self.target_std**2)
        return self.log_alpha.exp().sum() * (entropy.detach() - target)

    def target(self, replay: Replay, next_logits: Tensor, next_log_prob: Tensor) -> Tensor:
        """The atoms' probabilities for r + discount (Z - alpha log pi), with the Z of the lower mean."""
        first, second = next_logits.softmax(2).unbind()
        probs = torch.where(((first - second) * self.support).sum(1, keepdim=True) <= 0, first, second)
        soft_values = self.support - self.temperature * next_log_prob[:, None]
        returns = replay.rew[:, None] + replay.discount[:, None] * soft_values
        return learning.project_onto_support(returns, probs, -self.v_max, self.v_max)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, after one for the rest on every `actor_every`-th."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        noise_next = learning.gaussian_noise(self.rng, replay.act.shape)
        is_actors_turn = self.optimizers["critic"].steps % self.actor_every == 0
        noise = learning.gaussian_noise(self.rng, replay.act.shape) if is_actors_turn else None
        return Update(*self.learn(replay, noise_next, noise, *learning.learning_rates(self), self.tau))

    @compiled(numpy=True)
    def learn(
        self,
        replay: Replay,
        noise_next: Tensor,
        noise: Tensor | None,
        lr: float,
        critic_lr: float,
        tau: float,
    ) -> Any:
        """The metrics and priorities of one update. Without `noise` for the actor, only the critics learn."""
        critics, rows, metrics = self.critics, len(replay.rew), {}
        # Steps and their successors share each pass, so that the same batch statistics normalise both.
        both_obs = tree_map(lambda *halves: torch.cat(halves), replay.obs, replay.obs_next)

        # The actor climbs the lower critic, which uses its running statistics, plus its own entropy.
        if noise is not None:
            with training_mode(self.actor):
                act, log_prob = (x[:rows] for x in self.sample_actions(both_obs, torch.cat([noise, noise])))
            with critics.judging(self.actor):
                actor_loss = (self.temperature * log_prob - self.q_values(replay.obs, act).amin(0)).mean()
            self.optimizers["actor"].minimize(actor_loss, lr)
            for net in _residual_nets(self.actor):
                net.project()
            metrics = {"actor_loss": actor_loss} | self.learn_temperature(log_prob, lr)

        # The critics move towards the distribution of the soft Bellman target, by cross-entropy.
        with torch.no_grad():
            next_act, next_log_prob = self.sample_actions(replay.obs_next, noise_next)
            both_act = torch.cat([replay.act, next_act])
            target = self.target(replay, critics(both_obs, both_act, target=True)[:, rows:], next_log_prob)
        with training_mode(*critics.networks()):
            log_probs = critics(both_obs, both_act)[:, :rows].log_softmax(2)
        cross_entropy = -(target * log_probs).sum(2).mean(0)
        critic_loss = (replay.weight * cross_entropy).mean()
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        for net in _residual_nets(*critics.networks()):
            net.project()
        critics.move_targets(tau)

        return metrics | {
            "critic_loss": critic_loss,
            "q": (log_probs.exp() * self.support).sum(2).mean() * self.reward_unit,
            "alpha": self.temperature * self.reward_unit,
            "edge_mass": (target[:, 0] + target[:, -1]).mean(),
        }, cross_entropy

    def on_steps(self, buffer: CachedReplayBuffer, n_step: int) -> None:
        """The rewards' unit follows the new steps, and at first all that the buffer holds."""
        if self.normalize_rewards and (count := n_step if self.reward_scale.count else len(buffer)):
            steps = buffer.newest_rewards(count)
            if self.reward_clip is not None:
                steps.rew = steps.rew.clip(-self.reward_clip, self.reward_clip)
            self.reward_scale.follow(steps, self.gamma)

    def get_state(self) -> State:
        """Also the discounted return of each running episode."""
        sums = self.reward_scale.returns.sums.copy() if self.normalize_rewards else np.zeros(0)
        return super().get_state() | {"return_sums": sums}

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`."""
        super().set_state(state)
        if self.normalize_rewards:
            self.reward_scale.returns.sums = np.array(state["return_sums"], np.float64)


def _residual_nets(*networks: nn.Module) -> list[ResidualNet]:
    """Our own networks within these, without any encoder, CNN or module of the user's."""
    return [part for net in networks for part in net.modules() if isinstance(part, ResidualNet)]
