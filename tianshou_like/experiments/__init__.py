"""Whole runs composed from presets, sweeps of them, reports on them, and their export.

Its names load on first use, so that a report does not pay for importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {"export_onnx": "export", "resume": "runs", "train": "runs", "tune": "tuning"}
__all__ = ["export_onnx", "resume", "train", "tune"]

if TYPE_CHECKING:
    from tianshou_like.experiments.export import export_onnx
    from tianshou_like.experiments.runs import resume, train
    from tianshou_like.experiments.tuning import tune


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
