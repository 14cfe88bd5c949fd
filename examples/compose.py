"""Compose envs, a policy, a buffer, a collector and a trainer by hand."""

import tianshou_like as tl

envs = tl.make_envs("CartPole-v1", num_envs=8, seed=0)
test_envs = tl.make_envs("CartPole-v1", num_envs=10, seed=1)
policy = tl.PPOPolicy(envs.observation_space, envs.action_space, seed=0)
buffer = tl.CachedReplayBuffer(size=1024, num_envs=8)
collector = tl.Collector(policy, envs, buffer)
trainer = tl.Trainer(policy, collector, test_envs=test_envs, step_per_collect=1024, target_return=475)

result = trainer.run(total_steps=100_000)
print(f"return {result.best.return_mean:.0f} after {result.env_steps} env steps on {policy.backend}")
