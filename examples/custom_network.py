"""Give a policy a torch module of your own, and load it again."""

import numpy as np
from torch import nn

import tianshou_like as tl


class Residual(nn.Module):
    """A batch of observations in, one Q-value for each action out."""

    def __init__(self, in_size, out_size, width=64):  # the policy supplies the first two
        super().__init__()
        self.embed = nn.Linear(in_size, width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, out_size)

    def forward(self, obs):
        hidden = self.embed(obs).relu()
        return self.head(hidden + self.block(hidden))


trained = tl.train("dqn", "CartPole-v1", total_steps=5000, q_net=Residual).policy
trained.save("residual.h5")

# A file holds settings and weights, but no code.
loaded = tl.load_policy("residual.h5", q_net=Residual)
observations = np.random.default_rng(0).normal(0, 0.1, (100, 4))
same = (loaded.predict_batch(observations) == trained.predict_batch(observations)).sum()
print(f"backend {trained.backend}, the same action for {same} of 100 observations")
