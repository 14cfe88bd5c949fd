"""The policy base class, and one file for each algorithm."""

from typing import TYPE_CHECKING

from tianshou_like.core.catalog import CLASS_NAMES
from tianshou_like.learning.agent import Agent as Agent
from tianshou_like.learning.base import Policy as Policy
from tianshou_like.learning.base import Update as Update
from tianshou_like.learning.returns import gae as gae
from tianshou_like.learning.settings import TrainingDefaults as TrainingDefaults
from tianshou_like.policy.registry import ALGORITHMS
from tianshou_like.policy.registry import load_policy as load_policy

if TYPE_CHECKING:  # for editors, which cannot follow the catalog
    from tianshou_like.policy.a2c import A2CPolicy as A2CPolicy
    from tianshou_like.policy.bc import BCPolicy as BCPolicy
    from tianshou_like.policy.cql import CQLPolicy as CQLPolicy
    from tianshou_like.policy.crossq import CrossQPolicy as CrossQPolicy
    from tianshou_like.policy.ddpg import DDPGPolicy as DDPGPolicy
    from tianshou_like.policy.discrete_sac import DiscreteSACPolicy as DiscreteSACPolicy
    from tianshou_like.policy.dqn import DQNPolicy as DQNPolicy
    from tianshou_like.policy.iql import IQLPolicy as IQLPolicy
    from tianshou_like.policy.ppo import PPOPolicy as PPOPolicy
    from tianshou_like.policy.qrdqn import QRDQNPolicy as QRDQNPolicy
    from tianshou_like.policy.rainbow import RainbowPolicy as RainbowPolicy
    from tianshou_like.policy.sac import SACPolicy as SACPolicy
    from tianshou_like.policy.td3 import TD3Policy as TD3Policy
    from tianshou_like.policy.td3_bc import TD3BCPolicy as TD3BCPolicy
    from tianshou_like.policy.td7 import TD7Policy as TD7Policy
    from tianshou_like.policy.tqc import TQCPolicy as TQCPolicy
    from tianshou_like.policy.trpo import TRPOPolicy as TRPOPolicy
else:
    globals().update(zip(CLASS_NAMES, ALGORITHMS.values()))
    __all__ = sorted([*CLASS_NAMES, "Agent", "Policy", "TrainingDefaults", "Update", "gae", "load_policy"])
