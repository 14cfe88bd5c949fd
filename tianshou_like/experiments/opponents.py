"""Whom a run is evaluated against, where its env is a game."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tianshou_like.collect import evaluate
from tianshou_like.core.spaces import Array
from tianshou_like.envs import EnvPool
from tianshou_like.envs.board import env_action
from tianshou_like.envs.masks import random_actions
from tianshou_like.envs.opponents import Opponents

_GAMES, _ROUNDS_A_GAME, _ROUNDS = 20, 1000, 5000  # the most that `is_constant_sum` plays


def evaluation_opponents(settings: Mapping[str, Any]) -> Any:
    """The `opponents` of the envs that evaluate. No copies are made for those, so "past" plays at random."""
    own = settings.get("test_opponents")
    return (settings.get("opponents") or None) if own is None else own


def trust_opponents(settings: Mapping[str, Any]) -> None:
    """Open the runs that these settings name as opponents, and trust them from now on."""
    for name in ("opponents", "test_opponents"):
        Opponents(settings.get(name), trust=True)


def is_constant_sum(envs: EnvPool) -> bool:
    """Whether games of random play all give the team the same return, and share it out differently.

    The team's return then says nothing about a policy. Most other envs show that in their second game.
    """
    if envs.team_size == 1:
        return False
    space, rng = envs.action_space, np.random.default_rng(0)

    def play(obs: Any, mask: Array | None) -> Any:
        return env_action(space, random_actions(space, 1, rng, None if mask is None else mask[None]), 0)

    shares: list[Array] = []
    n_round = 0
    while len(shares) < _GAMES and n_round < _ROUNDS:
        with warnings.catch_warnings(action="ignore"):  # that a long game was stopped
            game = evaluate(play, envs, 1, seed=len(shares), max_steps=_ROUNDS_A_GAME)
        shares.append(np.nan_to_num(np.concatenate(list(game.agent_returns.values()))))
        n_round += game.lengths[0]
        if abs(shares[-1].sum() - shares[0].sum()) > 1e-5 * np.abs(shares).max():
            return False
    return not np.allclose(shares, shares[0])
