"""The built-in algorithms by name, and building one from a file."""

import pkgutil
from typing import Any

import torch

from tianshou_like.core.catalog import ALGORITHM_PATHS
from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.learning import files
from tianshou_like.learning.base import Policy
from tianshou_like.learning.loading import rebuild

ALGORITHMS: dict[str, type[Policy]] = {
    name: pkgutil.resolve_name(path) for name, path in ALGORITHM_PATHS.items()
}
files.register(*ALGORITHMS.values())


def load_policy(
    path: PathLike,
    *,
    cls: type[Policy] | None = None,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    **settings: Any,
) -> Policy:
    """Build the policy saved at `path`. Nothing that the file names is imported.

    Args:
        path: A policy file, or a run directory for its last policy.
        cls: Its class, unless that is a built-in one.
        device: Where the networks go, whatever they were trained on.
        backend: "auto", "fused" or "torch", whatever they were trained with.
        **settings: Your own modules or encoder, if it had any, and any setting to change. The file supplies
            the others.
    """
    if cls is not None and not (isinstance(cls, type) and issubclass(cls, Policy)):
        raise UsageError(f"cls must be a subclass of Policy, got {cls!r:.80}")
    path = files.locate(path)
    saved = files.read(path)
    with blaming(path):
        cls = cls or next((known for known in ALGORITHMS.values() if known.__name__ == saved["class"]), None)
        return rebuild(saved, cls, settings, device, backend)
