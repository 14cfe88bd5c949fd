"""A policy at work on a pool: what collecting and evaluating share."""

import warnings
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from tianshou_like.core.acting import Actor, Column
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array, tree_map
from tianshou_like.envs.board import is_finite, put
from tianshou_like.envs.episodes import ENV
from tianshou_like.envs.masks import MASK, mask_sizes
from tianshou_like.envs.pool import EnvPool

_AUDITS = 200
"""How many of a policy's first decisions are compared with their masks."""


def quotas(n_episode: int, num_envs: int, cursor: int = 0) -> list[int]:
    """How many episodes each env plays, with any remainder going to the envs from `cursor` on.

    Episodes that finish first are the short ones, so each env gets its quota beforehand.
    """
    each, rest = divmod(n_episode, num_envs)
    return [each + ((i - cursor) % num_envs < rest) for i in range(num_envs)]


class Stepper:
    """Chooses actions for envs, and keeps the policy's state and extras for each.

    Args:
        policy: What chooses the actions.
        envs: The pool.
        keep_extras: Whether to keep the policy's extras, or to ignore them.
    """

    def __init__(self, policy: Actor, envs: EnvPool, *, keep_extras: bool) -> None:
        if not isinstance(envs, EnvPool):
            raise UsageError(f"envs must come from make_envs, got {envs!r:.80}")
        if isinstance(policy, type) or not hasattr(policy, "act"):
            raise UsageError(f"policy must be a built Policy or another Actor, got {policy!r:.80}")
        for name in ("observation_space", "action_space"):
            if getattr(policy, name, None) != getattr(envs, name):
                raise UsageError(
                    f"the policy's {name} is {getattr(policy, name, 'missing')}, "
                    f"but that of the envs is {getattr(envs, name)}"
                )
        self.policy, self.envs = policy, envs
        self.state = self._allocate(policy.state_columns)
        # Becomes `state` in `advance`, so that `state` always belongs to the observation on the board.
        self._next_state = self._allocate(policy.state_columns)
        self.extras = self._allocate(policy.extra_columns if keep_extras else {})
        self._keeps_extras = keep_extras
        self._continuous = isinstance(envs.action_space, Box)
        sizes = mask_sizes(envs.action_space)
        self._mask_starts = np.cumsum([0, *sizes[:-1]])  # where each part of the action begins in a mask
        self._audits_left = _AUDITS
        if not sizes and MASK in getattr(envs.observation_space, "spaces", ()):
            warnings.warn(
                f"obs[{MASK!r}] cannot be applied to the action space {envs.action_space}, "
                "so it is only observed, and forbids nothing",
                stacklevel=3,
            )

    def _allocate(self, columns: Mapping[str, Column]) -> dict[str, Array]:
        return {key: np.zeros((self.envs.num_envs, *shape), dtype) for key, (shape, dtype) in columns.items()}

    def act(self, ids: list[int], rng: np.random.Generator | None, random: bool = False) -> None:
        """Choose an action for each of `ids`, from the policy or at random, and send it."""
        envs = self.envs
        if not ids:  # every env of a vector env can be waiting for the step that resets it
            envs.send(ids)
            return
        board = envs.board
        rows = None if len(ids) == len(envs.ids) else np.array(ids, np.intp)
        mask = self._mask(ids, rows) if envs.masked else None
        if random:
            assert rng is not None
            self._act_randomly(ids, mask, rng)
        else:
            # The policy gets copies, which it may keep or change.
            state = _take(self.state, rows) if self.state else None
            act, state, extras = self.policy.act(_take(board.now.tree, rows), state=state, mask=mask, rng=rng)
            self._put(board.act, rows, act, "action")
            if self.state:
                self._put_all(self._next_state, rows, state or {}, "state_columns")
            if self.extras or (extras and self._keeps_extras):
                self._put_all(self.extras, rows, extras or {}, "extra_columns")
            if mask is not None and self._audits_left:
                self._audit(ids)
            if self._continuous and not is_finite(board.act):
                self._check_actions(ids)
        envs.send(ids)

    def advance(self, ids: list[int]) -> Array | None:
        """As `EnvPool.advance`, and move the policy's state on too."""
        ended = self.envs.advance(ids)
        if self.state:
            rows = ... if len(ids) == self.envs.num_envs else ids
            for key, array in self.state.items():
                array[rows] = self._next_state[key][rows]
            if self.envs.team_size > 1:  # an agent may leave before its episode ends
                _, terminated, truncated = self.envs.board.outcome
                self._forget([i for i in ids if terminated[i] or truncated[i]])
            elif ended is not None:
                self._forget(ended[:, ENV].astype(np.intp))
        return ended

    def get_held(self) -> State:
        """What the policy gave with the actions of the steps that lie on the board."""
        rows = np.array(self.envs.stepped, np.intp)
        return {"extras": _take(self.extras, rows), "state": _take(self._next_state, rows)}

    def set_held(self, held: State) -> None:
        """Take back a result of `get_held`, once the same steps lie on the board."""
        for arrays, saved in ((self.extras, held["extras"]), (self._next_state, held["state"])):
            for key, array in arrays.items():
                array[self.envs.stepped] = saved[key]

    def take_started(self) -> list[int]:
        """The envs that began an episode out of turn, as after a reset or a worker's restart."""
        started, self.envs.started = self.envs.started, []
        self._forget(started)
        return started

    def _forget(self, ids: list[int] | Array) -> None:
        for array in self.state.values():
            array[ids] = 0

    def _mask(self, ids: list[int], rows: Array | None) -> Array:
        mask = _take(self.envs.board.now.mask, rows)
        if len(self._mask_starts) == 1:
            possible = mask.any(axis=1).tolist()
        else:
            possible = np.logical_or.reduceat(mask, self._mask_starts, axis=1).all(axis=1).tolist()
        if not all(possible):
            i = ids[possible.index(False)]
            raise UsageError(
                f"the action_mask of {self.envs.name(i)} allows no action at step {self.envs.length(i)} "
                "of its episode; only the last step of an episode may do that"
            )
        return mask

    def _audit(self, ids: list[int]) -> None:
        """Warn, once, of a policy that ignores its masks."""
        self._audits_left -= 1
        board = self.envs.board
        choices = (board.act[ids] - getattr(self.envs.action_space, "start", 0)).reshape(len(ids), -1)
        places = self._mask_starts + choices.astype(np.intp)
        legal = np.take_along_axis(board.now.mask[ids], places.clip(0, board.now.mask.shape[1] - 1), axis=1)
        if not legal.all():
            self._audits_left = 0
            i = ids[int(legal.all(axis=1).argmin())]
            warnings.warn(
                f"the policy chose the action {board.act[i]}, which the action mask of {self.envs.name(i)} "
                "forbids; it has to take a `mask` argument and honour it",
                stacklevel=2,
            )

    def _act_randomly(self, ids: list[int], mask: Array | None, rng: np.random.Generator) -> None:
        self.envs.board.act[ids] = random_actions(self.envs.action_space, len(ids), rng, mask)
        for array in self.extras.values():
            array[ids] = np.nan if array.dtype.kind == "f" else 0
        if self.state:
            # The policy still watches, so that its memory is right if it takes over in mid-episode.
            rows = np.array(ids, np.intp)
            obs, state = _take(self.envs.board.now.tree, rows), _take(self.state, rows)
            state = self.policy.act(obs, state=state, mask=mask, rng=None).state
            self._put_all(self._next_state, rows, state or {}, "state_columns")

    def _check_actions(self, ids: list[int]) -> None:
        for i in ids:
            if not np.isfinite(self.envs.board.act[i]).all():
                raise DivergenceError(
                    f"the policy chose a NaN or infinite action (act) for {self.envs.name(i)} "
                    f"at step {self.envs.length(i) + 1} of its episode"
                )

    def _put(self, array: Array, rows: Array | None, value: Any, name: str) -> None:
        fits = type(value) is np.ndarray and value.shape == array.shape and value.dtype == array.dtype
        if rows is None and fits:
            array[...] = value
        else:
            put(array, self.envs.ids if rows is None else rows, value, f"the policy's {name}")

    def _put_all(
        self, arrays: dict[str, Array], rows: Array | None, values: Mapping[str, Array], declared: str
    ) -> None:
        if values.keys() != arrays.keys():
            raise UsageError(
                f"the policy's {declared} are {sorted(arrays)}, but its act returned {sorted(values)}"
            )
        for key, array in arrays.items():
            self._put(array, rows, values[key], key)


