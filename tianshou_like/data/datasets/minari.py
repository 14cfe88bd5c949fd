"""Minari's HDF5 datasets: a group for each episode, with one more observation than it has steps."""

import io
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import Space

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, check_memory, require
from tianshou_like.core.spaces import Leaf, assemble, leaves, space_from_json
from tianshou_like.core.tree import Array, Tree, tree_leaves, tree_map
from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer
from tianshou_like.data.datasets.steps import (
    Steps,
    as_flags,
    as_vector,
    episodes_to_buffer,
    open_tree,
    to_buffer,
)
from tianshou_like.data.layout import SPACES

__all__ = ["MAIN", "METADATA", "find_minari_file", "leaf_name", "read_minari"]

MAIN = "main_data.hdf5"
METADATA = "metadata.json"


def find_minari_file(folder: Path) -> Path:
    """The HDF5 file of the dataset whose folder, or `data` folder, this is."""
    for data in (folder / "data", folder):
        if (data / MAIN).is_file():
            return data / MAIN
        if (data / METADATA).is_file():
            raise FileFormatError(f"{data} has no {MAIN}; only Minari's 'hdf5' data format can be read")
    raise FileFormatError(f"{folder} is a directory, but not a Minari dataset: it has no data/{MAIN}")


def read_minari(file: h5py.File, path: Path, *, store_obs_next: bool) -> CachedReplayBuffer:
    """The episodes in `file`, in the order of their numbers, as those of one env."""
    beside = path.with_name(METADATA)
    metadata = json.loads(beside.read_bytes()) if beside.is_file() else file.attrs  # as before Minari 0.5
    spaces = None
    if all(name in metadata for name in SPACES):
        first, second = (space_from_json(_from_minari(json.loads(metadata[name]))) for name in SPACES)
        spaces = first, second
    names = sorted((x for x in file if re.fullmatch(r"episode_\d+", x)), key=lambda x: int(x.split("_")[1]))
    total = 0.0

    def claim(nbytes: float) -> None:
        nonlocal total
        total += nbytes
        check_memory("importing it", 3 * total)  # at most the episodes, all joined, and the buffer

    cache = file.id.get_mdc_config()  # each group is visited in turn, so HDF5 need not remember them all
    cache.min_size = cache.initial_size = cache.max_size = 2**18
    cache.set_initial_size = True
    file.id.set_mdc_config(cache)
    env_spec_json = metadata.get("env_spec")
    episodes = (_read_episode(file, name, spaces, claim) for name in names)
    if spaces is not None:
        n_step = sum(hdf5.dataset(file, f"{name}/rewards").size for name in names)
        batches = (Batch(**rows) for rows in episodes)
        return episodes_to_buffer(batches, n_step, spaces, env_spec_json, store_obs_next=store_obs_next)
    if not names:
        raise FileFormatError("holds no steps")
    rows = Batch(**tree_map(lambda *parts: np.concatenate(parts), *episodes))  # to infer the spaces from
    return to_buffer(Steps(rows, env_spec_json=env_spec_json), store_obs_next=store_obs_next)[0]


def _read_episode(
    file: h5py.File, name: str, spaces: tuple[Space[Any], Space[Any]] | None, claim: Callable[[float], None]
) -> Tree:
    """The rows of one episode. `claim` is told of the bytes of each array before it is read."""
    group = hdf5.member(file, name)

    def read(key: str, space: Space[Any] | None = None) -> Tree:
        if space is None:
            datasets = open_tree(group, key)
            claim(sum(dataset.nbytes for dataset in tree_leaves(datasets)))
            return tree_map(lambda dataset: dataset[()], datasets)
        return assemble(space, [_read_leaf(group, key, leaf, claim) for leaf in leaves(space)])

    obs, act = (read(key, space) for key, space in zip(("observations", "actions"), spaces or (None, None)))
    rew = as_vector("rewards", read("rewards"))
    terminated, truncated = (as_flags(key, read(key)) for key in ("terminations", "truncations"))
    lengths = {len(leaf) - 1 for leaf in tree_leaves(obs)}
    if lengths | {len(leaf) for leaf in tree_leaves((act, terminated, truncated))} != {len(rew)}:
        raise FileFormatError(
            f"{name} has {len(rew)} rewards, so needs as many actions and flags, and one more observation"
        )
    return {
        "obs": tree_map(lambda leaf: leaf[:-1], obs),
        "obs_next": tree_map(lambda leaf: leaf[1:], obs),
        "act": act,
        "rew": rew,
        "terminated": terminated,
        "truncated": truncated,
        "env_id": np.zeros(len(rew), np.int64),
        "last": np.arange(len(rew)) == len(rew) - 1,
    }


def _read_leaf(group: h5py.Group, root: str, leaf: Leaf, claim: Callable[[float], None]) -> Array:
    name = leaf_name(root, leaf)
    stored = hdf5.member(group, name)
    image = leaf.dtype == np.uint8 and len(leaf.shape) in (2, 3)
    if not (image and isinstance(stored, h5py.Dataset) and stored.ndim in (1, 2)):
        stored = hdf5.dataset(group, name)
        claim(stored.nbytes)
        values = stored[()]
        is_column = not leaf.shape and stored.shape[1:] == (1,)
        return values[:, 0] if is_column else values
    # An image with too few axes is a row of JPEG bytes.
    pillow = require("PIL.Image", "minari")
    claim(float(len(stored)) * math.prod(leaf.shape) + stored.nbytes)
    frames = np.empty((len(stored), *leaf.shape), np.uint8)
    for frame, encoded in zip(frames, stored[()]):
        with pillow.open(io.BytesIO(encoded.tobytes()), formats=["JPEG"]) as picture:
            if (picture.height, picture.width) != leaf.shape[:2]:
                raise FileFormatError(f"{name!r} holds an image of {picture.size}, not of {leaf.shape}")
            frame[...] = np.asarray(picture).reshape(leaf.shape)
    return frames


def leaf_name(root: str, leaf: Leaf) -> str:
    """Where an episode's group holds `leaf` of its observations or actions."""
    return "/".join([root, *(key if isinstance(key, str) else f"_index_{key}" for key in leaf.path)])


def _from_minari(data: dict[str, Any]) -> dict[str, Any]:
    """Minari's description of a space in the form that `space_from_json` reads."""
    if data["type"] == "Dict":
        return {
            "type": "Dict",
            "spaces": [[k, _from_minari(v)] for k, v in sorted(data["subspaces"].items())],
        }
    if data["type"] == "Tuple":
        return {"type": "Tuple", "spaces": [_from_minari(item) for item in data["subspaces"]]}
    if data["type"] not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
        raise FileFormatError(f"has a {data['type']} space, and a buffer holds only arrays of a fixed size")
    return {"dtype": "int64", "start": None if data["type"] == "MultiDiscrete" else 0} | data
