"""The real envpool as a source, stepping subsets and running asynchronously."""

import numpy as np
import pytest

from tests.collect.fakes import Fake, Remembering, assert_same_rows, build
from tianshou_like.collect import AsyncCollector, Collector, evaluate
from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs import make_envs

envpool = pytest.importorskip("envpool")

batch_sizes = pytest.mark.parametrize("batch_size", [5, 3, 1])


def cartpoles(batch_size, **options):
    return make_envs("envpool:CartPole-v1", 5, seed=0, env_kwargs={"batch_size": batch_size}, **options)


def check_cartpole(buffer):
    """Every row obeys the cart's physics under its own action, and episodes begin at a reset."""
    rows = buffer.transitions()
    np.testing.assert_allclose(rows.obs_next[:, 0], rows.obs[:, 0] + 0.02 * rows.obs[:, 1], atol=1e-6)
    assert ((rows.obs_next[:, 1] > rows.obs[:, 1]) == rows.act).all()
    assert (rows.rew == 1).all()
    for episode in buffer.episodes():
        assert np.abs(episode.obs[0]).max() <= 0.05
        assert (episode.obs[1:] == episode.obs_next[:-1]).all()
        assert episode.count.tolist() == list(range(len(episode)))
    return rows


@batch_sizes
@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
def test_counts_are_exact_and_rows_are_real(kind, batch_size):
    with cartpoles(batch_size) as envs:
        collector = build(envs, kind, Remembering)
        for _ in range(3):
            for n_step in (1, 7, 10, 200):
                assert collector.collect(n_step=n_step).n_step == n_step
            collector.reset()
        episodes = collector.collect(n_episode=7)
        collector.collect(n_step=9)
    assert episodes.n_episode == 7
    rows = check_cartpole(collector.buffer)
    assert len(rows) == 3 * 218 + episodes.lengths.sum() + 9
    assert (rows.terminated | rows.truncated).sum() == collector.n_episode


def test_a_subset_is_stepped_alone():
    with cartpoles(5) as envs:
        collector = build(envs, on_policy=True, info_keys=["elapsed_step"])
        collector.collect(n_step=7)
        assert (collector.rollout_multiple, envs.stepped) == (1, [])
    assert collector.buffer.transitions().info["elapsed_step"].tolist() == [1, 2, 1, 2, 1, 1, 1]


@batch_sizes
def test_evaluation_repeats_and_a_time_limit_truncates(batch_size):
    options = {"seed": 0, "max_episode_steps": 6, "env_kwargs": {"batch_size": batch_size}}
    with make_envs("envpool:Pendulum-v1", 5, **options) as envs:
        first, again = (evaluate(Fake(envs), envs, 7) for _ in range(2))
        collector = build(envs)
        collector.collect(n_episode=5)
    assert first.lengths.tolist() == [6] * 7
    assert len(set(first.returns)) == 7
    if batch_size != 3:  # filling up the last batch resets whichever env was fastest once more
        assert first.returns.tolist() == again.returns.tolist()
    rows = collector.buffer.transitions()
    assert (rows.truncated.sum(), rows.terminated.sum()) == (5, 0)


def test_a_seed_fixes_the_steps():
    buffers = []
    for seed in (0, 0, 1):
        with make_envs("envpool:HalfCheetah-v4", 3, seed=seed) as envs:
            collector = build(envs)
            collector.collect(n_step=20)
            buffers.append(collector.buffer)
    assert_same_rows(*buffers[:2])
    assert (buffers[0].transitions().obs != buffers[2].transitions().obs).all()


@pytest.mark.parametrize("built_by_user", [False, True])
def test_an_interrupt_never_leads_to_a_hang_or_a_wrong_row(built_by_user):
    source = envpool.make_gymnasium("CartPole-v1", num_envs=3) if built_by_user else "envpool:CartPole-v1"
    with make_envs(source, 3) as envs:
        collector = build(envs, policy=Remembering)
        collector.collect(n_step=100)
        receive = envs._env.recv

        def interrupted():
            receive()
            raise KeyboardInterrupt

        envs._env.recv = interrupted
        with pytest.raises(KeyboardInterrupt):
            collector.collect(n_step=3)
        if built_by_user:
            with pytest.raises(EnvError, match="interrupted"):
                collector.collect(n_step=30)
        else:
            collector.collect(n_step=30)
    assert len(check_cartpole(collector.buffer)) == (100 if built_by_user else 130)


def test_what_cannot_work_is_refused():
    with pytest.raises(UsageError, match="did you mean 'CartPole-v1'"):
        make_envs("envpool:Cartpol-v1")
    with pytest.raises(UsageError, match="gravty"):
        make_envs("envpool:CartPole-v1", env_kwargs={"gravty": 1})
    with pytest.raises(UsageError, match="make_gymnasium"):
        make_envs(envpool.make_dm("CartPole-v1"))
    with cartpoles(3) as envs, pytest.raises(UsageError, match="on-policy"):
        build(envs, on_policy=True)
