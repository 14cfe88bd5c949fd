"""A network and an algorithm as a user would write them, with nothing but public names."""

import copy

import numpy as np
import torch
from torch import nn

import tianshou_like as tl


class Residual(nn.Module):
    """One residual block with layer norm, on its inputs side by side."""

    def __init__(self, n_input, n_output, width=64):
        super().__init__()
        self.embed = nn.Linear(n_input, width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU())
        self.head = nn.Linear(width, n_output)

    def forward(self, *inputs):
        hidden = self.embed(torch.cat(inputs, 1)).relu()
        return self.head(hidden + self.block(hidden))


class SoftQ(tl.Policy):
    """Q-learning towards a soft maximum of the next values, which acts by their softmax."""

    def __init__(self, observation_space, action_space, *, softness=0.1, target_rate=0.01, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.softness = softness
        self.target_rate = target_rate
        self.q_net = self.network("q_net", None, action_space.n)
        self.q_net_target = copy.deepcopy(self.q_net).requires_grad_(False)
        self.add_optimizer("Q", "q_net")

    def act(self, obs, *, state=None, mask=None, rng=None):
        q = self.infer("q_net", self.features(obs))
        if rng is not None:
            q = q + self.softness * rng.gumbel(size=q.shape)
        return tl.Action(q.argmax(1))

    def update(self, batch):
        obs = self.inputs(self.features(batch.obs))
        obs_next = self.inputs(self.features(batch.obs_next))
        rew = self.tensor(batch.rew.astype(np.float32))
        discount = self.tensor(batch.discount.astype(np.float32))
        loss = self.learn(obs, self.tensor(batch.act), rew, discount, obs_next, self.now(self.lr))
        return tl.Update({"loss": loss.item()})

    @tl.compiled
    def learn(self, obs, act, rew, discount, obs_next, lr):
        with torch.no_grad():
            next_value = self.softness * (self.q_net_target(obs_next) / self.softness).logsumexp(1)
            td_target = rew + discount * next_value
        q = self.q_net(obs).gather(1, act[:, None])[:, 0]
        loss = nn.functional.smooth_l1_loss(q, td_target)
        self.optimizers["Q"].minimize(loss, lr)
        with torch.no_grad():
            for target, source in zip(self.q_net_target.parameters(), self.q_net.parameters()):
                target.lerp_(source, self.target_rate)
        return loss.detach()
