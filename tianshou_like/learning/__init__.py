"""What algorithms are made of. The built-in ones use nothing else, so yours can do all that they do."""

from tianshou_like.compiler import compiled
from tianshou_like.core.settings import setting
from tianshou_like.learning.actions import (
    BoxActions,
    Choices,
    MixedActions,
    action_codec,
    legal_actions,
    taken_mask,
)
from tianshou_like.learning.agent import Agent
from tianshou_like.learning.continuous import (
    ContinuousPolicy,
    DeterministicPolicy,
    SoftPolicy,
    critic_sizes,
    learning_rates,
    lowest_q,
)
from tianshou_like.learning.critics import (
    Critics,
    add_temperature,
    critic_ensemble,
    move_target,
    q_of_many,
    temperature,
)
from tianshou_like.learning.discrete import QLearningPolicy, at_actions, discrete_choices, q_of_actions
from tianshou_like.learning.exploration import (
    best_legal,
    epsilon_greedy,
    gaussian_noise,
    noise_columns,
    noisy_action,
)
from tianshou_like.learning.heads import action_head, box_distribution, choice_distribution
from tianshou_like.learning.losses import (
    clipped_value_loss,
    huber_td_loss,
    project_onto_support,
    quantile_huber_loss,
    squared_td_loss,
    standardized,
    temperature_loss,
)
from tianshou_like.learning.memory import MEMORY_SETTINGS, add_memory
from tianshou_like.learning.observations import Features
from tianshou_like.learning.on_policy import OnPolicy
from tianshou_like.learning.policy import Policy, Update, build_mlp, network_inputs
from tianshou_like.learning.replay import (
    Judge,
    Replay,
    ReplayHooks,
    RewardScale,
    add_reward_scale,
    normalizing_as,
    reward_unit,
    to_replay,
)
from tianshou_like.learning.rollout import Minibatch, Rollout, gae
from tianshou_like.learning.settings import CommonSettings, TrainingDefaults, refuse_unused, wrong_actions
from tianshou_like.learning.subclassing import greedy_actions
from tianshou_like.learning.trust_region import ActorWeights, conjugate_gradient

__all__ = [
    "MEMORY_SETTINGS",
    "ActorWeights",
    "Agent",
    "BoxActions",
    "Choices",
    "CommonSettings",
    "ContinuousPolicy",
    "Critics",
    "DeterministicPolicy",
    "Features",
    "Judge",
    "Minibatch",
    "MixedActions",
    "OnPolicy",
    "Policy",
    "QLearningPolicy",
    "Replay",
    "ReplayHooks",
    "RewardScale",
    "Rollout",
    "SoftPolicy",
    "TrainingDefaults",
    "Update",
    "action_codec",
    "action_head",
    "add_memory",
    "add_reward_scale",
    "add_temperature",
    "at_actions",
    "best_legal",
    "box_distribution",
    "build_mlp",
    "choice_distribution",
    "clipped_value_loss",
    "compiled",
    "conjugate_gradient",
    "critic_ensemble",
    "critic_sizes",
    "discrete_choices",
    "epsilon_greedy",
    "gae",
    "gaussian_noise",
    "greedy_actions",
    "huber_td_loss",
    "learning_rates",
    "legal_actions",
    "lowest_q",
    "move_target",
    "network_inputs",
    "noise_columns",
    "noisy_action",
    "normalizing_as",
    "project_onto_support",
    "q_of_actions",
    "q_of_many",
    "quantile_huber_loss",
    "refuse_unused",
    "reward_unit",
    "setting",
    "squared_td_loss",
    "standardized",
    "taken_mask",
    "temperature",
    "temperature_loss",
    "to_replay",
    "wrong_actions",
]
