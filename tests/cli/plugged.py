"""All that a researcher writes: an algorithm, a wrapper, an encoder, a network, a callback and a logger."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import tianshou_like as tl
from tianshou_like.learning import to_replay


class Smooth(tl.ContinuousPolicy):
    """DDPG with an ensemble of critics, and a penalty on large actions."""

    penalty: float = tl.setting(0.1, "The weight of the squared action.", at_least=0, search=[0.0, 0.1])

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.actor = self.network("actor", None, self.actions.size, trains_encoder=False)
        self.add_optimizer("actor", "actor")
        self.critics = self.add_critics(3)

    def act(self, obs, *, state=None, mask=None, rng=None):
        act = np.tanh(self.infer("actor", self.features(obs)))
        if rng is not None:
            act = np.clip(act + rng.normal(0, 0.1, act.shape), -1, 1)
        return tl.Action(self.actions.to_env(act))

    def greedy(self, obs):
        return self.actor(obs).tanh()

    def update(self, batch):
        replay = to_replay(self, batch, self.actions.from_env(batch.act))
        return tl.Update(self.learn(replay, self.now(self.lr)))

    @tl.compiled(numpy=True)
    def learn(self, replay, lr):
        with torch.no_grad():
            next_q = self.q_values(replay.obs_next, self.greedy(replay.obs_next), target=True)
            td_target = replay.rew + replay.discount * next_q.amin(0)
        critic_loss = self.critic_loss(self.q_values(replay.obs, replay.act), td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, lr)
        act = self.greedy(replay.obs)
        actor_loss = self.penalty * act.square().mean() - self.q_values(replay.obs, act).mean()
        self.optimizers["actor"].minimize(actor_loss, lr)
        self.critics.move_targets(self.tau)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}


class Doubles(gym.ObservationWrapper):
    """Gives observations as float64, and scales them."""

    def __init__(self, env, factor=0.5):
        super().__init__(env)
        self.factor = factor
        self.observation_space = gym.spaces.Box(-10, 10, env.observation_space.shape, np.float64)

    def observation(self, observation):
        return self.factor * observation.astype(np.float64)


class Encoder(nn.Module):
    def __init__(self, observation_space, width=8):
        super().__init__()
        self.linear = nn.Linear(observation_space.shape[0], width)
        self.norm = nn.LayerNorm(width)

    def forward(self, obs):
        return self.norm(self.linear(obs)).tanh()


def linear(in_size, out_size):
    return nn.Linear(in_size, out_size)


class Backends(tl.Callback):
    """Records whether the run is fused, and fails at step 60 while a file named `stumble` exists."""

    def __call__(self, trainer):
        if trainer.env_steps == 60 and Path("stumble").exists():
            raise RuntimeError("stumbled")

    def on_evaluation(self, trainer, record):
        trainer.record("fused", trainer.policy.backend == "fused")


class Steps(tl.Logger):
    """Writes the env step of each evaluation to a file."""

    def __init__(self, name="steps"):
        self.name = name

    def log(self, env_step, values):
        if "eval/return_mean" in values:
            with Path(self.name).open("a") as file:
                print(env_step, file=file)
