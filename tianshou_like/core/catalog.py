"""The built-in algorithms. A line here registers one: for `train`, the command line, files and `tl.Name`.

They are import paths, as a user's would be, so that listing them does not import torch.
"""

ALGORITHM_PATHS = {
    "a2c": "tianshou_like.policy.a2c:A2CPolicy",
    "bc": "tianshou_like.policy.bc:BCPolicy",
    "cql": "tianshou_like.policy.cql:CQLPolicy",
    "crossq": "tianshou_like.policy.crossq:CrossQPolicy",
    "ddpg": "tianshou_like.policy.ddpg:DDPGPolicy",
    "discrete_sac": "tianshou_like.policy.discrete_sac:DiscreteSACPolicy",
    "dqn": "tianshou_like.policy.dqn:DQNPolicy",
    "flash_sac": "tianshou_like.policy.flash_sac:FlashSACPolicy",
    "iql": "tianshou_like.policy.iql:IQLPolicy",
    "ppo": "tianshou_like.policy.ppo:PPOPolicy",
    "qrdqn": "tianshou_like.policy.qrdqn:QRDQNPolicy",
    "rainbow": "tianshou_like.policy.rainbow:RainbowPolicy",
    "sac": "tianshou_like.policy.sac:SACPolicy",
    "td3": "tianshou_like.policy.td3:TD3Policy",
    "td3_bc": "tianshou_like.policy.td3_bc:TD3BCPolicy",
    "td7": "tianshou_like.policy.td7:TD7Policy",
    "tqc": "tianshou_like.policy.tqc:TQCPolicy",
    "trpo": "tianshou_like.policy.trpo:TRPOPolicy",
}
CLASS_NAMES = [path.partition(":")[2] for path in ALGORITHM_PATHS.values()]

_MANY_UPDATES = "update_per_step=20, actor_every=20, actor_q='mean', alpha='auto', lr=3e-4"
VARIANTS = {
    "c51": ("rainbow", "double=False, dueling=False, noisy=False, n_step=1, prioritized=False"),
    "droq": ("sac", f"{_MANY_UPDATES}, critic_dropout=0.01, critic_norm='layer'"),
    "redq": ("sac", f"{_MANY_UPDATES}, n_critics=10, n_target_critics=2"),
}
"""Published algorithms that are settings of a built-in one."""
