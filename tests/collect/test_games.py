"""Games in turns, and opponents: the rows that are stored, against PettingZoo's own loop."""

import os
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo.test import api_test

import tianshou_like as tl
from tests.collect.fakes import Fake, Remembering, assert_same_rows, build
from tests.games import Brawl, Nim, plain_loop, take
from tests.team_envs import Shifts, Signs
from tianshou_like.core.acting import Action
from tianshou_like.core.errors import UsageError


def numbers(obs):
    return obs["numbers"] if isinstance(obs, dict) else obs


def steps_of(rows):
    columns = numbers(rows.obs), rows.act, rows.rew, rows.terminated, rows.truncated, numbers(rows.obs_next)
    lists = [column.tolist() for column in (*columns, rows.info["moves"])]
    return [tuple(tuple(value) if isinstance(value, list) else value for value in row) for row in zip(*lists)]


def check_against_plain_loop(envs, buffer, opponents=()):
    """The buffer has each step that was finished, but for those still on the board, and no other."""
    played = [game for own in envs.get_attr("games") for game in own]
    expected = {step for seed, moves in played for step in plain_loop(Brawl(), seed, moves, opponents)[0]}
    rows = buffer.transitions()
    stored = steps_of(rows)
    assert set(stored) <= expected
    assert len(set(stored)) == len(stored) == len(expected) - len(envs.stepped)
    streams = [envs.agents[i % len(envs.agents)] for i in rows.env_id]
    assert streams == [Brawl.possible_agents[int(k)] for k in numbers(rows.obs)[:, 1]]
    for episode in buffer.episodes():
        assert (numbers(episode.obs)[1:] == numbers(episode.obs_next)[:-1]).all()
    return rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env", [Brawl(), Nim()])
def test_our_games_pass_pettingzoos_own_test(env):
    api_test(env, num_cycles=30)


@pytest.mark.parametrize("opponents", [{}, {"b": "random"}, {"a": "past", "c": "past"}])
@pytest.mark.parametrize(
    ("cls", "mask", "workers", "kind"),
    [
        (tl.PPOPolicy, "obs", 0, tl.Collector),
        (tl.PPOPolicy, None, 2, tl.AsyncCollector),
        (tl.DQNPolicy, "info", 0, tl.Collector),
        (tl.DQNPolicy, "info", 2, tl.Collector),
    ],
)
def test_rows_are_those_of_a_plain_loop(cls, mask, workers, kind, opponents):
    with tl.make_envs(partial(Brawl, mask), 3, seed=0, workers=workers, opponents=opponents) as envs:
        assert envs.agents == tuple(agent for agent in "abc" if agent not in opponents)
        policy = cls(envs.observation_space, envs.action_space, hidden_sizes=(4,), seed=0, backend="torch")
        buffer = tl.CachedReplayBuffer(1000, envs.num_envs, info_keys=["moves"])
        collector, total = kind(policy, envs, buffer), 0
        for count in (1, 2, 7, 1, 1, 30, 4, 50):
            total += count
            assert collector.collect(n_step=count).n_step == count
            assert len(buffer) == total
        rows = check_against_plain_loop(envs, buffer, opponents)
    assert rows.terminated.any()
    assert rows.truncated.any()
    if mask:
        assert (rows.mask == (np.arange(3) != numbers(rows.obs)[:, 2:3] % 3)).all()
        goes_on = ~(rows.terminated | rows.truncated)
        assert (rows.mask_next == (np.arange(3) != numbers(rows.obs_next)[:, 2:3] % 3))[goes_on].all()
        assert rows.mask_next[rows.truncated].any(axis=1).all()
    if policy.on_policy:
        chosen = policy.predict_distribution(rows.obs).logits.numpy()[np.arange(total), rows.act]
        np.testing.assert_allclose(rows.log_prob, chosen, rtol=1e-5)


