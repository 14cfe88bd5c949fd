"""Evaluation is unbiased, repeatable, and ends."""

import gymnasium as gym
import numpy as np
import pytest

from tests.collect.fakes import Fake, Remembering, assert_same_rows, build
from tests.toy_envs import Counter, Tagged
from tianshou_like.collect import evaluate
from tianshou_like.core.errors import UsageError
from tianshou_like.envs import make_envs


@pytest.mark.parametrize("workers", [0, 2])
def test_short_episodes_are_not_favoured(workers):
    with make_envs([lambda: Counter(1), lambda: Counter(10)], workers=workers) as envs:
        result = evaluate(Fake(envs), envs, 10)
        assert result.returns.tolist() == result.lengths.tolist() == [1] * 5 + [10] * 5
        assert (result.mean, result.std, result.n_capped) == (5.5, 4.5, 0)
        assert evaluate(Fake(envs), envs, 1).lengths.tolist() == [1]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_episode_is_capped_with_a_warning(workers):
    with make_envs([Counter, lambda: Counter(20), lambda: Counter(3)], workers=workers) as envs:  # noqa: SIM117
        with pytest.warns(UserWarning, match="3 of 7 evaluation episodes hit the cap of 20 steps"):
            result = evaluate(Fake(envs), envs, 7, max_steps=20)
    assert result.returns.tolist() == [20, 20, 20, 20, 20, 3, 3]
    assert result.n_capped == 3


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_call_repeats_exactly_whatever_came_before(seed, deterministic):
    envs = make_envs("Pendulum-v1", 2, seed=seed, max_episode_steps=10)
    collector = build(envs)
    first = evaluate(collector.policy, envs, 5, deterministic=deterministic)
    collector.collect(n_step=7)
    other = evaluate(collector.policy, envs, 5, deterministic=deterministic, seed=1)
    again = evaluate(collector.policy, envs, 5, deterministic=deterministic)
    assert first.returns.tolist() == again.returns.tolist()
    assert len({*first.returns, *other.returns}) == 10


def test_only_a_stochastic_evaluation_explores():
    actions = []

    class Watched(Tagged):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    envs = make_envs(lambda: Watched(length=20), seed=0)
    evaluate(Fake(envs), envs, 1)
    evaluate(Fake(envs), envs, 1, deterministic=False)
    assert set(actions[:20]) == {0}
    assert len(set(actions[20:])) > 10


def test_evaluating_changes_nothing_in_training():
    plain, watched = (build(make_envs("CartPole-v1", 2, seed=0), policy=Remembering) for _ in range(2))
    test_envs = make_envs("CartPole-v1", 2, seed=1)
    for _ in range(5):
        plain.collect(n_step=15)
        watched.collect(n_step=15)
        evaluate(watched.policy, test_envs, 2, deterministic=False)
    assert_same_rows(plain.buffer, watched.buffer)
    assert watched.env_steps == 75


def test_evaluating_on_the_training_envs_does_not_make_training_repeat_itself():
    collector = build(make_envs("Pendulum-v1", seed=0, max_episode_steps=5))
    for _ in range(3):
        collector.collect(n_step=3)
        evaluate(collector.policy, collector.envs, 1)
    episodes = collector.buffer.episodes()
    assert [len(episode) for episode in episodes] == [3, 3, 3]
    assert len(np.unique([episode.obs[0] for episode in episodes], axis=0)) == 3


def test_state_is_carried_and_zeroed():
    seen = []

    class Watching(Remembering):
        def act(self, obs, *, state, **options):
            seen.extend(zip(obs[:, 0], state["count"]))
            return super().act(obs, state=state, **options)

    envs = make_envs([lambda: Counter(3), lambda: Counter(5)])
    evaluate(Watching(envs), envs, 4)
    assert len(seen) == 16
    assert all(step == count for step, count in seen)


def test_bad_arguments_are_refused():
    envs = make_envs(Counter)
    with pytest.raises(UsageError, match="n_episode"):
        evaluate(Fake(envs), envs, 0)
    with pytest.raises(UsageError, match="observation_space"):
        evaluate(Fake(make_envs(Tagged)), envs, 1)


def test_an_id_is_built_as_a_pool_of_one_env():
    options = {"max_episode_steps": 10, "env_kwargs": {"g": 5.0}, "wrappers": [gym.wrappers.ClipAction]}
    envs = make_envs("Pendulum-v1", seed=0, **options)
    expected = evaluate(Fake(envs), envs, 3)
    assert evaluate(Fake(envs), "Pendulum-v1", 3, **options).returns.tolist() == expected.returns.tolist()
    assert expected.lengths.tolist() == [10] * 3
    with pytest.raises(UsageError, match="env_kwargs cannot be used with envs that are already built"):
        evaluate(Fake(envs), envs, 1, env_kwargs={"g": 1})


def test_a_plain_function_gets_one_observation_at_a_time():
    def balance(obs):
        return int(obs[2] + 0.5 * obs[3] > 0)

    assert evaluate(balance, make_envs("CartPole-v1", 2, seed=0, max_episode_steps=99), 3).mean == 99
    assert evaluate(lambda obs: 0, "CartPole-v1").lengths.max() < 12
    with pytest.raises(UsageError, match=r"function's action has shape \(2,\), expected \(\)"):
        evaluate(lambda obs: [0, 1], "CartPole-v1")
    with pytest.raises(UsageError, match="deterministic=False needs a policy"):
        evaluate(balance, "CartPole-v1", deterministic=False)


@pytest.mark.parametrize(
    "build_envs",
    [
        lambda: make_envs(Counter, max_episode_steps=35_040),
        lambda: make_envs(lambda: gym.wrappers.TimeLimit(Counter(), 35_040)),
        lambda: make_envs(gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Counter(), 35_040)])),
    ],
)
def test_a_time_limit_beyond_the_usual_cap_is_played_out(build_envs):
    with build_envs() as envs:
        result = evaluate(Fake(envs), envs, 1)
    assert (result.lengths.tolist(), result.n_capped) == ([35_040], 0)


def test_a_step_may_give_none_as_its_info():
    class Telling(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"t": self.t} if self.t % 2 else None

    assert evaluate(lambda obs: 0, lambda: Telling(4), 1, log_info=["t:sum"]).info_means == {"t:sum": 4}
