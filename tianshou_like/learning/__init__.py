"""What algorithms are made of. The built-in ones use nothing else, so yours can do all that they do."""

from tianshou_like.compiler import compiled
from tianshou_like.learning.actions import BoxActions, Choices, action_codec
from tianshou_like.learning.agent import Agent, legal_actions
from tianshou_like.learning.base import Policy, Update
from tianshou_like.learning.checks import refuse_unused, taken_mask
from tianshou_like.learning.common import CommonSettings
from tianshou_like.learning.continuous import ContinuousPolicy, learning_rates
from tianshou_like.learning.discrete import QLearningPolicy, at_actions, discrete_choices, q_of_actions
from tianshou_like.learning.ensembles import critic_ensemble
from tianshou_like.learning.exploration import (
    best_legal,
    epsilon_greedy,
    gaussian_noise,
    noise_columns,
    noisy_action,
)
from tianshou_like.learning.hooks import ReplayHooks
from tianshou_like.learning.judge import Judge
from tianshou_like.learning.losses import (
    clipped_value_loss,
    huber_td_loss,
    quantile_huber_loss,
    squared_td_loss,
    standardized,
    temperature_loss,
)
from tianshou_like.learning.many_actions import q_of_many
from tianshou_like.learning.networks import build_mlp, network_inputs
from tianshou_like.learning.on_policy import OnPolicy
from tianshou_like.learning.parts import Critics, add_temperature, as_number, move_target
from tianshou_like.learning.replay import Replay, to_replay
from tianshou_like.learning.returns import gae
from tianshou_like.learning.rollout import Minibatch, Rollout
from tianshou_like.learning.sampling import box_distribution, choice_distribution
from tianshou_like.learning.settings import TrainingDefaults, setting
from tianshou_like.learning.soft import SoftPolicy
from tianshou_like.learning.support import project_onto_support
from tianshou_like.learning.trust_region import ActorWeights, conjugate_gradient

__all__ = [
    "ActorWeights",
    "Agent",
    "BoxActions",
    "Choices",
    "CommonSettings",
    "ContinuousPolicy",
    "Critics",
    "Judge",
    "Minibatch",
    "OnPolicy",
    "Policy",
    "QLearningPolicy",
    "Replay",
    "ReplayHooks",
    "Rollout",
    "SoftPolicy",
    "TrainingDefaults",
    "Update",
    "action_codec",
    "add_temperature",
    "as_number",
    "at_actions",
    "best_legal",
    "box_distribution",
    "build_mlp",
    "choice_distribution",
    "clipped_value_loss",
    "compiled",
    "conjugate_gradient",
    "critic_ensemble",
    "discrete_choices",
    "epsilon_greedy",
    "gae",
    "gaussian_noise",
    "huber_td_loss",
    "learning_rates",
    "legal_actions",
    "move_target",
    "network_inputs",
    "noise_columns",
    "noisy_action",
    "project_onto_support",
    "q_of_actions",
    "q_of_many",
    "quantile_huber_loss",
    "refuse_unused",
    "setting",
    "squared_td_loss",
    "standardized",
    "taken_mask",
    "temperature_loss",
    "to_replay",
]
