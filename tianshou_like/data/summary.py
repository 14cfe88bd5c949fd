"""What a buffer holds, in words."""

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.data.buffer import CachedReplayBuffer, storage_of
from tianshou_like.data.storage import Storage

__all__ = ["describe"]


def describe(buffer: CachedReplayBuffer) -> str:
    """A few lines on the steps, episodes, spaces and fields of `buffer`."""
    if not isinstance(buffer, CachedReplayBuffer):
        raise UsageError(f"describe takes a CachedReplayBuffer, got a {type(buffer).__name__}")
    storage = storage_of(buffer)
    lines = [
        ("steps", f"{len(buffer):,}"),
        ("layout", f"size {buffer.size:,}, num_envs {buffer.num_envs}, cache_size {buffer.cache_size:,}"),
    ]
    if buffer.prioritized:
        lines.append(("priorities", f"alpha {buffer.alpha:g}"))
    if not buffer.store_obs_next:
        lines.append(("frames", f"each stored once, frame_stack {buffer.frame_stack}"))
    if storage is not None:
        source = " (inferred from the data)" if storage.spaces_inferred else ""
        for label, space in (("observations", buffer.observation_space), ("actions", buffer.action_space)):
            lines.append((label, " ".join(str(space).split()) + source))
        fields = [f"{field.name} {field.dtype}{list(field.shape) or ''}" for field in storage.layout.fields]
        lines.append(("fields", ", ".join(fields)))
    if storage:
        lines[1:1] = _episodes(storage)
    return "\n".join(f"{label:<14}{text}" for label, text in lines)


def _episodes(storage: Storage) -> list[tuple[str, str]]:
    rows = storage.rows()
    ends = np.flatnonzero(storage.is_last(rows))
    terminated = storage.named["terminated"][rows[ends]]
    truncated = storage.named["truncated"][rows[ends]] & ~terminated
    ended = terminated | truncated
    counts = f"{terminated.sum():,} terminated, {truncated.sum():,} truncated, {(~ended).sum():,} unfinished"
    lines = [("episodes", f"{len(ends):,}: {counts}")]
    if ended.any():
        starts = np.append(0, ends[:-1] + 1)
        returns = np.add.reduceat(storage.named["rew"][rows], starts, dtype=np.float64)
        for label, values in (("return", returns[ended]), ("length", (ends + 1 - starts)[ended])):
            spread = f"mean {values.mean():.6g}, min {values.min():.6g}, max {values.max():.6g}"
            lines.append((label, f"{spread} (the stored steps of finished episodes)"))
    return lines
