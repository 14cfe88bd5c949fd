"""A user's own code, written as docs/recipes.md shows. The stored runs name it by its import paths."""

import gymnasium as gym
import numpy as np
import torch

import tianshou_like as tl
from tianshou_like.learning import to_replay


class Gentle(tl.ContinuousPolicy):
    n_critics: int = tl.setting(3, "The size of the ensemble.", at_least=1, fixed=True)
    penalty: float = tl.setting(0.1, "The weight of the squared action.", at_least=0)

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.actor = self.network("actor", None, self.actions.size, trains_encoder=False)
        self.add_optimizer("actor", "actor")
        self.critics = self.add_critics(self.n_critics)

    def act(self, obs, *, state=None, mask=None, rng=None):
        act = np.tanh(self.infer("actor", self.features(obs)))
        if rng is not None:
            act = np.clip(act + rng.normal(0, 0.1, act.shape), -1, 1)
        return tl.Action(self.actions.to_env(act))

    def update(self, batch):
        replay = to_replay(self, batch, self.actions.from_env(batch.act))
        return tl.Update(self.learn(replay, self.now(self.lr)))

    @tl.compiled(numpy=True)
    def learn(self, replay, lr):
        with torch.no_grad():
            next_q = self.q_values(replay.obs_next, self.actor(replay.obs_next).tanh(), target=True)
            td_target = replay.rew + replay.discount * next_q.amin(0)
        critic_loss = self.critic_loss(self.q_values(replay.obs, replay.act), td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, lr)

        act = self.actor(replay.obs).tanh()
        actor_loss = self.penalty * act.square().mean() - self.q_values(replay.obs, act).mean()
        self.optimizers["actor"].minimize(actor_loss, lr)

        self.critics.move_targets(self.tau)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}


class Encoder(torch.nn.Module):
    def __init__(self, observation_space, width=7):
        super().__init__()
        self.linear = torch.nn.Linear(observation_space.shape[0], width)
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, obs):
        return self.norm(self.linear(obs)).tanh()


def deep(in_size, out_size):
    return tl.MLP(in_size, (7, 5), out_size, norm="layer")


class Bonus(gym.RewardWrapper):
    bonus = 0.0

    def reward(self, reward):
        return 2 * reward + self.bonus


class RaiseBonus(tl.Callback):
    """Raises the bonus after each collect, so a run that lost the count would see other rewards."""

    calls = 0

    def __call__(self, trainer):
        self.calls += 1
        trainer.collector.envs.set_attr("bonus", self.calls / 4)

    def get_state(self):
        return {"calls": self.calls}

    def set_state(self, state):
        self.calls = state["calls"]
