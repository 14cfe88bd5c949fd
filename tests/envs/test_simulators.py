"""Batched simulators give the rows that they took, whatever their style."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from tests.collect.fakes import Fake, Remembering, build
from tests.envs.simulators import (
    LIMIT,
    IsaacStyle,
    MjlabStyle,
    RecentIsaacStyle,
    RslRlStyle,
    RslRlWrapper,
    TensorVectorEnv,
    check_rows,
)
from tests.toy_envs import Counter
from tianshou_like.collect import Collector, evaluate
from tianshou_like.core.errors import UsageError
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import make_envs, tensors

STYLES = {
    "isaac": (IsaacStyle, False),
    "recent isaac": (RecentIsaacStyle, True),
    "tensor vector env": (TensorVectorEnv, True),
    "mjlab": (MjlabStyle, True),
    "rsl_rl": (RslRlStyle, False),
    "rsl_rl with final_obs": (partial(RslRlStyle, gives_final=True), True),
    "mjlab for rsl_rl": (RslRlWrapper, True),
}
each_style = pytest.mark.parametrize(("style", "has_final"), STYLES.values(), ids=STYLES)


@each_style
@pytest.mark.parametrize("stagger", [False, True])
def test_the_rows_are_the_steps_that_the_simulator_took(style, has_final, stagger):
    sim = style()
    collector = build(make_envs(sim, seed=0, stagger=stagger), policy=Remembering)
    returns = [r for n_step in (3, 41, 1, 102) for r in collector.collect(n_step=n_step).returns]
    assert len(collector.buffer) == 147
    check_rows(collector.buffer, sim, has_final=has_final)
    rows = collector.buffer.transitions()
    assert (rows.count == rows.obs["policy"][:, 2]).all()
    ended = [one for one in collector.buffer.episodes() if one.terminated[-1] or one.truncated[-1]]
    assert sorted(returns) == sorted(one.rew.sum() for one in ended)


@each_style
def test_an_evaluation_counts_only_episodes_that_it_saw_whole(style, has_final):
    envs = make_envs(style(2))
    build(envs).collect(n_step=4)  # a VecEnv without a reset stays in mid-episode
    score = evaluate(Fake(envs), envs, 4)
    assert sorted(score.lengths) == [3, LIMIT, LIMIT, LIMIT]
    assert sorted(score.returns) == [0.75, 3.5, 10.5, 10.5]


def test_staggered_episodes_end_at_all_steps_and_are_marked():
    result = build(make_envs(IsaacStyle(200), seed=0, stagger=True)).collect(n_step=200 * LIMIT)
    assert set(result.lengths) == set(range(1, LIMIT + 1))
    assert result.is_whole[result.lengths == LIMIT].all()
    assert not result.is_whole[(result.lengths < LIMIT) & (result.lengths != 3)].any()


def test_a_wrapped_simulator_is_stepped_through_its_wrapper():
    sim = IsaacStyle()
    envs = make_envs(gym.wrappers.TransformReward(sim, torch.neg))
    assert build(envs).collect(n_episode=2).returns.tolist() == [-3.5, -10.5]


def test_closing_restores_the_cfg():
    sim = MjlabStyle()
    with make_envs(sim) as envs:
        assert not sim.cfg.auto_reset
        assert not envs.may_lack_final_obs
    assert sim.cfg.auto_reset
    assert sim.closed


def test_metrics_come_from_steps_and_from_the_resets_after_endings():
    envs = make_envs(MjlabStyle())
    build(envs).collect(n_step=5 * LIMIT)
    assert envs.metrics == {"/Reward/pace": (3.5, 7), "level (mean)": (7, 7), "Episode/resets": (5, 1)}


def test_action_bound_closes_only_the_actions_that_have_no_bound():
    sim = IsaacStyle()
    sim.single_action_space = Box(np.float32([-np.inf, 0]), np.float32([np.inf, 9]))
    assert make_envs(sim, action_bound=2).action_space == Box(np.float32([-2, 0]), np.float32([2, 9]))
    with pytest.raises(UsageError, match="action_bound cannot be used without a batched simulator"):
        make_envs("Pendulum-v1", action_bound=2)


def test_one_packed_copy_keeps_every_dtype_and_shape():
    grid = torch.arange(6.0).reshape(2, 3)
    given = [grid.T, torch.tensor([True, False, True]), grid[1, 2].double(), grid[:, 1].long(), grid[:0]]
    for array, tensor in zip(tensors._download(given), given, strict=True):
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)
    assert tensors.to_host({"a": grid.bfloat16().requires_grad_()})["a"].tolist() == grid.tolist()


class Tensors(VectorWrapper):
    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return torch.from_numpy(obs), info

    def step(self, action):
        *values, info = self.env.step(action.numpy())
        return *map(torch.from_numpy, values), info


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_of_tensors_keeps_its_autoreset_mode(mode):
    collector = build(make_envs(Tensors(SyncVectorEnv([lambda: Counter(3)], autoreset_mode=mode))))
    collector.collect(n_step=6)
    rows = collector.buffer.transitions()
    assert np.hstack([rows.obs, rows.obs_next]).tolist() == [[0, 1], [1, 2], [2, 3]] * 2


def test_a_vector_env_that_resets_within_the_step_has_to_say_so(monkeypatch):
    monkeypatch.setitem(gym.vector.VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # as ale-py

    class Silent(gym.vector.VectorEnv):
        num_envs, single_observation_space, single_action_space = 1, Box(0, 9, (1,)), Box(0, 1, (1,))

        def reset(self, **options):
            self.t = 0
            return np.float32([[0]]), {}

        def step(self, action):
            self.t = (self.t + 1) % 3
            return np.float32([[self.t]]), np.ones(1), np.zeros(1, bool), np.array([self.t == 0]), {}

    with pytest.raises(UsageError, match=r"metadata = \{'autoreset_mode'"):
        build(make_envs(Silent())).collect(n_step=6)
    Silent.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    collector = build(make_envs(Silent()))
    collector.collect(n_step=6)
    assert collector.buffer.transitions().obs_next.ravel().tolist() == [1, 2, 2] * 2


def test_final_observations_need_a_row_for_every_env():
    class Short(IsaacStyle):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"final_obs": self.groups(self.final[result[2] | result[3]])}

    with pytest.raises(UsageError, match="a row for each of 5 envs, got 3"):
        build(make_envs(Short())).collect(n_step=100)


@pytest.mark.parametrize("style", [IsaacStyle, MjlabStyle, RslRlStyle])
def test_no_line_runs_once_for_each_env_even_when_all_end_together(style):
    def lines(num_envs):
        envs = make_envs(style(num_envs))
        collector = Collector(Remembering(envs), envs, CachedReplayBuffer(30 * num_envs, num_envs))
        collector.collect(n_step=2 * LIMIT * num_envs)
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace if "/tianshou_like/" in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            assert collector.collect(n_step=LIMIT * num_envs + 1).n_episode >= num_envs
        finally:
            sys.settrace(None)
        return count

    lines(4)  # compiles the kernels
    assert lines(400) < 1.2 * lines(20)
