"""Stand-ins for a policy, and checks that several test files share."""

import numpy as np
from gymnasium.spaces import Box

from tianshou_like.collect import Collector
from tianshou_like.collect.stepper import random_actions
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.spaces import tree_leaves
from tianshou_like.data import CachedReplayBuffer


class Fake:
    """Explores at random, and otherwise takes the first legal action."""

    def __init__(self, envs, *, on_policy=False, seed=0):
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.on_policy, self.seed = on_policy, seed
        self.extra_columns, self.state_columns = {}, {}

    def act(self, obs, *, state=None, mask=None, rng=None):
        n, space = len(tree_leaves(obs)[0]), self.action_space
        if rng is not None:
            return Action(random_actions(space, n, rng, mask))
        if isinstance(space, Box):
            return Action(np.zeros((n, *space.shape), space.dtype))
        return Action(space.start + (np.zeros(n, int) if mask is None else mask.argmax(axis=1)))


class Remembering(Fake):
    """Counts the steps of each episode in its state, and stores the count, its action and its version."""

    def __init__(self, envs, **options):
        super().__init__(envs, **options)
        self.state_columns = {"count": Column((), "int64")}
        self.extra_columns = {"count": Column(), "chosen": Column(), "version": Column((), "int64")}
        self.version = 1

    def act(self, obs, *, state=None, mask=None, rng=None):
        act, count = super().act(obs, mask=mask, rng=rng).act, state["count"]
        chosen = act.reshape(len(act), -1)[:, 0]
        extras = {"count": count, "chosen": chosen, "version": np.full(len(act), self.version)}
        return Action(act, {"count": count + 1}, extras)


def build(envs, kind=Collector, policy=Fake, *, on_policy=False, seed=0, **buffer_options):
    """A collector on `envs`, with a fake policy and a buffer that does not wrap."""
    buffer = CachedReplayBuffer(5000, envs.num_envs, **buffer_options)
    return kind(policy(envs, on_policy=on_policy, seed=seed), envs, buffer)


def check_tagged(buffer):
    """Every row from `Tagged` envs is a real step with its own action, linked only to its true successor."""
    rows = buffer.transitions()
    assert (rows.obs[:, 0] == rows.env_id).all()
    assert (rows.obs_next[:, :3] == rows.obs[:, :3] + [0, 0, 1]).all()
    assert (rows.obs_next[:, 3] == rows.act).all()
    for episode in buffer.episodes():
        assert episode.obs[0, 2] == 0
        assert (episode.obs[1:] == episode.obs_next[:-1]).all()
    return rows


def assert_same_rows(first, second):
    """Two buffers hold the same steps, bit for bit."""
    a, b = vars(first.transitions()), vars(second.transitions())
    assert a.keys() == b.keys()
    for name in a:
        for left, right in zip(tree_leaves(a[name]), tree_leaves(b[name]), strict=True):
            np.testing.assert_array_equal(left, right, err_msg=name, strict=True)
