"""D4RL's files, and those of d3rlpy before 2.0: one flat array a field, with the episodes end to end."""

import h5py
import numpy as np

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.spaces import Tree
from tianshou_like.data.batch import Batch
from tianshou_like.data.datasets.steps import as_flags, as_vector, load, open_tree, select

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_TIME_LIMITS = ("timeouts", "truncations", "truncated")
_OPTIONAL = (*_TIME_LIMITS, "episode_terminals", "next_observations")


def read_d4rl(file: h5py.File) -> tuple[Batch, list[str], str]:
    """The steps in `file` as those of one env, what to warn of, and a caveat for `to_buffer`."""
    names = [*_REQUIRED, *(name for name in _OPTIONAL if name in file)]
    unread = ["observations", "next_observations", *([] if "discrete_action" in file else ["actions"])]
    data = load({name: open_tree(file, name) for name in names}, unread=unread)
    terminated = as_flags("terminals", data["terminals"])
    truncated = np.zeros_like(terminated)
    for name in data.keys() & _TIME_LIMITS:
        truncated |= as_flags(name, data[name])
    if "episode_terminals" in data:  # d3rlpy flags every end here, and the env's own in `terminals` too
        truncated |= as_flags("episode_terminals", data["episode_terminals"]) & ~terminated
    rows = Batch(
        obs=data["observations"],
        act=_actions(file, data["actions"]),
        rew=as_vector("rewards", data["rewards"]),
        terminated=terminated,
        truncated=truncated,
        env_id=np.broadcast_to(np.int64(0), len(terminated)),
        last=np.zeros_like(terminated),
    )
    doubts = [_doubt_about(file, name, rows) for name in hdf5.names(file) if name not in names]
    if "next_observations" in data:
        rows.obs_next = data["next_observations"]
    elif "create_mask" in file:  # a key that d3rlpy 1.1 dropped, as it changed the meaning of a row
        rows = _from_arrivals(rows)
    elif "discrete_action" in file and "version" not in file:
        doubts.append(
            "it has no 'version', and is read as d3rlpy 1.1 reads it; d3rlpy before 1.1 meant each reward "
            "and flag for the step before its row"
        )
    caveat = ". It has no 'timeouts' either, so an episode that a time limit ended runs on into the next"
    flags_time_limits = data.keys() & {*_TIME_LIMITS, "episode_terminals"}
    return rows, list(filter(None, doubts)), "" if flags_time_limits else caveat


def _actions(file: h5py.File, actions: Tree) -> Tree:
    """The actions, as integers or as floats where d3rlpy's `discrete_action` says which they are."""
    if "discrete_action" not in file or not isinstance(actions, np.ndarray):
        return actions
    if not hdf5.dataset(file, "discrete_action")[()]:
        return actions if actions.dtype.kind == "f" else actions.astype(np.float32)
    actions = as_vector("actions", actions)
    fractions = actions[actions % 1 != 0]
    if len(fractions):
        raise FileFormatError(f"its 'discrete_action' is set, but 'actions' holds {fractions[0]}")
    return actions.astype(np.int64)


def _from_arrivals(rows: Batch) -> Batch:
    """Steps from rows whose reward and flags are those of the step that led to their observation.

    The last row of an episode then holds its final observation, and is no step.
    """
    starts = np.flatnonzero(~(rows.terminated | rows.truncated)[:-1])
    before, steps = select(rows, starts), select(rows, starts + 1)
    steps.obs_next = steps.obs
    steps.obs = before.obs
    steps.act = before.act
    return steps


def _doubt_about(file: h5py.File, name: str, rows: Batch) -> str | None:
    """A warning if the unknown key `name` could be marking episodes, or holding next observations."""
    try:
        node = hdf5.dataset(file, name)
    except UsageError:  # it is not needed, so it need not be readable
        return None
    if node.shape in ((len(rows),), (len(rows), 1)):
        values = node[()].ravel()
        are_flags = np.array_equal(np.unique(values), [0, 1])
        if are_flags and not np.array_equal(values, rows.terminated | rows.truncated):
            return f"its flags {name!r} are not read; if they mark where episodes end, name them 'timeouts'"
    if "next" in name and "next_observations" not in file and node.shape == np.shape(rows.obs):
        return f"{name!r} is not read; if it holds the next observations, name it 'next_observations'"
    return None
