"""The built-in algorithms by name, and building one from a file."""

import torch

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike
from tianshou_like.core.spaces import space_from_json
from tianshou_like.core.state import State
from tianshou_like.policy import files
from tianshou_like.policy.a2c import A2CPolicy
from tianshou_like.policy.base import Policy
from tianshou_like.policy.ddpg import DDPGPolicy
from tianshou_like.policy.dqn import DQNPolicy
from tianshou_like.policy.ppo import PPOPolicy
from tianshou_like.policy.sac import SACPolicy
from tianshou_like.policy.td3 import TD3Policy

ALGORITHMS: dict[str, type[Policy]] = {
    "a2c": A2CPolicy,
    "ddpg": DDPGPolicy,
    "dqn": DQNPolicy,
    "ppo": PPOPolicy,
    "sac": SACPolicy,
    "td3": TD3Policy,
}


def load_policy(path: PathLike, *, device: str | torch.device = "cpu", backend: str = "auto") -> Policy:
    """Build the policy saved at `path`. For custom modules or classes, build it and call its `load`.

    Args:
        path: A policy file, or a run directory for its last policy.
        device: Where the networks go, whatever they were trained on.
        backend: "auto", "fused" or "torch", whatever they were trained with.
    """
    saved = files.read(path)
    policy = rebuild(
        saved, "build the policy yourself and call its load(path)", device=device, backend=backend
    )
    files.restore(policy, saved)
    return policy


def rebuild(saved: State, advice: str, **overrides: object) -> Policy:
    """A fresh policy with the class, spaces and settings in `saved`. No code is imported by name."""
    cls = next((cls for cls in ALGORITHMS.values() if cls.__name__ == saved["class"]), None)
    custom = {*saved["custom"], *(name for name, value in saved["settings"].items() if value == files.CUSTOM)}
    if cls is None or custom:
        what = f"has a custom {' and '.join(sorted(custom))}" if cls else f"is a {saved['class']}"
        raise UsageError(f"the saved policy {what}, and files hold no code; {advice}")
    spaces = [space_from_json(saved[name]) for name in ("observation_space", "action_space")]
    return cls(*spaces, **(saved["settings"] | overrides))
