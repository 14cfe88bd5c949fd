"""Writing a buffer as a Minari dataset."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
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
from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, write_text
from tianshou_like.core.spaces import Leaf, leaves, space_to_json
from tianshou_like.core.tree import tree_map
from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer, storage_of
from tianshou_like.data.datasets.minari import MAIN, METADATA, leaf_name
from tianshou_like.data.datasets.steps import follows
from tianshou_like.data.layout import SPACES
from tianshou_like.data.storage import Storage
from tianshou_like.data.transfer import check_contents

__all__ = ["export_minari"]

_DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_MINARI_VERSION = "0.5.4"  # its loader accepts only versions that it knows; the tests check this one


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
    obs_leaves = leaves(buffer.observation_space)
    for leaf in obs_leaves:
        if any(isinstance(key, str) and ("/" in key or key in ("", ".")) for key in leaf.path):
            raise UsageError(f"Minari's format cannot hold a key like that of {leaf.name('obs')}")
    env_spec = buffer.env_spec_json if env is None else _spec_json(env, storage)

    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with hdf5.create_file(temporary / "data" / MAIN) as file:
            for number, episode in enumerate(_episodes(storage)):
                _write_episode(file, number, episode, obs_leaves)
        metadata = {
            "dataset_id": dataset_id,
            "minari_version": _MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": number + 1,
            "total_steps": len(buffer),
            "dataset_size": round((temporary / "data" / MAIN).stat().st_size / 1e6, 1),
            **{name: json.dumps(_to_minari(getattr(buffer, name))) for name in SPACES},
        }
        if env_spec is not None:
            metadata["env_spec"] = env_spec
        write_text(temporary / "data" / METADATA, json.dumps(metadata))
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
        steps = Batch(**storage.gather(run, run))
        if storage.frame_stack > 1:
            steps.obs, steps.obs_next = tree_map(lambda stacks: stacks[:, -1], (steps.obs, steps.obs_next))
        # The format holds an observation once, so a step that does not follow on must start an episode.
        jumps = np.flatnonzero(~follows(steps.obs, steps.obs_next)) + 1
        for start, stop in pairwise([0, *jumps, len(run)]):
            yield steps[start:stop]


def _write_episode(file: h5py.File, number: int, steps: Batch, obs_leaves: list[Leaf]) -> None:
    group = file.create_group(f"episode_{number}")
    group.attrs.update(id=number, total_steps=len(steps))
    for leaf in obs_leaves:
        frames = np.concatenate([leaf.pick(steps.obs), leaf.pick(steps.obs_next)[-1:]])
        group[leaf_name("observations", leaf)] = frames.astype(leaf.dtype, copy=False)
    group["actions"], group["rewards"] = steps.act, steps.rew.astype(np.float64)
    group["terminations"], group["truncations"] = steps.terminated, steps.truncated
    group.create_group("infos")


def _to_minari(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {key: _to_minari(item) for key, item in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [_to_minari(item) for item in space.spaces]}
    bounds = {"low": space.low.tolist(), "high": space.high.tolist()} if isinstance(space, Box) else {}
    return space_to_json(space) | bounds
