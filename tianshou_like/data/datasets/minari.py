"""Reading and writing Minari's datasets: an HDF5 group an episode, with one more observation than steps."""

import io
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Tuple

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError, check_memory, require
from tianshou_like.core.files import PathLike, copy_permissions, write_text
from tianshou_like.core.spaces import (
    Array,
    Leaf,
    Tree,
    assemble,
    leaves,
    space_from_json,
    space_to_json,
    tree_leaves,
    tree_map,
)
from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer, storage_of
from tianshou_like.data.datasets.steps import as_flags, as_vector, follows, open_tree, read_whole, to_buffer
from tianshou_like.data.edits import check_contents
from tianshou_like.data.file import masked_spec
from tianshou_like.data.layout import SPACES
from tianshou_like.data.storage import Storage

_MAIN = "main_data.hdf5"
_METADATA = "metadata.json"
_DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_MINARI_VERSION = "0.5.4"  # its loader accepts only versions that it knows; the tests check this one


def find_minari_file(folder: Path) -> Path:
    """The HDF5 file of the dataset whose folder, or `data` folder, this is."""
    for data in (folder / "data", folder):
        if (data / _MAIN).is_file():
            return data / _MAIN
        if (data / _METADATA).is_file():
            raise FileFormatError(f"{data} has no {_MAIN}; only Minari's 'hdf5' data format can be read")
    raise FileFormatError(f"{folder} is a directory, but not a Minari dataset: it has no data/{_MAIN}")


def read_minari(file: h5py.File, path: Path, *, store_obs_next: bool) -> CachedReplayBuffer:
    """The episodes in `file`, in the order of their numbers, as those of one env."""
    beside = path.with_name(_METADATA)
    metadata = json.loads(beside.read_bytes()) if beside.is_file() else file.attrs  # as before Minari 0.5
    spaces = None
    if all(name in metadata for name in SPACES):
        first, second = (space_from_json(_from_minari(json.loads(metadata[name]))) for name in SPACES)
        spaces = first, second
    names = [name for name in hdf5.names(file) if re.fullmatch(r"episode_\d+", name)]
    names.sort(key=lambda name: int(name.removeprefix("episode_")))
    total = 0.0

    def claim(nbytes: float) -> None:
        nonlocal total
        total += nbytes
        check_memory("importing it", 3 * total)  # at most the episodes, all joined, and the buffer

    cache = file.id.get_mdc_config()  # each group is visited in turn, so HDF5 need not remember them all
    cache.min_size = cache.initial_size = cache.max_size = 2**18
    cache.set_initial_size = True
    file.id.set_mdc_config(cache)
    n_step = sum(hdf5.dataset(file, f"{name}/rewards").size for name in names)
    if not n_step:
        raise FileFormatError("holds no steps")
    episodes = (_read_episode(file, name, spaces, claim) for name in names)
    if spaces is None:  # they are inferred from all episodes together
        rows = Batch(**tree_map(lambda *parts: np.concatenate(parts), *episodes))
        buffer, _ = to_buffer(rows, store_obs_next=store_obs_next)
    else:
        buffer = CachedReplayBuffer(n_step, store_obs_next=store_obs_next)
        buffer.bind(*spaces)
        for episode in episodes:
            buffer.add(Batch(**episode))
    buffer.env_spec_json = metadata.get("env_spec")
    return buffer


def _read_episode(
    file: h5py.File, name: str, spaces: tuple[Space[Any], Space[Any]] | None, claim: Callable[[float], None]
) -> Tree:
    """The rows of one episode. `claim` is told of the bytes of each array before it is read."""
    group = hdf5.member(file, name)

    def read(key: str, space: Space[Any] | None = None) -> Tree:
        if space is None:
            datasets = open_tree(group, key)
            claim(sum(dataset.nbytes for dataset in tree_leaves(datasets)))
            return tree_map(read_whole, datasets)
        arrays = (_read_leaf(group, _leaf_name(key, space, leaf), leaf, claim) for leaf in leaves(space))
        return assemble(space, arrays)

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


def _read_leaf(group: h5py.Group, name: str, leaf: Leaf, claim: Callable[[float], None]) -> Array:
    stored = hdf5.member(group, name)
    image = leaf.dtype == np.uint8 and len(leaf.shape) in (2, 3)
    if not (image and isinstance(stored, h5py.Dataset) and stored.ndim in (1, 2)):
        stored = hdf5.dataset(group, name)
        claim(stored.nbytes)
        values = read_whole(stored)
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


def _leaf_name(root: str, space: Any, leaf: Leaf) -> str:
    """Where an episode's group holds `leaf` of `space`, which is that of its observations or actions."""
    name = root
    for key in leaf.path:
        name += f"/_index_{key}" if isinstance(space, Tuple) else f"/{key}"
        space = space[key]
    return name


def _from_minari(data: dict[str, Any]) -> dict[str, Any]:
    """Minari's description of a space in the form that `space_from_json` reads."""
    if data["type"] == "Dict":
        keys, items = data.get("keys", data["subspaces"]), map(_from_minari, data["subspaces"].values())
        return {"type": "Dict", "spaces": list(zip(keys, items, strict=True))}
    if data["type"] == "Tuple":
        return {"type": "Tuple", "spaces": [_from_minari(item) for item in data["subspaces"]]}
    if data["type"] not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
        raise FileFormatError(f"has a {data['type']} space, and a buffer holds only arrays of a fixed size")
    return {"dtype": "int64", "start": None if data["type"] == "MultiDiscrete" else 0} | data


