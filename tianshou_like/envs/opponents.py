"""The agents of a PettingZoo env that are part of the env: who plays them, and their moves."""

import copy
import functools
import inspect
import os
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.core.imports import import_path, is_path
from tianshou_like.core.seeding import generator
from tianshou_like.core.spaces import Array, leaves, tree_map
from tianshou_like.envs.board import Frame, env_action
from tianshou_like.envs.masks import MASK, allows_an_action, flat_mask, mask_sizes, random_actions

RANDOM, PAST = "random", "past"

# An import path, as a user's player would be: only a pool that is given a run needs torch and the policies.
_RUN_OPENER = "tianshou_like.experiments.recipe:load_run_policy"
_KINDS = f'"{RANDOM}", "{PAST}", a policy, the path of a run, a function or its import path'


class Opponents:
    """The setting `opponents` with its runs opened and its functions imported. A process's envs share one.

    Attributes:
        players: The player of each agent by its name as a string, or one player for all agents.
        copies: The earlier copies of the learner that are still needed, by their serial numbers.
    """

    def __init__(self, given: Any = None, trust: bool = False) -> None:
        self.players = map_players(functools.partial(_open, trust=trust), {} if given is None else given)
        self.copies: dict[int, Actor] = {}

    def __bool__(self) -> bool:
        return self.players != {}

    @property
    def has_past(self) -> bool:
        """Whether any player is "past"."""
        return PAST in (self.players.values() if isinstance(self.players, dict) else [self.players])

    def keep_copies(self, new: Mapping[int, Actor], oldest: int) -> None:
        """Add copies of the learner, and drop those before the serial number `oldest`."""
        self.copies = {serial: one for serial, one in {**self.copies, **new}.items() if serial >= oldest}


def map_players(function: Callable[[Any], Any], opponents: Any) -> Any:
    """A value of the setting `opponents` with `function` applied to each player."""
    if isinstance(opponents, Mapping):
        return {str(agent): function(player) for agent, player in opponents.items()}
    return function(opponents)


def is_run(player: Any) -> bool:
    """Whether `player` is meant as the path of a run or of a policy file."""
    if isinstance(player, str) and player not in (RANDOM, PAST):
        return not is_path(player) or os.path.exists(os.path.expanduser(player))
    return isinstance(player, os.PathLike)


def takes_mask(function: Callable[..., Any]) -> bool:
    """Whether a function that stands for a policy has a parameter named `mask`."""
    with suppress(ValueError):  # a built-in may have no signature
        return "mask" in inspect.signature(function).parameters
    return False


def frozen_copy(policy: Any) -> Any:
    """A copy that does not follow `policy` as it learns, on the CPU so that a worker can act with it."""
    policy = copy.deepcopy(policy)
    return policy.to("cpu") if hasattr(policy, "to") else policy


def _open(player: Any, trust: bool) -> Any:
    if is_run(player):
        if not (path := Path(player).expanduser()).exists():
            raise UsageError(f"the opponent {str(player)!r} is no run or policy file; a player is {_KINDS}")
        try:
            return pkgutil.resolve_name(_RUN_OPENER)(path, trust=trust)
        except UsageError as error:
            raise UsageError(f"make_envs cannot open an opponent: {error}") from None
    if is_path(player):
        imported = import_path(player, "a function that plays an opponent")
        player = functools.partial(imported.target, **imported.kwargs)
    if isinstance(player, type) or not (
        isinstance(player, str) or callable(player) or hasattr(player, "act")
    ):
        raise UsageError(f"an opponent is {_KINDS}; got {player!r:.80}")
    return frozen_copy(player) if hasattr(player, "get_state") else player


