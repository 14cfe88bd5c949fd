import numpy as np
from gymnasium.spaces import Box, Discrete

import tianshou_like as tl
from tianshou_like.core.spaces import assemble, leaves

OBS = Box(-np.inf, np.inf, (5,), np.float32)
BOX = Box(np.array([-2, 0, 10], np.float32), np.array([2, 1, 30], np.float32))
BACKENDS = ["fused", "torch"]
CLASSES = {
    "dqn": tl.DQNPolicy,
    "ddpg": tl.DDPGPolicy,
    "td3": tl.TD3Policy,
    "sac": tl.SACPolicy,
    "ppo": tl.PPOPolicy,
    "a2c": tl.A2CPolicy,
}


def make(name, obs=OBS, act=None, **settings):
    act = (Discrete(4) if name == "dqn" else BOX) if act is None else act
    return CLASSES[name](obs, act, **{"hidden_sizes": (24, 16), "seed": 3, **settings})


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
