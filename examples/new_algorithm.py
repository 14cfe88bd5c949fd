"""A new algorithm in one file: REINFORCE. It gets collectors, logs, checkpoints and resume for free."""

import numpy as np

import tianshou_like as tl


class Reinforce(tl.Policy):
    """Raises the log-probability of each action in proportion to the return that followed it."""

    on_policy = True  # `update` gets each rollout once, ordered by env and then time
    defaults = tl.TrainingDefaults(step_per_collect=1000)
    lr = tl.setting(5e-3)  # another default for a setting that every policy has

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.actor = self.network("actor", None, action_space.n)  # an MLP that fits the observations
        self.add_optimizer("actor", "actor")

    def act(self, obs, *, state=None, mask=None, rng=None):
        logits = self.infer("actor", self.features(obs))
        if mask is not None:
            raise tl.UsageError("this REINFORCE takes no action masks")
        if rng is not None:  # exploring: the Gumbel-max trick samples the softmax
            logits = logits + rng.gumbel(size=logits.shape)
        return tl.Action(logits.argmax(1))

    def greedy(self, obs):  # the same in torch alone, for ONNX
        return self.actor(obs)

    def update(self, batch):
        zero = np.zeros(len(batch))  # with no critic and lambda = 1, GAE gives the discounted returns
        returns = tl.gae(batch.rew, zero, zero, batch.terminated, batch.last, gamma=self.gamma, lam=1)
        loss = self.learn(self.inputs(self.features(batch.obs)), batch.act, returns.astype(np.float32))
        return tl.Update({"loss": loss.item()})

    @tl.compiled  # recorded at the first call, and from then on replayed on the kernels
    def learn(self, obs, act, returns):
        weights = (returns - returns.mean()) / (returns.std() + 1e-8)
        log_probs = self.actor(obs).log_softmax(1).gather(1, act[:, None])[:, 0]
        loss = -(log_probs * weights).mean()
        self.optimizers["actor"].minimize(loss, self.now(self.lr))
        return loss


if __name__ == "__main__":
    result = tl.train(Reinforce, "CartPole-v1", total_steps=30_000, num_envs=4, target_return=200)
    print(f"return {result.best.return_mean:.0f} after {result.env_steps} env steps")
    print(f"backend {result.policy.backend}")
