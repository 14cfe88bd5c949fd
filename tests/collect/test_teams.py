"""Collecting and evaluating in PettingZoo envs, compared with what the envs themselves noted."""

from functools import partial

import imageio_ffmpeg
import numpy as np
import pytest

from tests.collect.fakes import Remembering, assert_same_rows, build
from tests.team_envs import Fragile, Shifts
from tianshou_like.collect import AsyncCollector, Collector, evaluate, record_video
from tianshou_like.core.errors import UsageError
from tianshou_like.envs import make_envs

SIZE = 4
FIXED = {"a": (0, 2, "terminated"), "b": (0, 4, "truncated"), "c": (1, 3, "truncated")}


def numbers(obs):
    return obs["numbers"] if isinstance(obs, dict) else obs


def check_runs(buffer):
    """Each run of linked rows is one agent's unbroken shift, and each row holds that agent's own step."""
    for run in buffer.episodes():
        obs, obs_next = numbers(run.obs), numbers(run.obs_next)
        assert (obs[:, 1] == run.env_id % SIZE).all()
        assert (obs_next[:, :3] == obs[:, :3] + [0, 0, 1]).all()
        assert (obs_next[:, 3] == run.act).all()
        assert (obs[1:] == obs_next[:-1]).all()
        if "count" in run:  # the policy's memory began with the shift, and followed this agent alone
            assert run.count.tolist() == list(range(len(run)))
            assert (run.chosen == run.act).all()


