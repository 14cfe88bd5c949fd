import numpy as np
from gymnasium.spaces import Box, Discrete

import tianshou_like as tl
from tianshou_like.core.spaces import assemble, leaves
from tianshou_like.policy.registry import ALGORITHMS

OBS = Box(-np.inf, np.inf, (5,), np.float32)
BOX = Box(np.array([-2, 0, 10], np.float32), np.array([2, 1, 30], np.float32))
BACKENDS = ["fused", "torch"]
CLASSES = ALGORITHMS  # the contract tests run over all that are registered


def make(name, obs=OBS, act=None, **settings):
    """A small policy of a registered algorithm or of a class, on a Box if it takes one."""
    cls = CLASSES.get(name, name)
    if act is None:
        act = BOX if issubclass(cls, tl.ContinuousPolicy | tl.OnPolicy) else Discrete(4)
    return cls(obs, act, **{"hidden_sizes": (24, 16), "seed": 3, **settings})


def main_net(policy):
    return policy.q_net if hasattr(policy, "q_net") else policy.actor


def learn(policy, seeds=(0, 1)):
    """An update for each seed. Returns the policy."""
    for seed in seeds:
        batch = batch_for(policy, seed=seed)
        policy.update(batch, **({"batch_size": 20, "repeat": 1} if policy.on_policy else {}))
    return policy


def observations(space, n, rng):
    def draw(leaf):
        if isinstance(leaf.space, Box) and leaf.dtype.kind == "f":
            return rng.normal(size=(n, *leaf.shape)).astype(leaf.dtype)
        leaf.space.seed(int(rng.integers(1 << 30)))
        return np.stack([leaf.space.sample() for _ in range(n)])

    return assemble(space, map(draw, leaves(space)))


def batch_for(policy, n=40, seed=0, *, masked=False, weighted=False):
    """Steps with random observations and rewards, and the policy's own exploring actions."""
    rng = np.random.default_rng(seed)
    obs, extras = observations(policy.observation_space, n, rng), {}
    if masked:
        for name in ("mask", "mask_next"):
            extras[name] = rng.random((n, policy.action_space.n)) < 0.5
            extras[name][np.arange(n), rng.integers(policy.action_space.n, size=n)] = True
    if weighted:
        extras["weight"] = rng.uniform(0.1, 1, n).astype(np.float32)
    action = policy.act(obs, mask=extras.get("mask"), rng=rng)
    terminated, truncated = rng.random(n) < 0.1, rng.random(n) < 0.1
    return tl.Batch(
        obs=obs,
        act=action.act,
        rew=rng.normal(size=n).astype(np.float32) * 2,
        terminated=terminated,
        truncated=truncated,
        obs_next=observations(policy.observation_space, n, rng),
        last=terminated | truncated,
        **extras,
        **(action.extras or {}),
    )


def weights(policy):
    return policy.get_state()["weights"]


def assert_same_weights(first, second, **tolerance):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], err_msg=name, **{"rtol": 0, **tolerance})
