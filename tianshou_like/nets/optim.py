"""Optimisers whose state is plain tensors by name, so that both backends share it."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from tianshou_like.core.errors import DivergenceError, check_choice, check_number
from tianshou_like.core.state import State

DEFAULT_EPS = {"adam": 1e-8, "rmsprop": 1e-8, "rmsprop_tf": 1e-10}


class Optimizer:
    """Clips the gradient, refuses a non-finite one, and takes a step.

    Args:
        name: What errors call it, such as "critic".
        parameters: The parameters to move, by name.
        kind: "adam" (betas 0.9 and 0.999); "rmsprop" as in torch (decay 0.99); or "rmsprop_tf" as in
            TensorFlow, with epsilon inside the root and the accumulator starting at one.
        eps: The epsilon; None for that library's default.
        max_grad_norm: The largest norm of the whole gradient; None for no clipping.
    """

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, nn.Parameter],
        *,
        kind: str = "adam",
        eps: float | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self.name = name
        self.kind = check_choice("optimizer", kind, DEFAULT_EPS)
        self.eps = DEFAULT_EPS[kind] if eps is None else check_number("optimizer_eps", eps, 0, above=True)
        self.max_grad_norm = (
            math.inf if max_grad_norm is None else check_number("max_grad_norm", max_grad_norm, 0, above=True)
        )
        self.steps = np.zeros(1, np.int64)
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}
        self.attach(parameters)

    def attach(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Move these parameters from now on. One with a known name and shape keeps its moments."""
        known, self.parameters, self.moments = self.moments, dict(parameters), {}
        for name, parameter in self.parameters.items():
            first = torch.zeros_like(parameter)
            second = torch.full_like(parameter, float(self.kind == "rmsprop_tf"))
            if name in known and known[name][0].shape == parameter.shape:
                first.copy_(known[name][0])
                second.copy_(known[name][1])
            self.moments[name] = first, second

    def minimize(self, loss: Tensor, lr: float) -> float:
        """Take one step down `loss` at the rate `lr`, and return the gradient's norm before clipping.

        Only this optimiser's parameters are differentiated, so no `.grad` needs clearing.
        """
        trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True) if trained else ()
        weights: list[Tensor] = []
        grads, first, second = [], [], []
        for (name, parameter), grad in zip(trained.items(), found):
            if grad is not None:
                weights.append(parameter)
                # The fused step walks raw memory, so the layouts must agree.
                same_layout = grad.stride() == parameter.stride()
                grads.append(grad if same_layout else torch.empty_like(parameter).copy_(grad))
                first.append(self.moments[name][0])
                second.append(self.moments[name][1])
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))).item() if grads else 0.0
        check_step(self.name, loss.item(), norm)
        if grads:
            with torch.no_grad():
                if norm + 1e-6 > self.max_grad_norm:
                    grads = list(torch._foreach_mul(grads, self.max_grad_norm / (norm + 1e-6)))
                self._step(weights, grads, first, second, lr)
            self.steps[0] += 1
        return norm

    def _step(
        self, weights: list[Tensor], grads: list[Tensor], first: list[Tensor], second: list[Tensor], lr: float
    ) -> None:
        if self.kind == "adam":
            steps = torch.full((len(weights),), float(self.steps[0]), device=weights[0].device).unbind()
            adam(
                *(weights, grads, first, second, [], list(steps)),
                fused=weights[0].device.type in ("cpu", "cuda"),
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr,
                weight_decay=0.0,
                eps=self.eps,
                maximize=False,
            )
            return
        for weight, grad, square in zip(weights, grads, second):
            square.mul_(0.99).addcmul_(grad, grad, value=0.01)
            root = square.add(self.eps).sqrt_() if self.kind == "rmsprop_tf" else square.sqrt().add_(self.eps)
            weight.addcdiv_(grad, root, value=-lr)

    def get_state(self) -> State:
        """A copy of the step count and of both moments of each parameter."""
        moments = {name: [to_array(moment) for moment in pair] for name, pair in self.moments.items()}
        return {"steps": int(self.steps[0]), "moments": moments}

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`."""
        self.steps[0] = state["steps"]
        for name, pair in self.moments.items():
            for moment, saved in zip(pair, state["moments"][name]):
                moment.copy_(torch.from_numpy(saved))


def check_step(name: str, loss: float, grad_norm: float) -> None:
    """Raise if the loss or gradient of the optimiser `name` is not finite."""
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        source = "gradient is not finite" if math.isfinite(loss) else f"loss is {loss}"
        raise DivergenceError(
            f"the {name} {source}, so that step was not taken; "
            "lower the learning rate, or scale down the rewards or observations"
        )


def to_array(tensor: Tensor) -> np.ndarray:
    """A C-contiguous NumPy copy of `tensor`."""
    return np.array(tensor.numpy(force=True), order="C")
