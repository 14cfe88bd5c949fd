"""Importing, exporting and describing datasets. Nothing is ever unpickled."""

import warnings
from pathlib import Path
from typing import Literal

import numpy as np
from gymnasium.spaces import Box

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.data import edits
from tianshou_like.data.buffer import CachedReplayBuffer, storage_of
from tianshou_like.data.datasets.d4rl import read_d4rl
from tianshou_like.data.datasets.minari import export_minari, find_minari_file, read_minari
from tianshou_like.data.datasets.steps import to_buffer
from tianshou_like.data.datasets.tianshou import read_tianshou
from tianshou_like.data.storage import Storage

__all__ = ["describe", "export_minari", "import_dataset"]


def import_dataset(
    path: PathLike, *, scale_actions: Box | Literal[False] | None = None, compact: bool = False
) -> CachedReplayBuffer:
    """Read a dataset into a buffer of just its size.

    A step that is not terminal, and whose next observation the file lacks, is left out with a warning.

    Args:
        path: A Tianshou buffer's HDF5 file, a D4RL or d3rlpy 1 file, a Minari dataset's folder or HDF5
            file, or a buffer or checkpoint of this library's.
        scale_actions: The env's action space, to map actions from [-1, 1] to its bounds, or False if they are
            as the env took them. Tianshou's files need one of the two, unless those bounds are [-1, 1].
        compact: Whether the buffer stores each observation once, if the file does.
    """
    buffer = _read(Path(path).expanduser(), compact)
    storage = storage_of(buffer)
    if storage is not None and scale_actions is not None:
        if scale_actions is not False:
            edits.scale_actions(storage, scale_actions)
        storage.action_scale_unknown = False
    return buffer


def _read(path: Path, compact: bool) -> CachedReplayBuffer:
    if path.is_dir():
        path = find_minari_file(path)
    with hdf5.open_file(path) as file, blaming(path, usage_errors=True):
        kind, names = hdf5.kind_of(file), hdf5.names(file)
        if kind == "checkpoint" and "buffer" not in names:
            raise FileFormatError(
                "'buffer' is missing; an offline run's checkpoint only refers to its dataset"
            )
        if kind is not None:
            return CachedReplayBuffer.read_from(hdf5.member(file, "buffer") if kind == "checkpoint" else file)
        doubts: list[str] = []
        if "_meta" in names:
            rows, caveat = read_tianshou(file), ""
        elif any(name.startswith("episode_") for name in names) and "observations" not in names:
            return read_minari(file, path, store_obs_next=not compact)
        elif "observations" in names:
            rows, doubts, caveat = read_d4rl(file)
        else:
            raise FileFormatError(
                f"a foreign HDF5 file, not a Tianshou, Minari or D4RL dataset; it holds {sorted(names)[:8]}"
            )
        buffer, left_out = to_buffer(rows, store_obs_next=not compact or "obs_next" in rows, caveat=caveat)
    if "_meta" in names and (storage := storage_of(buffer)):
        storage.action_scale_unknown = "act" in storage.named and storage.named["act"].dtype.kind == "f"
    if doubts or left_out:
        warnings.warn(f"{path}: {'; '.join(doubts + left_out)}", stacklevel=3)
    return buffer


def describe(buffer: CachedReplayBuffer) -> str:
    """A few lines on the steps, episodes, spaces and fields of `buffer`."""
    if not isinstance(buffer, CachedReplayBuffer):
        raise UsageError(f"describe takes a CachedReplayBuffer, got a {type(buffer).__name__}")
    storage = storage_of(buffer)
    lines = [
        ("steps", f"{len(buffer):,}"),
        ("layout", f"size {buffer.size:,}, num_envs {buffer.num_envs}, cache_size {buffer.cache_size:,}"),
    ]
    if buffer.prioritized:
        lines.append(("priorities", f"alpha {buffer.alpha:g}"))
    if not buffer.store_obs_next:
        lines.append(("frames", f"each stored once, frame_stack {buffer.frame_stack}"))
    if storage is not None:
        source = " (inferred from the data)" if storage.spaces_inferred else ""
        for label, space in (("observations", buffer.observation_space), ("actions", buffer.action_space)):
            lines.append((label, " ".join(str(space).split()) + source))
        fields = [f"{field.name} {field.dtype}{list(field.shape) or ''}" for field in storage.layout.fields]
        lines.append(("fields", ", ".join(fields)))
    if storage:
        lines[1:1] = _episodes(storage)
    return "\n".join(f"{label:<14}{text}" for label, text in lines)


def _episodes(storage: Storage) -> list[tuple[str, str]]:
    rows = storage.rows()
    ends = np.flatnonzero(storage.is_last(rows))
    terminated = storage.named["terminated"][rows[ends]]
    truncated = storage.named["truncated"][rows[ends]] & ~terminated
    ended = terminated | truncated
    counts = f"{terminated.sum():,} terminated, {truncated.sum():,} truncated, {(~ended).sum():,} unfinished"
    lines = [("episodes", f"{len(ends):,}: {counts}")]
    if ended.any():
        starts = np.append(0, ends[:-1] + 1)
        returns = np.add.reduceat(storage.named["rew"][rows], starts, dtype=np.float64)
        for label, values in (("return", returns[ended]), ("length", (ends + 1 - starts)[ended])):
            spread = f"mean {values.mean():.6g}, min {values.min():.6g}, max {values.max():.6g}"
            lines.append((label, f"{spread} (the stored steps of finished episodes)"))
    return lines
