"""What the trainer looks out for while it runs."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.schedule import Schedule
from tianshou_like.policy import Policy
from tianshou_like.training.logs import eval_columns, progress_columns
from tianshou_like.training.state import TrainerState
from tianshou_like.training.units import ENV_STEPS, Unit

_COLUMN_NAME = re.compile(r"\w([\w ./:-]*\w)?")  # never a formula in a spreadsheet
_OWN_COLUMNS = {
    unit: {*progress_columns(ENV_STEPS), *progress_columns(unit), *eval_columns(unit), "lr"} for unit in Unit
}


def check_weights(policy: Policy, state: TrainerState) -> None:
    """Refuse weights that are not finite. An optimiser sees its own overflow only at the step after."""
    bad = [name for name, parameter in policy.named_parameters() if not parameter.isfinite().all()]
    # A buffer may be infinite on purpose, as an attention mask is.
    bad += [name for name, buffer in policy.named_buffers() if buffer.isnan().any()]
    if bad:
        raise DivergenceError(f"the policy's {bad[0]} is not finite at {state.position}")


def has_learned(policy: Policy) -> bool:
    """Whether `policy` has been trained before, as a loaded one has."""
    return policy.env_steps > 0 and any(np.any(optimizer.steps) for optimizer in policy.optimizers.values())


def describe_backend(policy: Policy) -> str:
    """The backend in use, and for torch the reason, on one line."""
    reason = policy.backend_reason
    return policy.backend if reason is None else f"{policy.backend} ({' '.join(reason.split())})"


def warn_of_spent_rates(policy: Policy, n_step: int, unit: Unit) -> None:
    """Say if a learning rate will be 0 for some of the next `n_step` ticks of the clock."""
    for name in ("lr", "critic_lr"):
        rate = getattr(policy, name, None)
        if isinstance(rate, Schedule) and rate.end == 0:
            wasted = min(n_step, policy.env_steps + n_step - rate.horizon)
            if wasted > 0:
                warnings.warn(
                    f"{name} is 0 from {unit.noun} {rate.horizon:,} on, so {wasted:,} of the next {n_step:,} "
                    f"{unit.short}s would be spent at a learning rate of 0; give a new {name} to train or "
                    "resume",
                    stacklevel=4,
                )


def warn_of_held_updates(policy: Policy, state: TrainerState) -> None:
    """Say if a run ends untrained, as the policy has held all its updates back."""
    if state.held_steps and not state.updates:
        warnings.warn(
            f"no update was made, as {type(policy).__name__} still holds back those of {state.held_steps:,} "
            "env steps; if it waits for an episode to end, give max_episode_steps",
            stacklevel=4,
        )


def check_recorded(name: Any, value: Any, taken: Collection[str], unit: Unit) -> float:
    """`value` as a float, if `Trainer.record` can log it under `name`, which is none of `taken`."""
    if not (isinstance(name, str) and _COLUMN_NAME.fullmatch(name)):
        raise UsageError(f"record takes a name of letters, digits, spaces and _./:-, got {name!r:.60}")
    if name.lower() in _OWN_COLUMNS[unit] or name in taken:
        raise UsageError(f"the logs already have a column {name!r}; record it under another name")
    number = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    if number.size != 1 or number.dtype.kind not in "biuf":
        raise UsageError(f"record takes one number for {name!r}, got {value!r:.60}")
    return float(number.item())
