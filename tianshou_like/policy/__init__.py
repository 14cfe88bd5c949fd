"""One file for each built-in algorithm; the algorithms by name, and building one from a file."""

import pkgutil
from typing import TYPE_CHECKING, Any

import torch

from tianshou_like.core.catalog import ALGORITHM_PATHS, CLASS_NAMES
from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.learning import Policy, files

ALGORITHMS: dict[str, type[Policy]] = {
    name: pkgutil.resolve_name(path) for name, path in ALGORITHM_PATHS.items()
}
files.register(*ALGORITHMS.values())

if TYPE_CHECKING:  # for editors, which cannot follow the catalog
    from tianshou_like.policy.a2c import A2CPolicy as A2CPolicy
    from tianshou_like.policy.bc import BCPolicy as BCPolicy
    from tianshou_like.policy.cql import CQLPolicy as CQLPolicy
    from tianshou_like.policy.crossq import CrossQPolicy as CrossQPolicy
    from tianshou_like.policy.ddpg import DDPGPolicy as DDPGPolicy
    from tianshou_like.policy.discrete_sac import DiscreteSACPolicy as DiscreteSACPolicy
    from tianshou_like.policy.dqn import DQNPolicy as DQNPolicy
    from tianshou_like.policy.flash_sac import FlashSACPolicy as FlashSACPolicy
    from tianshou_like.policy.iql import IQLPolicy as IQLPolicy
    from tianshou_like.policy.ppo import PPOPolicy as PPOPolicy
    from tianshou_like.policy.qrdqn import QRDQNPolicy as QRDQNPolicy
    from tianshou_like.policy.rainbow import RainbowPolicy as RainbowPolicy
    from tianshou_like.policy.sac import SACPolicy as SACPolicy
    from tianshou_like.policy.td3 import TD3Policy as TD3Policy
    from tianshou_like.policy.td3_bc import TD3BCPolicy as TD3BCPolicy
    from tianshou_like.policy.td7 import TD7Policy as TD7Policy
    from tianshou_like.policy.tqc import TQCPolicy as TQCPolicy
    from tianshou_like.policy.trpo import TRPOPolicy as TRPOPolicy
else:
    globals().update(zip(CLASS_NAMES, ALGORITHMS.values()))
    __all__ = sorted([*CLASS_NAMES, "load_policy"])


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
        return files.rebuild(saved, cls, settings, device, backend)
