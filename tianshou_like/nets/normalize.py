"""Running means and variances of observations and returns."""

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.kernels.arrays import standardize

CLIP = 10.0


class RunningMoments(nn.Module):
    """The mean and variance of all rows seen, per column. A module, so that `state_dict` holds them.

    Args:
        active: One bool a column: whether `normalize` changes it.
    """

    is_frozen = False
    """Whether `update` leaves them as they are."""

    def __init__(self, active: Array) -> None:
        super().__init__()
        self.active = active
        self._assign(0.0, np.zeros(len(active)), np.ones(len(active)))

    def update(self, rows: Array) -> None:
        """Take in more rows (Chan, Golub and LeVeque's pairwise update)."""
        if self.is_frozen:
            return
        total = self.count + len(rows)
        share, shift = len(rows) / total, rows.mean(0, dtype=np.float64) - self.mean
        var = (1 - share) * self.var + share * rows.var(0, dtype=np.float64) + share * (1 - share) * shift**2
        self._assign(total, self.mean + share * shift, var)

    def normalize(self, rows: Array) -> Array:
        """float32 `rows` as standard scores, clipped to +-10."""
        if rows.ndim != 2 or rows.shape[1] != len(self.active):
            raise UsageError(f"expected rows of {len(self.active)} features, got the shape {rows.shape}")
        scores = np.empty(rows.shape, np.float32)
        standardize(rows, self.table, scores)
        return scores

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(np.concatenate([[self.count], self.mean, self.var]))

    def set_extra_state(self, state: Tensor) -> None:
        values = state.numpy(force=True).copy()
        self._assign(float(values[0]), *values[1:].reshape(2, len(self.active)))

    def _assign(self, count: float, mean: Array, var: Array) -> None:
        self.count, self.mean, self.var, self.std = count, mean, var, np.sqrt(var + 1e-8)
        table = np.stack([mean, 1 / self.std, np.full(len(mean), CLIP)])
        self.table = np.where(self.active, table, [[0.0], [1.0], [np.inf]]).astype(np.float32)


class ReturnMoments(RunningMoments):
    """The moments of each env's discounted sum of the rewards so far in its episode.

    Their spread is the critic's unit. That of its bootstrapped targets would not do: a larger unit inflates
    every value, and so the next targets, and with short rollouts the two can grow without bound.
    """

    def __init__(self) -> None:
        super().__init__(np.ones(1, bool))
        self.sums: Array = np.zeros(0)  # by env; episodes outlast a rollout

    def observe(self, rew: Array, ended: Array, env_id: Array, gamma: float) -> None:
        """Take in a rollout, in which each env's rows are in the order of time."""
        sums = self.sums.tolist() + [0.0] * (int(env_id.max()) + 1 - len(self.sums))
        seen = []
        for reward, end, env in zip(rew.tolist(), ended.tolist(), env_id.tolist()):
            seen.append(gamma * sums[env] + reward)
            sums[env] = 0.0 if end else seen[-1]
        self.sums = np.array(sums)
        self.update(np.array(seen)[:, None])
