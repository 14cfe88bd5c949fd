"""An import gives the same steps wherever the parts that it reads begin and end."""

import numpy as np
import pytest

from tests.data.test_datasets import write
from tianshou_like.data import import_dataset

N = 60


def arrays(kind, with_next):
    rng = np.random.default_rng(0)
    obs = rng.random((N + 1, 2), np.float32)
    obs_next = obs[1:] + (rng.random((N, 1)) < 0.1).astype(np.float32)  # resets that left no flag
    terminated, truncated = rng.random((2, N)) < 0.15
    values = [obs[:-1], obs_next if with_next else None, rng.random((N, 2)), rng.random(N)]
    values += [terminated, truncated]
    if kind == "d4rl":
        names = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
        return dict(zip(names, values))
    names = ("obs", "obs_next", "act", "rew", "terminated", "truncated")
    return {f"_meta/{name}": value for name, value in zip(names, values)} | {"last_index": [24]}


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("with_next", [True, False])
@pytest.mark.parametrize("kind", ["d4rl", "tianshou"])
def test_small_parts_give_the_steps_of_one_part(kind, with_next, tmp_path, monkeypatch):
    path = write(tmp_path / "data.h5", arrays(kind, with_next), _size=N)
    whole = import_dataset(path).transitions()
    first = arrays("d4rl", with_next)["observations"][0 if kind == "d4rl" else 25 :]
    assert whole.obs[0].tolist() in first[:2].tolist()
    monkeypatch.setattr("tianshou_like.data.datasets.steps._BLOCK_BYTES", 24)
    for chunk_bytes in (1, 400):
        monkeypatch.setattr("tianshou_like.data.datasets.steps._CHUNK_BYTES", chunk_bytes)
        np.testing.assert_equal(vars(import_dataset(path).transitions()), vars(whole))
