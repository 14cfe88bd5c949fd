"""Normalising: by the running moments of observations and returns, and by batch renormalisation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.core.spaces import Array
from tianshou_like.kernels.arrays import merge_moments, normalizing_table, running_sums

MAX_SCALE, MAX_SHIFT = 3.0, 5.0  # of batch renormalisation's correction


class RunningMoments(nn.Module):
    """The mean and variance of all rows seen, per column. A module, so that `state_dict` holds them.

    `mean` and `var` are read-only arrays. To change one, assign a new array.

    Args:
        active: One bool a column: whether `normalize` changes it.
        clip: The largest size of a standard score.
    """

    is_frozen = False
    """Whether a policy's updates leave them as they are."""
    table: Tensor

    def __init__(self, active: Array, clip: float = 10.0) -> None:
        super().__init__()
        self.active, self._clip = active, clip
        self._moments = torch.zeros(
            1 + 2 * len(active), dtype=torch.float64, device="cpu"
        )  # count, mean, var
        self.register_buffer("table", torch.zeros(4, len(active)), persistent=False)
        self._assign(0.0, 0.0, 1.0)

    @property
    def count(self) -> float:
        """How many rows have been seen."""
        return float(self._read()[0])

    @property
    def mean(self) -> Array:
        """The mean of each column."""
        return self._read()[1 : 1 + len(self.active)]

    @mean.setter
    def mean(self, mean: Array) -> None:
        self._assign(self.count, mean, self.var)

    @property
    def var(self) -> Array:
        """The variance of each column."""
        return self._read()[1 + len(self.active) :]

    @var.setter
    def var(self, var: Array) -> None:
        self._assign(self.count, self.mean, var)

    @property
    def std(self) -> Array:
        """What `normalize` divides by."""
        return np.sqrt(self.var + 1e-8)

    def update(self, rows: Array | Tensor) -> None:
        """Take in more rows (Chan, Golub and LeVeque's pairwise update)."""
        if rows.shape[1:] != self.active.shape or not len(rows):
            raise UsageError(f"expected rows of {len(self.active)} numbers, got the shape {rows.shape}")
        if not isinstance(rows, Tensor):
            merge_moments(np.ascontiguousarray(rows), self._moments.numpy())
            return self._renew_table()
        # Only their mean and variance leave the device.
        var, mean = torch.stack(torch.var_mean(rows, 0, correction=0)).numpy(force=True)
        count, shift = self.count + len(rows), mean - self.mean
        share = len(rows) / count
        return self._assign(
            count, self.mean + share * shift, (1 - share) * (self.var + share * shift**2) + share * var
        )

    def normalize(self, rows: Tensor) -> Tensor:
        """`rows` as standard scores, clipped."""
        mean, scale, low, high = self.table.unbind()
        return ((rows - mean) * scale).clamp(low, high)

    def get_extra_state(self) -> Tensor:
        return self._moments.clone()

    def set_extra_state(self, state: Tensor) -> None:
        values = state.numpy(force=True)
        self._assign(float(values[0]), *values[1:].reshape(2, len(self.active)))

    def _read(self) -> Array:
        values = self._moments.numpy().copy()
        values.flags.writeable = False
        return values

    def _assign(self, count: float, mean: Any, var: Any) -> None:
        size = len(self.active)
        try:
            mean, var = (np.broadcast_to(np.asarray(x, np.float64), size) for x in (mean, var))
        except ValueError:
            raise UsageError(f"mean and var need one number for each of {size} columns") from None
        self._moments.numpy()[:] = np.concatenate([[count], mean, var])
        self._renew_table()

    def _renew_table(self) -> None:
        table = normalizing_table(self._moments.numpy(), self.active, self._clip)
        target: Any = self._buffers["table"]
        target.copy_(torch.from_numpy(table), non_blocking=target.is_cuda)


