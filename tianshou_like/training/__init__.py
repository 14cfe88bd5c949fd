"""The training loop, and the run directory that it writes.

Its names load on first use, so that reading a log does not pay for importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

_MODULES = {
    "Callback": "callbacks",
    "EvalRecord": "results",
    "Logger": "trackers",
    "MLflowLogger": "trackers",
    "TrainResult": "results",
    "Trainer": "trainer",
    "WandbLogger": "trackers",
}
__all__ = ["Callback", "EvalRecord", "Logger", "MLflowLogger", "TrainResult", "Trainer", "WandbLogger"]

if TYPE_CHECKING:
    from tianshou_like.training.callbacks import Callback
    from tianshou_like.training.results import EvalRecord, TrainResult
    from tianshou_like.training.trackers import Logger, MLflowLogger, WandbLogger
    from tianshou_like.training.trainer import Trainer


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
