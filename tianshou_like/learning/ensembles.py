"""The members of an ensemble of critics, from a policy's settings."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from tianshou_like.core.errors import UsageError


def critic_ensemble(n_critics: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The first argument of `add_critics`: "critic1", "critic2" and so on, each with the user's code or None.

    Args:
        n_critics: How many there are.
        settings: The constructor's keywords. Critics after the second are built as its `critic2` is.
    """
    first, second = settings.get("critic1"), settings.get("critic2")
    if n_critics == 1 and second is not None:
        raise UsageError("critic2 was given with n_critics=1; leave one of the two out")
    if n_critics > 2 and isinstance(second, nn.Module):
        raise UsageError(
            f"with n_critics={n_critics}, critic2 builds every critic after the first, "
            "so it must be a factory of modules, such as a class, and not one module"
        )
    return {"critic1": first} | {f"critic{number}": second for number in range(2, n_critics + 1)}
