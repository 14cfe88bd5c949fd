"""Refusals that algorithms share: of a setting that would do nothing, and of an action that was illegal."""

from collections.abc import Iterable

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.data import Batch
from tianshou_like.learning.actions import Choices
from tianshou_like.learning.base import Policy
from tianshou_like.learning.settings import declared


def refuse_unused(policy: Policy, names: Iterable[str], reason: str) -> None:
    """Raise if one of the settings `names` differs from its default. `reason` says why it does nothing."""
    current = policy.settings
    for name in names:
        if current[name] != declared(type(policy))[name].default:
            raise UsageError(f"{name} would do nothing, as {reason}; leave it out")


def taken_mask(choices: Choices, batch: Batch, indices: Array) -> Array | None:
    """The checked `mask` of `batch`, if it has one. It must allow the actions taken, given as `indices`."""
    mask = choices.check_mask(vars(batch).get("mask"), len(indices))
    if mask is not None:
        allowed = np.take_along_axis(mask, indices + choices.bounds[:-1], 1).all(1)
        if not allowed.all():
            raise UsageError(f"act holds {batch.act[allowed.argmin()]} in a row whose mask forbids it")
    return mask