@pytest.mark.parametrize("opponents", [{}, {"b": "random"}])
def test_returns_and_memories(opponents):
    with tl.make_envs(Brawl, seed=1, opponents=opponents) as envs:
        collector = build(envs, policy=Remembering, info_keys=["moves"])
        result = collector.collect(n_episode=12)
        check_against_plain_loop(envs, collector.buffer, opponents)
        for episode in collector.buffer.episodes():
            assert episode.count.tolist() == list(range(len(episode)))
            assert (episode.chosen == episode.act).all()
        scores = tl.evaluate(collector.policy, envs, 5)
        games = [plain_loop(Brawl(), *game, opponents) for game in envs.get_attr("games")[0]]
    games = [(steps, returns) for steps, returns in games if steps]
    assert result.returns.tolist() == [sum(returns.values()) for _, returns in games[:12]]
    assert result.lengths.tolist() == [len(steps) for steps, _ in games[:12]]
    for agent, own in scores.agent_returns.items():
        np.testing.assert_equal(own, [returns.get(agent, np.nan) for _, returns in games[-5:]])


def stays(envs, **count):
    """(obs, rew, terminated, truncated, obs_next) of each stream's steps, if the learner always takes 1."""
    buffer = tl.record_dataset(take, envs, **count)
    rows = buffer.transitions()
    columns = rows.obs, rows.rew, rows.terminated, rows.truncated, rows.obs_next
    return {
        agent: list(zip(*(c[rows.env_id == k].tolist() for c in columns)))
        for k, agent in enumerate(envs.agents)
    }


class Abrupt(Nim):
    """Drops its agents as the game ends, without their last turns."""

    def step(self, action):
        super().step(action)
        self.agents = self.agents if self.heap else []


@pytest.mark.parametrize("game", [Nim, Abrupt])
def test_the_loser_gets_its_last_reward(game):
    with tl.make_envs(partial(game, 3)) as envs:
        steps = stays(envs, n_step=3)
    assert [step[:4] for step in steps["first"]] == [(3, 0, False, False), (1, 1, True, False)]
    assert [step[:4] for step in steps["second"]] == [(2, -1, True, False)]


def test_a_time_limit_truncates_those_who_wait():
    with tl.make_envs(partial(Nim, 8), max_episode_steps=3) as envs:
        assert stays(envs, n_step=3) == {
            "first": [(8, 0, False, False, 6), (6, 0, False, True, 5)],
            "second": [(7, 0, False, True, 5)],
        }
    with tl.make_envs(partial(Nim, 8), max_episode_steps=2, opponents={"first": take}) as envs:
        assert stays(envs, n_step=2) == {"second": [(7, 0, False, False, 5), (5, 0, False, True, 3)]}
    with tl.make_envs(Brawl, seed=0, max_episode_steps=2) as envs:
        rows = tl.record_dataset(lambda obs: 2, envs, 40).transitions()
    paid = {(0, 1): 2.25, (1, 2): 2.5, (0, 2): 4.75}  # between these moves, to "a"
    spans = zip(rows.obs[:, 2].tolist(), rows.obs_next[:, 2].tolist())
    assert rows.rew.tolist() == [paid[span] * 10**k for span, k in zip(spans, rows.obs[:, 1].tolist())]
    assert (rows.truncated == (rows.obs_next[:, 2] == 2)).all()


def test_one_player_for_all_lets_the_learner_take_each_seat():
    scores = tl.evaluate(take, partial(Nim, 3), 40, opponents="tests.games:take")
    first, second = scores.agent_returns["first"], scores.agent_returns["second"]
    assert (np.isnan(first) != np.isnan(second)).all()
    assert 10 < np.nansum(first) == 40 + np.nansum(second) < 30
    assert (scores.lengths == np.where(np.isnan(first), 1, 2)).all()


