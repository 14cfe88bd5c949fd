"""Masks for every discrete action space, from every place where an env may give one."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.collect.fakes import build
from tests.toy_envs import Counter
from tianshou_like.collect import evaluate
from tianshou_like.collect.stepper import random_actions
from tianshou_like.core.errors import UsageError
from tianshou_like.envs import check_env, make_envs

SPACES = [
    (Discrete(4, start=-1), [4]),
    (MultiDiscrete([3, 4], start=[5, 0]), [3, 4]),
    (MultiBinary(3), [2, 2, 2]),
]


class Picky(Counter):
    """At step t, forbids choice t + k in part k of the action, and raises if that is taken."""

    def __init__(self, space, sizes, where, length=4):
        super().__init__(length, action_space=space)
        self.sizes, self.where = sizes, where
        if where == "method":
            self.action_masks = lambda: np.concatenate(self.parts(self.t)).tolist()
        if where == "obs":
            self.observation_space = Dict(t=self.observation_space, action_mask=MultiBinary(sum(sizes)))

    def parts(self, t):
        return tuple((np.arange(n) != (t + k) % n).astype(np.int8) for k, n in enumerate(self.sizes))

    def show(self, obs):
        flat = {"action_mask": np.concatenate(self.parts(self.t))}
        info = {"info": flat, "parts": {"action_mask": self.parts(self.t)}}.get(self.where, {})
        return {"t": obs, **flat} if self.where == "obs" else obs, info

    def reset(self, *, seed=None, options=None):
        return self.show(super().reset(seed=seed)[0])

    def step(self, action):
        choices = np.ravel(action - getattr(self.action_space, "start", 0))
        assert all(part[choice] for part, choice in zip(self.parts(self.t), choices)), "illegal"
        obs, *result, _ = super().step(action)
        obs, info = self.show(obs)
        return obs, *result, info


POOLS = {
    "local": lambda factory: make_envs(factory, 2, wrappers=[gym.Wrapper]),
    "workers": lambda factory: make_envs(factory, 2, workers=1),
    "next step": lambda factory: make_envs(SyncVectorEnv([factory] * 2)),
    "same step": lambda factory: make_envs(
        SyncVectorEnv([factory] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
@pytest.mark.parametrize("where", ["info", "obs", "method", "parts"])
@pytest.mark.parametrize(("space", "sizes"), SPACES, ids=["Discrete", "MultiDiscrete", "MultiBinary"])
def test_masks_are_honoured_and_stored_flat(space, sizes, where, pool):
    factory = partial(Picky, space, sizes, where)
    with pool(factory) as envs:
        collector = build(envs)
        collector.collect(n_step=24, random=True)
        collector.collect(n_step=24)
    rows = collector.buffer.transitions()
    expected = np.array([np.concatenate(factory().parts(t)) for t in range(5)], bool)
    steps = (rows.obs["t"] if where == "obs" else rows.obs)[:, 0].astype(int)
    np.testing.assert_array_equal(rows.mask, expected[steps], strict=True)
    assert (rows.mask_next == expected[steps + 1])[~rows.terminated].all()


@pytest.mark.parametrize("where", ["info", "method"])
@pytest.mark.parametrize(("space", "sizes"), SPACES)
def test_check_env_plays_legally(space, sizes, where):
    kinds = {finding.kind for finding in check_env(Picky(space, sizes, where), n_step=40).findings}
    assert kinds <= {"limit-terminates"}


def test_random_actions_are_uniform_over_the_legal_ones():
    mask = np.tile(np.array([1, 0, 1, 0, 1, 1, 1], bool), (6000, 1))
    actions = random_actions(MultiDiscrete([3, 4], start=[5, 0]), 6000, np.random.default_rng(0), mask)
    pairs, counts = np.unique(actions, axis=0, return_counts=True)
    assert pairs.tolist() == [[a, b] for a in (5, 7) for b in (1, 2, 3)]
    assert np.abs(counts - 1000).max() < 120  # four standard deviations


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (Box(-1, 1, (2,)), [1, 0], "none can be applied to the action space Box"),
        (MultiBinary(3), [1, 0, 1], r"has shape \(3,\), expected \(6,\)"),
        (MultiDiscrete([2, 2]), [1, 1, 0, 0], "allows no action"),
        (Discrete(2), None, "action_mask is None"),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused(space, mask, message):
    env = Counter(action_space=space)
    env.action_masks = lambda: mask
    with pytest.raises(UsageError, match=message), make_envs(lambda: env) as envs:
        build(envs).collect(n_step=1)


def test_an_observed_mask_for_continuous_actions_is_a_warning():
    with pytest.warns(UserWarning, match="forbids nothing"):
        build(make_envs(lambda: Picky(Box(-1, 1, (2,)), [2], "obs")))


def test_a_function_gets_the_mask_if_it_asks_and_a_warning_if_it_errs():
    assert evaluate(lambda obs, mask: mask.argmax() - 1, partial(Picky, *SPACES[0], "method"), 2).mean == 4
    with pytest.warns(UserWarning, match="action 4, which the action mask of env 0 forbids"):
        evaluate(lambda obs: 4, "Taxi-v4", 1, max_episode_steps=3)
