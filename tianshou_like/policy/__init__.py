"""The policy base class, and one file for each algorithm."""

from tianshou_like.learning.agent import Agent
from tianshou_like.learning.base import Policy, Update
from tianshou_like.learning.returns import gae
from tianshou_like.learning.settings import TrainingDefaults
from tianshou_like.policy.a2c import A2CPolicy
from tianshou_like.policy.ddpg import DDPGPolicy
from tianshou_like.policy.dqn import DQNPolicy
from tianshou_like.policy.ppo import PPOPolicy
from tianshou_like.policy.registry import load_policy
from tianshou_like.policy.sac import SACPolicy
from tianshou_like.policy.td3 import TD3Policy

__all__ = [
    "A2CPolicy",
    "Agent",
    "DDPGPolicy",
    "DQNPolicy",
    "PPOPolicy",
    "Policy",
    "SACPolicy",
    "TD3Policy",
    "TrainingDefaults",
    "Update",
    "gae",
    "load_policy",
]
