"""Samples for a policy with a memory: consecutive steps, together with the steps around them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tianshou_like.core.errors import check_memory
from tianshou_like.core.spaces import Array, Tree, tree_map
from tianshou_like.data.batch import Batch
from tianshou_like.data.samplers import BufferView
from tianshou_like.data.storage import Storage

NO_WINDOWS = (
    "a sampler, such as hindsight, chooses single steps, and a recurrent policy learns from windows of them; "
    "leave out one of the two"
)


@dataclass(frozen=True)
class Windows:
    """The parts of episodes that a sample's rows lie in. Indexing selects rows, as it does for a `Batch`.

    Args:
        obs: Of shape (burn_in + seq_len + n_step, windows, ...). The first step to learn from is at the time
            `burn_in`. An episode's last step is followed by its `obs_next`, and then by padding.
        act: The action taken at each of these observations.
        has_begun: Of shape (burn_in, windows); False for the padding ahead of an episode's first stored step.
        window: For each row of the sample, which window it lies in.
        time: Where its `obs` lies in that window.
        time_next: Where its `obs_next` lies, unless a lost life has made its `discount` 0.
    """

    obs: Tree
    act: Tree
    has_begun: Array
    window: Array
    time: Array
    time_next: Array

    def __getitem__(self, rows: Any) -> Self:
        return dataclasses.replace(
            self, window=self.window[rows], time=self.time[rows], time_next=self.time_next[rows]
        )


def sample_windows(
    view: BufferView, storage: Storage, beta: float | None, batch_size: int, seq_len: int, burn_in: int
) -> Batch:
    """`batch_size` rows, of which each `seq_len` come from one window.

    A window lies at a random offset around a drawn step, and is cut to that step's episode. A short one
    repeats its steps to fill its rows. A window is then drawn in proportion to its length, and gives each
    step a share in inverse proportion, so every step is as likely as in a plain sample, and none is padding.
    """
    count, length = -(-batch_size // seq_len), burn_in + seq_len + view.n_step
    check_memory(f"a sample of {count:,} windows of {length:,} steps", count * length * storage.row_bytes)
    drawn, extras = storage.draw(view.rng.random(count), beta)
    offset = view.rng.integers(seq_len, size=count)

    # All of these count steps from the first one that a window learns from.
    n_earlier = view.steps_before(drawn)
    at_drawn = np.minimum(offset, n_earlier)
    start, end = at_drawn - n_earlier, at_drawn + view.steps_after(drawn) + 1  # of the episode
    n_learned = np.minimum(at_drawn - offset + seq_len, end)
    times = np.arange(-burn_in, length - burn_in)[:, None]
    grid = view.shift(np.tile(drawn, length), (times - at_drawn).ravel())

    window, turn = np.divmod(np.arange(batch_size), seq_len)
    time = (at_drawn[window] + turn) % n_learned[window]
    time_next = np.minimum(time + view.n_step, end[window])
    rows = grid[(burn_in + time) * count + window]
    fields = storage.read(rows, view.n_step, view.gamma, view.reward_clip)
    if extras:
        serial = storage.ring.serial.take(rows)
        fields |= {"weight": extras["weight"][window], "row_index": rows, "row_serial": serial}

    steps, is_past_end = storage.read(grid, 1, None, None), (times >= end).ravel()

    def join(obs: Array, obs_next: Array) -> Array:
        obs[is_past_end] = obs_next[is_past_end]
        return obs

    obs, act = tree_map(
        lambda leaf: leaf.reshape(length, count, *leaf.shape[1:]),
        (tree_map(join, steps["obs"], steps["obs_next"]), steps["act"]),
    )
    has_begun = times[:burn_in] >= start
    return Batch(**fields, windows=Windows(obs, act, has_begun, window, burn_in + time, burn_in + time_next))
