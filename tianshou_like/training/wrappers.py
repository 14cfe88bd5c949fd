"""Refusing Gymnasium's normalising wrappers, whose statistics no policy file or checkpoint would hold."""

from contextlib import suppress

from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs import EnvPool
from tianshou_like.envs.changes import Request
from tianshou_like.envs.faults import layers
from tianshou_like.envs.vector import VectorAdapter

# The single and the vector form of each wrapper, and their subclasses, have these attributes.
_STATISTICS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
_IS_UPDATING = "update_running_mean"


def check_stateless(envs: EnvPool, *, can_normalize_returns: bool) -> None:
    """Refuse `envs` if a wrapper in them keeps running statistics. Frozen ones are a fixed transform."""
    found = _updating_wrappers(envs)
    if "NormalizeObservation" in found:
        raise UsageError(
            "the env is wrapped in NormalizeObservation, whose statistics are not saved with the policy, so "
            "evaluation and any later use would see other numbers; remove it and set normalize_obs=True"
        )
    if found:
        advice = "set normalize_returns=True"
        if not can_normalize_returns:
            advice = "if need be scale by a constant, as this algorithm has no normalize_returns"
        raise UsageError(
            "the env is wrapped in NormalizeReward, whose scale keeps changing, so returns could not be "
            f"compared; remove it and {advice}"
        )


def _updating_wrappers(envs: EnvPool) -> list[str]:
    found = []
    with suppress(UsageError, EnvError):  # envpool, PettingZoo and native vector envs hold no such wrapper
        if any(_has_attribute(envs, _IS_UPDATING)):
            found = [name for key, name in _STATISTICS.items() if any(_has_attribute(envs, key))]
            if len(found) == 1 and not any(
                envs.get_attr(_IS_UPDATING)
            ):  # of two, only the outer would answer
                found = []
    for layer in layers(envs._env) if isinstance(envs, VectorAdapter) else ():
        if getattr(layer, _IS_UPDATING, False):
            found += [name for key, name in _STATISTICS.items() if hasattr(layer, key)]
    return found


def _has_attribute(envs: EnvPool, name: str) -> tuple[bool, ...]:
    """For each env. `call` would be repeated on resuming, and `get_attr` needs it in every env."""
    request = Request("call", "has_wrapper_attr", (name,), {})
    return envs._request([request] * len(envs.histories), remember=False)
