"""Chosen values of `info`, each boiled down to one number an episode."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.envs.board import TALLIED
from tianshou_like.envs.pool import EnvPool, Episode
from tianshou_like.envs.team_env import REWARD_OF
from tianshou_like.envs.team_pool import TeamPool

__all__ = ["agent_columns", "board_columns", "check_log_info", "per_agent", "per_episode"]

_SUMMARIES = ("last", "sum", "mean", "max")


def check_log_info(names: Any) -> tuple[str, ...]:
    """`names` without repeats, if each is a key of `info` or one such as "cost:sum"."""
    names = () if names is None else (names,) if isinstance(names, str) else names
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)):
        raise UsageError(f"log_info must be a list of info keys, such as ['is_success'], got {names!r:.80}")
    for name in names:
        if _split(name)[1] not in _SUMMARIES:
            raise UsageError(f"log_info has {name!r}; after the colon comes one of {', '.join(_SUMMARIES)}")
    return tuple(dict.fromkeys(names))


def board_columns(names: Iterable[str]) -> dict[str, Column]:
    """What to ask a pool for, so that its episodes tally `names`."""
    return {TALLIED + _split(name)[0]: Column((), "float64") for name in names}


def per_episode(names: Iterable[str], episodes: Sequence[Episode]) -> dict[str, Array]:
    """Each name's value in each episode: NaN, with a warning, where no step gave its key."""
    values = {}
    for name in names:
        key, summary = _split(name)
        tallies = [episode.info.get(key) for episode in episodes]
        if not all(tallies):
            warnings.warn(f"an episode gave no info[{key!r}], so its means leave that one out", stacklevel=2)
        values[name] = np.array([getattr(tally, summary) if tally else math.nan for tally in tallies])
    return values


def agent_columns(envs: EnvPool) -> dict[str, Column]:
    """What to ask `envs` for, so that their episodes tally each agent's rewards."""
    return board_columns(_reward_keys(envs).values())


def per_agent(envs: EnvPool, episodes: Sequence[Episode]) -> dict[Any, Array]:
    """Each agent's return in each episode, or NaN if it never acted. Empty unless the envs have agents."""
    return {
        agent: np.array([episode.info[key].sum if key in episode.info else math.nan for episode in episodes])
        for agent, key in _reward_keys(envs).items()
    }


def _reward_keys(envs: EnvPool) -> dict[Any, str]:
    agents = envs.agents if isinstance(envs, TeamPool) else ()
    return {agent: f"{REWARD_OF}{k}" for k, agent in enumerate(agents)}


def _split(name: str) -> tuple[str, str]:
    key, colon, summary = name.rpartition(":")
    return (key, summary) if colon else (name, "last")
