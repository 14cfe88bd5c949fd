"""Batches, the replay buffer, its samplers and its file format, and other libraries' datasets. No torch."""

from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer
from tianshou_like.data.datasets import describe, export_minari, import_dataset
from tianshou_like.data.hindsight import Hindsight
from tianshou_like.data.samplers import BufferView, Sampler
from tianshou_like.data.windows import Windows

__all__ = [
    "Batch",
    "BufferView",
    "CachedReplayBuffer",
    "Hindsight",
    "Sampler",
    "Windows",
    "describe",
    "export_minari",
    "import_dataset",
]
