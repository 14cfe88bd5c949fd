"""Behaviour cloning (Pomerleau 1988): supervised learning of a dataset's actions."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    CommonSettings,
    Policy,
    TrainingDefaults,
    Update,
    compiled,
    setting,
)
from tianshou_like.nets import categorical, training_mode


class BCPolicy(Policy):
    """Imitates a dataset's actions, ignoring rewards: a Box by regression, and choices by classification."""

    actor: nn.Module = setting(
        None,
        "A module from observations to one unsquashed number for each dimension of a Box, and then a logit "
        "for each value of each choice (two a bit for MultiBinary); None for an MLP.",
    )
    noise_std: float | Schedule = setting(
        0.1, "Box only: the standard deviation of exploring noise, where the range is [-1, 1].", at_least=0
    )
    hidden_sizes = CommonSettings.hidden_sizes.changed(default=(256, 256))
    normalize_obs = setting(True)
    gamma = setting(0.99, "Unused, as rewards are.", search=None, fixed=True)
    reward_clip = setting(None, "Unused, as rewards are.", fixed=True)

    offline_only = True
    edits_itself = False
    defaults = TrainingDefaults(update_per_step=1.0, batch_size=256)
    trainer_search: ClassVar[Mapping[str, Any]] = {"batch_size": [64, 128, 256]}

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        learning.refuse_unused(self, ["gamma", "reward_clip"], "BC ignores rewards (IQL and CQL use them)")
        if not self.actions.box:
            learning.refuse_unused(self, ["noise_std"], "BC explores discrete actions by sampling them")
        self.actor = self.network("actor", self.given_networks["actor"], self.actions.n_output)
        self.add_optimizer("actor", "actor")

    def explore(self, obs: Tree, noise: Tensor) -> Tensor:
        """The action plus noise for a Box, and a sample of the softmax for choices."""
        return self.greedy(obs) + self.actions.on_boxes(lambda x: self.now(self.noise_std) * x, noise)

    def greedy(self, obs: Tree) -> Tensor:
        """The action for a Box, through tanh if that is bounded; and the logits for choices."""
        out, box = self.actor(obs).reshape(-1, self.actions.n_output), self.actions.box
        return self.actions.on_boxes(Tensor.tanh, out) if box and box.is_bounded else out

    def row_losses(self, obs: Tree, act: Tensor, mask: Tensor | None) -> Tensor:
        """Each row's squared error, averaged over the Boxes' dimensions, plus -log pi of its choices."""
        (unit, logits), (wanted, indices) = map(self.actions.by_kind, (self.greedy(obs), act))
        error: Any = (unit - wanted).square().mean(1) if self.actions.box else 0
        if choices := self.actions.choices:
            return error - categorical(logits, choices.counts.tolist(), indices, mask)[0]
        return error

    def update(self, batch: Batch) -> Update:
        """One gradient step on the `obs` and `act` of `batch`, and on its `mask` and `weight` if any."""
        features = self.features(batch.obs)
        act = self.actions.from_env(batch.act)
        weight = np.array(vars(batch).get("weight", np.ones(len(act))), np.float32)
        if weight.shape != (len(features),) or len(act) != len(features):
            raise UsageError(f"each field needs one row a step, with one number a row in weight; got {batch}")
        if not len(act):
            raise UsageError("cannot update on an empty batch")
        mask = learning.taken_mask(self.actions, batch, act)
        obs = learning.network_inputs(self, features)
        return Update({"loss": self.learn(obs, act, mask, weight, self.now(self.lr))})

    @compiled(numpy=True)
    def learn(self, obs: Tree, act: Tensor, mask: Tensor | None, weight: Tensor, lr: float) -> Any:
        """The loss of one gradient step."""
        with training_mode(self.actor):
            loss = (weight * self.row_losses(obs, act, mask)).mean()
        self.optimizers["actor"].minimize(loss, lr)
        return loss

    def predict_distribution(self, obs: Tree, *, mask: Tree = None) -> Tree:
        """The distribution over the env's legal discrete actions, for a batch of raw observations."""
        if self.actions.box:
            advice = "PPO does" if self.actions.choices else "IQL and CQL do"
            raise UsageError(f"BCPolicy learns no distribution over a Box of actions; {advice}")
        logits = self.infer("actor", self.features(obs))
        return learning.choice_distribution(
            self.actions, logits, learning.legal_actions(self.actions, obs, mask)
        )
