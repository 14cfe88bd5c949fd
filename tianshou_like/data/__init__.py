"""Batches, the replay buffer, its file format, and other libraries' datasets. NumPy only."""

from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer

__all__ = ["Batch", "CachedReplayBuffer"]