def test_a_game_that_ends_before_the_learner_moves_is_dealt_again():
    scores = tl.evaluate(take, partial(Nim, 2), 10, opponents={"first": "random"})
    assert scores.returns.tolist() == [1] * 10
    with pytest.raises(UsageError, match=r"ended before any of \['second'\] could act"):
        tl.evaluate(take, partial(Nim, 1), 1, opponents={"first": "random"})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("learner", ["a", "c"])
def test_opponents_in_a_parallel_env(learner, workers):
    def last_legal(obs, mask):
        return int(np.flatnonzero(mask)[-1])

    opponents = {agent: last_legal for agent in "abc" if agent != learner}
    env = partial(Shifts, mask="info", stand_in=False)
    with tl.make_envs(env, 2, seed=0, workers=workers, opponents=opponents) as envs:
        collector = build(envs)
        result = collector.collect(n_episode=10)
        log = [entry for own in envs.get_attr("log") for entry in own]
    rows, k = collector.buffer.transitions(), "abc".index(learner)
    columns = *rows.obs[:, :3].T, rows.act, rows.rew, rows.terminated, rows.truncated
    assert list(zip(*(column.tolist() for column in columns))) == [entry for entry in log if entry[1] == k]
    assert result.returns.sum() == rows.rew.sum()
    others = [entry for entry in log if entry[1] != k]
    assert others
    assert all(action == (1 if (now + j) % 3 == 2 else 2) for _, j, now, action, *_ in others)


class Unequal(Signs):
    def action_space(self, agent):
        return Dict(push=Box(-1, 1, (2,)), turn=Discrete(2, start=3)) if agent else Discrete(2)

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        return super().step({agent: 0 if agent else action for agent, action in actions.items()})


def test_opponents_may_have_other_spaces():
    with pytest.raises(UsageError, match=r"opponents=\{1: 'random'\}"):
        tl.make_envs(Unequal)
    scores = tl.evaluate(lambda obs: int(obs[0] > 0), Unequal, 3, opponents={1: "random"})
    assert scores.returns.tolist() == [5] * 3


class Counting(Remembering):
    """Takes 1 at its first move of a game, and 2 after that."""

    def act(self, obs, *, state=None, mask=None, rng=None):
        return Action(1 + (state["count"] > 0), {"count": state["count"] + 1})


def test_a_policy_that_plays_an_opponent_has_a_memory_for_each_game():
    with (
        tl.make_envs(Nim) as plain,
        tl.make_envs(partial(Nim, 8), opponents={"first": Counting(plain)}) as envs,
    ):
        assert [step[0] for step in stays(envs, n_step=6)["second"]] == [7, 4, 1] * 2


def test_a_policy_is_fixed_as_it_was_given():
    policy = tl.DQNPolicy(Nim.space, Nim.actions, seed=0, backend="torch")
    replies = [policy.predict(heap) for heap in range(9)]
    with tl.make_envs(Nim, seed=0, opponents={"second": policy}) as envs:
        for parameter in policy.parameters():
            parameter.data.neg_()
        steps = stays(envs, n_step=30)["first"]
    assert replies != [policy.predict(heap) for heap in range(9)]
    assert all(after == max(heap - 1 - replies[heap - 1], 0) for heap, *_, after in steps)


class Versioned(Fake):
    """Always plays its version, which the test changes as learning would."""

    version = 0

    def act(self, obs, *, state=None, mask=None, rng=None):
        return Action(np.full(len(obs), self.version))

    def get_state(self):
        return {"version": self.version}

    def set_state(self, state):
        self.version = state["version"]


class Telling(Brawl):
    actions = Discrete(100)


