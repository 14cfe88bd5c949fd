"""Give a policy a torch module of your own, and load it again."""

import numpy as np
import torch
from torch import nn

import tianshou_like as tl


class Residual(nn.Module):
    """A batch of observations in, one Q-value for each action out."""

    def __init__(self, n_input, n_action, width=64):
        super().__init__()
        self.embed, self.head = nn.Linear(n_input, width), nn.Linear(width, n_action)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, obs):
        hidden = self.embed(obs).relu()
        return self.head(hidden + self.block(hidden))


torch.manual_seed(0)  # the run's seed does not reach weights that you initialise
trained = tl.train("dqn", "CartPole-v1", total_steps=5000, q_net=Residual(4, 2)).policy
trained.save("residual.h5")

# A file holds weights and no code, so build the policy first.
loaded = tl.DQNPolicy(trained.observation_space, trained.action_space, q_net=Residual(4, 2))
loaded.load("residual.h5")
observations = np.random.default_rng(0).normal(0, 0.1, (100, 4))
same = sum(loaded.predict(obs) == trained.predict(obs) for obs in observations)
print(f"backend {trained.backend}, the same action for {same} of 100 observations")
