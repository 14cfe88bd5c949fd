"""Running a policy in envs: to fill a buffer, or to score it."""

from tianshou_like.collect.collector import AsyncCollector, Collector, CollectResult
from tianshou_like.collect.evaluation import Evaluation, evaluate
from tianshou_like.collect.record import record_dataset, record_video

__all__ = [
    "AsyncCollector",
    "CollectResult",
    "Collector",
    "Evaluation",
    "evaluate",
    "record_dataset",
    "record_video",
]
