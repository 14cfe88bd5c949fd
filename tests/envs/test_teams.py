"""Pools of PettingZoo envs: what they take, what they refuse, and how their envs are reached."""

import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from pettingzoo.test import parallel_api_test
from pettingzoo.utils import BaseParallelWrapper, aec_to_parallel, parallel_to_aec
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from tests.collect.fakes import Fake, build
from tests.team_envs import Shifts, Signs
from tianshou_like.collect import evaluate
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.envs import check_env, make_envs

FIXED = {"a": (0, 2, "terminated"), "b": (0, 4, "truncated"), "c": (1, 3, "truncated")}


class Edited(BaseParallelWrapper):
    """Hands the five dicts of each step to `edit`, with the env."""

    def __init__(self, env, edit):
        super().__init__(env)
        self.edit = edit

    def step(self, actions):
        result = self.env.step(actions)
        return self.edit(self.env, *result) or result


def edited(edit):
    return make_envs(lambda: Edited(Shifts(shifts=FIXED), edit), seed=0)


def turn_based():
    env = Signs()
    env.metadata = {"is_parallelizable": True}
    env.render_mode = None
    return parallel_to_aec(env)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mask", [None, "obs", "info"])
def test_our_envs_pass_pettingzoos_own_test(mask):
    for _ in range(10):  # older versions of that test ignore a mask in info
        parallel_api_test(Shifts(mask=mask, stand_in=False, strict=mask == "obs"))
    parallel_api_test(Signs())


def test_the_library_does_not_import_pettingzoo():
    code = "import sys, tianshou_like.collect; assert not {'pettingzoo', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pool_has_a_row_for_each_possible_agent():
    with make_envs("tests.team_envs:Shifts", 2, seed=0, env_kwargs={"shifts": FIXED}) as envs:
        assert (envs.num_envs, envs.agents) == (8, ("a", "b", "c", "never"))
        assert (envs.observation_space, envs.action_space) == (Box(0, 2**20, (4,)), Discrete(3))
        obs = envs.reset(options={"tag": 7})
        assert obs.tolist() == [[7, 0, 0, 0], [7, 1, 0, 0], [0] * 4, [0] * 4] * 2
        build(envs).collect(n_step=4)
        assert [log[0][0] for log in envs.get_attr("log")] == [7, 7]  # the collector repeats the options


@pytest.mark.parametrize(
    "space", [Discrete(3, start=-1), MultiDiscrete([2, 3], start=[1, -1]), MultiBinary(2), Box(-1, 1, (2, 2))]
)
def test_each_kind_of_action_reaches_its_agent(space):
    taken = []

    class Noting(Signs):
        def step(self, actions):
            taken.append(np.array(actions[0]))
            return super().step(actions)

    with make_envs(lambda: Noting(space), seed=0) as envs:
        collector = build(envs)
        collector.collect(n_episode=2)
    rows = collector.buffer.transitions()
    np.testing.assert_array_equal(rows.act[rows.env_id == 0], taken)


def test_attributes_are_reached_once_an_env_and_through_wrappers():
    with make_envs(partial(Shifts, shifts=FIXED), 2, seed=0, wrappers=[BaseParallelWrapper]) as envs:
        envs.set_attr("bonus", [0.0, 1000.0])
        assert envs.get_attr("bonus") == (0.0, 1000.0)
        assert envs.call("action_space", "a") == (Discrete(3), Discrete(3))
        assert evaluate(Fake(envs), envs, 2).returns.tolist() == [242, 8242]
        with pytest.raises(AttributeError, match="bonsu"):
            envs.get_attr("bonsu")


def test_a_time_limit_truncates_those_at_work_and_admits_nobody():
    shifts = {"a": (0, 2, "terminated"), "b": (0, 9, "terminated"), "c": (2, 9, "terminated")}
    with make_envs(partial(Shifts, shifts=shifts), seed=0, max_episode_steps=2) as envs:
        collector = build(envs)
        assert collector.collect(n_episode=2).lengths.tolist() == [2, 2]
    rows = collector.buffer.transitions()
    assert rows.env_id.tolist() == [0] * 4 + [1] * 4
    assert rows.terminated.tolist() == [0, 1] * 2 + [0, 0] * 2
    assert rows.truncated.tolist() == [0, 0] * 2 + [0, 1] * 2


def test_an_agent_may_come_back():
    def call_back(env, *_):
        if env.round == 2:
            env.shifts = FIXED | {"a": (3, 4, "truncated")}

    with edited(call_back) as envs:
        collector = build(envs)
        collector.collect(n_episode=1)
    rounds = [run.obs[:, 2].tolist() for run in collector.buffer.episodes() if run.env_id[0] == 0]
    assert rounds == [[0, 1], [3]]


def test_harmless_departures_from_the_api_are_taken():
    def sloppy(env, observations, rewards, terminations, truncations, infos):
        if terminations.get("a"):
            del observations["a"]
        observations["common"] = None
        infos.clear()
        env.agents = env.agents or ["b"]

    with edited(sloppy) as envs:
        assert evaluate(Fake(envs), envs, 2).returns.tolist() == [242, 242]


