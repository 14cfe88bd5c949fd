"""What all env pools share: seeding and resetting the envs, and reaching their attributes."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import Space

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, UsageError, check_count
from tianshou_like.core.hdf5 import State
from tianshou_like.core.seeding import derive_seed, resolve_seed
from tianshou_like.core.settings import document_settings, init_settings, setting
from tianshou_like.core.spaces import Array, Tree, tree_map
from tianshou_like.envs.board import Board, check_spaces, is_finite
from tianshou_like.envs.changes import (
    ChangeLog,
    Outcomes,
    Request,
    Requests,
    private_copy,
    warn_of_failures,
    warn_of_losses,
)
from tianshou_like.envs.episodes import ENV, LENGTH, MAX_REPLAY_STEPS, RETURN, Episode, Origin, Start, Totals

NO_LIMIT = -1
"""As `max_episode_steps`, it takes an id's time limit away, as in `gymnasium.make`."""

Ids: TypeAlias = Any
"""The indices of some envs: a list, which is quicker for a few, or for a batched simulator an array."""


def env_seed(seed: int, *keys: str | int) -> int:
    """A seed for an env. Many hand it to a generator that takes no more than 31 bits."""
    return derive_seed(seed, *keys) % 2**31


def _check_limit(limit: Any) -> int | None:
    return limit if limit in (None, NO_LIMIT) else check_count("max_episode_steps", limit)


def _check_kwargs(kwargs: Any) -> Mapping[str, Any] | None:
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"env_kwargs must be a dict, got {kwargs!r}")
    return kwargs


def _without(ids: Ids, gone: Ids) -> Ids:
    if isinstance(ids, list):
        return list(filterfalse(set(gone).__contains__, ids))
    return ids[np.isin(ids, gone, invert=True)]


_fixed = partial(setting, fixed=True, advice="give it to make_envs")