class Seats:
    """Who plays each agent of one env. If every agent has a player, the learner replaces one in each episode.

    Attributes:
        learners: The agents that the learner may play.
        players: Those that it does not play in the running episode.
        past_serials: The first and the last serial number of the copies that "past" is drawn from. It is set
            through the pool, so a replay sets it again at the same step.
    """

    REQUESTED = ("past_serials", "keep_past_copies")
    """The attributes that a pool reaches as if they were the env's."""

    def __init__(self, env: Any, opponents: Opponents) -> None:
        agents, given = {str(agent): agent for agent in env.possible_agents}, opponents.players
        given = given if isinstance(given, dict) else dict.fromkeys(agents, given)
        for name in given.keys() - agents.keys():
            raise unknown("agent in opponents", name, agents)
        self._all = {agents[name]: _Player(env, agents[name], player) for name, player in given.items()}
        others = tuple(agent for agent in env.possible_agents if agent not in self._all)
        self.learners = others or tuple(env.possible_agents)
        self._rotates = not others
        self.players = self._all
        self.past_serials: tuple[int, int] | None = None
        self._opponents = opponents
        self.keep_past_copies = opponents.keep_copies

    def check_past(self, spaces: tuple[Space[Any], Space[Any]]) -> None:
        """Refuse "past" for an agent whose spaces are not these, the learner's."""
        for player in self._all.values():
            if player.given == PAST:
                player.check_spaces(spaces)

    def deal(self, seed: int) -> None:
        """Choose the players of an episode. All that they draw follows from its seed."""
        if not self._all:
            return
        rng = generator(seed, "opponents")
        if self._rotates:
            learner = self.learners[rng.integers(len(self.learners))]
            self.players = {agent: player for agent, player in self._all.items() if agent != learner}
        past: Any = RANDOM  # where no collector makes copies, as in an evaluation
        if self.past_serials is not None:
            past = self._opponents.copies[int(rng.integers(*self.past_serials, endpoint=True))]
        for player in self.players.values():
            player.begin(past, rng)


class _Player:
    """Chooses the moves of one agent of one env."""

    def __init__(self, env: Any, agent: Any, given: Any) -> None:
        self._agent, self.given = agent, given
        self._spaces = env.observation_space(agent), env.action_space(agent)
        self._is_function = callable(given) and not hasattr(given, "act")
        self._takes_mask = self._is_function and takes_mask(given)
        self._can_be_masked = bool(mask_sizes(self._spaces[1]))
        if hasattr(given, "act"):
            self.check_spaces((given.observation_space, given.action_space))

    def check_spaces(self, spaces: tuple[Space[Any], Space[Any]]) -> None:
        """Refuse a policy that has these spaces, unless they are the agent's."""
        for kind, own, of_policy in zip(("observation", "action"), self._spaces, spaces):
            # The layout of a mask follows the order of an action's keys, which equality ignores.
            if own != of_policy or (kind == "action" and leaves(own) != leaves(of_policy)):
                raise UsageError(
                    f"agent {self._agent!r} has the {kind} space {own}, but the policy for it has "
                    f'{of_policy}; give it "{RANDOM}", a function, or a run that was trained as that agent'
                )

    @functools.cached_property
    def _obs(self) -> Frame:
        """Only a policy needs its observations checked and batched."""
        return Frame(self._spaces[0], 0, lambda shape, dtype: np.zeros((1, *shape), dtype))

    def begin(self, past: Any, rng: np.random.Generator) -> None:
        """Start an episode, in which `past` stands for "past"."""
        self._player = past if self.given == PAST else self.given
        self._rng = rng
        self.forget()

    def forget(self) -> None:
        """Empty the policy's memory."""
        self._state: dict[str, Array] | None = None

    def move(self, obs: Any, info: Mapping[str, Any] | None) -> Any:
        """The action for what the env shows this agent."""
        player, mask = self._player, self._mask(obs, info or {})
        if self._is_function:
            return player(obs, mask=None if mask is None else mask[0]) if self._takes_mask else player(obs)
        if player == RANDOM:
            actions = random_actions(self._spaces[1], 1, self._rng, mask)
        else:
            self._obs.write(0, obs)
            columns = player.state_columns.items()
            state = self._state or {key: np.zeros((1, *shape), dtype) for key, (shape, dtype) in columns}
            rng = self._rng if self.given == PAST else None  # a greedy copy would repeat one game
            obs = tree_map(np.copy, self._obs.tree)
            actions, self._state, _ = player.act(obs, state=state or None, mask=mask, rng=rng)
        return env_action(self._spaces[1], actions, 0)

    def _mask(self, obs: Any, info: Mapping[str, Any]) -> Array | None:
        source = obs if isinstance(obs, Mapping) and MASK in obs else info
        if not (self._can_be_masked and MASK in source):
            return None
        mask = flat_mask(source[MASK], self._spaces[1]).astype(bool)[None]
        if not allows_an_action(mask, self._spaces[1]).all():
            raise UsageError(f"the action_mask of agent {self._agent!r} allows no action, but it has to act")
        return mask
