"""Other libraries' datasets, in and out. Nothing is ever unpickled."""

import warnings
from pathlib import Path

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError
from tianshou_like.core.files import PathLike
from tianshou_like.data.buffer import CachedReplayBuffer
from tianshou_like.data.datasets.d4rl import read_d4rl
from tianshou_like.data.datasets.minari import find_minari_file, read_minari
from tianshou_like.data.datasets.minari_export import export_minari
from tianshou_like.data.datasets.steps import to_buffer
from tianshou_like.data.datasets.tianshou import read_tianshou

__all__ = ["export_minari", "import_dataset"]


def import_dataset(path: PathLike) -> CachedReplayBuffer:
    """Read a dataset into a buffer of just its size.

    A step that is not terminal, and whose next observation the file lacks, is left out with a warning.

    Args:
        path: A Tianshou buffer's HDF5 file, a D4RL or d3rlpy 1 file, a Minari dataset's folder or HDF5
            file, or a buffer or checkpoint of this library's.
    """
    return read_dataset(path, compact=False)


def read_dataset(path: PathLike, *, compact: bool) -> CachedReplayBuffer:
    """`import_dataset`. With `compact`, the buffer stores each observation once where the file does."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = find_minari_file(path)
    with hdf5.open_file(path) as file:
        kind, names = hdf5.kind_of(file), set(file)
        if kind == "checkpoint" and "buffer" not in names:
            raise FileFormatError(
                "'buffer' is missing; an offline run's checkpoint only refers to its dataset"
            )
        if kind is not None:
            return CachedReplayBuffer.read_from(hdf5.member(file, "buffer") if kind == "checkpoint" else file)
        if "_meta" in names:
            steps = read_tianshou(file)
        elif any(name.startswith("episode_") for name in names) and "observations" not in names:
            return read_minari(file, path, store_obs_next=not compact)
        elif "observations" in names:
            steps = read_d4rl(file)
        else:
            raise FileFormatError(
                f"a foreign HDF5 file, not a Tianshou, Minari or D4RL dataset; it holds {sorted(names)[:8]}"
            )
        buffer, doubts = to_buffer(steps, store_obs_next=not compact or "obs_next" in steps.rows)
    if doubts:
        warnings.warn(f"{path}: {'; '.join(doubts)}", stacklevel=3)
    return buffer
