"""Whole runs composed from presets, sweeps of them, and reports on them.

`train` and `resume` load on first use, so that a report does not pay for importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["resume", "train"]

if TYPE_CHECKING:
    from tianshou_like.experiments.runs import resume, train


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.runs"), name)
