"""Envs do not disturb each other: not through process-wide generators, a shared object, or spare resets."""

# ruff: noqa: NPY002

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.collect.fakes import Fake, assert_same_rows, build
from tests.toy_envs import Counter
from tianshou_like.collect import evaluate
from tianshou_like.core.errors import UsageError
from tianshou_like.envs import make_envs

DRAWS = {"numpy": lambda: np.random.randn(), "torch": lambda: torch.rand(1).item(), "random": random.random}
draws = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


class Careless(Counter):
    """Pays what it last drew from a process-wide generator, which it does in the methods `where`."""

    def __init__(self, draw, where=("reset", "step"), length=3):
        super().__init__(length)
        self.draw, self.where = draw, where
        self.drawn = draw() if "init" in where else 0.0

    def reset(self, *, seed=None, options=None):
        if "reset" in self.where:
            self.drawn = self.draw()
        return super().reset(seed=seed)

    def step(self, action):
        if "step" in self.where:
            self.drawn = self.draw()
        obs, _, *rest = super().step(action)
        return obs, self.drawn, *rest


class Reseeding(Careless):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
            torch.manual_seed(seed)
            random.seed(seed)
        return super().reset(seed=seed)


@draws
@pytest.mark.parametrize(("where", "distinct"), [("init", 4), ("reset", 80), ("step", 80)])
def test_episodes_differ_between_envs_and_not_with_the_workers(draw, where, distinct):
    returns = []
    for workers in (0, 4):
        with make_envs(lambda: Careless(draw, [where]), 4, seed=0, workers=workers) as envs:
            returns.append(build(envs).collect(n_episode=80).returns.tolist())
    assert len(set(returns[0])) == distinct
    assert returns[0] == returns[1]


@draws
def test_a_draw_too_late_to_be_noticed_still_differs_between_workers_and_repeats(draw):
    class Late(Counter):
        def step(self, action):
            obs, _, terminated, *rest = super().step(action)
            return obs, draw() if terminated else 0.0, terminated, *rest

    with make_envs(lambda: Late(50), 2, workers=2) as envs:
        first, again = (evaluate(Fake(envs), envs, 4).returns.tolist() for _ in range(2))
    assert len(set(first)) == 4
    assert first == again


@draws
@pytest.mark.parametrize("env", [Careless, Reseeding])
@pytest.mark.parametrize("seed", [0, None])
def test_evaluation_repeats_and_leaves_training_alone(draw, env, seed):
    def run(evaluating):
        Reseeding(draw).reset(seed=5)
        envs = make_envs(lambda: env(draw), 2, seed=seed)
        envs.root_seed = 0  # without a seed, the envs draw from the generators that were just seeded
        collector, scores = build(envs), set()
        for _ in range(4):
            collector.collect(n_step=25)
            if evaluating:
                scores.add(evaluate(collector.policy, lambda: env(draw), 2).mean)
        assert len(scores) == evaluating
        return collector.buffer

    assert_same_rows(run(False), run(True))


@draws
def test_the_callers_streams_stay_where_they_were(draw):
    def two_draws(between):
        Reseeding(draw, where=()).reset(seed=5)
        first = draw()
        between()
        return first, draw()

    def use_envs():
        envs = make_envs(lambda: Reseeding(draw, ["init", "reset", "step"]), 2, seed=0)
        build(envs).collect(n_step=8)
        evaluate(lambda obs: int(draw() > 0.5), Counter, 1, max_episode_steps=3)

    assert two_draws(use_envs) == two_draws(lambda: None)


@draws
@pytest.mark.filterwarnings("error:the running episodes")
def test_such_an_env_resumes_exactly(draw):
    steady, resumed = (build(make_envs(lambda: Careless(draw), 2, seed=0, replay=True)) for _ in range(2))
    steady.collect(n_step=100)
    resumed.set_state(steady.get_state())
    assert steady.collect(n_step=20).returns.tolist() == resumed.collect(n_step=20).returns.tolist()


def test_an_env_serves_one_open_pool_at_a_time():
    env = Counter(3)
    first = make_envs(lambda: env)
    vector = SyncVectorEnv([Counter])
    holder = make_envs(vector)
    for again in (lambda: gym.Wrapper(env), SyncVectorEnv([lambda: env]), vector):
        with pytest.raises(UsageError, match="another open pool holds the same env"):
            make_envs(again)
    assert build(holder).collect(n_step=1).n_step == 1
    with make_envs(lambda: env, workers=1) as copied:
        assert evaluate(Fake(copied), copied, 1).mean == 3
    first.close()
    make_envs(lambda: env)  # and dropped
    assert evaluate(lambda obs: 0, lambda: env, 1).mean == 3
    with pytest.raises(UsageError, match="same env again"):
        make_envs(SyncVectorEnv([lambda: env] * 2))


class Cases(Counter):
    """Each reset moves on to the next of five cases, whose number is its reward."""

    def __init__(self, length=1):
        super().__init__(length)
        self.resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float((self.resets - 1) % 5), *rest


@pytest.mark.parametrize(
    "pool",
    [
        lambda: make_envs(Cases),
        lambda: make_envs(Cases, workers=1),
        lambda: make_envs(SyncVectorEnv([Cases])),
        lambda: make_envs(SyncVectorEnv([Cases], autoreset_mode=AutoresetMode.DISABLED)),
    ],
    ids=["local", "workers", "next step", "disabled"],
)
def test_two_evaluations_play_the_same_cases(pool):
    with pool() as envs:
        assert [evaluate(Fake(envs), envs, 5).returns.tolist() for _ in range(2)] == [[0, 1, 2, 3, 4]] * 2
        assert build(envs).collect(n_episode=2).returns.tolist() == [0, 1]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_env_is_reset_once_for_each_episode_that_it_plays(workers):
    with make_envs([lambda: Cases(None), Cases, Cases], workers=workers) as envs:
        with pytest.warns(UserWarning, match="cap"):
            evaluate(Fake(envs), envs, 2, max_steps=3)
        assert envs.get_attr("resets") == (1, 1, 0)
        with pytest.warns(UserWarning, match="cap"):
            evaluate(Fake(envs), envs, 7, max_steps=3)
        assert envs.get_attr("resets") == (4, 3, 2)


def test_an_env_that_sat_out_an_evaluation_is_still_seeded():
    def starts():
        envs = make_envs("CartPole-v1", 3, seed=0)
        evaluate(Fake(envs), envs, 1)
        return envs.reset().tolist()

    assert starts() == starts()
