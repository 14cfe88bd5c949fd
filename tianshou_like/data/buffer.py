"""The replay buffer, for on-policy and off-policy work alike."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Self

import h5py
import numpy as np
import numpy.typing as npt
from gymnasium import Space

from tianshou_like.core import hdf5
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, UsageError, check_count, check_number, unknown
from tianshou_like.core.files import PathLike
from tianshou_like.core.seeding import generator, resolve_seed
from tianshou_like.data import buffer_file, sampling, transfer
from tianshou_like.data import ring as r
from tianshou_like.data.batch import Batch
from tianshou_like.data.layout import Layout, check_columns, check_info_keys, check_obs_dtype
from tianshou_like.data.storage import Storage

__all__ = ["CachedReplayBuffer"]

_STORAGE_OPTIONS = ("size", "num_envs", "cache_size", "prioritized", "store_obs_next", "frame_stack")
_OTHER_OPTIONS = ("seed", "observation_space", "action_space", "obs_dtype", "columns", "info_keys", "alpha")


class CachedReplayBuffer:
    """Steps in one main ring and a cache for each env. A step is visible as soon as it is added.

    Args:
        size: The rows of the main ring. The caches come on top.
        num_envs: How many envs add steps.
        cache_size: The rows of each env's cache; a longer episode spills into the ring. By default the
            caches together take a 32nd of `size`, each with 1 to 1,000 rows.
        seed: Seeds sampling. Without one, the first collector's is taken.
        observation_space: The space of one env's observation, or of one frame. Without the spaces, the
            first collector's are taken.
        action_space: The space of one env's action.
        obs_dtype: The dtype that floating observations are stored in; by default their space's.
        columns: Extra values to store with each step, by name.
        info_keys: The values to keep from `info`: names of float32 numbers, or a Column for each name.
        prioritized: Whether to sample in proportion to priority.
        alpha: A priority is (|TD error| + 1e-6) ** alpha.
        store_obs_next: If False, each observation is stored once. Results are the same either way.
        frame_stack: How many frames make up an observation that is read back, up to 1,024. More than 1
            implies `store_obs_next=False`.
    """

    def __init__(
        self,
        size: int,
        num_envs: int = 1,
        *,
        cache_size: int | None = None,
        seed: int | None = None,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        obs_dtype: npt.DTypeLike | None = None,
        columns: Mapping[str, Column] | None = None,
        info_keys: Iterable[str] | Mapping[str, Column] | None = None,
        prioritized: bool = False,
        alpha: float = 0.6,
        store_obs_next: bool = True,
        frame_stack: int = 1,
    ) -> None:
        self.size = check_count("size", size)
        self.num_envs = check_count("num_envs", num_envs)
        default = min(max(self.size // (32 * self.num_envs), 1), 1000)
        self.cache_size = default if cache_size is None else check_count("cache_size", cache_size)
        self.seed = None if seed is None else check_count("seed", seed, 0)
        self.obs_dtype = check_obs_dtype(obs_dtype)
        self.columns = check_columns(columns)
        self.info_keys = check_info_keys(info_keys)
        self.prioritized = _check_switch("prioritized", prioritized)
        self.alpha = check_number("alpha", alpha, 0, 1)
        self.frame_stack = check_count("frame_stack", frame_stack)
        check_number("frame_stack", frame_stack, 1, 1024)
        self.store_obs_next = _check_switch("store_obs_next", store_obs_next) and self.frame_stack == 1
        self.observation_space: Space[Any] | None = None
        self.action_space: Space[Any] | None = None
        self._rng = generator(resolve_seed(self.seed), "buffer")
        self._seeded = seed is not None
        self._spaces_inferred = False  # from an imported file's arrays; `bind` then replaces them
        self._storage: Storage | None = None
        if observation_space is not None and action_space is not None:
            self.bind(observation_space, action_space)
        elif observation_space is not None or action_space is not None:
            raise UsageError("give both observation_space and action_space, or leave both to a collector")

    def __len__(self) -> int:
        return 0 if self._storage is None else len(self._storage)

    def __repr__(self) -> str:
        return f"CachedReplayBuffer(size={self.size}, num_envs={self.num_envs}) with {len(self)} steps"

    def bind(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        columns: Mapping[str, Column] | None = None,
        seed: int | None = None,
    ) -> None:
        """Allocate for these spaces, or check that they are the buffer's. Each collector calls this.

        Args:
            observation_space: The space of one env's observation, or of one frame.
            action_space: The space of one env's action.
            columns: Extras to add. Rows already stored get NaN in a floating one, True in `mask` and
                `mask_next`, and otherwise 0.
            seed: Seeds sampling, unless the buffer was seeded or loaded before.
        """
        seed = None if seed is None else check_count("seed", seed, 0)
        merged = dict(self.columns)
        for name, column in check_columns(columns).items():
            if merged.setdefault(name, column) != column:
                raise UsageError(f"the buffer holds {name!r} as {merged[name]}, not as {column}")
        layout = Layout(observation_space, action_space, self.obs_dtype, merged, self.info_keys)
        if self._storage is None:
            self._storage = Storage(layout, **{name: getattr(self, name) for name in _STORAGE_OPTIONS})
        elif self._spaces_inferred:
            transfer.check_contents(self._storage, observation_space, action_space)
            self._storage.change_layout(layout)
        else:
            for name, given in (("observation_space", observation_space), ("action_space", action_space)):
                if given != getattr(self, name):
                    raise UsageError(f"the buffer's {name} is {getattr(self, name)}, but got {given}")
            if layout.fields != self._storage.layout.fields:  # new columns, or Dict keys in another order
                self._storage.change_layout(layout)
        self.observation_space, self.action_space, self.columns = observation_space, action_space, merged
        self._spaces_inferred = False
        if seed is not None and not self._seeded:
            self.seed, self._rng, self._seeded = seed, generator(seed, "buffer"), True

    def add(self, batch: Batch) -> None:
        """Store steps. After an error the buffer is unchanged.

        Args:
            batch: Any number of rows, in time order for each env, with every column and `info` key that
                the buffer declares. `env_id` may be left out for a single env. The episode is cut after
                a row where the optional `last` is True.
        """
        if not isinstance(batch, Batch):
            raise UsageError(f"add takes a Batch, got a {type(batch).__name__}")
        if self._storage is None:
            raise UsageError(
                "the buffer has no spaces yet; give it observation_space and action_space, or a collector"
            )
        self._storage.add(batch.__dict__)

    def cut(self, env_ids: npt.ArrayLike | None = None) -> None:
        """End running episodes without a flag, so that each env's next row starts a new one.

        Args:
            env_ids: The envs that were reset or restarted; by default all.
        """
        ids = np.arange(self.num_envs) if env_ids is None else np.ravel(env_ids)
        if len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self.num_envs):
            raise UsageError(f"env_ids must be whole numbers below num_envs={self.num_envs}, got {ids}")
        if self._storage is not None:
            self._storage.cut(ids.astype(np.int64))

    def clear(self) -> None:
        """Drop every row and keep the memory. Running episodes go on, with their frame stacks intact."""
        if self._storage is not None:
            self._storage.clear()

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        beta: float = 1.0,
        reward_clip: float | None = None,
    ) -> Batch:
        """Draw rows with replacement. A prioritised buffer adds `weight`, `row_index` and `row_serial`.

        Args:
            batch_size: How many rows.
            n_step: The most steps to sum rewards over. An episode's end, a cut or a lost life stops a sum.
            gamma: If given, `rew` is the discounted sum, `obs_next` and the flags are those of its last
                step, and the extra `discount` is the factor for the value of `obs_next`.
            beta: The exponent of the importance weights, whose largest in a batch is 1.
            reward_clip: Clips each reward to [-reward_clip, reward_clip] before it is summed.
        """
        batch_size, n_step = check_count("batch_size", batch_size), check_count("n_step", n_step)
        beta = _check_fraction("beta", beta)
        if gamma is not None:
            gamma = _check_fraction("gamma", gamma)
        elif n_step > 1:
            raise UsageError(f"n_step={n_step} needs gamma, to discount the rewards that it sums")
        clip = math.inf if reward_clip is None else check_number("reward_clip", reward_clip, 0, above=True)
        storage = self._storage
        if storage is None or not storage.ring.state.item(r.STORED):
            raise UsageError("cannot sample from an empty buffer; collect or add steps first")
        ring, uniform, rows = storage.ring, self._rng.random(batch_size), np.empty(batch_size, np.int64)
        extras = {}
        if self.prioritized:
            weight = np.empty(batch_size, np.float32)
            sampling.draw_by_priority(ring.tree, uniform, beta, rows, weight)
            extras = {"weight": weight, "row_index": rows, "row_serial": ring.serial.take(rows)}
        else:
            sampling.draw_uniformly(ring.state, ring.envs, uniform, rows)
        last_rows = rows
        if gamma is not None:
            last_rows = rows.copy()
            sums = extras["rew"] = np.empty(batch_size, np.float32)
            discounts = extras["discount"] = np.empty(batch_size, np.float32)
            rew, terminated = storage.named["rew"], storage.named["terminated"]
            life_lost = storage.named.get("life_lost", terminated)
            sampling.sum_rewards(
                ring.links, rew, terminated, life_lost, last_rows, n_step, gamma, clip, sums, discounts
            )
        elif reward_clip is not None:
            extras["rew"] = storage.named["rew"].take(rows).clip(-clip, clip)
        batch = Batch()
        batch.__dict__ = storage.gather(rows, last_rows)
        batch.__dict__.update(extras)
        return batch

    def update_priorities(self, batch: Batch, td_errors: npt.ArrayLike) -> None:
        """Set the priorities of sampled rows. A row that was since moved or overwritten is skipped.

        Args:
            batch: What `sample` returned, or some rows of it.
            td_errors: One number a row; its sign does not matter.
        """
        if not self.prioritized or self._storage is None:
            raise UsageError("update_priorities needs a buffer with prioritized=True that holds steps")
        if not (isinstance(batch, Batch) and "row_index" in batch and "row_serial" in batch):
            raise UsageError("update_priorities takes the Batch that sample returned")
        ring, capacity = self._storage.ring, self._storage.capacity
        rows, errors = np.asarray(batch.row_index, np.int64), np.asarray(td_errors, np.float64)
        if rows.ndim != 1 or errors.shape not in (rows.shape, (len(rows), 1)):
            raise UsageError(f"td_errors has the shape {errors.shape}, expected {rows.shape}")
        if len(rows) and not 0 <= rows.min() <= rows.max() < capacity:
            raise UsageError("update_priorities got a batch that was not sampled from this buffer")
        if not np.isfinite(errors).all():
            raise DivergenceError("a TD error is NaN or infinite; no priority was changed")
        priorities = np.minimum((np.abs(errors.ravel()) + 1e-6) ** self.alpha, sampling.MAX_PRIORITY)
        # A row that its step has left keeps the serial number, but has no priority.
        unmoved = (ring.serial.take(rows) == batch.row_serial) & (ring.tree.take(capacity + rows) > 0)
        sampling.set_priorities(ring.tree, rows[unmoved], priorities[unmoved])

    def transitions(self) -> Batch:
        """Every step, by env and then time. The extra `last` marks rows whose successor does not follow."""
        if self._storage is None:
            return Batch()
        rows = self._storage.rows()
        last = self._storage.ring.links[rows, r.NEXT] == r.NONE
        return Batch(**self._storage.gather(rows, rows), last=last)

    def episodes(self) -> list[Batch]:
        """`transitions()`, split after each `last`. A run of steps may lack its episode's start or end."""
        if not len(self):
            return []
        steps = self.transitions()
        return [steps[start:stop] for start, stop in pairwise([0, *(np.flatnonzero(steps.last) + 1)])]

    def resized(self, size: int | None = None, *, num_envs: int | None = None, **options: Any) -> Self:
        """A new buffer with the newest steps that fit, every episode cut, and all priorities equal.

        Args:
            size: Its `size`; by default this one's.
            num_envs: Its `num_envs`; by default this one's. Stored env ids are taken modulo this.
            **options: As for the constructor; by default this one's, except for `cache_size`. `columns`
                and `info_keys` are added to those stored, and `frame_stack` cannot change.
        """
        settings: dict[str, Any] = self._settings() | {"cache_size": None}
        for name in options:
            if name not in settings:
                raise unknown("buffer option", name, settings)
        settings |= options
        settings["size"] = self.size if size is None else size
        settings["num_envs"] = self.num_envs if num_envs is None else num_envs
        settings["columns"] = self.columns | check_columns(options.get("columns"))
        settings["info_keys"] = self.info_keys | check_info_keys(options.get("info_keys"))
        other = type(self)(**settings)
        other._spaces_inferred = self._spaces_inferred and "action_space" not in options
        if self._storage:
            if other._storage is None or other.observation_space is None or other.action_space is None:
                raise UsageError("a buffer that holds steps cannot drop its spaces")
            if "observation_space" in options or "action_space" in options:
                transfer.check_contents(self._storage, other.observation_space, other.action_space)
            transfer.copy_newest(self._storage, other._storage)
        return other

    def save_hdf5(self, path: PathLike, *, compression: str | None = None) -> None:
        """Save all the buffer's state. The file appears whole or not at all.

        Args:
            path: The file to write.
            compression: None, "gzip" or "lzf".
        """
        with hdf5.create_file(path) as file:
            self.write_to(file, compression=compression)

    @classmethod
    def load_hdf5(cls, path: PathLike) -> Self:
        """The buffer that `save_hdf5` wrote to `path`, exactly as it was."""
        with hdf5.open_file(path) as file:
            return cls.read_from(file)

    def write_to(self, group: h5py.Group, *, compression: str | None = None) -> None:
        """Like `save_hdf5` with the same `compression`, into an empty `group` of an open file."""
        buffer_file.write(self, group, compression)

    @classmethod
    def read_from(cls, group: h5py.Group) -> Self:
        """The buffer that `write_to` wrote to `group`."""
        return buffer_file.read(cls, group)

    def restore_from(self, group: h5py.Group) -> None:
        """Become the buffer in `group`. If this one has spaces, the saved one must suit its collector."""
        saved = self.read_from(group)
        if self.observation_space is not None and self.action_space is not None:
            for name in ("num_envs", "frame_stack", "info_keys"):
                if getattr(saved, name) != getattr(self, name):
                    raise UsageError(
                        f"the saved buffer has {name}={getattr(saved, name)}, this one {getattr(self, name)}"
                    )
            if not (saved._spaces_inferred and self._spaces_inferred):
                saved.bind(self.observation_space, self.action_space, columns=self.columns)
        self.__dict__.update(saved.__dict__)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORAGE_OPTIONS + _OTHER_OPTIONS}


def _check_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _check_fraction(name: str, value: Any) -> float:
    # check_number alone would take a tenth of the time of a small sample.
    return value if type(value) is float and 0 <= value <= 1 else check_number(name, value, 0, 1)
