"""A PettingZoo env as one Gymnasium env, so that any pool can step, restart and replay it.

A team is all the agents of one env that are no opponents. In a parallel env, a round is one call of `step`.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, tree_map
from tianshou_like.envs.board import LIFE_LOST, MASK, NO_VALUE, Board, check_spaces
from tianshou_like.envs.faults import RETURNS
from tianshou_like.envs.opponents import Opponents, Seats

EACH = "each agent's "
"""Put before a key of a round's `info` to get a row for each agent. The bare key gives their mean."""

REWARD_OF = "the reward of agent "
"""Followed by an agent's index, the key of its reward in the `info` of a round in which it acted."""

_MAX_DEALS = 1000  # games in a row that may end before a learner has acted
_PADDING = {"observation": "supersuit.pad_observations_v0", "action": "supersuit.pad_action_space_v0"}


class TeamSpace(Dict):
    """What a team observes after a round, with a row for each possible agent.

    "agents" holds their observations, and "present" says who acts next. "rew", "terminated" and "truncated"
    mean something only for those who have just acted, or with `in_turns` for those whose step is "finished".
    It is built from the spaces of one agent.
    """

    def __init__(
        self,
        agents: tuple[Any, ...],
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        in_turns: bool,
    ) -> None:
        flags = Box(0, 1, (len(agents),), np.bool_)  # type: ignore[arg-type]
        super().__init__(
            agents=batch_space(observation_space, len(agents)),
            present=flags,
            rew=Box(-np.inf, np.inf, (len(agents),), np.float64),
            terminated=flags,
            truncated=flags,
        )
        if in_turns:
            self["finished"] = flags
        self.agents, self.in_turns = agents, in_turns
        self.of_one_agent = observation_space, action_space

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TeamSpace):
            return False
        return (self.agents, self.of_one_agent, self.in_turns) == (
            other.agents,
            other.of_one_agent,
            other.in_turns,
        )

    def __repr__(self) -> str:
        return f"{self.of_one_agent[0]} for the agents {list(self.agents)}{' in turns' * self.in_turns}"


