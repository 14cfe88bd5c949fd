"""What `call` and `set_attr` did to an env, kept so that it can be done again to a new one."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.envs.episodes import Episode
from tianshou_like.envs.faults import blame, layers

MAX_CHANGES = 1000
"""The most changes that are kept for one env, besides those of its running episode."""

BEFORE_RESET = -1
"""The step of a change that was made before the running episode began."""


class MissingAttribute(UsageError, AttributeError):
    """An env lacks an attribute. Gymnasium's vector envs raise an AttributeError for that."""


class Request(NamedTuple):
    """One env's part in a "call" or a "set". The one argument of a "set" is the value."""

    kind: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        if self.kind == "set":
            return f"set_attr({self.name!r})"
        return "reset(options=)" if self.name == "reset" else f"call({self.name!r})"


class Outcome(NamedTuple):
    """What came of a `Request`."""

    value: Any = None  # what a call returned; for a "set", whether the attribute existed before
    changed: bool = False  # whether the env may have changed
    error: Exception | None = None


Requests = Mapping[int, Sequence[Request]]  # for each env, in order
Outcomes = dict[int, list[Outcome]]


def perform(env: gym.Env[Any, Any], who: str, request: Request) -> Outcome:
    """Do `request` on the outermost layer of `env` that has the attribute, as Gymnasium's vector envs do."""
    kind, name, args, kwargs = request
    try:
        exists = env.has_wrapper_attr(name)
        if kind == "set":
            env.set_wrapper_attr(name, args[0])
            return Outcome(exists, changed=True)
        if not exists:
            names = [known for layer in layers(env) for known in dir(layer) if not known.startswith("__")]
            return Outcome(error=MissingAttribute(f"{who}: {unknown('attribute', name, names)}"))
        found = env.get_wrapper_attr(name)
        if callable(found):
            return Outcome(found(*args, **kwargs), changed=True)
        if args or kwargs:
            raise UsageError(f"{name} is {found!r:.60}, which takes no arguments; use set_attr to change it")
        return Outcome(found)
    except Exception as error:
        return Outcome(error=blame(who, str(request), error))


class ChangeLog:
    """The changes made to one env, oldest first: values that were set, and with `keeps_calls` also calls."""

    def __init__(self, *, keeps_calls: bool) -> None:
        self._keeps_calls = keeps_calls
        self._before: list[Request] = []
        self._during: list[tuple[int, Request]] = []  # with the number of steps that `_episode` had taken
        self._episode: Episode | None = None
        self.losses: set[str] = set()  # what cannot be done again, and why

    def add(self, request: Request, episode: Episode, step: int) -> None:
        """Note that `request` was made after `step` steps of `episode`."""
        if request.kind == "call" and not self._keeps_calls:
            self.losses.add(f"{request}, as calls are made again only where replay is on")
            return
        self._move_on(episode)
        self._during.append((step, request))
        if episode.actions is None:  # it will not be replayed, so the step does not matter
            self._move_on(None)

    def timeline(self, episode: Episode) -> list[tuple[int, Request]]:
        """Each change, with the step of the running `episode` at which it was made."""
        self._move_on(episode)
        return [*((BEFORE_RESET, request) for request in self._before), *self._during]

    def get_state(self, episode: Episode) -> State:
        """The timeline as plain data, and what that leaves out."""
        changes, losses = [], set(self.losses)
        for step, request in self.timeline(episode):
            if is_plain((request.args, request.kwargs)):
                changes.append((step, *copy.deepcopy(request)))
            else:
                losses.add(f"{request}, as a checkpoint holds only plain data and arrays")
        return {"changes": changes, "losses": sorted(losses)}

    def missing_from(self, state: State, episode: Episode) -> list[tuple[int, Request]]:
        """The timeline in `state`, less its first calls if they were made here too, as by a setup script."""
        made = [repr(request) for _, request in self.timeline(episode) if request.kind == "call"]
        missing = []
        for step, *fields in state["changes"]:
            request = Request(*fields)
            if step == BEFORE_RESET and made and made[0] == repr(request):
                del made[0]
            else:
                missing.append((step, request))
        return missing

    def _move_on(self, episode: Episode | None) -> None:
        if episode is not self._episode:
            for _, request in self._during:
                self._keep(request)
            self._during = []
            self._episode = episode

    def _keep(self, request: Request) -> None:
        before = self._before
        if request.kind == "set":
            # It replaces an earlier value, unless a call in between may have read that.
            for index in reversed(range(len(before))):
                if before[index].kind == "call":
                    break
                if before[index].name == request.name:
                    del before[index]
        before.append(request)
        if len(before) > MAX_CHANGES:
            last = {str(change): index for index, change in enumerate(before)}
            for index, change in enumerate(before):
                if change.kind == "call" and index != last[str(change)]:
                    self.losses.add(f"the older uses of {change}, as only {MAX_CHANGES:,} changes are kept")
            self._before = [before[index] for index in sorted(last.values())]


def warn_of_losses(losses: Iterable[str]) -> None:
    """Tell the user which changes, if any, new envs have not received."""
    if listed := "; ".join(sorted(set(losses))):
        warnings.warn(f"the envs were built anew, and lack these changes: {listed}", stacklevel=3)


def warn_of_failures(outcomes: Outcomes) -> None:
    """Likewise, for the changes that raised when they were made again."""
    warn_of_losses(str(one.error).splitlines()[0] for own in outcomes.values() for one in own if one.error)


def private_copy(value: Any) -> Any:
    """A copy of plain data, which the user or an env may go on to change; any other object itself."""
    return copy.deepcopy(value) if is_plain(value) else value


def is_plain(value: Any) -> bool:
    """Whether a checkpoint gives `value` back as it is. A subclass would come back as its base."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str, Schedule)
