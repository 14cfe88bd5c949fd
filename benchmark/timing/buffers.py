"""The buffer beside Tianshou's, at growing sizes, and beside bare h5py. Needs both libraries installed."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

import tianshou_like as tl
from timing.tables import by_turns, table

SPACES = {
    "observation_space": gym.spaces.Box(-np.inf, np.inf, (17,)),
    "action_space": gym.spaces.Box(-1, 1, (6,)),
}
ROW_BYTES = 4 * (17 + 6 + 1 + 17) + 2  # obs, act, rew, obs_next and two flags


def steps(rows: int, *, last: bool = False) -> dict[str, Any]:
    """The fields of `rows` HalfCheetah steps."""
    rng = np.random.default_rng(0)
    widths = {"obs": (17,), "act": (6,), "rew": (), "obs_next": (17,)}
    fields = {name: rng.random((rows, *shape), np.float32) for name, shape in widths.items()}
    return fields | {"terminated": np.zeros(rows, bool), "truncated": np.full(rows, last)}


def episode_adder(add: Callable[[Any], object], batch: Callable[[bool], Any]) -> Callable[[], None]:
    """A job that adds an episode of 1,000 steps for every env."""
    running, last = batch(False), batch(True)

    def run() -> None:
        for _ in range(999):
            add(running)
        add(last)

    return run


def full_buffer(size: int, num_envs: int, **options: Any) -> tuple[tl.CachedReplayBuffer, Callable[[], None]]:
    buffer = tl.CachedReplayBuffer(size, num_envs, seed=0, **SPACES, **options)
    ids = np.arange(num_envs)
    bulk = tl.Batch(**steps(100 * num_envs), env_id=np.tile(ids, 100))
    while len(buffer) < size:
        buffer.add(bulk)
    return buffer, episode_adder(buffer.add, lambda last: tl.Batch(**steps(num_envs, last=last), env_id=ids))


def against_tianshou(repeat: int) -> str:
    from tianshou.data import Batch, CachedReplayBuffer, ReplayBuffer

    ours, add_ours = full_buffer(100_000, 8)
    theirs = CachedReplayBuffer(ReplayBuffer(100_000), 8, 1000)
    add_theirs = episode_adder(theirs.add, lambda last: Batch(**steps(8, last=last)))
    while len(theirs) < 100_000:
        add_theirs()
    adding = by_turns({"ours": add_ours, "theirs": add_theirs}, 3 * repeat)
    sampling = by_turns(
        {"ours": lambda: ours.sample(256), "theirs": lambda: theirs.sample(256)}, 3 * repeat, 500
    )
    return table(
        [
            {
                "100k rows": name,
                "Ours, us": f"{seconds['ours'] * scale:.1f}",
                "Tianshou, us": f"{seconds['theirs'] * scale:.1f}",
                "Ratio": f"{seconds['theirs'] / seconds['ours']:.1f}",
            }
            for name, seconds, scale in (("Add 8 rows", adding, 1e3), ("Sample 256", sampling, 1e6))
        ]
    )


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def scaling_row(size: int, num_envs: int, repeat: int) -> dict[str, str]:
    before = resident_bytes()
    plain, add = full_buffer(size, num_envs)
    add()
    beyond = (resident_bytes() - before) / (size + num_envs * plain.cache_size) - ROW_BYTES
    prioritized, _ = full_buffer(size, num_envs, prioritized=True)
    # Gathering as many random rows from bare arrays shows what the cache misses alone cost.
    bare, rng = [np.ones((size, *v.shape[1:]), v.dtype) for v in steps(1).values()], np.random.default_rng(0)

    def gather() -> None:
        rows = rng.integers(size, size=256)
        for column in bare:
            column.take(rows, 0)

    jobs = {
        "Sample": lambda: plain.sample(256),
        "Bare gather": gather,
        "Prioritised": lambda: prioritized.sample(256),
    }
    row = {"Rows": f"{size:,}", "Envs": str(num_envs)}
    row["Add, ns a row"] = f"{by_turns({'add': add}, repeat)['add'] * 1e6 / num_envs:.0f}"
    row |= {f"{name}, ns a row": f"{s * 1e9 / 256:.0f}" for name, s in by_turns(jobs, repeat, 1000).items()}
    return row | {"Bytes a row beyond the fields": f"{beyond:.0f}" if size >= 10**7 else ""}


def scaling(repeat: int) -> str:
    cases = ((10**5, 8), (10**6, 8), (10**7, 8), (10**6, 256))
    return table([scaling_row(size, num_envs, repeat) for size, num_envs in cases])


def files(repeat: int) -> str:
    buffer, fields = full_buffer(10**6, 8)[0], steps(10**6)
    with tempfile.TemporaryDirectory() as folder:
        ours, bare = Path(folder, "ours.h5"), Path(folder, "bare.h5")

        def write(*, sync: bool) -> None:
            with h5py.File(bare, "w") as file:
                file.update(fields)
            if sync:
                with bare.open("rb+") as raw:
                    os.fsync(raw.fileno())

        def read() -> object:
            with h5py.File(bare) as file:
                return [file[name][()] for name in file]

        s = by_turns(
            {
                "save": lambda: buffer.save_hdf5(ours),
                "write": lambda: write(sync=False),
                "write, synced": lambda: write(sync=True),
                "load": lambda: tl.CachedReplayBuffer.load_hdf5(ours),
                "read": read,
            },
            2 * repeat,
        )
    return table(
        [
            {
                "1M rows": f"{a} / bare {b}",
                "ms": f"{s[a] * 1e3:.0f} / {s[b] * 1e3:.0f}",
                "Ratio": f"{s[a] / s[b]:.2f}",
            }
            for a, b in (("save", "write"), ("save", "write, synced"), ("load", "read"))
        ]
    )
