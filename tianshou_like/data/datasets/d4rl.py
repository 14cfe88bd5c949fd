"""D4RL's files: one flat array a field, with the episodes end to end."""

import h5py
import numpy as np

from tianshou_like.data.batch import Batch
from tianshou_like.data.datasets.steps import Steps, as_flags, as_vector, load, open_tree

__all__ = ["read_d4rl"]


def read_d4rl(file: h5py.File) -> Steps:
    """The steps in `file`, as those of one env. Its `infos` and `metadata` are not read."""
    optional = [name for name in file if name in ("timeouts", "next_observations")]
    names = ["observations", "actions", "rewards", "terminals", *optional]
    data = load({name: open_tree(file, name) for name in names})
    terminated = as_flags("terminals", data["terminals"])
    never = np.zeros_like(terminated)
    rows = Batch(
        obs=data["observations"],
        act=data["actions"],
        rew=as_vector("rewards", data["rewards"]),
        terminated=terminated,
        truncated=as_flags("timeouts", data.get("timeouts", never)),
        env_id=np.zeros(len(terminated), np.int64),
        last=never,
    )
    if "next_observations" in data:
        rows.obs_next = data["next_observations"]
    caveat = ". It has no 'timeouts' either, so an episode that a time limit ended runs on into the next"
    return Steps(rows, caveat="" if "timeouts" in data else caveat)