def check_against_logs(collector):
    """The buffer holds every action that an agent took, but for the few that are held back."""
    logs, rows = collector.envs.get_attr("log"), collector.buffer.transitions()
    columns = *numbers(rows.obs)[:, :3].T, rows.act, rows.rew, rows.terminated, rows.truncated
    stored = np.column_stack(columns).tolist()
    for i in range(collector.envs.num_envs):
        taken = [list(map(float, row)) for row in logs[i // SIZE] if row[1] == i % SIZE]
        own = [row for row, env_id in zip(stored, rows.env_id) if env_id == i]
        assert own == taken[: len(taken) - (i in collector.envs.stepped)]
    check_runs(collector.buffer)


def episodes_of(log):
    """The team's return and the number of rounds of each episode in a log, by its tag."""
    episodes = {}
    for tag, _, t, _, reward, *_ in log:
        episodes[tag] = (episodes.get(tag, (0, 0))[0] + reward, t + 1)
    return list(episodes.values())


@pytest.mark.parametrize(
    ("kind", "workers", "mask"),
    [(Collector, 0, None), (Collector, 0, "obs"), (Collector, 2, "info"), (AsyncCollector, 2, None)],
)
def test_any_mix_of_counts_is_exact(kind, workers, mask):
    rng = np.random.default_rng(0)
    with make_envs(partial(Shifts, mask), 3, seed=0, workers=workers) as envs:
        collector, reported = build(envs, kind, Remembering), []
        for count in rng.integers(1, 12, 60).tolist():
            before = len(collector.buffer)
            unit = "n_episode" if count < 4 and rng.random() < 0.5 else "n_step"
            result = collector.collect(**{unit: count})
            assert getattr(result, unit) == count
            assert len(collector.buffer) - before == result.n_step
            reported += zip(result.returns.tolist(), result.lengths.tolist())
        check_against_logs(collector)
        played = [episode for log in envs.get_attr("log") for episode in episodes_of(log)]
    assert len(played) - 3 <= len(reported) == collector.n_episode
    for episode in reported:
        played.remove(episode)
    rows = collector.buffer.transitions()
    assert set(rows.env_id % SIZE) == {0, 1, 2}
    if mask:
        for obs, stored in ((rows.obs, rows.mask), (rows.obs_next, rows.mask_next)):
            assert (stored == (np.arange(3) != numbers(obs)[:, 1:3].sum(1, keepdims=True) % 3)).all()


@pytest.mark.parametrize(("kind", "workers"), [(Collector, 0), (AsyncCollector, 2)])
def test_a_rollout_has_less_than_one_round_from_before_the_update(kind, workers):
    with make_envs(Shifts, 4, seed=0, workers=workers) as envs:
        collector, stale = build(envs, kind, Remembering, on_policy=True), []
        for version in range(40):
            collector.policy.version = version
            collector.collect(n_step=13)
            stale.append(int((collector.buffer.transitions().version != version).sum()))
            collector.buffer.clear()
    assert 0 < max(stale) <= 2  # three agents ever play


def test_single_steps_go_round_the_envs():
    with make_envs(partial(Shifts, shifts=dict.fromkeys("abc", (0, 5, "truncated"))), 3, seed=0) as envs:
        collector = build(envs)
        for _ in range(18):
            collector.collect(n_step=1)
    assert np.bincount(collector.buffer.transitions().env_id).tolist() == [2, 2, 2, 0] * 2 + [2, 2, 2]


def test_workers_give_the_same_rows():
    buffers = []
    for workers in (0, 2):
        with make_envs(partial(Shifts, "info"), 3, seed=1, workers=workers) as envs:
            collector = build(envs)
            for count in (7, 1, 30, 2, 50):
                collector.collect(n_step=count, random=count == 30)
            buffers.append(collector.buffer)
    assert_same_rows(*buffers)


def test_info_is_stored_for_each_agent_and_logged_as_their_mean():
    with make_envs(partial(Shifts, shifts=FIXED), seed=0) as envs:
        collector = build(envs, info_keys=["cost"])
        collector.log_info(["cost:sum", "cost"])
        info = collector.collect(n_episode=1).info
        rows = collector.buffer.transitions()
        assert (rows.info["cost"] == rows.env_id + 1).all()
        assert (info["cost:sum"].tolist(), info["cost"].tolist()) == ([1.5 + 2 + 2.5 + 2], [2])
        with pytest.raises(UsageError, match=r"stores info\['price'\], but the info of 'a' has \['cost'\]"):
            build(envs, info_keys=["price"]).collect(n_step=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_collector_resumes_exactly_from_any_step(workers):
    def start():
        return build(
            make_envs(partial(Shifts, "info"), 3, seed=2, workers=workers, replay=True), policy=Remembering
        )

    counts, n_held = [5, 1, 1, 7, 2, 3, 8, 1, 4, 6, 1, 2, 9, 5], 0
    unbroken, broken = start(), start()
    for turn, count in enumerate(counts):
        results = []
        for collector in (unbroken, broken):
            results.append(collector.collect(n_step=count).returns.tolist())
            collector.envs.set_attr("bonus", float(turn))
        assert results[0] == results[1]
        n_held += bool(broken.envs.stepped)
        state, buffer = broken.get_state(), broken.buffer
        np.testing.assert_equal(state["running"], unbroken.get_state()["running"])
        broken.envs.close()
        fresh = start()
        broken = Collector(fresh.policy, fresh.envs, buffer)
        broken.set_state(state)
    for collector in (unbroken, broken):
        collector.collect(n_step=30)
        collector.envs.close()
    assert n_held > 1
    assert_same_rows(unbroken.buffer, broken.buffer)


def test_without_replay_a_resume_cuts_the_episodes():
    with make_envs(partial(Shifts, shifts=FIXED), seed=0) as envs:
        first = build(envs, policy=Remembering)
        first.collect(n_step=3)
        state = first.get_state()
    with make_envs(partial(Shifts, shifts=FIXED), seed=0) as envs:
        second = Collector(first.policy, envs, first.buffer)
        with pytest.warns(UserWarning, match="replay is off"):
            second.set_state(state)
        assert second.collect(n_episode=1).n_step == 8
    check_runs(second.buffer)


def test_a_restarted_worker_cuts_all_its_agents(tmp_path):
    (fuse := tmp_path / "fuse").touch()
    with make_envs(partial(Fragile, fuse), 1, seed=0, workers=1, max_restarts=1) as envs:
        collector = build(envs, policy=Remembering)
        with pytest.warns(UserWarning, match="restarting the worker of env 0"):
            assert [collector.collect(n_step=5).n_step for _ in range(10)] == [5] * 10
    assert len(collector.buffer) == 50
    check_runs(collector.buffer)


def test_an_interrupt_after_storing_leaves_the_counts_right(monkeypatch):
    def interrupt(ids):
        raise KeyboardInterrupt

    shifts = dict.fromkeys("abc", (0, 1, "truncated"))
    for n_step, n_episode in ((5, 1), (6, 2)):
        with make_envs(partial(Shifts, shifts=shifts), 2, seed=0) as envs:
            collector = build(envs)
            monkeypatch.setattr(envs, "advance", interrupt)
            with pytest.raises(KeyboardInterrupt):
                collector.collect(n_step=n_step)
            assert (collector.env_steps, collector.n_episode) == (n_step, n_episode)


def test_an_evaluation_takes_each_envs_first_episodes_whole():
    with make_envs(Shifts, 3, seed=0) as envs:
        scores = evaluate(Remembering(envs), envs, 8)
        played = [episodes_of(log) for log in envs.get_attr("log")]
        assert evaluate(Remembering(envs), envs, 8).returns.tolist() == scores.returns.tolist()
    assert list(map(len, played)) == [3, 3, 2]
    assert list(zip(scores.returns, scores.lengths)) == [episode for own in played for episode in own]
    assert len(set(scores.lengths)) > 2
    assert (sum(scores.agent_returns[agent] for agent in "abc") == scores.returns).all()


def test_each_agents_return_and_the_cap_on_rounds():
    source = partial(Shifts, shifts=FIXED)
    scores = evaluate(lambda obs: 0, source, 1)
    np.testing.assert_equal(scores.agent_returns, {"a": [2], "b": [40], "c": [200], "never": [np.nan]})
    with pytest.warns(UserWarning, match="hit the cap"):
        capped = evaluate(lambda obs: 0, source, 2, max_steps=2)
    assert (capped.returns.tolist(), capped.lengths.tolist()) == ([122, 122], [2, 2])
    assert capped.agent_returns["c"].tolist() == [100, 100]
    assert evaluate(lambda obs: 0, "CartPole-v1", 1).agent_returns == {}


def test_a_video_has_a_frame_for_each_round(tmp_path):
    path = tmp_path / "team.mp4"
    scores = record_video(lambda obs: 0, Shifts, path, env_kwargs={"shifts": FIXED}, max_episode_steps=3)
    assert (scores.returns.tolist(), scores.lengths.tolist()) == ([232], [3])
    reader = imageio_ffmpeg.read_frames(str(path))
    assert next(reader)["fps"] == 5
    frames = [np.frombuffer(frame, np.uint8).reshape(SIZE, -1) for frame in reader]
    at_work = [(frame.mean(axis=1) > 128).tolist() for frame in frames]
    assert at_work == [[1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 0], [0, 1, 0, 0]]
