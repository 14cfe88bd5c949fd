"""A PettingZoo parallel env as one Gymnasium env, so that any pool can step, restart and replay it.

A team is all the agents of one env, and a round is one call of its `step`.
"""

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, tree_map
from tianshou_like.envs.board import LIFE_LOST, MASK, Board, check_spaces
from tianshou_like.envs.faults import RETURNS

EACH = "each agent's "
"""Put before a key of a round's `info` to get a row for each agent. The bare key gives their mean."""

REWARD_OF = "the reward of agent "
"""Followed by an agent's index, the key of its reward in the `info` of a round in which it acted."""

_PADDING = {"observation": "supersuit.pad_observations_v0", "action": "supersuit.pad_action_space_v0"}


class TeamSpace(Dict):
    """What a team observes after a round, with a row for each possible agent.

    "agents" holds their observations, and "present" says who acts next. "rew", "terminated" and "truncated"
    mean something only for those who have just acted. It is built from the spaces of one agent.
    """

    def __init__(
        self, agents: tuple[Any, ...], observation_space: gym.Space[Any], action_space: gym.Space[Any]
    ) -> None:
        flags = Box(0, 1, (len(agents),), np.bool_)  # type: ignore[arg-type]
        super().__init__(
            agents=batch_space(observation_space, len(agents)),
            present=flags,
            rew=Box(-np.inf, np.inf, (len(agents),), np.float64),
            terminated=flags,
            truncated=flags,
        )
        self.agents = agents
        self.of_one_agent = observation_space, action_space

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TeamSpace):
            return False
        return self.agents == other.agents and self.of_one_agent == other.of_one_agent

    def __repr__(self) -> str:
        return f"{self.of_one_agent[0]} for the agents {list(self.agents)}"


