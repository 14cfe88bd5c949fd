"""Fast, exact and crash-safe reinforcement learning in PyTorch.

Names load on first use, so that `--help` and worker processes do not pay for importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tianshou_like.core.catalog import CLASS_NAMES
from tianshou_like.core.version import __version__ as __version__

_EXPORTS = {
    "collect": [
        *("AsyncCollector", "CollectResult", "Collector", "Evaluation"),
        *("evaluate", "record_dataset", "record_video"),
    ],
    "core.acting": ["Action", "Actor", "Column"],
    "core.errors": ["DivergenceError", "EnvError", "FileFormatError", "UsageError"],
    "core.schedule": ["Schedule"],
    "data": ["Batch", "CachedReplayBuffer", "Hindsight", "Sampler", "export_minari", "import_dataset"],
    "envs": ["EnvPool", "check_env", "make_envs"],
    "experiments": ["export_onnx", "resume", "train"],
    "experiments.rerun": ["rerun"],
    "experiments.sb3": ["import_sb3"],
    "learning": [
        *("Agent", "ContinuousPolicy", "OnPolicy", "Policy", "TrainingDefaults", "Update"),
        *("compiled", "gae", "setting"),
    ],
    "nets": ["MLP", "Optimizer"],
    "policy": [*CLASS_NAMES, "load_policy"],
    "studies.report": ["Report", "report"],
    "studies.sweep": ["SweepResult", "sweep"],
    "studies.tune": ["TuneResult", "tune"],
    "training": ["Callback", "EvalRecord", "Logger", "MLflowLogger", "TrainResult", "Trainer", "WandbLogger"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from tianshou_like.collect import *  # noqa: F403
    from tianshou_like.core.acting import Action as Action
    from tianshou_like.core.acting import Actor as Actor
    from tianshou_like.core.acting import Column as Column
    from tianshou_like.core.errors import DivergenceError as DivergenceError
    from tianshou_like.core.errors import EnvError as EnvError
    from tianshou_like.core.errors import FileFormatError as FileFormatError
    from tianshou_like.core.errors import UsageError as UsageError
    from tianshou_like.core.schedule import Schedule as Schedule
    from tianshou_like.data import *  # noqa: F403
    from tianshou_like.envs import *  # noqa: F403
    from tianshou_like.experiments import *  # noqa: F403
    from tianshou_like.experiments.rerun import *  # noqa: F403
    from tianshou_like.experiments.sb3 import *  # noqa: F403
    from tianshou_like.learning import *  # noqa: F403
    from tianshou_like.nets import *  # noqa: F403
    from tianshou_like.policy import *  # noqa: F403
    from tianshou_like.studies.report import *  # noqa: F403
    from tianshou_like.studies.sweep import *  # noqa: F403
    from tianshou_like.studies.tune import *  # noqa: F403
    from tianshou_like.training import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
