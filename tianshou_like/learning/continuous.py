"""What off-policy actor-critic algorithms on a Box share: scaled actions, and critics Q(s, a)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.learning.actions import MAX_WIDTH, BoxActions
from tianshou_like.learning.base import Policy
from tianshou_like.learning.common import CommonSettings
from tianshou_like.learning.losses import squared_td_loss
from tianshou_like.learning.parts import Critics
from tianshou_like.learning.settings import TrainingDefaults, setting
from tianshou_like.nets.modules import acting
from tianshou_like.nets.optim import to_array


class ContinuousPolicy(Policy):
    """The base of off-policy actor-critic algorithms on a bounded Box. A subclass calls `add_critics`.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    hidden_sizes: Sequence[int] = CommonSettings.hidden_sizes.changed(default=(256, 256))
    critic_lr: float | Schedule | None = setting(
        None, "The critics' learning rate; None for `lr`.", at_least=0
    )
    n_step: int = CommonSettings.n_step
    tau: float = CommonSettings.tau.changed(search={"low": 2e-3, "high": 0.05, "log": True})

    defaults = TrainingDefaults(update_per_step=1.0, batch_size=256, start_steps=1000)
    trainer_search: ClassVar[Mapping[str, Any]] = {"batch_size": [64, 128, 256]}

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if not (isinstance(action_space, Box) and BoxActions(action_space).is_bounded):
            advice = "use DQN, PPO or A2C" if isinstance(action_space, Discrete) else "use PPO or A2C"
            if isinstance(action_space, Box):
                advice = f"give it bounds less than {MAX_WIDTH:g} apart, or {advice}"
            name = type(self).__name__.removesuffix("Policy")
            raise UsageError(f"{name} needs a bounded Box action space, not {action_space}; {advice}")
        self.actions = BoxActions(action_space)

    def add_critics(self, critics: int | dict[str, Any], **options: Any) -> Critics:
        """Build the critics that `q_values` asks. The arguments are those of `Critics`."""
        self.__critics = Critics(self, critics, self.actions.size, **options)
        return self.__critics

    def q_values(self, obs: Tree, act: Tensor, *, target: bool = False) -> Tensor:
        """Q(s, a) of each critic, or of each target critic, of shape (critics, rows)."""
        return self.__critics(obs, act, target=target)

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The sum over critics of the weighted mean squared TD error."""
        return squared_td_loss(q, target, weight)

    def predict_q(self, obs: Tree, act: Array | None = None) -> Array:
        """The lowest critic's Q(s, a) for raw observations and the env's actions. Quantiles are averaged."""
        if act is None:
            raise UsageError("predict_q needs act, as a Box has no list of actions")
        features = self.features(obs)
        if np.size(act) != len(features) * self.actions.size or len(act) != len(features):
            raise UsageError(
                f"act needs one action for each of {len(features)} rows, got the shape {np.shape(act)}"
            )
        with acting(self):
            q = self.q_values(self.inputs(features), self.tensor(self.actions.from_env(act)))
        return to_array(q.reshape(len(q), len(features), -1).mean(2).amin(0).float())

    def predict_value(self, obs: Tree) -> Array:
        """`predict_q` of the greedy action."""
        return ContinuousPolicy.predict_q(self, obs, type(self).act(self, obs).act)


def learning_rates(policy: ContinuousPolicy) -> tuple[float, float]:
    """The actor's rate and the critics', at this env step."""
    return policy.now(policy.lr), policy.now(policy.lr if policy.critic_lr is None else policy.critic_lr)
