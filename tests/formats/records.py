"""Results as plain data: making them, storing them, and comparing them within rounding."""

import functools
import json
import lzma
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
SAMPLED = 24


def summary(array):
    """An array's shape, and values from all over it."""
    array = np.asarray(array)
    flat = np.ravel(array[:8] if array.size > 10_000 else array)  # a stored CNN's other units are zero
    places = np.linspace(0, flat.size - 1, min(flat.size, SAMPLED)).astype(int)
    return {"shape": list(array.shape), "values": numbers(flat[places])}


def numbers(array):
    return [float(f"{value:.7g}") for value in np.ravel(array)]


def policy_record(policy):
    """All that training changes in `policy`, under the names that its file uses."""
    state = policy.get_state()
    optimizers = state["optimizers"]
    return {
        "weights": {name: summary(array) for name, array in state["weights"].items()},
        "optimizer_steps": {name: optimizer["steps"] for name, optimizer in optimizers.items()},
        "moments": {
            f"{name}/{parameter}/{order}": summary(moment)
            for name, optimizer in optimizers.items()
            for parameter, pair in optimizer["moments"].items()
            for order, moment in enumerate(pair)
        },
        "generator": state["rng"],
        "env_steps": state["env_steps"],
    }


def assert_matches(got, released, *, slack=1.0):
    """Compare two records. Counts and generators are equal, and other numbers differ only by rounding.

    Training moves a weight by about 1e-2. Another backend or instruction set moves it by under 1e-5.
    """
    assert got.keys() == released.keys()
    for part, wanted in released.items():
        if part in ("weights", "moments"):
            assert got[part].keys() == wanted.keys()
            for name, array in wanted.items():
                largest = np.abs(array["values"]).max(initial=0)
                limit = 4e-5 * max(largest, 1) if part == "weights" else 2e-3 * largest + 1e-6
                assert got[part][name]["shape"] == array["shape"], name
                _close(got[part][name]["values"], array["values"], slack * limit, f"{part} {name}")
        elif part == "metrics":
            assert len(got[part]) == len(wanted)
            for index, (ours, theirs) in enumerate(zip(got[part], wanted)):
                assert ours.keys() >= theirs.keys()
                for name, value in theirs.items():
                    _close(ours[name], value, slack * 3e-4 * max(abs(value), 1), f"{name} of update {index}")
        elif part in ("actions", "greedy_actions", "priorities", "returns"):
            _close(got[part], wanted, slack * 3e-4, part)
        else:
            assert got[part] == wanted, part


def _close(got, wanted, limit, what):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=what)


def greedy_actions(policy, env, count=8):
    """What `policy.agent()` does on `count` observations of `env`, taken as one episode."""
    agent = policy.agent()
    shown = [env.reset(seed=seed) for seed in range(count)]
    return numbers(np.array([agent.predict(obs, mask=info.get("action_mask")) for obs, info in shown]))


def rows_record(steps):
    """A checksum of each column of `steps`. Stored rows must come back bit for bit."""
    columns = ("obs", "act", "rew", "obs_next", "terminated", "truncated")
    return {"count": len(steps)} | {name: _checksum(getattr(steps, name)) for name in columns}


def _checksum(tree):
    if isinstance(tree, dict):
        return {key: _checksum(child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return [_checksum(child) for child in tree]
    return [str(tree.dtype), list(tree.shape), zlib.crc32(np.ascontiguousarray(tree).tobytes())]


@functools.cache
def golden(kind):
    """The records of one kind that any release wrote, by the name of their case."""
    found = {}
    for path in sorted(HERE.glob(f"*/{kind}.json.xz")):
        found |= json.loads(lzma.decompress(path.read_bytes()))
    return found


def write(release, kind, records):
    with open(HERE / release / f"{kind}.json.xz", "xb") as file:
        file.write(lzma.compress(json.dumps(records).encode()))
