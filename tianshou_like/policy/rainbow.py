"""Rainbow (Hessel et al. 2018): C51 (Bellemare et al. 2017) and five parts that can each be switched off."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import QLearningPolicy, Replay, RewardScale, Update, compiled, setting
from tianshou_like.nets import make_noisy, noise_size, perturbed, training_mode

_SIGMA = 0.5
_NO_BOUND = "with gamma=1 no bound on the returns follows from the rewards; give v_min and v_max"
_SUPPORT: dict[str, Any] = {"fixed": True, "must_match": True}


class ReturnBound(RewardScale):
    """The largest |r| / (1 - discount) of any sampled row. No target of a return within it lies beyond it."""

    @property
    def unit(self) -> float:
        return self.total or 1.0

    def observe(self, rew: Array, discount: Array) -> None:
        if discount.max() >= 1:
            raise UsageError(_NO_BOUND)
        if self.total < (bound := float((np.abs(rew) / (1 - discount)).max())) < math.inf:
            self.total = bound


class RainbowPolicy(QLearningPolicy):
    """Learns the distribution of each Discrete action's return on atoms, and explores by weight noise.

    With `double`, `dueling`, `noisy` and the buffer's `prioritized` off, and `n_step=1`, it is C51.
    """

    q_net: nn.Module = setting(
        None,
        "A module from observations to `n_atoms` logits for each action in turn, and with `dueling` then "
        "the state's; None for an MLP.",
    )
    n_atoms: int = setting(51, "The evenly spaced returns that have a probability.", at_least=2, **_SUPPORT)
    v_min: float | None = setting(
        None, "The lowest atom. Discounted returns below it count as it. None for minus `v_max`.", **_SUPPORT
    )
    v_max: float | None = setting(
        None,
        "The highest atom, likewise. With both at None, the atoms span every return that the rewards so far "
        "allow.",
        **_SUPPORT,
    )
    dueling: bool = setting(True, "Learn the logits as V + A - mean(A).", fixed=True)
    noisy: bool = setting(True, "Explore by learned noise in every linear layer of `q_net`.", fixed=True)
    noisy_sigma: float = setting(
        _SIGMA, "The noise's first size, times the root of a layer's inputs.", above=0, fixed=True
    )
    double = setting(True)
    epsilon = setting(
        None,
        "The chance of a random action; None for 0 with `noisy`, and otherwise 1 to 0.05 over 10,000 steps.",
        search=None,
    )
    n_step = setting(3)
    optimizer_eps = setting(1.5e-4)
    max_grad_norm = setting(10.0)
    normalize_rewards = setting(False, withdrawn=True)

    edits_itself = False
    defaults = dataclasses.replace(QLearningPolicy.defaults, prioritized=True, priority_alpha=0.5)

    support: Tensor
    """The atoms, in `reward_unit`."""

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.v_min is None and self.v_max is None:
            if self.gamma == 1:
                raise UsageError(_NO_BOUND)
            self.reward_scale = ReturnBound()
        given = next((end for end in (self.v_min, self.v_max) if end is not None), 1.0)
        low = -abs(given) if self.v_min is None else self.v_min
        high = abs(given) if self.v_max is None else self.v_max
        if low >= high:
            raise UsageError(f"v_min must be below v_max, got {self.v_min} and {self.v_max}; give both")
        self._ends = low, high
        if not self.noisy and self.noisy_sigma != _SIGMA:
            raise UsageError("noisy_sigma needs noisy=True")
        if self.epsilon is None:
            self.epsilon = 0.0 if self.noisy else Schedule(1.0, 0.05, 10_000)
        net = self.network(
            "q_net", self.given_networks["q_net"], (self.n_action + self.dueling) * self.n_atoms
        )
        self.add_q_net(make_noisy(net, sigma=self.noisy_sigma) if self.noisy else net)
        self.noise_size = noise_size(self.q_net) if self.noisy else 0
        if self.noisy and not self.noise_size:
            raise UsageError("noisy needs a trainable nn.Linear in q_net; add one, or set noisy=False")
        atoms = torch.linspace(low, high, self.n_atoms)
        self.register_buffer("support", atoms, persistent=False)

    def logits(self, net: nn.Module, obs: Tree) -> Tensor:
        """The logits of the atoms according to `net`, of shape (rows, actions, atoms)."""
        out = net(obs).reshape(-1, self.n_action + self.dueling, self.n_atoms)
        if not self.dueling:
            return out
        advantage, value = out.split([self.n_action, 1], 1)
        return advantage + (value - advantage.mean(1, keepdim=True))

    def q_values(self, net: nn.Module, obs: Tree) -> Tensor:
        """Q(s, .) according to `net`: the mean of each action's distribution."""
        return (self.logits(net, obs).softmax(2) * self.support).sum(2)

    def target(self, replay: Replay, mask_next: Tensor | None) -> Tensor:
        """The atoms' probabilities for r + discount * Z_target(s', a'), with the best a' in `mask_next`."""
        next_probs = self.logits(self.q_net_target, replay.obs_next).softmax(2)
        if self.double:
            chooser = self.q_values(self.q_net, replay.obs_next)
        else:
            chooser = (next_probs * self.support).sum(2)
        returns = replay.rew[:, None] + replay.discount[:, None] * self.support
        probs = learning.at_actions(next_probs, learning.best_legal(chooser, mask_next))
        return learning.project_onto_support(returns, probs, *self._ends)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch`. Each row's priority is its cross-entropy, before its weight."""
        replay = learning.to_replay(self, batch, self.choices.from_env(batch.act).reshape(-1))
        mask_next = self.choices.check_mask(vars(batch).get("mask_next"), len(replay.rew))
        noise = learning.gaussian_noise(self.rng, (3, self.noise_size)) if self.noisy else None
        metrics, priorities = self.learn(replay, mask_next, noise, self.now(self.lr))
        self.move_target_if_due()
        return Update(metrics | {"epsilon": self.now(self.epsilon)}, priorities)

    @compiled(numpy=True)
    def learn(self, replay: Replay, mask_next: Tensor | None, noise: Tensor | None, lr: float) -> Any:
        """The metrics and priorities of one gradient step."""
        # The choice of a', its score and the estimate each have a draw of the weights of their own.
        for_choice, for_target, for_estimate = (None, None, None) if noise is None else noise.unbind()
        with torch.no_grad(), perturbed(self.q_net, for_choice), perturbed(self.q_net_target, for_target):
            target_probs = self.target(replay, mask_next)
        with training_mode(self.q_net), perturbed(self.q_net, for_estimate):
            log_probs = learning.at_actions(self.logits(self.q_net, replay.obs), replay.act).log_softmax(1)
        cross_entropy = -(target_probs * log_probs).sum(1)
        loss = (replay.weight * cross_entropy).mean()
        self.optimizers["Q"].minimize(loss, lr)

        q = (log_probs.exp().mean(0) * self.support).sum() * self.reward_unit
        edge_mass = (target_probs[:, 0] + target_probs[:, -1]).mean()
        return {"loss": loss, "q": q, "edge_mass": edge_mass}, cross_entropy

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`."""
        if hasattr(self, "reward_scale") and "reward_scale._extra_state" not in state["weights"]:
            raise UsageError(
                "the saved policy has fixed atoms; give this one the v_min and v_max in "
                "load_policy(path).settings"
            )
        super().set_state(state)
