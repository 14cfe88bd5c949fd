"""The training loop, and the run directory that it writes."""

from tianshou_like.training.loggers import Logger
from tianshou_like.training.results import EvalRecord, TrainResult
from tianshou_like.training.trainer import Trainer

__all__ = ["EvalRecord", "Logger", "TrainResult", "Trainer"]
