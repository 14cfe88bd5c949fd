"""Ways of sampling that a buffer can be given, and what they may ask of it."""

import warnings
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium import Space

from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.files import running_user_code
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array, Tree, tree_map
from tianshou_like.data import read_kernels
from tianshou_like.data.batch import Batch
from tianshou_like.data.ring import ADDED, CURSOR, IN_MAIN
from tianshou_like.data.storage import Storage

_SHORT_WINDOW = 16  # up to here, repeating an episode's last step costs less than measuring the episodes


class BufferView:
    """A buffer, as its sampler sees it during one call of `sample`. The buffer builds it.

    A *row* is an integer that says where a step lies. Steps move, so a row is valid only during the call.

    Attributes:
        rng: The buffer's generator. Draw from this one, and a resumed run matches an uninterrupted one.
        n_step: As given to the buffer's `sample`.
        gamma: Likewise.
        reward_clip: Likewise.
        prioritized: Whether `draw` goes by priority.
    """

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        n_step: int,
        gamma: float | None,
        beta: float | None,
        reward_clip: float | None,
    ) -> None:
        self.rng = rng
        self.n_step = n_step
        self.gamma = gamma
        self.reward_clip = reward_clip
        self.prioritized = beta is not None
        self._storage = storage
        self._beta = beta
        self._priority_extras: dict[str, Array] = {}

    def __len__(self) -> int:
        return len(self._storage)

    def __contains__(self, field: str) -> bool:
        return field in self._storage.layout.outline

    def draw(self, count: int) -> Array:
        """`count` rows, drawn as the buffer would draw them: uniformly, or by priority."""
        uniform = self.rng.random(check_count("count", count))
        rows, self._priority_extras = self._storage.draw(uniform, self._beta)
        return rows.copy() if self.prioritized else rows

    def rows_at(self, positions: npt.ArrayLike) -> Array:
        """The rows at `positions`, which run from 0 for the next to be overwritten to `len(view) - 1`.

        With one env that is the order of time. With more, the envs' cached steps come last, env by env.
        """
        storage, positions = self._storage, _integers("positions", positions)
        if positions.size and not 0 <= positions.min() <= positions.max() < len(self):
            raise UsageError(f"positions must be from 0 to {len(self) - 1}, as the buffer holds {len(self)}")
        in_main = storage.ring.state[IN_MAIN]
        rows = (positions + storage.ring.state[CURSOR]) % max(in_main, 1)
        is_cached = positions >= in_main
        rows[is_cached] = storage.cached_rows()[positions[is_cached] - in_main]
        return rows

    @property
    def n_added(self) -> int:
        """How many steps the buffer has ever been given."""
        return self._storage.ring.state.item(ADDED)

    def newest(self, count: int) -> Array:
        """The rows of the last `count` steps that were added, as far as they are stored, in no set order."""
        ring = self._storage.ring
        return read_kernels.find_newest(ring.state, ring.envs, ring.serial, check_count("count", count, 0))

    def steps_after(self, rows: npt.ArrayLike) -> Array:
        """How many stored steps follow each of `rows` in its episode."""
        return self._move(rows, self._storage.capacity)[1]

    def steps_before(self, rows: npt.ArrayLike) -> Array:
        """How many stored steps precede each of `rows` in its episode."""
        return -self._move(rows, -self._storage.capacity)[1]

    def shift(self, rows: npt.ArrayLike, steps: npt.ArrayLike) -> Array:
        """The rows that many `steps` later, or earlier if negative, within what is stored of each episode."""
        return self._move(rows, _integers("steps", steps))[0]

    def pick(self, rows: npt.ArrayLike, *, earlier: bool = False) -> Array:
        """For each of `rows`, a random one among itself and the later steps of its episode.

        Args:
            rows: Any rows.
            earlier: Whether the earlier steps count too.
        """
        storage, ring = self._storage, self._storage.ring
        rows = self._checked(rows).copy()
        uniform = self.rng.random(len(rows))
        read_kernels.pick_rows(
            ring.state, ring.envs, ring.links, *storage.span_index, rows, uniform, bool(earlier)
        )
        return rows

    def windows(self, rows: npt.ArrayLike) -> Array:
        """A line for each of `rows`, with the rows of its n-step sum. A short line repeats its last."""
        rows = self._checked(rows)
        if self.n_step == 1:
            return rows[:, None]
        windows = np.empty((len(rows), self._window_width(rows)), np.int64)
        read_kernels.fill_windows(self._storage.ring.links, rows, windows)
        return windows

    def take(self, rows: npt.ArrayLike, *path: str | int) -> Tree:
        """A copy of one field of `rows` as it is stored, such as `take(rows, "obs", "arm")`.

        Of a frame stack that is the newest frame.
        """
        storage, rows = self._storage, self._checked(rows)
        node: Any = storage.layout.outline
        try:
            for key in path:
                node = node[key]
        except (LookupError, TypeError):
            raise UsageError(f"the buffer has no field {path}; it has {', '.join(storage.named)}") from None
        if type(node) is int:
            return storage.take(node, rows)
        return tree_map(lambda column: storage.take(column, rows), node)

    def read(
        self,
        rows: npt.ArrayLike,
        *,
        rew: npt.ArrayLike | None = None,
        terminated: npt.ArrayLike | None = None,
    ) -> Batch:
        """`rows` as a sample, with n-step sums, frame stacks and importance weights. It is yours to edit.

        Args:
            rows: Any rows. On a prioritised buffer, those of the latest `draw`.
            rew: Rewards to use in place of the stored ones, in the shape of `windows(rows[:count])` for some
                count. The rows after those keep their own.
            terminated: Likewise, and given together with `rew`. A sum stops at the first that is True.
        """
        rows = self._checked(rows)
        if self.prioritized and not np.array_equal(rows, self._priority_extras.get("row_index", ())):
            raise UsageError(
                "a prioritised buffer has importance weights only for the rows of the latest draw; "
                "read those, or set prioritized=False"
            )
        options = self.n_step, self.gamma, self.reward_clip
        if rew is None and terminated is None:
            return Batch(**self._storage.read(rows, *options), **self._priority_extras)
        rew, terminated = np.ascontiguousarray(rew, np.float32), np.ascontiguousarray(terminated, bool)
        first = rows[: len(rew)]
        expected = len(first), self._window_width(first)
        if not rew.shape == terminated.shape == expected:
            raise UsageError(
                f"rew and terminated both need the shape of the first rows' windows, {expected}; "
                f"got {rew.shape} and {terminated.shape}"
            )
        ends = np.empty(len(first), bool)
        fields = self._storage.read(rows, *options, (rew, terminated, ends))
        fields["terminated"][: len(first)] = ends
        return Batch(**fields, **self._priority_extras)

    def _window_width(self, rows: Array) -> int:
        if self.n_step <= _SHORT_WINDOW:
            return self.n_step
        return min(self.n_step, int(self.steps_after(rows).max(initial=0)) + 1)

    def _move(self, rows: npt.ArrayLike, steps: int | Array) -> tuple[Array, Array]:
        """The rows that are reached, and the steps that were taken."""
        storage, ring = self._storage, self._storage.ring
        rows = self._checked(rows).copy()
        moved = np.empty(len(rows), np.int64)
        try:
            moved[:] = steps
        except ValueError:
            raise UsageError(f"got steps of the shape {np.shape(steps)} for {len(rows)} rows") from None
        read_kernels.move_rows(ring.state, ring.envs, ring.links, *storage.span_index, rows, moved)
        return rows, moved

    def _checked(self, rows: npt.ArrayLike) -> Array:
        """`rows` as the kernels need them, which check no bounds."""
        ring, rows = self._storage.ring, _integers("rows", rows)
        if rows.ndim != 1:
            raise UsageError(f"rows must have one axis, got the shape {rows.shape}")
        if not read_kernels.are_stored(ring.state, ring.envs, rows):
            raise UsageError("some of these rows hold no step; use the rows that this view returns")
        return rows