class ReturnMoments(RunningMoments):
    """The moments of each env's discounted sum of the rewards so far in its episode.

    Their spread is the critic's unit. That of its bootstrapped targets would not do: a larger unit inflates
    every value, and so the next targets, and with short rollouts the two can grow without bound.
    """

    def __init__(self) -> None:
        super().__init__(np.ones(1, bool))
        self.sums: Array = np.zeros(0)  # by env; episodes outlast a rollout

    def observe(self, rew: Array, ended: Array, env_id: Array, gamma: float) -> Array:
        """Take in a rollout, in which each env's rows are in the order of time. Return each row's sum."""
        env_id = np.array(env_id, np.int64)
        if env_id.min() < 0 or not rew.shape == ended.shape == env_id.shape:
            raise UsageError("each step needs one reward, one flag and an env_id from 0 on")
        self.sums = np.pad(self.sums, (0, max(env_id.max() + 1 - len(self.sums), 0)))
        seen = running_sums(np.array(rew, np.float64), np.array(ended, bool), env_id, gamma, self.sums)
        self.update(seen[:, None])
        return seen


class BatchRenorm(nn.Module):
    """Batch norm whose outputs are the same in training as in use, unless a batch is unusual (Ioffe 2017).

    In training, a row becomes r (x - mean) / std + d by the batch's statistics, where r = std / running_std
    is held within [1/3, 3] and d = (mean - running_mean) / running_std within [-5, 5]. Neither takes a
    gradient. In eval mode the running statistics serve. A learned scale and bias follow.

    Args:
        size: The numbers in a row.
        momentum: The share of each batch in the running statistics, as in torch. Flax calls 0.01 "0.99".
        eps: Added to each variance.
        warmup: The first batches, for which r is 1 and d is 0, as in plain batch norm. Their count is saved
            with the weights.
    """

    running_mean: Tensor
    running_var: Tensor
    batches: Tensor

    def __init__(
        self, size: int, *, momentum: float = 0.01, eps: float = 1e-3, warmup: int = 100_000
    ) -> None:
        super().__init__()
        self.momentum = check_number("momentum", momentum, 0, 1, above=True)
        self.eps = check_number("eps", eps, 0, above=True)
        self.warmup = check_count("warmup", warmup, 0)
        self.weight = nn.Parameter(torch.ones(check_count("size", size)))
        self.bias = nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        """The normalised rows of `x`, which has the shape (rows, size)."""
        running_std = (self.running_var + self.eps).sqrt()
        if not self.training:
            scale = self.weight / running_std
            return torch.addcmul(self.bias - self.running_mean * scale, x, scale)
        if x.ndim != 2 or len(x) < 2:
            raise UsageError(
                f"batch renormalisation learns from 2 or more flat rows, got the shape {tuple(x.shape)}; "
                "use a larger batch_size"
            )
        with torch.no_grad():
            mean = x.mean(0)
            centred = x - mean
            var = centred.square().mean(0)
            std = (var + self.eps).sqrt()
            is_warm = self.batches >= self.warmup
            r = torch.where(is_warm, std / running_std, 1).clamp(1 / MAX_SCALE, MAX_SCALE)
            d = torch.where(is_warm, (mean - self.running_mean) / running_std, 0).clamp(-MAX_SHIFT, MAX_SHIFT)
            self._track(mean, var)
        return _BatchNorm.apply(x, self.weight * r, self.weight * d + self.bias, centred, std)

    def _track(self, mean: Tensor, var: Tensor) -> None:
        is_finite = var.isfinite()  # one NaN would otherwise spoil every later output
        self.running_mean.lerp_(torch.where(is_finite, mean, self.running_mean), self.momentum)
        self.running_var.lerp_(torch.where(is_finite, var, self.running_var), self.momentum)
        self.batches.add_(1)

    def extra_repr(self) -> str:
        """The options, for `print`."""
        return f"{len(self.weight)}, momentum={self.momentum}, eps={self.eps}, warmup={self.warmup}"


class _BatchNorm(torch.autograd.Function):
    """Batch norm from statistics that are already known. Torch's own would compute them a second time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, centred: Tensor, std: Tensor) -> Tensor:
        scale = weight / std
        ctx.save_for_backward(centred, std, scale)
        return torch.addcmul(bias, centred, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        centred, std, scale = ctx.saved_tensors
        bias_grad = grad.sum(0)
        weight_grad = (grad * centred).sum(0) / std
        through_mean = -scale * bias_grad / len(grad)
        through_std = -scale * weight_grad / (std * len(grad))
        x_grad = through_mean.addcmul(grad, scale).addcmul(centred, through_std)
        return x_grad, weight_grad, bias_grad, None, None
