"""Return estimators, as pure functions of arrays."""

import numpy as np

from tianshou_like.core.tree import Array
from tianshou_like.kernels.on_policy import discounted_sums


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
    errors = np.asarray(rew, np.float64) + gamma * np.where(terminated, 0.0, value_next) - value
    return discounted_sums(errors, np.where(np.logical_or(last, terminated), 0.0, gamma * lam))
