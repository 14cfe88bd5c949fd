"""An optimiser's step as a function of tensors alone. It reads no value, so it never waits for a device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from tianshou_like.core.errors import DivergenceError

RECORDING: ContextVar[Any] = ContextVar("recording", default=None)
"""The compiler's `Recorder` while a method is being recorded. It writes steps down instead of taking them."""
TAKEN: ContextVar[list[tuple[str, Tensor, Tensor]] | None] = ContextVar("steps taken", default=None)
"""Within `checking_divergence`: each step's name and loss, and whether it or an earlier one diverged."""


class KnownSteps:
    """An optimiser's count of steps, if a graph has just brought it to the host. That saves a wait."""

    count: int | None = None

    def __repr__(self) -> str:
        return "KnownSteps()"


class Step(NamedTuple):
    """All that one call of `Optimizer.minimize` reads and writes. The lists have a tensor a parameter."""

    name: str
    kind: str
    options: tuple[float, ...]  # epsilon, the largest norm, two betas, and the weight decay
    weights: list[Any]
    grads: Sequence[Tensor]
    first_moments: list[Tensor]
    second_moments: list[Tensor]
    counter: Tensor
    loss: Tensor
    lr: Any
    unless: Any
    known: KnownSteps


@torch.no_grad()
def take_step(step: Step) -> Tensor:
    """Take `step` within `checking_divergence`, and return the gradient's norm."""
    taken, loss = TAKEN.get(), step.loss.reshape(())
    assert taken is not None
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([*step.grads] or [loss.new_zeros(1)])))
    step.known.count = None
    if isinstance(step.unless, Tensor):
        unless = step.unless.to(norm.device, torch.bool).reshape(())
    else:  # filled in on the device, as a copy from the host would wait
        unless = norm.new_full((), bool(step.unless), dtype=torch.bool)
    diverged = ~((norm + loss).isfinite() | unless)
    if taken:
        diverged |= taken[-1][2]
    taken.append((step.name, loss, diverged))
    if diverged.is_cpu:  # here it costs no wait to skip the rest of the method, as a replay does
        torch._assert_async(~diverged)
    if step.grads:
        if (max_norm := step.options[1]) < math.inf:
            clip = (max_norm / (norm + 1e-6)).clamp(max=1)
            step = step._replace(grads=torch._foreach_mul([*step.grads], clip))
        skipped = diverged | unless
        move = _adam if step.kind.startswith("adam") else _rmsprop
        move(step, step.lr.as_subclass(Tensor) if isinstance(step.lr, Tensor) else step.lr, skipped)
        step.counter.add_(~skipped)
    return norm.masked_fill(unless, 0)


def _adam(step: Step, lr: Any, skipped: Tensor) -> None:
    eps, _, beta1, beta2, decay = step.options
    is_fused = skipped.is_cpu or skipped.is_cuda  # only those kernels take `found_inf`
    if not is_fused and skipped:
        return
    # The fused step walks raw memory, so the layouts must agree.
    grads = [
        grad if grad.stride() == weight.stride() else torch.empty_like(weight).copy_(grad)
        for weight, grad in zip(step.weights, step.grads)
    ]
    counts = list(step.counter.float().repeat(len(grads)).unbind())
    (adamw if step.kind == "adamw" else adam)(
        *(step.weights, grads, step.first_moments, step.second_moments, [], counts),
        fused=is_fused,
        found_inf=skipped.float() if is_fused else None,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=lr.float() if isinstance(lr, Tensor) and not lr.is_cpu else lr,  # as CUDA's kernel reads it
        weight_decay=decay,
        eps=eps,
        maximize=False,
    )


def _rmsprop(step: Step, lr: Any, skipped: Tensor) -> None:
    eps, *_, decay = step.options
    kept = step.weights[0].new_full((), 0.99).masked_fill(skipped, 1)
    for weight, given, square in zip(step.weights, step.grads, step.second_moments):
        grad = given.add(weight, alpha=decay).masked_fill_(skipped, 0)
        square.mul_(kept).addcmul_(grad, grad, value=0.01)
        root = square.add(eps).sqrt_() if step.kind == "rmsprop_tf" else square.sqrt().add_(eps)
        weight.addcdiv_(grad.mul_(lr), root, value=-1)


@contextmanager
def checking_divergence() -> Iterator[None]:
    """Raise after the block if one of its steps diverged. That step and all later ones move nothing."""
    taken: list[tuple[str, Tensor, Tensor]] = []
    token = TAKEN.set(taken)
    try:
        yield
    finally:
        TAKEN.reset(token)
        if taken and taken[-1][2]:
            raise next(divergence(name, loss.item()) for name, loss, diverged in taken if diverged) from None


def divergence(name: str, loss: float) -> DivergenceError:
    """The error for a step of the optimiser `name` whose loss or gradient is not finite."""
    source = "gradient is not finite" if math.isfinite(loss) else f"loss is {loss}"
    return DivergenceError(
        f"the {name} {source}, so that step was not taken; "
        "lower the learning rate, or scale down the rewards or observations"
    )
