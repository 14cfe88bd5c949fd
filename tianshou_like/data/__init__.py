"""Batches, the replay buffer, its file format, and other libraries' datasets. No torch."""

from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer
from tianshou_like.data.datasets import export_minari, import_dataset
from tianshou_like.data.summary import describe

__all__ = ["Batch", "CachedReplayBuffer", "describe", "export_minari", "import_dataset"]
