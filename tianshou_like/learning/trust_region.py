"""The parts of a step within a trust region: some weights as one vector, and conjugate gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.core.spaces import Array
from tianshou_like.learning.on_policy import OnPolicy

_SOLVED = 1e-12  # the squared residual, as a share of the first one, beyond which float32 only adds noise


class ActorWeights:
    """The weights that decide an on-policy algorithm's actions, as one vector. Frozen ones are left out.

    Those are the weights of its actor, of any encoder ahead of that, and the log standard deviation.

    Args:
        policy: The policy, which has no recurrent core.
    """

    def __init__(self, policy: OnPolicy) -> None:
        encoders = () if policy.body is None else (policy.body.cnn, policy.body.encoder)
        self._modules = [module for module in (*encoders, policy.actor) if module is not None]
        found = [parameter for module in self._modules for parameter in module.parameters()]
        if policy.actions.box:
            found.append(policy.log_std)
        self.parameters: list[nn.Parameter] = list({id(p): p for p in found if p.requires_grad}.values())

    def get(self) -> Tensor:
        """A copy of the vector."""
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def set(self, vector: Tensor) -> None:
        """Give the weights these values."""
        parts = vector.split([parameter.numel() for parameter in self.parameters])
        with torch.no_grad():
            for parameter, part in zip(self.parameters, parts):
                parameter.copy_(part.reshape(parameter.shape))

    def gradient(self, value: Tensor, *, create_graph: bool = False) -> Tensor:
        """The gradient of one number by the vector. With `create_graph` it can be differentiated again."""
        parts = torch.autograd.grad(value, self.parameters, create_graph=create_graph, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    @contextmanager
    def held(self) -> Iterator[None]:
        """What the block computes has no gradient by these weights, and moves no statistics of theirs."""
        for module in self._modules:
            module.eval()
        for parameter in self.parameters:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in self.parameters:
                parameter.requires_grad_(True)


def conjugate_gradient(times: Callable[[Array], Array], b: Array, steps: int) -> tuple[Array, float]:
    """An x for which A x is near `b`, and x'A x.

    Args:
        times: Multiplies a vector by A, which is symmetric and has no negative eigenvalue.
        b: The right-hand side.
        steps: The most calls of `times`.
    """
    x = np.zeros_like(b)
    residual = direction = b
    error = first_error = _dot(b, b)
    earlier: list[tuple[Array, float]] = []  # each residual, and its squared length
    for _ in range(steps):
        if error <= _SOLVED * first_error:
            break
        product = times(direction)
        curvature = _dot(direction, product)
        if curvature <= 0:  # A is flat in this direction, so no step along it would help
            break
        x = x + error / curvature * direction
        earlier.append((residual, error))
        residual = residual - error / curvature * product
        # Residuals are orthogonal but for rounding. Left in, that grows at each step and slows the solver.
        for other, squared_length in earlier:
            residual -= _dot(residual, other) / squared_length * other
        last_error, error = error, _dot(residual, residual)
        direction = residual + error / last_error * direction
    return x, _dot(x, b - residual)


def _dot(a: Array, b: Array) -> float:
    """Without BLAS, whose sums depend on its kernel and threads."""
    return float(np.multiply(a, b, dtype=np.float64).sum())
