import functools
import inspect

import numpy as np
from gymnasium.spaces import Box, Discrete

import tianshou_like as tl
from tests.raw_units import raw_units
from tianshou_like.core.spaces import assemble, leaves
from tianshou_like.learning.settings import declared
from tianshou_like.policy import ALGORITHMS

OBS = Box(-np.inf, np.inf, (5,), np.float32)
BOX = Box(np.array([-2, 0, 10], np.float32), np.array([2, 1, 30], np.float32))
BACKENDS = ["fused", "torch"]
# For tests that know an algorithm's attributes. test_contracts.py runs over all that are registered.
CLASSES = {name: ALGORITHMS[name] for name in ("a2c", "ddpg", "dqn", "ppo", "sac", "td3")}


def make(name, obs=OBS, act=None, **settings):
    """A small policy of a registered algorithm or of a class, on a Box if it takes one."""
    cls = ALGORITHMS.get(name, name)
    if act is None:
        act = BOX if _takes_box(cls) else Discrete(4)
    return cls(obs, act, **{**narrow(cls, (24, 16)), "seed": 3, **settings})


def make_raw(name, obs=OBS, act=None, **settings):
    """As `make`, but it learns from the numbers as they are, so that they can be followed on paper."""
    return make(name, obs, act, **raw_units(ALGORITHMS.get(name, name)) | settings)


@functools.cache
def _takes_box(cls):
    if cls not in ALGORITHMS.values():
        return issubclass(cls, tl.ContinuousPolicy | tl.OnPolicy)
    return refusal(cls, BOX) is None


def refusal(name, act):
    """Why the algorithm does not serve the action space `act`, or None if it does."""
    try:
        make(name, act=act)
    except tl.UsageError as error:
        return str(error)
    return None


def narrow(cls, sizes):
    """The settings that give every network of `cls` these hidden sizes."""
    own = [name for name, one in declared(cls).items() if name.endswith("hidden_sizes") and one.default]
    return dict.fromkeys(["hidden_sizes", *own], sizes)


def main_net(policy):
    return policy.q_net if getattr(policy, "q_net", None) is not None else policy.actor


def learn(policy, seeds=(0, 1)):
    """An update for each seed. Returns the policy."""
    for seed in seeds:
        update(policy, batch_for(policy, seed=seed))
    return policy


def update(policy, batch):
    """One step, or on-policy one pass in minibatches of 20."""
    taken = inspect.signature(policy.update).parameters
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    options = {"batch_size": 20, "repeat": 1} if policy.on_policy else {}
    return policy.update(batch, **{key: value for key, value in options.items() if is_open or key in taken})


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


def inputs(policy, obs):
    """What the networks get for a Box of observations, as an array."""
    return policy.inputs(policy.features(obs)).numpy()


def weights(policy):
    return policy.get_state()["weights"]


def assert_same_weights(first, second, **tolerance):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], err_msg=name, **{"rtol": 0, **tolerance})
