"""What all env pools share: seeding and resetting the envs, and reaching their attributes."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Space

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.seeding import derive_seed, resolve_seed
from tianshou_like.core.state import State
from tianshou_like.core.tree import Tree, tree_map
from tianshou_like.envs.board import Board, check_spaces
from tianshou_like.envs.changes import History, Outcome, Request, private_copy, warn_of_losses
from tianshou_like.envs.episode import MAX_REPLAY_STEPS, Episode, Origin, Tally
from tianshou_like.envs.stages import Stages

__all__ = ["MAX_REPLAY_STEPS", "EnvPool", "Episode", "Tally", "env_seed"]


def env_seed(seed: int, *keys: str | int) -> int:
    """A seed for an env. Many hand it to a generator that takes no more than 31 bits."""
    return derive_seed(seed, *keys) % 2**31


class EnvPool(Stages, ABC):
    """Envs with the same spaces, stepped together. `make_envs` builds one.

    A collector writes actions on `board`, calls `send` and `wait`, reads the steps of the envs in `stepped`
    off the board, and hands those envs to `advance`. The pool resets an env whose episode ends.

    For PettingZoo envs the spaces are one agent's, and `num_envs` counts each possible agent of each env.

    Attributes:
        can_step_subset: Whether `send` may leave out envs that are ready.
        can_reset_subset: Whether envs can be left without an episode.
        can_pause: Whether `wait` can leave no step under way, as on-policy learning needs.
        has_workers: Whether envs go on stepping after `send` has returned.
        owner: Whoever may carry on from the current observations. Any reset sets it to None.
        unplayed_options: The `options` of the last `reset`, until a collector starts episodes with them.

    Args:
        observation_space: The space of one env.
        action_space: The space of one env.
        num_envs: How many envs there are.
        seed: What the first reset is seeded from. None takes a seed from the operating system.
        replay: Whether to record running episodes, so that a checkpoint can restore them.
    """

    can_step_subset = True
    can_reset_subset = False
    can_pause = True
    has_workers = False

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        num_envs: int,
        *,
        seed: int | None = None,
        replay: bool = False,
    ) -> None:
        check_spaces(observation_space, action_space)
        super().__init__(num_envs, replay=replay)
        self.observation_space, self.action_space = observation_space, action_space
        self.seed = seed
        self.root_seed = resolve_seed(seed)
        self.seeds: list[int] = []
        self.histories = [History(keeps_calls=replay) for _ in self.ids]
        self.owner: object = None
        self.unplayed_options: dict[str, Any] | None = None
        self.closed = False
        self.board = self._make_board({})
        self._board_is_attached = True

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
        return self._request([request] * self.num_envs, remember=name != "render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of every env, through its wrappers. A method is called, as in Gymnasium.

        Args:
            name: The attribute.
        """
        return self._request([Request("call", name, (), {})] * self.num_envs, remember=False)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, on the outermost wrapper or env that has it.

        Args:
            name: The attribute.
            values: A list or tuple with one value for each env; anything else is the value for all.
        """
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UsageError(
                f"a list or tuple holds one value for each env, but there are {len(values)} values for "
                f"{self.num_envs} envs; to give all the same list, pass [value] * {self.num_envs}"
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
        if changes and len(changes) != self.num_envs:
            raise UsageError(f"the changes are those of {len(changes)} envs, not of {self.num_envs}")
        warn_of_losses(loss for state in changes for loss in state["losses"])
        return {i: self.histories[i].missing_from(state, self.episodes[i]) for i, state in enumerate(changes)}

    def repeat(self, requests: Mapping[int, Sequence[Request]]) -> None:
        """Make changes again. One that fails is a warning."""
        if not self.replay:
            calls = [one for own in requests.values() for one in own if one.kind == "call"]
            warn_of_losses(f"{one}, as calls are made again only where replay is on" for one in calls)
            requests = {i: [one for one in own if one.kind == "set"] for i, own in requests.items()}
        if any(requests.values()):
            self._warn_of_failures(self._carry_out(requests, remember=True))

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
        ids = ids if ids is not None and self.can_reset_subset else self.ids
        self.stepping, self.stepped, self.started = set(), [], []
        self.resetting = set(ids)
        self.idle = set(self.ids) - self.resetting
        self.board.last_episode[:] = False
        chosen = self._choose_origins(seed, ids, options) if origins is None else self._take_origins(origins)
        self._options = {i: private_copy(origin.options) for i, origin in chosen.items()}
        self._reset(chosen)
        if options is not None and options is not self.unplayed_options:
            # An env may keep what the options tell it, for all later episodes.
            request = Request("call", "reset", (), {"options": private_copy(options)})
            for i in ids:
                self.histories[i].add(request, Episode(None, False), 0)
        self.unplayed_options = None

    def _choose_origins(
        self, seed: int | None, ids: list[int], options: dict[str, Any] | None
    ) -> dict[int, Origin]:
        if seed is not None or not self.seeds:
            self._unseeded = set(self.ids)
            self.seeds = [env_seed(self.root_seed if seed is None else seed, "env", i) for i in self.ids]
        seeds = {i: self.seeds[i] for i in self._unseeded}
        return {i: Origin(seeds.get(i), options=private_copy(options)) for i in ids}

    def _take_origins(self, origins: list[Origin]) -> dict[int, Origin]:
        self._unseeded = set(self.ids)
        self.seeds = [check_count("seed", origin.seed, 0) for origin in origins]
        return dict(enumerate(origins))

    def stop_after_episode(self, i: int) -> None:
        """Let env `i` become idle when its episode ends, if the pool allows, rather than reset it."""
        self.board.last_episode[i] = self.can_reset_subset

    @abstractmethod
    def send(self, ids: list[int]) -> None:
        """Start a step of the ready envs `ids`, in ascending order, with their rows of `board.act`."""

    def wait(self, *, everything: bool = True) -> None:
        """Wait for all that is under way, or with `everything=False` for at least one result."""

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
        for i in self.ids:
            if error := outcomes[i][0].error:
                raise error
        return tuple(outcomes[i][0].value for i in self.ids)

    def _carry_out(
        self, requests: Mapping[int, Sequence[Request]], *, remember: bool
    ) -> dict[int, list[Outcome]]:
        self._check_open()
        # Copied first, since an env may change what it is given.
        copies = {
            i: [one._replace(args=private_copy(one.args), kwargs=private_copy(one.kwargs)) for one in own]
            for i, own in requests.items()
        }
        outcomes = self._perform(requests)
        stepped = set(self.stepped)
        for i, own in copies.items():
            episode = self.episodes[i]
            for request, outcome in zip(own, outcomes[i]):
                if remember and outcome.changed:
                    self.histories[i].add(request, episode, episode.length + (i in stepped))
        return outcomes

    def _warn_of_failures(self, outcomes: Mapping[int, list[Outcome]]) -> None:
        errors = [outcome.error for own in outcomes.values() for outcome in own if outcome.error]
        warn_of_losses(str(error).splitlines()[0] for error in errors)

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        return Board(self.observation_space, self.action_space, self.num_envs, info)

    def _settle(self) -> None:
        """Make sure that nothing is under way."""

    @abstractmethod
    def _reset(self, origins: Mapping[int, Origin]) -> None:
        """Start resetting the envs of `origins`; each result goes to `_land_resets`."""

    def _perform(self, requests: Mapping[int, Sequence[Request]]) -> dict[int, list[Outcome]]:
        """Do each env's requests in order, once its step under way has finished."""
        raise UsageError(f"call, get_attr and set_attr cannot reach the envs of a {type(self).__name__}")

    @abstractmethod
    def _close(self) -> None: ...
