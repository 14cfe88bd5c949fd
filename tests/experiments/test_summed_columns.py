"""A policy that needs more than the reward: its `info_keys`, and columns that are summed over n steps."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import tianshou_like as tl
from tests.experiments.test_buffers import OFFLINE, SMALL, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SUMMED = tl.Column(summed=True)


class Costly(gym.Env):
    """It observes the steps that are left. Each pays 1, and costs that number."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 9)
        return np.float32([self.left]), {}

    def step(self, action):
        cost, self.left = self.left, self.left - 1
        return np.float32([self.left]), 1.0, not self.left and action == 0, not self.left, {"cost": cost}


class Careful(tl.DQNPolicy):
    info_keys: ClassVar = {"cost": SUMMED}

    def update(self, batch):
        assert_summed(batch, batch.info["cost"], self.gamma)
        batch.rew -= batch.info["cost"]
        return super().update(batch)


class Curious(tl.DQNPolicy):
    extra_columns: ClassVar = {"bonus": SUMMED}

    def act(self, obs, **options):
        return super().act(obs, **options)._replace(extras={"bonus": obs[:, 0]})

    def update(self, batch):
        assert_summed(batch, batch.bonus, self.gamma)
        return super().update(batch)


def assert_summed(batch, sums, gamma):
    costs = [range(int(first), int(last), -1) for first, last in zip(batch.obs[:, 0], batch.obs_next[:, 0])]
    expected = [sum(gamma**k * cost for k, cost in enumerate(line)) for line in costs]
    np.testing.assert_allclose(sums, expected, rtol=1e-6)


@settings(max_examples=5)
@given(size=st.integers(1, 30), cache_size=st.integers(1, 5), n_step=st.integers(2, 9))
def test_sums_equal_plain_lists_with_async_collection(size, cache_size, n_step):
    policy = Careful(Costly.observation_space, Costly.action_space, hidden_sizes=[8], backend="torch")
    buffer = tl.CachedReplayBuffer(size, 3, cache_size=cache_size)
    with tl.make_envs(Costly, 3, workers=2, seed=size) as envs:
        collector = tl.AsyncCollector(policy, envs, buffer)
        for turn in range(8):
            collector.collect(n_step=7, random=turn < 4)
            batch = buffer.sample(50, n_step=n_step, gamma=0.5, reward_clip=1)
            assert_summed(batch, batch.info["cost"], 0.5)


@pytest.mark.parametrize(
    ("cls", "options"),
    [(Careful, {}), (Curious, {"start_steps": 0}), ("dqn", {"info_keys": {"cost": SUMMED}})],
)
def test_a_run_keeps_its_sums_when_it_is_resumed(cls, options, tmp_path):
    options = SMALL | {"n_step": 3, "replay": True} | options
    whole = tl.train(cls, Costly, **options | {"total_steps": 60}).policy
    tl.train(cls, Costly, run_dir=tmp_path, **options)
    seen = []
    resumed = tl.resume(tmp_path, total_steps=60, callbacks=[seen.append]).policy
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    buffer = seen[0].collector.buffer
    assert list((buffer.columns | buffer.info_keys).values()) == [SUMMED]


def test_a_summed_extra_has_no_value_in_the_random_start():
    with pytest.raises(tl.UsageError, match=r"column bonus is NaN.*start_steps=0"):
        train(Curious, Costly)


@pytest.mark.parametrize(("name", "options"), [("warm_start", SMALL), ("dataset", OFFLINE)])
def test_older_steps_must_hold_what_the_policy_needs(name, options):
    old = train(env=Costly)
    for cls, column in ((Careful, r"info\['cost'\]"), (Curious, "bonus")):
        with pytest.raises(tl.UsageError, match=rf"needs {column} of every step.*transitions\(\)"):
            tl.train(cls, Costly, **options | {name: old})
    steps = old.transitions()
    steps.info = {"cost": steps.obs[:, 0]}
    spaces = {"observation_space": old.observation_space, "action_space": old.action_space}
    new = tl.CachedReplayBuffer(len(old), info_keys=["cost"], **spaces)
    new.add(steps)
    assert tl.train(Careful, Costly, n_step=3, **options | {name: new}).updates
    assert not new.info_keys["cost"].summed


def test_only_floats_can_be_summed():
    with pytest.raises(tl.UsageError, match=r"'hits'.*float32 or float64, got int8"):
        tl.CachedReplayBuffer(9, columns={"hits": tl.Column((), "int8", summed=True)})
