"""Return estimators, as pure functions of arrays."""

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.kernels.arrays import discounted_sums


def gae(
    rew: Array, value: Array, value_next: Array, terminated: Array, last: Array, *, gamma: float, lam: float
) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016, equation 16). Add `value` for the returns.

    Args:
        rew: The rewards of steps ordered by env and then time, as `transitions()` gives them.
        value: V(obs).
        value_next: V(obs_next), of the true next observation also where an episode was truncated.
        terminated: Where the env reached a terminal state. Only this stops bootstrapping.
        last: Where the following row is not this one's successor. This stops the trace.
        gamma: The discount.
        lam: From 0 (one-step errors) to 1 (Monte Carlo returns).
    """
    given = {"rew": rew, "value": value, "value_next": value_next, "terminated": terminated, "last": last}
    shapes = {name: np.shape(array) for name, array in given.items()}
    if np.ndim(rew) != 1 or not set(shapes.values()) <= {shapes["rew"], ()}:
        raise UsageError(f"gae needs one number a step in each array, got the shapes {shapes}")
    errors = np.asarray(rew, np.float64) + gamma * np.where(terminated, 0.0, value_next) - value
    decay = np.where(np.logical_or(last, terminated), 0.0, np.full(len(errors), gamma * lam))
    return discounted_sums(errors, decay)