def telling(workers=0, **options):
    opponents = {"b": "past"}
    return tl.make_envs(Telling, 2, seed=0, opponents=opponents, replay=True, workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_past_plays_the_latest_copies_and_one_for_a_whole_game(workers):
    with telling(workers, past_every=100, past_copies=3) as envs:
        collector = build(envs, policy=Versioned)
        for version in range(11):  # the even ones are copied
            collector.policy.version = version
            n_game = [len(own) for own in envs.get_attr("games")]
            collector.collect(n_step=50)
        collector.collect(n_step=50)
        games = [game for own, n in zip(envs.get_attr("games"), n_game) for game in own[n:]]
        assert len(collector.get_state()["past"]["copies"]) <= 5
    moves = [{step[1] for step in plain_loop(Telling(), *game, "ac")[0]} for game in games]
    assert max(map(len, moves)) == 1
    assert set().union(*moves) == {6, 8, 10}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_collector_carries_on_exactly_from_any_step(workers):
    def run(collector, versions):
        for version in versions:
            collector.policy.version = version
            collector.collect(n_step=1)

    options = {"past_every": 2, "past_copies": 2}
    with telling(**options) as envs:
        whole = build(envs, policy=Versioned)
        run(whole, range(60))
    with telling(workers, **options) as envs:
        collector = build(envs, policy=Versioned)
        for stop in range(0, 60, 10 if workers else 1):
            run(collector, range(stop, stop + (10 if workers else 1)))
            state, buffer = collector.get_state(), collector.buffer
            envs.close()
            envs = telling(workers, **options)
            collector = tl.Collector(Versioned(envs), envs, buffer)
            collector.set_state(state)
        envs.close()
    assert_same_rows(whole.buffer, collector.buffer)


class Fragile(Telling):
    """Its process dies in the middle of a game, if `fuse` names a file that it can remove."""

    def __init__(self, fuse):
        super().__init__()
        self.fuse = fuse

    def move(self, agent, action):
        if len(self.moves) == 2 and self.fuse.exists():
            self.fuse.unlink()
            os._exit(1)
        super().move(agent, action)


def test_a_restarted_worker_has_the_past_copies(tmp_path):
    options = {"opponents": {"b": "past"}, "workers": 1, "max_restarts": 1}
    with tl.make_envs(partial(Fragile, tmp_path / "fuse"), seed=0, **options) as envs:
        collector = build(envs, policy=Versioned)
        collector.policy.version = 7
        collector.collect(n_step=5)
        collector.policy.version = 8
        (tmp_path / "fuse").touch()
        with pytest.warns(UserWarning, match="restarting"):
            assert collector.collect(n_step=30).n_step == 30
        (games,) = envs.get_attr("games")
    assert {step[1] for game in games for step in plain_loop(Telling(), *game, "ac")[0]} == {7}
    for episode in collector.buffer.episodes():
        assert (episode.obs[1:] == episode.obs_next[:-1]).all()


class Lingering(Nim):
    def _was_dead_step(self, action):
        pass


class Vanishing(Nim):
    def move(self, agent, action):
        self.agents.remove(agent)
        self.agent_selection = "second"


OTHER_SPACES = tl.DQNPolicy(Discrete(3), Nim.actions, seed=0)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Nim, {"opponents": {"secnd": "random"}}, "secnd.*second"),
        (Nim, {"opponents": {"second": "randon"}}, 'no run or policy file; a player is "random"'),
        (Nim, {"opponents": ["second"]}, "an opponent is"),
        (Nim, {"opponents": {"second": tl.DQNPolicy}}, "an opponent is"),
        (Nim, {"opponents": {"second": "tests.games:nothing"}}, "cannot import"),
        (Nim, {"opponents": {"second": OTHER_SPACES}}, r"'second' has the observation space Discrete\(9\)"),
        (Nim, {"opponents": "random", "past_every": 7}, 'past_every needs an opponent that is "past"'),
        (Unequal, {"opponents": {1: "past"}}, "agent 1 has the action space Dict"),
        ("CartPole-v1", {"opponents": "random"}, "needs a PettingZoo env"),
        (Lingering, {}, "_was_dead_step"),
        (Vanishing, {}, "'first' left .* neither terminated nor truncated"),
    ],
)
def test_refusals(env, options, message):
    with pytest.raises(UsageError, match=message), tl.make_envs(env, **options) as envs:
        tl.evaluate(take, envs, 1)