class TeamEnv(gym.Env[Any, Any]):
    """Takes an action for each possible agent of `env` but the `opponents`, and earns all their rewards.

    It ends when none of them is left, and truncates them all after `max_rounds`, unless that is None.
    """

    in_turns = False

    def __init__(self, env: Any, max_rounds: int | None, opponents: Opponents) -> None:
        check_game(env)
        self._env = env
        self._max_rounds = max_rounds
        self._seats = Seats(env, opponents)
        self._agents = self._seats.learners
        self._index = {agent: k for k, agent in enumerate(self._agents)}
        observation_space = shared_space(env, self._agents, "observation")
        action_space = shared_space(env, self._agents, "action")
        self._seats.check_past((observation_space, action_space))
        check_spaces(observation_space, action_space)
        size = len(self._agents)
        self.observation_space = TeamSpace(self._agents, observation_space, action_space, self.in_turns)
        self.action_space = _team_actions(action_space, size)
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        self._discrete = isinstance(action_space, Discrete)
        # An agent's step is checked and converted just as an env's is.
        board = self._board = Board(observation_space, action_space, size, {})
        self._present = np.zeros(size, bool)
        self._obs = {
            "agents": board.next.tree,
            "present": self._present,
            "rew": board.rew,
            "terminated": board.terminated,
            "truncated": board.truncated,
        }
        self._masked: bool | None = None
        self._rounds = 0
        self._paid: dict[int, float] = defaultdict(float)  # to each agent since the last round was reported

    @property
    def unwrapped(self) -> Any:
        return getattr(self._env, "unwrapped", self._env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        keywords = {} if options is None else {"options": options}
        board = self._board
        for array in (*board.next.arrays, board.next.mask, board.rew, board.terminated, board.truncated):
            array[...] = 0
        self._present[:] = False
        self._rounds = 0
        for _ in range(_MAX_DEALS if self._seats.players else 1):
            # PettingZoo has no rule for where an env keeps its generator, so a replay could not restore it.
            # Instead each episode has a seed of its own, from a generator that a replay does restore.
            seed = int(self.np_random.integers(2**31)) if seed is None else seed
            self._paid.clear()
            self._seats.deal(seed)
            self._begin({"seed": seed, **keywords})
            if self._present.any():
                return self._obs, self._mask()
            seed = None
        if self._seats.players:
            raise UsageError(
                f"{_MAX_DEALS:,} games in a row ended before any of {list(self._agents)} could act"
            )
        raise UsageError("the env's `agents` is empty after reset; an episode needs at least one")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self._rounds += 1
        infos = self._play_round(action.tolist() if self._discrete else action)
        paid, self._paid = self._paid, defaultdict(float)
        info = _RoundInfo(self._mask(), infos, self._agents, paid)
        return self._obs, sum(paid.values()), not self._present.any(), False, info

    def _begin(self, keywords: dict[str, Any]) -> None:
        """Reset the env, and let the opponents play until a learner is there."""
        observations, infos = self._seen = _by_agent("reset", self._env.reset(**keywords))
        while self._env.agents and not self._listed():
            observations, rewards, terminations, truncations, infos = self._step_all({})
            self._pay_joiners(rewards, ())
            if all(terminations.get(agent) or truncations.get(agent) for agent in self._env.agents):
                return
        for k in self._listed():
            self._join(k, observations.get(self._agents[k]), infos.get(self._agents[k]))

    def _play_round(self, actions: Any) -> dict[int, Any]:
        """Take the actions of those who are present. Returns the `info` of each step that this finishes."""
        agents = self._agents
        actors = np.flatnonzero(self._present).tolist()
        result = self._step_all({agents[k]: actions[k] for k in actors})
        observations, rewards, terminations, truncations, infos = result
        is_out_of_time = self._rounds == self._max_rounds
        for k in actors:
            agent = agents[k]
            for name, values in zip(RETURNS["step"][1:4], (rewards, terminations, truncations)):
                if agent not in values:
                    raise UsageError(f"agent {agent!r}: it acted, but step gave no {name} for it")
            truncated = truncations[agent] or (is_out_of_time and not terminations[agent])
            self._record(
                k, observations.get(agent), rewards[agent], terminations[agent], truncated, infos.get(agent)
            )
        if is_out_of_time:
            self._present[:] = False
        else:
            self._follow_agents(actors, observations, infos)
        if len(actors) < len(agents):
            self._pay_joiners(rewards, actors)
        return {k: infos.get(agents[k]) or {} for k in actors}

    def _step_all(self, actions: dict[Any, Any]) -> tuple[Mapping[Any, Any], ...]:
        """Step the env with the learners' `actions` and those of the opponents."""
        if players := self._seats.players:
            observations, infos = self._seen
            for agent, player in players.items():
                if agent in self._env.agents:
                    actions[agent] = player.move(observations[agent], infos.get(agent))
                else:
                    player.forget()
            actions = {agent: actions[agent] for agent in self._env.agents}
        result = _by_agent("step", self._env.step(actions))
        self._seen = result[0], result[4]
        return result

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return name in Seats.REQUESTED or any(hasattr(layer, name) for layer in game_layers(self._env))

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not (force or self.has_wrapper_attr(name)):
            return False
        setattr(self._holder(name), name, value)
        return True

    def _holder(self, name: str) -> Any:
        """The outermost layer that has the attribute itself, and does not merely forward it."""
        if name in Seats.REQUESTED:
            return self._seats
        missing = object()
        for layer in game_layers(self._env):
            if inspect.getattr_static(layer, name, missing) is not missing:
                return layer
        return self._env

    def _listed(self) -> list[int]:
        """The indices of the learners among the env's `agents`."""
        try:
            return [self._index[agent] for agent in self._env.agents if agent not in self._seats.players]
        except KeyError as error:
            raise UsageError(f"{error} is among the env's `agents`, but not its `possible_agents`") from None

    def _join(self, k: int, obs: Any, info: Any) -> None:
        agent, board = self._agents[k], self._board
        if obs is None:
            raise UsageError(f"agent {agent!r} is among the env's `agents`, but was given no observation")
        try:
            board.write_reset(k, obs, info or {})
        except UsageError as error:
            raise UsageError(f"agent {agent!r}: {error}") from None
        self._masked = board.gave_masks([k], self._masked, lambda _: f"agent {agent!r}")
        board.next.copy_from(board.first, k, self._masked)
        self._present[k] = True

    def _record(self, k: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """Write down what came of an agent's action."""
        board = self._board
        try:
            if obs is None and not terminated:
                raise UsageError("it acted and is not terminated, but step gave no observation for it")
            if obs is None:  # no target uses it, so the last one stands in
                obs = tree_map(itemgetter(k), board.next.tree)
            board.write_step(k, obs, reward, terminated, truncated, info or {})
        except UsageError as error:
            raise UsageError(f"agent {self._agents[k]!r}: {error}") from None
        self._paid[k] += board.outcome[0][k]

    def _follow_agents(
        self, actors: list[int], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> None:
        """Note who has left in this round, and who has joined."""
        listed = set(self._listed())
        ended = (self._board.terminated | self._board.truncated).tolist()
        joiners = listed.difference(actors)
        if not joiners and all(ended[k] for k in actors):
            listed.clear()  # many envs leave `agents` as it is when the episode is over
        for k in actors:
            if ended[k] and k in listed:
                raise UsageError(
                    f"agent {self._agents[k]!r} is terminated or truncated, but still among the env's "
                    "`agents`; remove it in that step. It may join again in a later one"
                )
            if not ended[k] and k not in listed:
                raise UsageError(
                    f"agent {self._agents[k]!r} left the env's `agents`, but is neither terminated nor "
                    "truncated; set one of the two in its last step"
                )
            self._present[k] = not ended[k]
        for k in sorted(joiners):
            self._join(k, observations.get(self._agents[k]), infos.get(self._agents[k]))

    def _pay_joiners(self, rewards: Mapping[Any, Any], actors: Collection[int]) -> None:
        """These count in the return. They precede the agent's first action, so it has nothing to learn."""
        for k, agent in enumerate(self._agents):
            if k in actors or agent in self._seats.players or not rewards.get(agent):
                continue
            if agent not in self._env.agents:
                raise UsageError(
                    f"agent {agent!r} got a reward while it was out of the episode, so it could not learn "
                    "from it; keep it among the env's `agents` until it has had its last reward"
                )
            self._paid[k] += float(rewards[agent])

    def _mask(self) -> dict[str, Array]:
        return {MASK: self._board.next.mask.ravel()} if self._masked else {}


class _RoundInfo(Mapping[str, Any]):
    """The `info` of a round. Only the pool knows which keys it wants, so each is gathered when asked for."""

    def __init__(
        self, mask: dict[str, Array], infos: dict[int, Any], agents: tuple[Any, ...], paid: dict[int, float]
    ) -> None:
        self._mask = mask
        self._infos = infos  # of the steps that the round finished, by the agent's index
        self._agents = agents
        self._paid = paid

    def __getitem__(self, key: str) -> Any:
        if key == MASK:
            return self._mask[key]
        if key.startswith(EACH):
            return self._rows(key.removeprefix(EACH))
        if key.startswith(REWARD_OF):
            return self._paid.get(int(key.removeprefix(REWARD_OF)))
        values = [info[key] for info in self._infos.values() if info.get(key) is not None]
        if not values:
            raise KeyError(key)
        try:
            return sum(float(np.asarray(value).reshape(())) for value in values) / len(values)
        except (TypeError, ValueError):
            raise UsageError(f"info[{key!r}] must be one number for each agent, got {values!r:.80}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._mask)

    def __len__(self) -> int:
        return len(self._mask)

    def _rows(self, key: str) -> Any:
        if not self._infos:
            return NO_VALUE
        values = {}
        for k, info in self._infos.items():
            if key not in info and key != LIFE_LOST:
                raise UsageError(
                    f"the buffer stores info[{key!r}], but the info of {self._agents[k]!r} has {list(info)}"
                )
            values[k] = info.get(key, False)
        filler = next(iter(values.values()))  # for the absent, whose rows nothing reads
        return [values.get(k, filler) for k in range(len(self._agents))]


def _team_actions(space: gym.Space[Any], size: int) -> gym.Space[Any]:
    """An action for each agent, in a space whose mask is the agents' masks one after another."""
    if isinstance(space, Dict | Tuple):
        return Tuple([space] * size)
    if isinstance(space, MultiDiscrete):
        nvec, start = np.stack([space.nvec] * size), np.stack([space.start] * size)
        return MultiDiscrete(nvec, dtype=nvec.dtype.type, start=start)
    if isinstance(space, MultiBinary):
        return MultiBinary((size, *space.shape))
    return batch_space(space, size)


def _by_agent(method: str, result: Any) -> tuple[Mapping[Any, Any], ...]:
    """What `method` returned, if that is a dict for each of its `RETURNS`."""
    if not (isinstance(result, tuple | list) and len(result) == len(RETURNS[method])):
        raise UsageError(f"{method} must return the dicts ({', '.join(RETURNS[method])}), got {result!r:.80}")
    for name, values in zip(RETURNS[method], result):
        if not isinstance(values, Mapping):
            raise UsageError(f"{method} must return each agent's {name} in a dict, got {values!r:.60}")
    return tuple(result)


def is_pettingzoo(env: Any) -> bool:
    """Whether `env` is a built env of many agents, parallel or turn-based."""
    if isinstance(env, type):
        return False
    if isinstance(env, gym.Env) and isinstance(getattr(env, "observation_space", None), gym.Space):
        return False
    return hasattr(type(env), "max_num_agents") or hasattr(env, "possible_agents")


def game_layers(env: Any) -> Iterator[Any]:
    """A PettingZoo env and all that it wraps, outermost first."""
    yield env
    own = getattr(env, "__dict__", {})  # a wrapper forwards the attributes that it lacks
    inner = own.get("aec_env", own.get("env"))
    if is_pettingzoo(inner):
        yield from game_layers(inner)


def check_game(env: Any) -> None:
    """Refuse a PettingZoo env whose agents are not known beforehand, or whose turns are hidden."""
    name = getattr(env, "metadata", {}).get("name", type(env).__name__)
    conversions = sys.modules.get("pettingzoo.utils.conversions")
    in_disguise = getattr(conversions, "turn_based_aec_to_parallel_wrapper", ())
    if any(isinstance(layer, in_disguise) for layer in game_layers(env)):
        raise UsageError(
            f"{name} is turn-based, and turn_based_aec_to_parallel drops the actions of all agents but one; "
            "give the AEC env without that wrapper"
        )
    for kind in ("observation", "action"):
        if not callable(getattr(env, f"{kind}_space", None)):
            raise UsageError(f"{kind}_space of a PettingZoo env must be a method that takes an agent")
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or len(set(agents)) != len(agents):
        raise UsageError(
            f"{name} must list each agent that can ever take part once in possible_agents, got {agents!r:.80}"
        )


def shared_space(env: Any, agents: tuple[Any, ...], kind: str) -> gym.Space[Any]:
    """The "observation" or "action" space that these agents of `env` have."""
    space_of, first = getattr(env, f"{kind}_space"), agents[0]
    shared = space_of(first)
    if not isinstance(shared, gym.Space):
        raise UsageError(f"{kind}_space({first!r}) must be a Gymnasium space, got {shared!r:.60}")
    for agent in agents:
        if space_of(agent) != shared:
            raise UsageError(
                f"the agents that learn share one policy, so they need equal spaces, but {agent!r} has the "
                f"{kind} space {space_of(agent)}, and {first!r} has {shared}. Name those of other kinds as "
                f"in opponents={{{agent!r}: 'random'}}, or pad all to one space with a wrapper such as "
                f"{_PADDING[kind]}"
            )
    return shared