def _take(tree: Any, rows: Array | None) -> Any:
    if type(tree) is np.ndarray:
        return tree.copy() if rows is None else tree.take(rows, 0)
    return tree_map(np.ndarray.copy if rows is None else itemgetter(rows), tree)


def random_actions(space: Space[Any], n: int, rng: np.random.Generator, mask: Array | None = None) -> Array:
    """Draw `n` actions: uniform where `space` is bounded, normal or exponential along an axis that is not.

    `space.sample()` would draw from a generator that no checkpoint holds.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary.
        n: The number of actions.
        rng: The generator to draw from.
        mask: Which choices each row may take, in each part of a discrete action in turn.
    """
    shape = (n, *(space.shape or ()))
    if mask is not None:
        parts = np.split(mask, np.cumsum(mask_sizes(space))[:-1], axis=1) if space.shape else [mask]
        picks = np.array([_legal_choices(part, rng) for part in parts])
        return getattr(space, "start", 0) + picks.T.reshape(shape)
    if isinstance(space, Discrete):
        return int(space.start) + rng.integers(int(space.n), size=n)
    if isinstance(space, MultiDiscrete):
        return space.start + rng.integers(space.nvec, size=shape)
    if not isinstance(space, Box):
        return rng.integers(2, size=shape)
    if space.low.dtype.kind != "f":
        return rng.integers(space.low, space.high, size=shape, dtype=space.low.dtype, endpoint=True)
    below, above = space.bounded_below, space.bounded_above
    low, high, share = np.where(below, space.low, 0), np.where(above, space.high, 0), rng.random(shape)
    actions = low * (1 - share) + high * share  # high - low can overflow
    if not (below & above).all():
        tail = rng.exponential(size=shape)
        choices = [actions, low + tail, high - tail]
        actions = np.select([below & above, below, above], choices, rng.normal(size=shape))
    return np.minimum(np.maximum(actions, space.low), space.high)


def _legal_choices(mask: Array, rng: np.random.Generator) -> Array:
    legal = mask.cumsum(axis=1)
    return (legal > rng.integers(legal[:, -1])[:, None]).argmax(axis=1)