@document_settings
class EnvPool(ABC):
    """Envs with the same spaces, stepped together. `make_envs` builds one, and takes its settings.

    A collector writes actions on `board`, calls `send` and `wait`, reads the steps of the envs in `stepped`
    off the board, and hands those envs to `advance`. The pool resets an env whose episode ends.

    For PettingZoo envs the spaces are one agent's, and `num_envs` counts each possible agent of each env.

    Attributes:
        can_step_subset: Whether `send` may leave out envs that are ready.
        can_reset_subset: Whether envs can be left without an episode.
        can_pause: Whether `wait` can leave no step under way, as on-policy learning needs.
        is_simulator: Whether the envs are those of a vector env or of another batched simulator.
        closes_simulator: Whether `close` then closes that too.
        metrics: For each name in a simulator's `extras["log"]`, the sum and the count of its values since the
            caller last emptied this dict.
        histories: What `call` and `set_attr` did to each env. A PettingZoo env has one for all its agents.
        team_size: The rows of each env: 1, or the possible agents of a PettingZoo env.
        in_turns: Whether the agents of a PettingZoo env move one at a time.
        stepping: The envs whose step is under way.
        stepped: The envs whose step lies on the board, oldest first.
        resetting: The envs that do not have the first observation of their episode yet.
        started: The envs whose reset has finished since the caller last emptied this list. The usual
            reset at the end of an episode, which `advance` takes in, is not listed.
        idle: The envs that have no episode, and get none before the next reset.
        owner: The collector that may continue the running episodes. Any reset sets it to None.
        unplayed_options: The `options` of the last `reset`, until a collector starts episodes with them.
    """

    num_envs: int = _fixed(
        1,
        "How many envs to build. A list, a batched simulator and an envpool pool have their own number.",
        at_least=1,
    )
    seed: int | None = _fixed(
        None, "What each env's seed is derived from. None takes one from the operating system.", at_least=0
    )
    max_episode_steps: int | None = _fixed(
        None,
        "Truncate episodes at this length. It replaces the limit of a registered id, and -1 removes that.",
        validate=_check_limit,
    )
    env_kwargs: Mapping[str, Any] | None = _fixed(
        None, "Keyword arguments for the env's constructor or the factory.", validate=_check_kwargs
    )
    wrappers: Sequence[Any] | None = _fixed(
        None,
        "What to wrap each env in, in order, on top of its own preprocessing and time limit. Each is a class "
        'or function that takes the env, or an import path: "module:Name", or {"path": ..., "kwargs": ...}.',
    )
    opponents: Any = _fixed(
        None,
        "Agents of a PettingZoo env that become part of the env, as {agent: player}. A player is "
        '"random", "past", a policy, the path of a run, or a function. One player alone plays all agents '
        "but one, which is drawn for each episode.",
    )
    past_every: int = _fixed(
        5000, 'The env steps between the copies of the learner that "past" plays.', at_least=1
    )
    past_copies: int = _fixed(20, 'How many of the latest copies "past" draws from.', at_least=1)
    replay: bool | None = _fixed(
        None,
        "Whether a resumed run may restore running episodes by sending their actions again. None means yes "
        "for registered ids, and no for factories, whose envs may drive real hardware.",
    )
    batched: bool = _fixed(
        False,
        "Whether Gymnasium's MuJoCo envs are stepped as one batch, on `threads` threads. That is faster, and "
        "gives the same steps.",
        affects="running",
        formerly=False,
    )
    action_bound: float | None = _fixed(
        None,
        "Give a batched simulator's unbounded actions the range from minus this to this. Replay algorithms "
        "need one, and for them `train` takes 1.",
        above=0,
    )
    stagger: bool = _fixed(
        False,
        "Start the first episodes of a simulator that has an `episode_length_buf` at random steps, so that "
        "they do not all time out together.",
    )
    workers: int = _fixed(
        0,
        "The number of processes to spread the envs over, at most one an env; 0 steps them in this one.",
        at_least=0,
        affects="running",
    )
    start_method: str | None = _fixed(
        None,
        "How workers start. None means fork on Linux, and spawn elsewhere.",
        choices=("fork", "spawn", "forkserver"),
        affects="running",
    )
    step_timeout: float | None = setting(
        None,
        "The seconds after which a worker counts as stuck, for each env that it steps or resets.",
        above=0,
        affects="running",
    )
    max_restarts: int = setting(
        0,
        "How many times in all a worker that died, hung or raised is replaced.",
        at_least=0,
        affects="running",
    )

    can_step_subset = True
    can_reset_subset = False
    can_pause = True
    is_simulator = False
    closes_simulator = True
    team_size = 1
    in_turns = False

    def __init__(self, **settings: Any) -> None:
        init_settings(self, settings)
        self.root_seed = resolve_seed(self.seed)
        self.ids = list(range(self.num_envs))
        self.seeds: list[int] = []
        self.episodes = [Episode() for _ in self.ids]
        self.histories = [ChangeLog(keeps_calls=bool(self.replay)) for _ in self.ids]
        self.stepping: set[int] = set()
        self.stepped: Ids = []
        self.metrics: dict[str, tuple[float, int]] = {}
        self.resetting: set[int] = set()
        self.idle: set[int] = set()
        self.started: list[int] = []
        self.masked: bool | None = None
        self.owner: object = None
        self.unplayed_options: dict[str, Any] | None = None
        self.closed = False
        self._unseeded: set[int] = set()  # the envs that have yet to begin an episode from their seed
        self._all_rows = np.arange(self.num_envs)
        self._starts: dict[int, Start] = {}
        self._options: dict[int, dict[str, Any] | None] = {}  # of the resets under way

    def _set_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """The last step of a subclass's constructor, once its envs are built."""
        check_spaces(observation_space, action_space)
        self.observation_space, self.action_space = observation_space, action_space
        self.board = self._make_board({})
        self.totals = Totals(self.board)
        self._most_action_bytes = MAX_REPLAY_STEPS * self.board.act[0].nbytes
        self._board_is_attached = True

    def _apply_setting(self, name: str, value: Any) -> None:
        if value and not self.workers:
            raise UsageError(f"{name} cannot be used without workers")

    @property
    def may_lack_final_obs(self) -> bool:
        """Whether the envs may lose the observation that ends an episode."""
        return False

    def reset(self, seed: int | None = None, *, options: dict[str, Any] | None = None) -> Tree:
        """Start a new episode in every env, and return the observations, one row an env.

        Args:
            seed: What the envs' seeds are derived from. With None, the first reset uses the pool's seed,
                and later ones carry on with the envs' own generators.
            options: Passed to each env's `reset`, and again when a collector next starts episodes.
                The resets that follow the end of an episode get none, as in Gymnasium.
        """
        self.begin_reset(seed, options=options)
        self.wait()
        if options is not None:
            self.unplayed_options = private_copy(options)
        return tree_map(np.copy, self.board.now.tree)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, through its wrappers, and return one result for each.

        An attribute that cannot be called is returned as it is. Steps under way are finished first.

        Args:
            name: The method.
            *args: Its arguments, the same for every env.
            **kwargs: Its keyword arguments.
        """
        request = Request("call", name, args, kwargs)
        return self._request([request] * len(self.histories), remember=name != "render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of every env, through its wrappers. A method is called, as in Gymnasium.

        Args:
            name: The attribute.
        """
        return self._request([Request("call", name, (), {})] * len(self.histories), remember=False)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, on the outermost wrapper or env that has it.

        Args:
            name: The attribute.
            values: A list or tuple with one value for each env; anything else is the value for all.
        """
        count = len(self.histories)
        if not isinstance(values, list | tuple):
            values = [values] * count
        if len(values) != count:
            raise UsageError(
                f"a list or tuple holds one value for each env, but there are {len(values)} values for "
                f"{count} envs; to give all the same list, pass [value] * {count}"
            )
        existed = self._request([Request("set", name, (value,), {}) for value in values], remember=True)
        if not all(existed):
            warnings.warn(
                f"env {existed.index(False)} had no attribute {name!r}, so one was added", stacklevel=2
            )

    def get_changes(self) -> list[State]:
        """What `call`, `set_attr` and `reset(options=)` did to each env, as plain data. Empty if nothing."""
        states = [history.get_state(episode) for history, episode in zip(self.histories, self.episodes)]
        return states if any(state["changes"] or state["losses"] for state in states) else []

    def apply_changes(self, changes: Sequence[State]) -> None:
        """Bring new envs up to date with a result of `get_changes`, and warn of what that cannot do.

        Args:
            changes: From a pool with as many envs.
        """
        timelines = self.missing_changes(changes)
        self.repeat({i: [request for _, request in timeline] for i, timeline in timelines.items()})

    def close(self) -> None:
        """Close the envs and end any worker processes. A second call does nothing."""
        if not self.closed:
            self.closed, self.owner = True, None
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_envs} x {self.observation_space} -> {self.action_space})"

    def missing_changes(self, changes: Sequence[State]) -> dict[int, list[tuple[int, Request]]]:
        """For each env, what it lacks of a result of `get_changes`. Warns of what was not saved."""
        if changes and len(changes) != len(self.histories):
            raise UsageError(f"the changes are those of {len(changes)} envs, not of {len(self.histories)}")
        warn_of_losses(loss for state in changes for loss in state["losses"])
        return {i: self.histories[i].missing_from(state, self.episodes[i]) for i, state in enumerate(changes)}

    def repeat(self, requests: Requests) -> None:
        """Make changes again. One that fails is a warning."""
        if not self.replay:
            calls = [one for own in requests.values() for one in own if one.kind == "call"]
            warn_of_losses(f"{one}, as calls are made again only where replay is on" for one in calls)
            requests = {i: [one for one in own if one.kind == "set"] for i, own in requests.items()}
        if any(requests.values()):
            warn_of_failures(self._carry_out(requests, remember=True))

    def begin_reset(
        self,
        seed: int | None = None,
        *,
        info: Mapping[str, Column] | None = None,
        ids: list[int] | None = None,
        options: dict[str, Any] | None = None,
        origins: list[Origin] | None = None,
    ) -> None:
        """Drop all steps under way and start resetting the envs.

        Args:
            seed: As for `reset`.
            info: The info keys to put on the board from now on. By default there are none.
            ids: The envs that are needed, by default all. The others become idle, if the pool allows.
            options: For each env's `reset`.
            origins: In place of `seed` and `options`, how to reset each env.
        """
        self._check_open()
        seed = None if seed is None else check_count("seed", seed, 0)
        if not isinstance(options, dict | None):
            raise UsageError(f"options must be a dict, got {options!r:.80}")
        if options and "reset_mask" in options:
            raise UsageError("a pool resets all of its envs together, so options cannot have a reset_mask")
        self.owner = None
        self._settle()
        if dict(info or {}) != self.board.layout[3] or not self._board_is_attached:
            self._board_is_attached = False  # an interrupt may leave the envs writing on another board
            self.board = self._make_board(info or {})
            self._board_is_attached = True
        self.totals = Totals(self.board)
        ids = ids if ids is not None and self.can_reset_subset else self.ids
        self.stepping, self.stepped, self.started = set(), [], []
        self.resetting = set(ids)
        self.idle = set(self.ids) - self.resetting
        self.board.last_episode[:] = False
        if origins is not None:
            self._unseeded, self.seeds = set(self.ids), [check_count("seed", one.seed, 0) for one in origins]
        elif seed is not None or not self.seeds:
            root = self.root_seed if seed is None else seed
            self._unseeded, self.seeds = set(self.ids), [env_seed(root, "env", i) for i in self.ids]
        seeds = {i: self.seeds[i] for i in self._unseeded}
        chosen = {
            i: origins[i] if origins else Origin(seeds.get(i), options=private_copy(options)) for i in ids
        }
        self._options = {i: private_copy(one.options) for i, one in chosen.items() if one.options is not None}
        self._reset(chosen)
        if options is not None and options is not self.unplayed_options:
            # An env may keep what the options tell it, for all later episodes.
            request = Request("call", "reset", (), {"options": private_copy(options)})
            for i in ids:
                self.histories[i].add(request, Episode(), 0)
        self.unplayed_options = None

    def stop_after_episode(self, i: int) -> None:
        """Let env `i` become idle when its episode ends, if the pool allows, rather than reset it."""
        self.board.last_episode[i] = self.can_reset_subset

    @abstractmethod
    def send(self, ids: Ids) -> None:
        """Start a step of the ready envs `ids`, in ascending order, with their rows of `board.act`."""

    def wait(self, everything: bool = True) -> None:  # noqa: B027
        """Wait for all that is under way, or with `everything=False` for at least one result."""

    def ready(self) -> Ids:
        """The envs that wait for an action."""
        if not (self.stepping or self.stepped or self.resetting or self.idle):
            return self.ids
        busy = self.stepping.union(self.stepped, self.resetting, self.idle)
        return list(filterfalse(busy.__contains__, self.ids))

    def name(self, i: int) -> str:
        """How to spell row `i` in a message."""
        return f"env {i}"

    def length(self, i: int) -> int:
        """The steps so far in the running episode of row `i`."""
        return int(self.totals.running[i, LENGTH])

    def time_limit(self) -> int | None:
        """The length at which all episodes are over at the latest, if the envs say."""
        if self.max_episode_steps not in (None, NO_LIMIT):
            return self.max_episode_steps
        for name in (
            "_max_episode_steps",
            "max_cycles",
        ):  # of Gymnasium's TimeLimit, and of PettingZoo's envs
            with suppress(UsageError):
                return max(limit or 0 for limit in self.get_attr(name))
        return None

    def count_endings(self, ids: Ids) -> int:
        """How many episodes end with the steps of `ids`."""
        return int((self.board.terminated | self.board.truncated)[ids].sum())

    def check(self, ids: Ids) -> None:
        """Refuse a NaN or an infinity in the steps of `ids`."""
        if all(map(is_finite, (self.board.rew, *self.board.next.arrays))):
            return
        for i in ids:
            field = self.board.next.non_finite(i) if math.isfinite(self.board.rew[i]) else "rew"
            if field is not None:
                kind = "reward" if field == "rew" else "observation"
                raise DivergenceError(
                    f"{self.name(i)} returned a NaN or infinite {kind} ({field}) "
                    f"at step {self.length(i) + 1} of its episode"
                ) from None

    def advance(self, ids: Ids) -> Array | None:
        """Move the stepped envs `ids` on to their next observation.

        Returns the `totals` of the episodes that ended, a row for each, or None if none did.
        """
        board = self.board
        if ids is self.ids or len(ids) == self.num_envs:
            rows = self._all_rows
            board.now_bytes[:] = board.next_bytes
            self.stepped = []
        else:
            rows = np.asarray(ids, np.intp)
            board.now.copy_from(board.next, rows, self.masked)
            self.stepped = [] if len(ids) == len(self.stepped) else _without(self.stepped, ids)
        if self.replay:
            for i in ids:
                episode = self.episodes[i]
                if episode.actions is not None:
                    episode.actions += board.act_bytes[i]
                    if len(episode.actions) > self._most_action_bytes:
                        episode.actions = None
        ended = self.totals.add(rows)
        if ended is not None:
            self._follow_endings(ended[:, ENV])
        return ended

    def _follow_endings(self, ended: Array) -> None:
        """Let each of these envs, whose indices come as floats, become idle or begin its next episode."""
        starting = []
        for i in map(int, ended.tolist()):
            if self.board.is_last_episode[i]:
                self.idle.add(i)
            elif i not in self.resetting:
                starting.append(i)
        if starting:
            self._begin_episodes(starting)

    def _begin_episodes(self, ids: Ids) -> None:
        """Let these envs act on what their last reset returned."""
        board = self.board
        rows = ids[0] if len(ids) == 1 else np.asarray(ids)  # an int is the faster index
        if board.first.non_finite(rows):
            i = next(filter(board.first.non_finite, ids))
            raise DivergenceError(
                f"env {i} returned a NaN or infinite observation ({board.first.non_finite(i)}) from reset, "
                "at step 0 of its episode"
            )
        self.masked = board.gave_masks(ids, self.masked, self.name)
        board.now.copy_from(board.first, rows, self.masked)
        if self.replay or self._options:
            for i in ids:
                start, options = self._starts.pop(i, (None, 0)), self._options.pop(i, None)
                self.episodes[i] = Episode(start, options, bytearray() if self.replay else None)

    def _land_resets(self, ids: list[int], starts: Mapping[int, Start]) -> None:
        """Take in resets that did not come with the last step of an episode."""
        self._starts.update(starts)
        self._begin_episodes(ids)
        self.totals.running[ids, RETURN:] = 0
        self._unseeded.difference_update(ids)
        self.resetting.difference_update(ids)
        self.started += ids

    def _check_open(self) -> None:
        if self.closed:
            raise UsageError("the envs are closed")

    def _request(self, requests: list[Request], *, remember: bool) -> tuple[Any, ...]:
        """The result of each env's request, or the first error."""
        name = requests[0].name
        if not isinstance(name, str):
            raise UsageError(f"the name of an attribute must be a string, got {name!r:.80}")
        if name in ("reset", "step", "close"):
            raise UsageError(f"{name} is the pool's to call; use envs.reset, a collector, or envs.close")
        outcomes = self._carry_out({i: [request] for i, request in enumerate(requests)}, remember=remember)
        results = [outcomes[i][0] for i in range(len(requests))]
        for result in results:
            if result.error:
                raise result.error
        return tuple(result.value for result in results)

    def _carry_out(self, requests: Requests, *, remember: bool) -> Outcomes:
        self._check_open()
        # Copied first, since an env may change what it is given.
        copies = {
            i: [one._replace(args=private_copy(one.args), kwargs=private_copy(one.kwargs)) for one in own]
            for i, own in requests.items()
        }
        outcomes = self._perform(requests)
        stepped = set(self.stepped)
        for i, own in copies.items():
            for request, outcome in zip(own, outcomes[i]):
                if remember and outcome.changed:
                    self.histories[i].add(request, self.episodes[i], self.length(i) + (i in stepped))
        return outcomes

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        return Board(self.observation_space, self.action_space, self.num_envs, info)

    def _settle(self) -> None:  # noqa: B027
        """Make sure that nothing is under way."""

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        """Start resetting the envs of `origins`; each result goes to `_land_resets`."""
        raise NotImplementedError

    def _perform(self, requests: Requests) -> Outcomes:
        """Do each env's requests in order, once its step under way has finished."""
        raise NotImplementedError

    @abstractmethod
    def _close(self) -> None: ...
