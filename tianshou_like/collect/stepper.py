"""A policy at work on a pool: what collecting and evaluating share."""

import warnings
from collections.abc import Mapping
from operator import methodcaller
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy import ndarray

from tianshou_like.core.acting import Actor, Column
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array, Tree, leaves, tree_leaves, tree_map
from tianshou_like.envs.board import env_action, is_finite, put, put_action
from tianshou_like.envs.episodes import ENV
from tianshou_like.envs.masks import MASK, allows_an_action, mask_sizes, random_actions
from tianshou_like.envs.pool import EnvPool, Ids

_AUDITS = 200
"""How many of a policy's first decisions are compared with their masks."""


def quotas(n_episode: int, num_envs: int, cursor: int = 0) -> Array:
    """How many episodes each env plays, with any remainder going to the envs from `cursor` on.

    Episodes that finish first are the short ones, so each env gets its quota beforehand.
    """
    each, rest = divmod(n_episode, num_envs)
    return each + ((np.arange(num_envs) - cursor) % num_envs < rest)


def among(ids: Ids, is_wanted: Array, team_size: int) -> Ids:
    """Those of the rows `ids` whose envs have a true value in `is_wanted`."""
    return (
        [i for i in ids if is_wanted[i // team_size]] if isinstance(ids, list) else ids[is_wanted[ids] != 0]
    )


def check_actor(policy: Any, envs: Any, *, is_function: bool = False) -> None:
    """Refuse `envs` that are no pool, and a `policy` that cannot act in them. A plain function always can."""
    if not isinstance(envs, EnvPool):
        raise UsageError(f"envs must come from make_envs, got {envs!r:.80}")
    if is_function:
        return
    if isinstance(policy, type) or not hasattr(policy, "act"):
        raise UsageError(f"policy must be a built Policy or another Actor, got {policy!r:.80}")
    for name in ("observation_space", "action_space"):
        if getattr(policy, name, None) != getattr(envs, name):
            raise UsageError(
                f"the policy's {name} is {getattr(policy, name, 'missing')}, "
                f"but that of the envs is {getattr(envs, name)}"
            )
    ours, theirs = ([leaf.name("act") for leaf in leaves(one.action_space)] for one in (policy, envs))
    if ours != theirs:  # Gymnasium's equality ignores the order, on which the layout of a mask depends
        raise UsageError(f"the policy's action has its keys in the order {ours}, but the envs' in {theirs}")


class Stepper:
    """Has `policy` choose actions for `envs`, and keeps its state and extras for each env."""

    def __init__(self, policy: Actor, envs: EnvPool) -> None:
        self.policy, self.envs = policy, envs
        self.state = self._allocate(policy.state_columns)
        # Becomes `state` in `advance`, so that `state` always belongs to the observation on the board.
        self._next_state = self._allocate(policy.state_columns)
        self.extras = self._allocate(policy.extra_columns)
        self._parts = leaves(envs.action_space)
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

    def act(self, ids: Ids, rng: np.random.Generator | None, random: bool = False) -> None:
        """Choose an action for each of `ids`, from the policy or at random, and send it."""
        envs = self.envs
        if not len(ids):  # every env of a vector env can be waiting for the step that resets it
            envs.send(ids)
            return
        board = envs.board
        rows = None if ids is envs.ids or len(ids) == envs.num_envs else np.asarray(ids, np.intp)
        mask = self._mask(ids, rows) if envs.masked else None
        if random:
            assert rng is not None
            self._act_randomly(ids, mask, rng)
        else:
            # The policy gets copies, which it may keep or change.
            state = take(self.state, rows) if self.state else None
            act, state, extras = self.policy.act(take(board.now.tree, rows), state=state, mask=mask, rng=rng)
            if board.actions is board.act:
                put(board.act, rows, act, "the policy's action")
            else:
                put_action(self._parts, board.actions, rows, act, "the policy's action")
            if self.state:
                self._put_all(self._next_state, rows, state or {}, "state_columns")
            if extras or self.extras:
                self._put_all(self.extras, rows, extras or {}, "extra_columns")
            if mask is not None and self._audits_left:
                self._audit(ids)
            for name, values in board.float_actions:
                if is_finite(values):
                    continue
                i = int(np.isfinite(values).reshape(envs.num_envs, -1).all(axis=1).argmin())
                board.act[:] = 0  # or a later step of other envs would be blamed for it
                raise DivergenceError(
                    f"the policy chose a NaN or infinite action ({name}) for {envs.name(i)} "
                    f"at step {envs.length(i) + 1} of its episode"
                )
        envs.send(ids)

    def advance(self, ids: Ids) -> Array | None:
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
        """What the policy gave with the actions of the steps that are not stored yet."""
        rows = self._held_rows()
        held = {"extras": take(self.extras, rows), "state": take(self._next_state, rows)}
        return held | ({"act": self.envs.board.act.copy()} if self.envs.in_turns else {})

    def set_held(self, held: State) -> None:
        """Take back a result of `get_held`, once the same steps lie on the board."""
        for arrays, saved in ((self.extras, held["extras"]), (self._next_state, held["state"])):
            for key, array in arrays.items():
                array[self._held_rows()] = saved[key]
        if "act" in held:
            self.envs.board.act[...] = held["act"]

    def _held_rows(self) -> Array:
        """Those that lie on the board. Where agents move in turns, any may be waiting for its next turn."""
        return np.array(self.envs.ids if self.envs.in_turns else self.envs.stepped, np.intp)

    def take_started(self) -> list[int]:
        """The envs in `envs.started`, whose policy state is zeroed. It empties that list."""
        started, self.envs.started = self.envs.started, []
        self._forget(started)
        return started

    def _forget(self, ids: Ids) -> None:
        for array in self.state.values():
            array[ids] = 0

    def _mask(self, ids: Ids, rows: Array | None) -> Array:
        mask = take(self.envs.board.now.mask, rows)
        possible = allows_an_action(mask, self.envs.action_space).tolist()
        if not all(possible):
            i = ids[possible.index(False)]
            raise UsageError(
                f"the action_mask of {self.envs.name(i)} allows no action at step {self.envs.length(i)} "
                "of its episode; only the last step of an episode may do that"
            )
        return mask

    def _audit(self, ids: Ids) -> None:
        """Warn, once, of a policy that ignores its masks."""
        self._audits_left -= 1
        board = self.envs.board
        discrete = [leaf for leaf in self._parts if not isinstance(leaf.space, Box)]
        indices = [leaf.pick(board.actions)[ids] - getattr(leaf.space, "start", 0) for leaf in discrete]
        choices = np.hstack([part.reshape(len(ids), -1) for part in indices])
        places = self._mask_starts + choices.astype(np.intp)
        legal = np.take_along_axis(board.now.mask[ids], places.clip(0, board.now.mask.shape[1] - 1), axis=1)
        if not legal.all():
            self._audits_left = 0
            i = ids[int(legal.all(axis=1).argmin())]
            action = env_action(self.envs.action_space, board.actions, i)
            warnings.warn(
                f"the policy chose the action {action}, which the action mask of {self.envs.name(i)} "
                "forbids; it has to take a `mask` argument and honour it",
                stacklevel=2,
            )

    def _act_randomly(self, ids: Ids, mask: Array | None, rng: np.random.Generator) -> None:
        drawn = random_actions(self.envs.action_space, len(ids), rng, mask)
        for array, values in zip(tree_leaves(self.envs.board.actions), tree_leaves(drawn)):
            array[ids] = values
        for array in self.extras.values():
            array[ids] = np.nan if array.dtype.kind == "f" else 0
        if self.state:
            # The policy still watches, so that its memory is right if it takes over in mid-episode.
            rows = np.array(ids, np.intp)
            obs, state = take(self.envs.board.now.tree, rows), take(self.state, rows)
            state = self.policy.act(obs, state=state, mask=mask, rng=None).state
            self._put_all(self._next_state, rows, state or {}, "state_columns")

    def _put_all(
        self, arrays: dict[str, Array], rows: Array | None, values: Mapping[str, Array], declared: str
    ) -> None:
        if values.keys() != arrays.keys():
            raise UsageError(
                f"the policy's {declared} are {sorted(arrays)}, but its act returned {sorted(values)}"
            )
        for key, array in arrays.items():
            put(array, rows, values[key], f"the policy's {key}")


def take(tree: Tree, rows: Array | None) -> Tree:
    """A copy of these rows of each array in `tree`, or of all rows for None."""
    if type(tree) is ndarray:
        return tree.copy() if rows is None else tree.take(rows, 0)
    return tree_map(ndarray.copy if rows is None else methodcaller("take", rows, 0), tree)
