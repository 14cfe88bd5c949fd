"""The replay buffer, for on-policy and off-policy work alike."""

import pkgutil
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Self, cast

import h5py
import numpy as np
import numpy.typing as npt
from gymnasium import Space

from tianshou_like.core import hdf5
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.core.files import PathLike, blaming, running_user_code
from tianshou_like.core.seeding import generator, resolve_seed
from tianshou_like.core.settings import declared, document_settings, init_settings, setting, settings_of
from tianshou_like.data import edits, file
from tianshou_like.data.batch import Batch
from tianshou_like.data.device_storage import DeviceStorage
from tianshou_like.data.layout import (
    SPACES,
    Layout,
    check_columns,
    check_info_keys,
    check_obs_dtype,
    merge_columns,
)
from tianshou_like.data.samplers import BufferView, Sampler, check_sample, describe_sampler, restore_sampler
from tianshou_like.data.storage import Storage
from tianshou_like.data.windows import NO_WINDOWS, sample_windows

_SAMPLER = "sampler_state"  # the group in a file
_STORAGE_SETTINGS = ("size", "num_envs", "cache_size", "prioritized", "store_obs_next", "frame_stack")
_ALWAYS_ASSIGNABLE = ("seed", "prioritized", "alpha", "sampler", "device")  # the others lay out the arrays
_STORE = "tianshou_like.nets.store:TensorStore"  # by its path, as only a buffer on a device needs torch


def _make_store(device: Any) -> Any:
    return pkgutil.resolve_name(_STORE)(device)


def _check_sampler(sampler: Any) -> Sampler | None:
    if not isinstance(sampler, Sampler | None):
        raise UsageError(f"sampler must be None or an instance of tl.Sampler, got {sampler!r:.80}")
    return sampler


