"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and dueling (Wang et al. 2016)."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional

from tianshou_like.core.acting import Action
from tianshou_like.core.errors import UsageError, check_count, check_flag, check_number
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.kernels.acting import NO_MASK, epsilon_greedy
from tianshou_like.kernels.dqn import dqn_act, dqn_update
from tianshou_like.learning.base import Update
from tianshou_like.learning.codecs import Choices
from tianshou_like.learning.off_policy import OffPolicy, Replay
from tianshou_like.learning.settings import TrainingDefaults
from tianshou_like.nets.modules import acting, frozen_copy, learning
from tianshou_like.nets.optim import check_step, to_array

_EPSILON = Schedule(1.0, 0.05, 10_000)
_NO_NOISE = np.zeros(0)


class DQNPolicy(OffPolicy):
    """Learns Q(s, a) for a Discrete action space and acts epsilon-greedily.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
        q_net: A module from observations to one value an action. With `dueling`, one advantage an action
            and then the state's value. None for an MLP.
        double: Let the online network choose the next action that the target network scores.
        dueling: Learn Q as V + A - mean(A).
        epsilon: The chance of a random action while exploring: a number or a Schedule.
        huber_delta: The TD error beyond which the loss grows linearly; None for half its square throughout.
        tau: How far the target network moves each time: 1 for a hard copy, less for a soft target.
        target_every: The updates between those moves; None for 250 if hard, and 1 if soft.
        lr: The learning rate: a number or a Schedule.
        **settings: `n_step`, and those of `Policy`.
    """

    defaults = TrainingDefaults(step_per_collect=4, update_per_step=0.25, batch_size=64, start_steps=1000)
    _fused_replaces = frozenset({"q_values", "target", "loss"})

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        q_net: nn.Module | None = None,
        double: bool = False,
        dueling: bool = False,
        epsilon: float | Schedule = _EPSILON,
        huber_delta: float | None = 1.0,
        tau: float = 1.0,
        target_every: int | None = None,
        lr: float | Schedule = 1e-3,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, tau=tau, lr=lr, **settings)
        if not isinstance(action_space, Discrete):
            raise UsageError(
                f"DQN needs a Discrete action space, not {action_space}; "
                "PPO and A2C also serve Box, MultiDiscrete and MultiBinary, and SAC, TD3 and DDPG a Box"
            )
        self.choices = Choices(action_space)
        self._start, self._n_action = int(action_space.start), int(action_space.n)
        self._acts_in_int64 = action_space.dtype == np.int64
        # Not `self.double`, which is a method of every torch module.
        self._double, self.dueling = check_flag("double", double), check_flag("dueling", dueling)
        self.epsilon = check_schedule("epsilon", epsilon, 0, 1)
        self.huber_delta = (
            None if huber_delta is None else check_number("huber_delta", huber_delta, 0, above=True)
        )
        usual = 250 if self.tau == 1 else 1
        self.target_every = usual if target_every is None else check_count("target_every", target_every)
        self.q_net = self.network("q_net", q_net, self._n_action + dueling)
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
        x, fused = self.features(obs), self._kernels("q_net")
        legal = NO_MASK if mask is None else self.choices.check_mask(mask, len(x))
        epsilon, noise = (0.0, _NO_NOISE) if rng is None else (self.now(self.epsilon), rng.random(len(x)))
        act = np.empty(len(x), np.int64)
        if fused:
            dqn_act(fused.nets["q_net"], x, self.dueling, legal, epsilon, noise, self._start, act)
        else:
            with acting(self.q_net):
                scores = to_array(self.q_values(self.q_net, self.inputs(x)).float())
            epsilon_greedy(scores, legal, epsilon, noise, self._start, act)
        return Action(act if self._acts_in_int64 else act.astype(self.action_space.dtype))

    def q_values(self, net: nn.Module, obs: Tree) -> Tensor:
        """Q(s, .) according to `net`, a row for each row of `obs`."""
        out = net(obs).reshape(-1, self._n_action + self.dueling)
        return out[:, -1:] + out[:, :-1] - out[:, :-1].mean(1, keepdim=True) if self.dueling else out

    def target(self, replay: Replay, mask_next: Tensor | None) -> Tensor:
        """y = r + discount * Q_target(s', a') for each row of `replay`, with the best a' in `mask_next`."""
        ahead = self.q_values(self.q_net_target, replay.obs_next)
        chooser = self.q_values(self.q_net, replay.obs_next) if self._double else ahead
        if mask_next is not None:
            chooser = chooser.masked_fill(~mask_next, -math.inf)
        return replay.rew + replay.discount * ahead.gather(1, chooser.argmax(1, keepdim=True))[:, 0]

    def loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The mean over rows of the importance `weight` times the Huber loss of `q` less `target`."""
        if self.huber_delta is None:
            return (weight * (q - target).square()).mean() / 2
        return (weight * functional.huber_loss(q, target, reduction="none", delta=self.huber_delta)).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch`, a sample of the buffer."""
        replay = self._replay(batch, self.choices.from_env(batch.act).reshape(-1))
        mask = self.choices.check_mask(vars(batch).get("mask_next"), len(replay.rew))
        fused, optimizer, lr = self._kernels(), self.optimizers["Q"], self.now(self.lr)
        if fused:
            fused.reserve(len(replay.rew))
            nets, delta = fused.nets, self.huber_delta or math.inf
            options = (self._double, self.dueling, delta, lr)
            loss, norm, mean_q, errors = dqn_update(
                nets["q_net"], nets["q_net_target"], fused.opts["Q"], replay, mask, *options
            )
            check_step("Q", loss, norm)
        else:
            replay = self._tensors(replay)
            with torch.no_grad():
                target = self.target(replay, self.tensor(mask) if len(mask) else None)
            with learning(self.q_net):
                q = self.q_values(self.q_net, replay.obs).gather(1, replay.act[:, None])[:, 0]
            objective = self.loss(q, target, replay.weight)
            optimizer.minimize(objective, lr)
            loss, mean_q, errors = objective.item(), q.mean().item(), np.abs(to_array(q - target))
        if optimizer.steps[0] % self.target_every == 0:
            self._move_targets(fused, "q_net")
        return Update({"loss": loss, "q": mean_q, "epsilon": self.now(self.epsilon)}, errors)
