"""Gymnasium vector envs give the same rows as our own pools, in every autoreset mode."""

import cProfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from tests.collect.fakes import Fake, Remembering, assert_same_rows, build, check_tagged
from tests.toy_envs import Counter, Masked, Tagged
from tianshou_like.collect import AsyncCollector, Collector, evaluate
from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs import make_envs

UNEVEN = [partial(Tagged, tag, length) for tag, length in enumerate((1, 3, 10))]


@pytest.fixture(params=[*AutoresetMode, "wrapped"], ids=str)
def vector(request):
    """Builds a pool. Behind a wrapper, next-step mode has to sit through the step that is no transition."""
    if request.param == "wrapped":
        return lambda factories: make_envs(VectorWrapper(SyncVectorEnv(factories)))
    return lambda factories: make_envs(SyncVectorEnv(factories, autoreset_mode=request.param))


@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
def test_no_row_crosses_an_ending(vector, kind):
    collector = build(vector([lambda: Counter(3)]), kind)
    assert collector.collect(n_step=9).returns.tolist() == [3, 3, 3]
    rows = collector.buffer.transitions()
    assert np.hstack([rows.obs, rows.obs_next]).tolist() == [[0, 1], [1, 2], [2, 3]] * 3
    assert rows.terminated.tolist() == [False, False, True] * 3


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("cls", [SyncVectorEnv, AsyncVectorEnv])
def test_the_rows_equal_those_of_our_own_pool(mode, cls):
    factories = [partial(gym.make, "CartPole-v1")] * 2
    with make_envs(cls(factories, autoreset_mode=mode), seed=4) as envs:
        theirs, ours = build(envs), build(make_envs(factories, seed=4))
        assert theirs.collect(n_step=200).n_episode == ours.collect(n_step=200).n_episode > 3
    assert_same_rows(theirs.buffer, ours.buffer)


def test_the_surplus_is_held_for_the_next_call(vector):
    collector, total = build(vector(UNEVEN), policy=Remembering), 0
    assert collector.rollout_multiple == 3
    for n_step in [1, 7, 10, 2] * 3:
        total += n_step
        assert collector.collect(n_step=n_step).n_step == n_step
        rows = check_tagged(collector.buffer)
        assert len(rows) == total
    assert (rows.count == rows.obs[:, 2]).all()
    assert len(collector.buffer.episodes()) <= rows.terminated.sum() + 3


def test_episode_quotas_hold_although_every_env_steps(vector):
    collector = build(vector(UNEVEN))
    assert sorted(collector.collect(n_episode=6).lengths) == [1, 1, 3, 3, 10, 10]
    assert len(collector.buffer) == 28
    collector.collect(n_step=8)
    assert len(check_tagged(collector.buffer)) == 36
    assert evaluate(collector.policy, collector.envs, 7).lengths.tolist() == [1, 1, 1, 3, 3, 10, 10]


def test_an_endless_env_is_capped(vector):
    envs = vector([Counter, lambda: Counter(2)])
    with pytest.warns(UserWarning, match="cap"):
        assert evaluate(Fake(envs), envs, 4, max_steps=5).lengths.tolist() == [5, 5, 2, 2]


@pytest.mark.parametrize("where", ["info", "obs"])
def test_masks_and_info_belong_to_their_step(vector, where):
    class Telling(Masked):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "t": self.t}

    collector = build(vector([partial(Telling, n, n=20, where=where) for n in (2, 3)]), info_keys=["t"])
    collector.collect(n_step=20, random=True)
    rows = collector.buffer.transitions()
    assert (rows.info["t"] == (rows.obs_next["t"] if where == "obs" else rows.obs_next)[:, 0]).all()
    assert (rows.mask_next.sum(axis=1) == np.where(rows.terminated, 0, 3)).all()
    assert rows.mask[np.arange(20), rows.act].all()


def test_a_native_vector_env_keeps_its_episodes_whole():
    env = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    collector = build(make_envs(env, seed=0))
    result = collector.collect(n_step=501)
    assert result.n_episode > 10
    assert result.returns.tolist() == result.lengths.tolist()
    for episode in collector.buffer.episodes():
        assert np.abs(episode.obs[0]).max() <= 0.05
        np.testing.assert_allclose(
            episode.obs_next[:, 0], episode.obs[:, 0] + 0.02 * episode.obs[:, 1], atol=1e-6
        )


def test_an_error_keeps_its_traceback(vector):
    with pytest.raises(EnvError, match=r"(?s)ZeroDivisionError in step.*Traceback"):
        build(vector([lambda: Tagged(on_step=lambda _: 1 / 0)])).collect(n_step=1)


def test_totals_of_info_count_only_the_steps_that_gave_the_key(vector):
    class Telling(Counter):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "odd": -float(self.t)} if self.t % 2 else info

    envs = vector([partial(Telling, length) for length in (2, 3, 5)])
    score = evaluate(Fake(envs), envs, 6, log_info=["odd", "odd:sum", "odd:mean", "odd:max"])
    assert {name: values.tolist() for name, values in score.info.items()} == {
        "odd": [-1, -1, -3, -3, -5, -5],
        "odd:sum": [-1, -1, -4, -4, -9, -9],
        "odd:mean": [-1, -1, -2, -2, -3, -3],
        "odd:max": [-1] * 6,
    }


def test_final_observations_of_a_tuple_space_stay_with_their_env(vector):
    """Two envs that end together, with two parts each, would fit the board if they were transposed."""

    def paired(tag):
        space = gym.spaces.Tuple([gym.spaces.Discrete(99)] * 2)
        return gym.wrappers.TransformObservation(Counter(2), lambda obs: (tag, 10 + int(obs[0])), space)

    collector = build(vector([partial(paired, 0), partial(paired, 1)]))
    collector.collect(n_step=8)
    rows = collector.buffer.transitions()
    assert (rows.obs_next[0] == rows.env_id).all()
    assert (rows.obs_next[1] == rows.obs[1] + 1).all()
    assert (rows.obs_next[1][rows.terminated] == 12).sum() == 4


def test_a_native_vector_env_costs_no_python_call_for_each_env():
    def calls(num_envs):
        collector = build(make_envs(gym.make_vec("CartPole-v1", num_envs), seed=0))
        collector.collect(n_step=30 * num_envs)
        with cProfile.Profile(builtins=False) as profile:
            assert collector.collect(n_step=10 * num_envs).n_episode > num_envs / 5
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1024) < 1.5 * calls(128)


@pytest.mark.parametrize("number", [2.0, np.float32(2), np.array(2)], ids=repr)
def test_one_number_in_info_stands_for_all_envs_and_none_for_no_info(number):
    class Telling(VectorWrapper):
        def step(self, actions):
            obs, rew, terminated, truncated, _ = self.env.step(actions)
            return obs, rew, terminated, truncated, {"level": number} if obs[0, 0] % 2 else None

    envs = make_envs(Telling(SyncVectorEnv([lambda: Counter(4)] * 3)))
    assert evaluate(Fake(envs), envs, 3, log_info=["level:sum"]).info["level:sum"].tolist() == [4, 4, 4]


def test_a_vector_env_in_the_style_of_supersuit_is_pointed_to_the_parallel_env():
    class Concatenated(gym.vector.VectorEnv):
        num_envs, observation_space, action_space = 4, gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    with pytest.raises(UsageError, match="a factory of the PettingZoo parallel env"):
        make_envs(Concatenated())
