"""Running a policy in envs: to fill a buffer, or to score it."""

from tianshou_like.collect.async_collector import AsyncCollector
from tianshou_like.collect.collector import Collector, CollectResult
from tianshou_like.collect.dataset import record_dataset
from tianshou_like.collect.evaluation import Evaluation, evaluate
from tianshou_like.collect.video import record_video

__all__ = [
    "AsyncCollector",
    "CollectResult",
    "Collector",
    "Evaluation",
    "evaluate",
    "record_dataset",
    "record_video",
]
