"""What DDPG, TD3 and SAC share: critics Q(s, a) over actions in [-1, 1], and how they are fitted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.kernels.continuous import fit_critics
from tianshou_like.kernels.mlp import Net
from tianshou_like.learning.codecs import BoxActions
from tianshou_like.learning.fused import Fused
from tianshou_like.learning.off_policy import OffPolicy, Replay
from tianshou_like.learning.settings import TrainingDefaults
from tianshou_like.nets.modules import frozen_copy, learning
from tianshou_like.nets.optim import check_step, to_array


class ContinuousPolicy(OffPolicy):
    """The base of off-policy actor-critic algorithms on a bounded Box.

    Args:
        hidden_sizes: The width of each hidden layer of the default networks.
        critic_lr: The critics' learning rate; None for `lr`.
        **settings: Those of `OffPolicy`.
    """

    defaults = TrainingDefaults(update_per_step=1.0, batch_size=256, start_steps=1000)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        critic_lr: float | Schedule | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, hidden_sizes=hidden_sizes, **settings)
        if not (isinstance(action_space, Box) and action_space.is_bounded()):
            others = "bound it, or use PPO or A2C" if isinstance(action_space, Box) else "use PPO, A2C or DQN"
            name = type(self).__name__.removesuffix("Policy")
            raise UsageError(f"{name} needs a bounded Box action space, not {action_space}; {others}")
        self.actions = BoxActions(action_space)
        self.critic_lr = None if critic_lr is None else check_schedule("critic_lr", critic_lr)

    def _add_critics(self, **custom: nn.Module | None) -> None:
        given = {id(module) for module in custom.values() if module is not None}
        if given and len(given) < len(custom):
            raise UsageError(f"give {' and '.join(custom)} as separately built modules, or neither")
        self._critics = tuple(custom)
        for name, module in custom.items():
            setattr(self, name, self.network(name, module, 1, extra_inputs=self.actions.size))
            setattr(self, name + "_target", frozen_copy(getattr(self, name)))
        self.add_optimizer("critic", *custom)

    def q_values(self, obs: Tree, act: Tensor, *, target: bool = False) -> Tensor:
        """Q(s, a) of each critic, or of each target critic, of shape (critics, rows)."""
        suffix = "_target" if target else ""
        return torch.stack([getattr(self, name + suffix)(obs, act).reshape(-1) for name in self._critics])

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The sum over critics of the weighted mean squared TD error."""
        return (weight * (q - target).square()).mean(1).sum()

    def _fit_critics(self, fused: Fused | None, replay: Replay, ahead: Any) -> tuple[dict[str, float], Array]:
        """One step towards rew + discount * ahead. Returns metrics and the absolute TD errors."""
        lr = self.now(self.lr if self.critic_lr is None else self.critic_lr)
        if fused:
            loss, norm, q, errors = fit_critics(self._nets(fused), fused.opts["critic"], replay, ahead, lr)
            check_step("critic", loss, norm)
            return {"critic_loss": loss, "q": q}, errors
        target = replay.rew + replay.discount * ahead
        with learning(*(getattr(self, name) for name in self._critics)):
            values = self.q_values(replay.obs, replay.act)
        objective = self.critic_loss(values, target, replay.weight)
        self.optimizers["critic"].minimize(objective, lr)
        metrics = {"critic_loss": objective.item(), "q": values.mean().item()}
        return metrics, np.abs(to_array(values - target)).mean(0)

    def _nets(self, fused: Fused, suffix: str = "") -> tuple[Net, ...]:
        return tuple(fused.nets[name + suffix] for name in self._critics)

    def _noise(self, rows: int) -> Array:
        return self.rng.standard_normal((rows, self.actions.size), np.float32)