def test_the_reward_of_an_agent_that_joins_counts_in_the_return():
    def welcome(env, observations, rewards, *_):
        rewards.update({agent: 0.5 for agent in env.agents if agent not in known})
        joined.extend(set(env.agents) - known)
        known.clear()
        known.update(env.agents)

    known, joined = set(), []
    with edited(welcome) as envs:
        envs.reset()
        known.update(envs.get_attr("agents")[0])
        score = evaluate(Fake(envs), envs, 1)
    assert joined
    assert score.returns.tolist() == [242 + 0.5 * len(joined)]
    assert np.nansum(list(score.agent_returns.values())) == score.mean


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda env, *_: env.agents.remove("b"), "'b' left .* neither terminated nor truncated"),
        (lambda env, o, r, ends, *_: ends.update(b=True), "'b' is terminated or truncated, but still among"),
        (lambda env, *_: env.agents.append("z"), "'z' is among .* but not its `possible_agents`"),
        (lambda env, *_: env.agents.append("never"), "'never' .* was given no observation"),
        (lambda env, obs, *_: obs.clear(), "agent 'a': .* no observation"),
        (lambda env, obs, rewards, *_: rewards.update(never=5.0), "'never' got a reward while it was out"),
        (lambda env, obs, rewards, *_: rewards.clear(), "agent 'a': .* no reward"),
        (lambda env, obs, *_: obs.update(b=np.zeros(3)), r"agent 'b': obs has shape \(3,\)"),
        (lambda env, obs, *_: obs.update(c=np.zeros(3)), r"agent 'c': obs has shape \(3,\)"),
        (lambda env, *result: result[4]["c"].update(action_mask=[1, 1, 1]), "'c' began with an info"),
        (lambda env, *result: result[:4], "step must return the dicts"),
        (lambda env, obs, *rest: (obs, 1.0, *rest[1:]), "each agent's reward in a dict"),
    ],
)
def test_a_step_that_breaks_the_api_is_named(edit, message):
    with edited(edit) as envs, pytest.raises(UsageError, match=f"env 0, in step: .*{message}"):
        build(envs).collect(n_step=10)


@pytest.mark.parametrize("play", [lambda envs: build(envs).collect(n_step=9), lambda e: evaluate(Fake(e), e)])
def test_a_nan_is_traced_to_its_agent(play):
    envs = edited(lambda env, obs, rewards, *_: rewards.update(b=np.nan))
    with envs, pytest.raises(DivergenceError, match=r"agent 'b' of env 0 .* reward .* at step 1"):
        play(envs)


def test_a_mask_that_allows_nothing_is_traced_to_its_agent():
    def forbid(env, *result):
        result[4]["b"]["action_mask"] = np.zeros(3, bool)

    envs = make_envs(lambda: Edited(Shifts("info", shifts=FIXED), forbid))
    with envs, pytest.raises(UsageError, match="agent 'b' of env 0 allows no action at step 1"):
        build(envs).collect(n_step=9)


def changed(**attributes):
    env = Signs()
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (lambda: turn_based_aec_to_parallel(turn_based()), {}, "turn-based.*without that wrapper"),
        (lambda: changed(action_space=lambda k: Discrete(2 + k)), {}, r"1 has .*Discrete\(3\).*pad_action"),
        (lambda: changed(observation_space=lambda k: Box(0, 1, (k + 1,))), {}, "equal spaces.*pad_obs"),
        (lambda: changed(observation_space=Discrete(2)), {}, "must be a method"),
        (lambda: changed(actions=Dict(x=Dict())), {}, "action space .* is empty"),
        (lambda: changed(possible_agents=[]), {}, "possible_agents"),
        ([Signs, lambda: changed(possible_agents=[0, 1, 2])], {}, r"env 1 .* agents \[0, 1, 2\]"),
        (["CartPole-v1", Signs], {}, "env 1 .* agents"),
        (Signs(), {}, "itself; give its id or a factory"),
        (lambda env=Signs(): env, {"num_envs": 2}, "the same env again"),  # noqa: B008
        (Signs, {"wrappers": [gym.wrappers.FlattenObservation]}, "wraps a Gymnasium env.*SuperSuit"),
        (Signs, {"wrappers": [lambda env: None]}, "must return an env"),
        (Signs, {"max_episode_steps": -1}, "cannot remove"),
    ],
)
def test_refusals(env, options, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env, **options)


def test_a_wrapper_may_make_an_env_parallel():
    with make_envs(turn_based, wrappers=[aec_to_parallel]) as envs:
        assert evaluate(lambda obs: int(obs[0] > 0), envs, 2).returns.tolist() == [7, 7]


@pytest.mark.parametrize("env", [Signs, Signs()])
def test_check_env_points_to_pettingzoos_test(env):
    with pytest.raises(UsageError, match="parallel_api_test"):
        check_env(env)