def export_minari(
    buffer: CachedReplayBuffer,
    path: PathLike,
    *,
    dataset_id: str | None = None,
    env: str | EnvSpec | gym.Env[Any, Any] | None = None,
) -> None:
    """Write a buffer's steps as a Minari dataset, which appears whole or not at all.

    Args:
        buffer: The steps. Each linked run of them becomes an episode; extras and `info` are not written.
        path: The dataset's folder, which must not exist yet or be empty.
        dataset_id: Its name in Minari, as "namespace/name-v0"; by default made from the folder's name.
        env: What Minari's `recover_environment` should build: a Gymnasium id, a spec, or an env from
            `gymnasium.make`. By default the buffer's `env_spec_json`, if it has one.
    """
    if not isinstance(buffer, CachedReplayBuffer):
        raise UsageError(f"export_minari takes a CachedReplayBuffer, got a {type(buffer).__name__}")
    storage = storage_of(buffer)
    if not storage or buffer.observation_space is None or buffer.action_space is None:
        raise UsageError("cannot export an empty buffer")
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{path} exists already; give the name of a new folder")
    if dataset_id is None:
        dataset_id = re.sub(r"[^-\w]", "_", target.name)
        dataset_id += "" if _DATASET_ID.fullmatch(dataset_id) else "-v0"
    if not (isinstance(dataset_id, str) and _DATASET_ID.fullmatch(dataset_id)):
        raise UsageError(f"dataset_id must look like 'name-v0' or 'namespace/name-v0', got {dataset_id!r}")
    for root, space in (("obs", buffer.observation_space), ("act", buffer.action_space)):
        for leaf in leaves(space):
            if any("/" in key or key in ("", ".") for key in map(str, leaf.path)):
                raise UsageError(f"Minari's format cannot hold a key like that of {leaf.name(root)}")
    env_spec = buffer.env_spec_json if env is None else _spec_json(env, storage)

    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.mkdir(parents=True)
        copy_permissions(target, temporary)
        with hdf5.create_file(temporary / "data" / _MAIN) as file:
            for number, episode in enumerate(_episodes(storage)):
                hdf5.stop_if_abandoned()
                _write_episode(file, number, episode, buffer.observation_space, buffer.action_space)
        metadata = {
            "dataset_id": dataset_id,
            "minari_version": _MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": number + 1,
            "total_steps": len(buffer),
            "dataset_size": round((temporary / "data" / _MAIN).stat().st_size / 1e6, 1),
            **{name: json.dumps(_to_minari(getattr(buffer, name))) for name in SPACES},
        }
        if env_spec is not None:
            metadata["env_spec"] = masked_spec(env_spec)
        write_text(temporary / "data" / _METADATA, json.dumps(metadata))
        os.replace(temporary, target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _spec_json(env: Any, storage: Storage, spec: EnvSpec | None = None) -> str:
    """How Minari names `env`, or the `spec` that built it, provided that the steps could come from it."""
    if isinstance(env, str | EnvSpec):
        try:
            built = gym.make(env)
        except (gym.error.Error, ImportError, AttributeError, TypeError) as error:
            raise UsageError(f"cannot build the env {getattr(env, 'id', env)!r}: {error}") from error
        with built:
            # A built env's own spec lacks the arguments of any wrapper that does not record them.
            return _spec_json(built, storage, env if isinstance(env, EnvSpec) else None)
    if not isinstance(env, gym.Env) or env.spec is None:
        raise UsageError(
            f"env must be a Gymnasium id, a spec, or an env from gymnasium.make; got {env!r:.80}"
        )
    try:
        check_contents(storage, env.observation_space, env.action_space)
    except UsageError as error:
        raise UsageError(f"the steps do not come from {env.spec.id}: {error}") from error
    try:
        return (spec or env.spec).to_json()
    except (TypeError, ValueError) as error:
        raise UsageError(f"Minari stores an env as JSON, which cannot hold {env.spec.id}: {error}") from error


def _episodes(storage: Storage) -> Iterator[Batch]:
    rows = storage.rows()
    ends = np.flatnonzero(storage.is_last(rows))
    for run in np.split(rows, ends[:-1] + 1):
        steps = storage.steps(run)
        if storage.frame_stack > 1:
            steps.obs, steps.obs_next = tree_map(lambda stacks: stacks[:, -1], (steps.obs, steps.obs_next))
        # The format holds an observation once, so a step that does not follow on must start an episode.
        jumps = np.flatnonzero(~follows(steps.obs, steps.obs_next)) + 1
        for start, stop in pairwise([0, *jumps, len(run)]):
            yield steps[start:stop]


def _write_episode(
    file: h5py.File, number: int, steps: Batch, space: Space[Any], action_space: Space[Any]
) -> None:
    group = file.create_group(f"episode_{number}")
    group.attrs.update(id=number, total_steps=len(steps))
    for leaf in leaves(space):
        frames = np.concatenate([leaf.pick(steps.obs), leaf.pick(steps.obs_next)[-1:]])
        group[_leaf_name("observations", space, leaf)] = frames.astype(leaf.dtype, copy=False)
    for leaf in leaves(action_space):
        group[_leaf_name("actions", action_space, leaf)] = leaf.pick(steps.act)
    group["rewards"] = steps.rew.astype(np.float64)
    group["terminations"], group["truncations"] = steps.terminated, steps.truncated
    group.create_group("infos")


def _to_minari(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, Dict):
        subspaces = {str(key): _to_minari(item) for key, item in space.spaces.items()}
        return {"type": "Dict", "subspaces": subspaces, "keys": list(space)}  # Minari knows only text keys
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [_to_minari(item) for item in space.spaces]}
    bounds = {"low": space.low.tolist(), "high": space.high.tolist()} if isinstance(space, Box) else {}
    return space_to_json(space) | bounds
