"""A new algorithm in one file: REINFORCE. It gets collectors, logs, checkpoints and resume for free."""

import numpy as np

import tianshou_like as tl


class Reinforce(tl.Policy):
    """Raises the log-probability of each action in proportion to the return that followed it."""

    on_policy = True  # `update` gets each rollout once, ordered by env and then time
    defaults = tl.TrainingDefaults(step_per_collect=1000)

    def __init__(self, observation_space, action_space, *, lr=5e-3, **settings):
        super().__init__(observation_space, action_space, lr=lr, **settings)
        self.actor = self.network("actor", None, action_space.n)  # an MLP that fits the observations
        self.optimizer = self.add_optimizer("actor", "actor")

    def act(self, obs, *, state=None, mask=None, rng=None):
        logits = self.infer("actor", self.features(obs))
        if rng is not None:  # exploring: the Gumbel-max trick samples the softmax
            logits = logits + rng.gumbel(size=logits.shape)
        return tl.Action(logits.argmax(1))

    def update(self, batch):
        zero = np.zeros(len(batch))  # with no critic and lambda = 1, GAE gives the discounted returns
        returns = tl.gae(batch.rew, zero, zero, batch.terminated, batch.last, gamma=self.gamma, lam=1)
        weights = self.tensor((returns - returns.mean()) / (returns.std() + 1e-8))
        log_probs = self.actor(self.inputs(self.features(batch.obs))).log_softmax(1)
        loss = -(log_probs.gather(1, self.tensor(batch.act)[:, None])[:, 0] * weights).mean()
        self.optimizer.minimize(loss, self.now(self.lr))
        return tl.Update({"loss": loss.item()})


if __name__ == "__main__":
    result = tl.train(Reinforce, "CartPole-v1", total_steps=30_000, num_envs=4, target_return=200)
    print(f"return {result.best.return_mean:.0f} after {result.env_steps} env steps")