class Sampler:
    """A way of sampling. Subclass it, and give an instance to a buffer or to `train` as `sampler`."""

    def sample(self, view: BufferView, batch_size: int) -> Batch:
        """What the buffer's `sample` returns. By default, the same as without a sampler."""
        return view.read(view.draw(batch_size))

    def check_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Raise `UsageError` if the sampler cannot serve a buffer with these spaces."""

    def typical_obs(self, steps: Batch) -> Tree:
        """The observations of `steps` (a copy) as samples would show them, for standardising a dataset."""
        return steps.obs

    def get_state(self) -> State:
        """What a checkpoint should hold of the sampler: a dict of plain data and arrays."""
        return {}

    def set_state(self, state: State) -> None:
        """Carry on from `state`, a result of `get_state`."""


def check_sample(batch: Any, sampler: Sampler, view: BufferView) -> Batch:
    """Return `batch` if it has what the caller of the buffer's `sample` relies on."""
    if not isinstance(batch, Batch):
        raise UsageError(f"{type(sampler).__name__}.sample must return a Batch, got {batch!r:.80}")
    for field, is_needed in (("discount", view.gamma is not None), ("weight", view.prioritized)):
        if is_needed and field not in batch:
            raise UsageError(
                f"the batch from {type(sampler).__name__}.sample lacks {field!r}; "
                "keep the fields that view.read returns"
            )
    return batch


def describe_sampler(sampler: Sampler | None) -> State | None:
    """What a file holds of `sampler`."""
    return None if sampler is None else {"class": type(sampler).__name__, "state": sampler.get_state()}


def restore_sampler(sampler: Sampler | None, saved: State | None) -> None:
    """Give `sampler` the state in a result of `describe_sampler`, or warn that it is another kind's."""
    if saved is None:
        return
    if sampler is not None and type(sampler).__name__ == saved["class"]:
        state = saved["state"]
        with running_user_code():
            sampler.set_state(state)
        return
    now = "none" if sampler is None else type(sampler).__name__
    warnings.warn(f"the saved buffer had the sampler {saved['class']}, and this one has {now}", stacklevel=3)


def _integers(name: str, values: npt.ArrayLike) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in "iu" and array.size:
        raise UsageError(f"{name} must be whole numbers, got the dtype {array.dtype}")
    return np.ascontiguousarray(array, np.int64)
