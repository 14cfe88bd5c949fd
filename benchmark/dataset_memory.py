"""Print the peak memory that an offline run needs beyond the process's own, by file format. Linux only.

The steps have the shapes of HalfCheetah's. Each run standardises, evaluates and writes a checkpoint.
"""

import argparse
import multiprocessing
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import tianshou_like as tl
from tianshou_like.experiments.runs import train  # here, so that the children need not import torch

FILES = {
    "This library": "ours.h5",
    "D4RL": "d4rl.h5",
    "D4RL without `next_observations`": "d4rl_short.h5",
    "Tianshou": "tianshou.h5",
    "Minari": "minari-v0",
}


def write_files(folder: Path, n_step: int) -> None:
    """The same random steps in each format."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((n_step + 1, 17), np.float32)
    columns = [obs[:-1], rng.uniform(-1, 1, (n_step, 6)).astype(np.float32), rng.random(n_step, np.float32)]
    columns += [np.zeros(n_step, bool), np.arange(n_step) % 1000 == 999, obs[1:]]
    d4rl = ["observations", "actions", "rewards", "terminals", "timeouts", "next_observations"]
    tianshou = [f"_meta/{name}" for name in ("obs", "act", "rew", "terminated", "truncated", "obs_next")]
    for name, keys in (("d4rl.h5", d4rl), ("d4rl_short.h5", d4rl[:-1]), ("tianshou.h5", tianshou)):
        with h5py.File(folder / name, "w") as file:
            file.update(zip(keys, columns))
            if keys is tianshou:
                file["last_index"] = [n_step - 1]
                file.attrs["_size"] = n_step
    dataset = tl.import_dataset(folder / "d4rl.h5")
    dataset.save_hdf5(folder / "ours.h5")
    tl.export_minari(dataset, folder / "minari-v0")


def megabytes(name: str) -> float:
    """A line of this process's status, such as VmRSS."""
    found = re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def measure(folder: Path, title: str) -> None:
    """Train on a tiny file and then on the large one, and print one row of a Markdown table."""
    warnings.simplefilter("ignore")
    name = FILES[title]
    settings: dict[str, Any] = {"total_updates": 10, "normalize_obs": True, "progress": False}
    settings |= {"eval_episodes": 1, "max_episode_steps": 10}
    train("td3", "HalfCheetah-v5", dataset=folder / "tiny" / name, run_dir=folder / f"a {name}", **settings)
    own = megabytes("VmRSS")
    path = folder / "large" / name
    train("td3", "HalfCheetah-v5", dataset=path, run_dir=folder / f"b {name}", **settings)
    peak = megabytes("VmHWM") - own
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6
    print(f"| {title} | {size:.0f} | {peak:.0f} | {peak / size:.2f} |", flush=True)


def in_child(function: Callable[..., None], *arguments: Any) -> None:
    """Call `function` in a process of its own, so that no other inherits its heap."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as temporary:
        in_child(write_files, Path(temporary, "tiny"), 1000)
        in_child(write_files, Path(temporary, "large"), steps)
        print("| Format | File (MB) | Peak memory (MB) | Ratio |\n|---|--:|--:|--:|", flush=True)
        for format_title in FILES:
            in_child(measure, Path(temporary), format_title)