class TeamEnv(gym.Env[Any, Any]):
    """Takes an action for each possible agent of `parallel`, and earns the sum of the rewards.

    It ends when no agent is left, and truncates them all after `max_rounds`, unless that is None.
    """

    def __init__(self, parallel: Any, max_rounds: int | None) -> None:
        check_parallel(parallel)
        self._parallel = parallel
        self._max_rounds = max_rounds
        self._agents = tuple(parallel.possible_agents)
        self._index = {agent: k for k, agent in enumerate(self._agents)}
        observation_space = shared_space(parallel, "observation")
        action_space = shared_space(parallel, "action")
        check_spaces(observation_space, action_space)
        size = len(self._agents)
        self.observation_space = TeamSpace(self._agents, observation_space, action_space)
        self.action_space = _team_actions(action_space, size)
        self.metadata = getattr(parallel, "metadata", {})
        self.render_mode = getattr(parallel, "render_mode", None)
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

    @property
    def unwrapped(self) -> Any:
        return getattr(self._parallel, "unwrapped", self._parallel)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        # PettingZoo has no rule for where an env keeps its generator, so a replay could not restore it.
        # Instead each episode has a seed of its own, from a generator that a replay does restore.
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        keywords = {} if options is None else {"options": options}
        observations, infos = _by_agent("reset", self._parallel.reset(seed=seed, **keywords))
        board = self._board
        for array in (*board.next.arrays, board.next.mask, board.rew, board.terminated, board.truncated):
            array[...] = 0
        self._present[:] = False
        self._rounds = 0
        listed = self._listed()
        if not listed:
            raise UsageError("the env's `agents` is empty after reset; an episode needs at least one")
        for k in listed:
            self._join(k, observations, infos)
        return self._obs, self._mask()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        agents, board = self._agents, self._board
        actors = np.flatnonzero(self._present).tolist()
        actions = action.tolist() if self._discrete else action
        result = _by_agent("step", self._parallel.step({agents[k]: actions[k] for k in actors}))
        observations, rewards, _, _, infos = result
        self._rounds += 1
        is_out_of_time = self._rounds == self._max_rounds
        for k in actors:
            try:
                self._record(k, result, is_out_of_time)
            except UsageError as error:
                raise UsageError(f"agent {agents[k]!r}: {error}") from None
        paid = dict(zip(actors, board.rew[actors].tolist()))
        if is_out_of_time:
            self._present[:] = False
        else:
            self._follow_agents(actors, observations, infos)
        if len(paid) < len(agents):
            paid |= self._rewards_of_joiners(rewards, paid)
        info = _RoundInfo(self._mask(), {k: infos.get(agents[k]) or {} for k in actors}, agents, paid)
        return self._obs, sum(paid.values()), not self._present.any(), False, info

    def render(self) -> Any:
        return self._parallel.render()

    def close(self) -> None:
        if hasattr(self._parallel, "close"):
            self._parallel.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in parallel_layers(self._parallel))

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not (force or self.has_wrapper_attr(name)):
            return False
        setattr(self._holder(name), name, value)
        return True

    def _holder(self, name: str) -> Any:
        """The outermost layer that has the attribute itself, and does not merely forward it."""
        missing = object()
        for layer in parallel_layers(self._parallel):
            if inspect.getattr_static(layer, name, missing) is not missing:
                return layer
        return self._parallel

    def _listed(self) -> list[int]:
        """The indices of the env's `agents`."""
        try:
            return [self._index[agent] for agent in self._parallel.agents]
        except KeyError as error:
            raise UsageError(f"{error} is among the env's `agents`, but not its `possible_agents`") from None

    def _join(self, k: int, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        agent, board = self._agents[k], self._board
        if agent not in observations:
            raise UsageError(f"agent {agent!r} is among the env's `agents`, but was given no observation")
        try:
            board.write_reset(k, observations[agent], infos.get(agent) or {})
        except UsageError as error:
            raise UsageError(f"agent {agent!r}: {error}") from None
        self._masked = board.gave_masks([k], self._masked, lambda _: f"agent {agent!r}")
        board.next.copy_from(board.first, k, self._masked)
        self._present[k] = True

    def _record(self, k: int, result: tuple[Mapping[Any, Any], ...], is_out_of_time: bool) -> None:
        """Write down what the round gave an agent that acted in it."""
        agent, board = self._agents[k], self._board
        observations, rewards, terminations, truncations, infos = result
        for name, values in zip(RETURNS["step"][1:4], (rewards, terminations, truncations)):
            if agent not in values:
                raise UsageError(f"it acted, but step gave no {name} for it")
        terminated = terminations[agent]
        truncated = truncations[agent] or (is_out_of_time and not terminated)
        if agent in observations:
            obs = observations[agent]
        elif terminated:  # no target uses it, so the last one stands in
            obs = tree_map(itemgetter(k), board.next.tree)
        else:
            raise UsageError("it acted and is not terminated, but step gave no observation for it")
        board.write_step(k, obs, rewards[agent], terminated, truncated, infos.get(agent) or {})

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
            self._join(k, observations, infos)

    def _rewards_of_joiners(self, rewards: Mapping[Any, Any], actors: Collection[int]) -> dict[int, float]:
        """These count in the return. They precede the agent's first action, so it has nothing to learn."""
        unearned = [k for k, agent in enumerate(self._agents) if k not in actors and rewards.get(agent)]
        for k in unearned:
            if self._agents[k] not in self._parallel.agents:
                raise UsageError(
                    f"agent {self._agents[k]!r} got a reward while it was out of the episode, so it could "
                    "not learn from it; keep it among the env's `agents` until it has had its last reward"
                )
        return {k: float(rewards[self._agents[k]]) for k in unearned}

    def _mask(self) -> dict[str, Array]:
        return {MASK: self._board.next.mask.ravel()} if self._masked else {}


class _RoundInfo(Mapping[str, Any]):
    """The `info` of a round. Only the pool knows which keys it wants, so each is gathered when asked for."""

    def __init__(
        self, mask: dict[str, Array], infos: dict[int, Any], agents: tuple[Any, ...], paid: dict[int, float]
    ) -> None:
        self._mask = mask
        self._infos = infos  # of the agents that acted, by index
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

    def _rows(self, key: str) -> list[Any]:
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


def parallel_layers(env: Any) -> Iterator[Any]:
    """A PettingZoo env and all that it wraps, outermost first."""
    yield env
    own = getattr(env, "__dict__", {})  # a wrapper forwards the attributes that it lacks
    inner = own.get("aec_env", own.get("env"))
    if is_pettingzoo(inner):
        yield from parallel_layers(inner)


def check_parallel(env: Any) -> None:
    """Refuse a PettingZoo env whose agents take turns, or are not known beforehand."""
    name = getattr(env, "metadata", {}).get("name", type(env).__name__)
    conversions = sys.modules.get("pettingzoo.utils.conversions")
    in_disguise = getattr(conversions, "turn_based_aec_to_parallel_wrapper", ())
    if hasattr(env, "agent_iter") or any(isinstance(layer, in_disguise) for layer in parallel_layers(env)):
        raise UsageError(
            f"{name} is turn-based (AEC), but only parallel envs, whose agents act at once, are supported. "
            "Give its module's parallel_env, if there is one, or convert it with "
            "pettingzoo.utils.aec_to_parallel if it changes only once all agents have acted. For a game of "
            "true turns, write a gymnasium.Env that plays the opponents' moves inside its step"
        )
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or len(set(agents)) != len(agents):
        raise UsageError(
            f"{name} must list each agent that can ever take part once in possible_agents, got {agents!r:.80}"
        )


def shared_space(env: Any, kind: str) -> gym.Space[Any]:
    """The "observation" or "action" space that all agents of `env` have."""
    space_of = getattr(env, f"{kind}_space", None)
    if not callable(space_of):
        raise UsageError(f"{kind}_space of a PettingZoo env must be a method that takes an agent")
    first = env.possible_agents[0]
    shared = space_of(first)
    if not isinstance(shared, gym.Space):
        raise UsageError(f"{kind}_space({first!r}) must be a Gymnasium space, got {shared!r:.60}")
    for agent in env.possible_agents:
        if space_of(agent) != shared:
            raise UsageError(
                f"all agents share one policy, so they need equal spaces, but {agent!r} has the {kind} space "
                f"{space_of(agent)}, and {first!r} has {shared}. Pad them to one space with a wrapper such "
                f"as {_PADDING[kind]}, or play the agents of other kinds inside the env"
            )
    return shared
