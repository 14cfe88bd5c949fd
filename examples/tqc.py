"""Truncated quantile critics (Kuznetsov et al. 2020), from the parts that the built-in algorithms use."""

import torch

import tianshou_like as tl
from tianshou_like import learning, nets


class TQC(tl.ContinuousPolicy):
    """SAC whose critics learn quantiles of the return, of which the target drops the highest."""

    n_critics: int = tl.setting(2, "How many critics there are.", at_least=1, fixed=True)
    n_quantiles: int = tl.setting(25, "The quantiles that each learns.", at_least=2, fixed=True)
    n_dropped: int = tl.setting(2, "The quantiles dropped for each critic.", at_least=0, search=[0, 2, 5])

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.actor = self.network("actor", None, 2 * self.actions.size, trains_encoder=False)
        self.add_optimizer("actor", "actor")
        self.critics = self.add_critics(self.n_critics, out_size=self.n_quantiles)
        learning.add_temperature(self, 1.0)

    def sample(self, obs, noise):
        return nets.squashed_gaussian(*nets.mean_and_log_std(self.actor(obs)), noise)

    def greedy(self, obs):  # for ONNX
        return self.sample(obs, torch.zeros(self.actions.size))[0]

    @tl.compiled(numpy=True, per_row=True)
    def choose(self, obs, noise):
        return self.sample(obs, noise)[0]

    def act(self, obs, *, state=None, mask=None, rng=None):
        features = self.features(obs)
        noise = learning.gaussian_noise(rng, (len(features), self.actions.size))
        return tl.Action(self.actions.to_env(self.choose(learning.network_inputs(self, features), noise)))

    def update(self, batch):
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        noise = learning.gaussian_noise(self.rng, (2, *replay.act.shape))
        return tl.Update(*self.learn(replay, noise, *learning.learning_rates(self)))

    @tl.compiled(numpy=True)
    def learn(self, replay, noise, lr, critic_lr):
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():  # pool the target critics' quantiles, and keep the lowest
            next_act, next_log_prob = self.sample(replay.obs_next, noise[0])
            pooled = (
                torch.cat(self.critics(replay.obs_next, next_act, target=True).unbind(), 1).sort(1).values
            )
            kept = pooled[:, : self.n_critics * (self.n_quantiles - self.n_dropped)]
            td_target = replay.rew[:, None] + replay.discount[:, None] * (
                kept - alpha * next_log_prob[:, None]
            )
        with nets.training_mode(*self.critics.networks()):
            quantiles = self.critics(replay.obs, replay.act)
        critic_loss = learning.quantile_huber_loss(quantiles, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)

        with nets.training_mode(self.actor), self.critics.judging(self.actor):
            act, log_prob = self.sample(replay.obs, noise[1])
            actor_loss = (alpha * log_prob).mean() - self.critics(replay.obs, act).mean()
        self.optimizers["actor"].minimize(actor_loss, lr)
        alpha_loss = learning.temperature_loss(self.log_alpha, -log_prob.mean(), -self.actions.size)
        self.optimizers["temperature"].minimize(alpha_loss, lr)
        self.critics.move_targets(self.tau)
        td_errors = (quantiles.mean((0, 2)) - td_target.mean(1)).abs()
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}, td_errors


if __name__ == "__main__":
    small = {"hidden_sizes": (64, 64), "n_quantiles": 10, "n_dropped": 1, "batch_size": 64, "lr": 2e-3}
    result = tl.train(TQC, "Pendulum-v1", total_steps=5000, eval_every=5000, **small)
    print(f"return {result.best.return_mean:.0f}, backend {result.policy.backend}")