@document_settings
class CachedReplayBuffer:
    """Steps in one main ring and a cache for each env. A step is visible as soon as it is added.

    Each setting is also an attribute. `seed`, `prioritized`, `alpha`, `sampler` and `device` may be assigned
    at any time, and the others until the buffer has its spaces.
    """

    size: int = setting(None, "The rows of the main ring; required. The caches come on top.", at_least=1)
    num_envs: int = setting(1, "How many envs add steps.", at_least=1)
    cache_size: int = setting(
        None,
        "The rows of each env's cache; a longer episode spills into the ring. By default the caches "
        "together take a 32nd of the ring's size, each with 1 to 1,000 rows.",
        at_least=1,
        affects="measuring",
    )
    seed: int | None = setting(None, "Seeds sampling; by default the first collector's seed.", at_least=0)
    observation_space: Space[Any] | None = setting(
        None, "The space of one env's observation, or of one frame; by default the first collector's."
    )
    action_space: Space[Any] | None = setting(None, "The space of one env's action; likewise.")
    obs_dtype: Any = setting(
        None,
        "The dtype that floating observations are stored in, if not their own.",
        validate=check_obs_dtype,
    )
    columns: dict[str, Column] = setting({}, "Extra values to store with each step.", validate=check_columns)
    info_keys: dict[str, Column] = setting(
        (),
        "The values to keep from `info`: names of float32 numbers, or a Column for each name.",
        validate=check_info_keys,
    )
    prioritized: bool = setting(False, "Whether to sample in proportion to priority.")
    alpha: float = setting(0.6, "A priority is (|TD error| + 1e-6) ** alpha.", at_least=0, at_most=1)
    store_obs_next: bool = setting(
        True, "If False, each observation is stored once, with the same results.", affects="running"
    )
    frame_stack: int = setting(
        1,
        "How many frames make up an observation that is read back. Above 1, each frame is stored once.",
        at_least=1,
        at_most=1024,
    )
    sampler: Sampler | None = setting(
        None,
        "Another way of sampling, such as a `Hindsight`. Assign it again after `load_hdf5`.",
        validate=_check_sampler,
    )
    device: Any = setting(
        None,
        'A torch device such as "cuda", which then holds observations, actions and extras that are arrays. '
        "Batches have those as tensors there. Assign it again after `load_hdf5`.",
        validate=lambda device: None if device is None else _make_store(device).device,
        affects="running",
    )

    def __init__(self, size: int, num_envs: int = 1, **settings: Any) -> None:
        init_settings(self, {"size": check_count("size", size), "num_envs": num_envs, **settings})
        self._check_device()
        self._storage: Storage | None = None
        self._env_spec_json: str | None = None
        self._seed_sampling(self.seed)
        if self.cache_size is None:
            self.cache_size = min(max(self.size // (32 * self.num_envs), 1), 1000)
        if self.frame_stack > 1:
            self.store_obs_next = False
        if self.observation_space is not None and self.action_space is not None:
            self.bind(self.observation_space, self.action_space)
        elif self.observation_space is not None or self.action_space is not None:
            raise UsageError("give both observation_space and action_space, or leave both to a collector")

    def _apply_setting(self, name: str, value: Any) -> None:
        """Make an assignment take effect, or refuse it."""
        storage = self._storage
        if storage is not None and name not in _ALWAYS_ASSIGNABLE and value != getattr(self, name):
            advice = f"resized({name}=...) makes a copy with another"
            if name == "frame_stack":
                advice = "add its transitions() to a new buffer"
            raise UsageError(f"a buffer's {name} cannot change once it has its spaces; {advice}")
        self._check_device(**{name: value})
        if name == "device" and storage is not None and value != self.device:
            self._storage = _on_device(storage_of(self), value)
        elif name == "seed":
            self._seed_sampling(value)
        elif name == "prioritized" and value and storage is not None:
            storage.keep_priorities()
        elif name == "sampler" and value is not None and storage is not None:
            value.check_spaces(self.observation_space, self.action_space)
        elif name == "frame_stack" and value > 1:
            self.store_obs_next = False
        elif name == "store_obs_next" and value and self.frame_stack > 1:
            raise UsageError(f"store_obs_next cannot be True with frame_stack={self.frame_stack}")
        elif name in SPACES:
            spaces = [value if each == name else getattr(self, each) for each in SPACES]
            if None not in spaces:
                self.bind(*spaces)

    def _check_device(self, **changes: Any) -> None:
        settings = vars(self) | changes
        for name, usual in (("frame_stack", 1), ("store_obs_next", True), ("sampler", None)):
            if settings["device"] is not None and settings[name] != usual:
                raise UsageError(
                    f"{name}={settings[name]!r:.60} needs the steps on the host, and not on "
                    f"device={str(settings['device'])!r}; leave one of the two out"
                )

    def _seed_sampling(self, seed: int | None) -> None:
        self._rng = generator(resolve_seed(seed), "buffer")
        self._is_seeded = seed is not None

    @property
    def env_spec_json(self) -> str | None:
        """The env that the steps come from, as its `spec.to_json()`. Files keep it, with secrets masked."""
        return self._env_spec_json

    @env_spec_json.setter
    def env_spec_json(self, text: str | None) -> None:
        if not isinstance(text, str | None):
            raise UsageError(f"env_spec_json must be None or the text of spec.to_json(), got {text!r:.80}")
        self._env_spec_json = text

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
        info_keys: Mapping[str, Column] | None = None,
        seed: int | None = None,
    ) -> None:
        """Allocate for these spaces, or check that they are the buffer's. Each collector calls this.

        Args:
            observation_space: The space of one env's observation, or of one frame.
            action_space: The space of one env's action.
            columns: Extras to add. Rows already stored get NaN in a floating one, True in `mask` and
                `mask_next`, and otherwise 0. They must have values for a summed one.
            info_keys: Keys of `info` to add. Rows already stored must have values for them.
            seed: Seeds sampling, unless the buffer was seeded or loaded before.
        """
        seed = None if seed is None else check_count("seed", seed, 0)
        columns, info_keys = check_columns(columns), check_info_keys(info_keys)
        if self._storage:
            summed = [name for name, column in columns.items() if column.summed]
            for name in (*summed, *(f"info[{key!r}]" for key in info_keys)):
                edits.check_known(self._storage, name)
        columns, info_keys = merge_columns(self.columns, columns), merge_columns(self.info_keys, info_keys)
        layout = Layout(observation_space, action_space, self.obs_dtype, columns, info_keys)
        spaces = {"observation_space": observation_space, "action_space": action_space}
        if self.sampler is not None:
            self.sampler.check_spaces(observation_space, action_space)
        storage = self._storage
        if storage is not None and storage.spaces_inferred:
            edits.check_contents(storage, observation_space, action_space)
        else:
            self._check_spaces_unedited()
            for name, given in spaces.items():
                if getattr(self, name) not in (None, given):
                    raise UsageError(f"the buffer's {name} is {getattr(self, name)}, but got {given}")
        if storage is None:
            storage = Storage(layout, **{name: getattr(self, name) for name in _STORAGE_SETTINGS})
            storage = _on_device(storage, self.device)
        bound = spaces | {"columns": columns, "info_keys": info_keys, "_storage": storage}
        try:
            if layout.fields != storage.layout.fields:
                storage.change_layout(layout)
            vars(self).update(bound)
        except BaseException:
            if storage.layout is layout:  # Ctrl-C came between the two
                vars(self).update(bound)
            raise
        storage.spaces_inferred = False
        if seed is not None and not self._is_seeded:
            self.seed = seed

    def _check_spaces_unedited(self) -> None:
        """A Dict space can be edited in place, which the arrays would not follow."""
        if self._storage is None or self.observation_space is None or self.action_space is None:
            return
        now = Layout(self.observation_space, self.action_space, self.obs_dtype, self.columns, self.info_keys)
        if now.fields != self._storage.layout.fields:
            raise UsageError(
                "the buffer's observation_space or action_space was edited in place, and no longer describes "
                "its steps; undo that, and edit a copy of the space"
            )

    def add(self, batch: Batch) -> None:
        """Store steps. After an error the buffer is unchanged.

        Args:
            batch: Any number of rows, in time order for each env, with every column and `info` key that
                the buffer declares. `env_id` may be left out for a single env. The episode is cut after
                a row where the optional `last` is True, and before a run from a buffer's `transitions()`.
        """
        if not isinstance(batch, Batch):
            raise UsageError(f"add takes a Batch, got a {type(batch).__name__}")
        if self._storage is None:
            raise UsageError(
                "the buffer has no spaces yet; give it observation_space and action_space, or a collector"
            )
        fields, starts = batch.__dict__, batch._starts
        if starts is None and "last" in fields:
            fields = self._on_host(fields)
            starts = edits.foreign_starts(self._storage, fields)
        self._storage.add(fields, starts)

    def _on_host(self, values: Any) -> Any:
        storage: Any = self._storage
        return storage.store.download(values) if isinstance(storage, DeviceStorage) else values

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
        seq_len: int | None = None,
        burn_in: int = 0,
    ) -> Batch:
        """Draw rows with replacement. A prioritised buffer adds `weight`, `row_index` and `row_serial`.

        If the buffer has a `sampler`, that one chooses and reads the rows.

        Args:
            batch_size: How many rows.
            n_step: The most steps to sum rewards over. An episode's end, a cut or a lost life stops a sum.
            gamma: If given, `rew` and each summed column are discounted sums, `obs_next` and the flags are
                those of their last step, and the extra `discount` is the factor for the value of `obs_next`.
            beta: The exponent of the importance weights, whose largest in a batch is 1.
            reward_clip: Clips each reward to [-reward_clip, reward_clip] before it is summed.
            seq_len: If given, each so many rows are consecutive steps of one episode, and the extra
                `windows` holds what a recurrent policy needs of the steps around them.
            burn_in: How many earlier steps each of those windows begins with.
        """
        batch_size, n_step = check_count("batch_size", batch_size), check_count("n_step", n_step)
        beta = check_number("beta", beta, 0, 1)
        if gamma is not None:
            gamma = check_number("gamma", gamma, 0, 1)
        elif n_step > 1:
            raise UsageError(f"n_step={n_step} needs gamma, to discount the rewards that it sums")
        clip = None if reward_clip is None else check_number("reward_clip", reward_clip, 0, above=True)
        storage = self._storage
        if not storage:
            raise UsageError("cannot sample from an empty buffer; collect or add steps first")
        exponent = beta if self.prioritized else None
        if seq_len is not None:
            if self.sampler is not None:
                raise UsageError(NO_WINDOWS)
            view = BufferView(storage, self._rng, n_step, gamma, exponent, clip)
            lengths = check_count("seq_len", seq_len), check_count("burn_in", burn_in, 0)
            return sample_windows(view, storage, exponent, batch_size, *lengths)
        if burn_in:
            raise UsageError("burn_in needs seq_len, the steps of a window that follow it")
        if self.sampler is not None:
            view = BufferView(storage, self._rng, n_step, gamma, exponent, clip)
            return check_sample(self.sampler.sample(view, batch_size), self.sampler, view)
        rows, extras = storage.draw(self._rng.random(batch_size), exponent)
        batch = Batch()
        batch.__dict__ = storage.read(rows, n_step, gamma, clip)  # faster than passing keywords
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
        edits.update_priorities(self._storage, batch, self._on_host(td_errors), self.alpha)

    def reset_top_priority(self) -> None:
        """Give new steps the highest priority now stored, or else 1, instead of the highest ever set."""
        if not self.prioritized or self._storage is None:
            raise UsageError("reset_top_priority needs a buffer with prioritized=True that holds steps")
        tree = self._storage.ring.tree
        tree[0] = tree[len(tree) // 2 :].max(initial=1.0)

    def relabel_rewards(
        self, rewards: Callable[[Batch], npt.ArrayLike] | npt.ArrayLike, *, batch_size: int = 1024
    ) -> None:
        """Replace the reward of every stored step, in running episodes too. After an error none has changed.

        Args:
            rewards: One number for each row of `transitions()`, or a function that is given those rows a
                batch at a time, and returns their numbers.
            batch_size: The most rows that the function is given at once.
        """
        batch_size = check_count("batch_size", batch_size)
        if self._storage is not None:
            edits.set_rewards(self._storage, rewards, batch_size)
        elif not callable(rewards) and np.size(rewards):
            raise UsageError(f"got {np.size(rewards):,} rewards for a buffer that holds no steps")

    def transitions(self) -> Batch:
        """Every step, by env and then time. The extra `last` marks rows whose successor does not follow."""
        if self._storage is None:
            return Batch()
        steps = self._storage.steps(self._storage.rows())
        steps._starts = np.roll(steps.last, 1)
        return steps

    def newest_rewards(self, count: int) -> Batch:
        """`rew`, `env_id` and `ended` (by a flag or a cut) of the last `count` steps, in the order added."""
        count = check_count("count", count, 0)
        return Batch() if self._storage is None else self._storage.newest_rewards(count)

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
            **options: As for the constructor; by default this one's, except for `cache_size`.
                `frame_stack` cannot change.
        """
        settings: dict[str, Any] = settings_of(self) | {"cache_size": None} | options
        sampler = settings.pop("sampler")  # a subclass may pass one of its own to the constructor
        settings["size"] = self.size if size is None else size
        settings["num_envs"] = self.num_envs if num_envs is None else num_envs
        device = settings.pop("device")
        other = type(self)(**settings)
        other.env_spec_json = self.env_spec_json
        other.sampler = sampler
        if self._storage is not None and other._storage is not None:
            other._storage.spaces_inferred = self._storage.spaces_inferred and "action_space" not in options
            other._storage.action_scale_unknown = self._storage.action_scale_unknown
        if self._storage:
            if other._storage is None or other.observation_space is None or other.action_space is None:
                raise UsageError("a buffer that holds steps cannot drop its spaces")
            if "observation_space" in options or "action_space" in options:
                edits.check_contents(self._storage, other.observation_space, other.action_space)
            edits.copy_newest(cast(Storage, storage_of(self)), other._storage)
        other.device = device
        return other

    def save_hdf5(self, path: PathLike, *, compression: str | None = None) -> None:
        """Save all the buffer's state. The file appears whole or not at all.

        Args:
            path: The file to write.
            compression: None, "gzip" or "lzf".
        """
        with hdf5.create_file(path) as group:
            self.write_to(group, compression=compression)

    @classmethod
    def load_hdf5(cls, path: PathLike) -> Self:
        """The buffer that `save_hdf5` wrote to `path`, exactly as it was."""
        with hdf5.open_file(path) as group:
            return cls.read_from(group)

    def write_to(self, group: h5py.Group, *, compression: str | None = None) -> None:
        """Like `save_hdf5` with the same `compression`, into an empty `group` of an open file."""
        self._check_spaces_unedited()
        settings = {name: getattr(self, name) for name in declared(CachedReplayBuffer)}
        del settings["sampler"], settings["device"]
        extras = {
            "generator": self._rng.bit_generator.state,
            "env_spec_json": file.masked_spec(self.env_spec_json),
        }
        file.write(group, settings, extras, self._storage, compression)
        if (sampler := describe_sampler(self.sampler)) is not None:
            hdf5.write_state(group.create_group(_SAMPLER), sampler)

    @classmethod
    def read_from(cls, group: h5py.Group) -> Self:
        """The buffer that `write_to` wrote to `group`."""
        with blaming(group.file.filename, usage_errors=True):
            header = file.read_header(group)
            with running_user_code():
                buffer = cls(**header["settings"])
            buffer._rng.bit_generator.state = header["generator"]
            buffer._is_seeded = True
            buffer.env_spec_json = header.get("env_spec_json")
            if buffer._storage is not None:
                file.read_steps(group, header, buffer._storage)
        return buffer

    def restore_from(self, group: h5py.Group) -> None:
        """Become the buffer in `group`. If this one has spaces, the saved one must suit its collector.

        It keeps its device and its sampler, which takes the state of the saved one.
        """
        saved = CachedReplayBuffer.read_from(group)  # a new instance of a subclass would reset its attributes
        if self.observation_space is not None and self.action_space is not None:
            for name in ("num_envs", "frame_stack", "info_keys"):
                if getattr(saved, name) != getattr(self, name):
                    raise UsageError(
                        f"the saved buffer has {name}={getattr(saved, name)}, this one {getattr(self, name)}"
                    )
            if not all(x is not None and x.spaces_inferred for x in (saved._storage, self._storage)):
                saved.bind(self.observation_space, self.action_space, columns=self.columns)
        saved.env_spec_json = saved.env_spec_json or self.env_spec_json
        saved.sampler = self.sampler
        if _SAMPLER in group:
            with blaming(group.file.filename):
                saved_sampler = hdf5.read_state(hdf5.member(group, _SAMPLER))
            restore_sampler(self.sampler, saved_sampler)
        device = self.device
        vars(self).update(vars(saved))  # which first frees its memory on that device
        self.device = device


def storage_of(buffer: CachedReplayBuffer) -> Storage | None:
    """The arrays of `buffer`, or a copy of those on a device. A Storage trusts its arguments."""
    storage: Any = buffer._storage
    return storage.to_host() if isinstance(storage, DeviceStorage) else storage


def store_of(buffer: CachedReplayBuffer) -> Any:
    """The `TensorStore` of a buffer that is on a device, and has its spaces."""
    return cast(DeviceStorage, buffer._storage).store


def _on_device(storage: Any, device: Any) -> Storage:
    return storage if device is None else cast(Storage, DeviceStorage(storage, _make_store(device)))
