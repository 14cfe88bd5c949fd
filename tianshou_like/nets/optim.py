"""Optimisers whose state is plain tensors by name, so that both backends share it."""

import array
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from tianshou_like.core.errors import DivergenceError, UsageError, check_choice, check_number
from tianshou_like.core.hdf5 import State
from tianshou_like.core.recording import RECORDING, Unsupported

DEFAULT_EPS = {"adam": 1e-8, "adamw": 1e-8, "rmsprop": 1e-8, "rmsprop_tf": 1e-10}
DEFAULT_BETAS = (0.9, 0.999)
OPTIONS = ("eps", "max_grad_norm", "betas", "weight_decay")


class Optimizer:
    """Clips the gradient, refuses a non-finite one, and takes a step. All but `kind` may be assigned later.

    Args:
        name: What errors call it, such as "critic".
        parameters: The parameters to move, by name.
        kind: "adam"; "adamw"; "rmsprop" as in torch (decay 0.99); or "rmsprop_tf" as in TensorFlow, with
            epsilon inside the root and the accumulator starting at one.
        eps: The epsilon; None for that library's default.
        max_grad_norm: The largest norm of the whole gradient; None for no clipping.
        betas: The decay of Adam's two moments; None for (0.9, 0.999).
        weight_decay: For "adamw" decoupled, and otherwise an L2 term that joins the clipped gradient. None
            for torch's default: 0.01 for "adamw", and otherwise 0.
    """

    kind: str
    eps: float
    max_grad_norm: float
    betas: tuple[float, float]
    weight_decay: float

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, nn.Parameter],
        *,
        kind: str = "adam",
        eps: float | None = None,
        max_grad_norm: float | None = None,
        betas: Sequence[float] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        self.name = name
        vars(self)["kind"] = check_choice("optimizer", kind, DEFAULT_EPS)
        self._assigned: dict[str, Any] = {}  # the options that were assigned here, and so are in no setting
        self._steps = array.array("q", [0])  # not NumPy's, whose contents a recording would watch
        self._refresh: Callable[[], object] | None = None
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}
        Optimizer.configure(
            self, eps=eps, max_grad_norm=max_grad_norm, betas=betas, weight_decay=weight_decay
        )
        self.attach(parameters)

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        if RECORDING.get():
            raise Unsupported("an optimiser's count of steps is read; do that outside the compiled method")
        return self._steps[0]

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps[0] = steps

    def configure(self, **options: Any) -> None:
        """Change any of the constructor's `eps`, `max_grad_norm`, `betas` and `weight_decay`."""
        vars(self).update({name: self._checked(name, value) for name, value in options.items()})
        self._assigned = {name: value for name, value in self._assigned.items() if name not in options}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("kind", "lr") and type(self) is Optimizer:
            raise UsageError(f"an optimiser's {name} cannot be assigned; it is a setting of the policy")
        if name in OPTIONS and "_assigned" in vars(self):
            value = self._assigned[name] = self._checked(name, value)
        super().__setattr__(name, value)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "eps":
            return check_number(
                "optimizer_eps", DEFAULT_EPS[self.kind] if value is None else value, 0, above=True
            )
        if name == "max_grad_norm":
            return math.inf if value in (None, math.inf) else check_number(name, value, 0, above=True)
        if name == "weight_decay":
            return check_number(name, 0.01 * (self.kind == "adamw") if value is None else value, 0)
        if name != "betas":
            raise UsageError(f"an optimiser's options are {', '.join(OPTIONS)}; got {name!r}")
        betas = DEFAULT_BETAS if value is None else value
        if np.shape(betas) != (2,) or any(check_number("each of betas", beta, 0, 1) == 1 for beta in betas):
            raise UsageError(f"betas must be two numbers from 0 to below 1, got {value!r}")
        if tuple(betas) != DEFAULT_BETAS and not self.kind.startswith("adam"):
            raise UsageError(f"betas belong to the optimizers 'adam' and 'adamw', not to {self.kind!r}")
        return float(betas[0]), float(betas[1])

    def attach(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Move these parameters from now on. One with a known name and shape keeps its moments."""
        known, self.moments = self.moments, {}
        self.parameters = dict(parameters)
        for name, parameter in self.parameters.items():
            first = torch.zeros_like(parameter)
            second = torch.full_like(parameter, float(self.kind == "rmsprop_tf"))
            if name in known and known[name][0].shape == parameter.shape:
                first.copy_(known[name][0])
                second.copy_(known[name][1])
            self.moments[name] = first, second

    def follow(self, refresh: Callable[[], object]) -> None:
        """Call `refresh` before each step, so that the parameters' owner can attach those it now has."""
        self._refresh = refresh

    def minimize(self, loss: Tensor, lr: float, *, unless: Tensor | bool = False) -> float:
        """Take one step down `loss` at the rate `lr`, and return the gradient's norm before clipping.

        Only this optimiser's parameters are differentiated, so no `.grad` needs clearing.

        Args:
            loss: One number.
            lr: The learning rate.
            unless: Take no step, and return 0, if this is true. A compiled method cannot branch on a tensor.
        """
        recording = RECORDING.get()
        if not recording:
            if unless:
                return 0.0
            if self._refresh:
                self._refresh()
        trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True) if trained else ()
        grads = {name: grad for name, grad in zip(trained, found) if grad is not None}
        if recording:
            return recording.step(self, grads, loss, lr, unless)
        norms = torch._foreach_norm(list(grads.values())) if grads else [torch.zeros(())]
        norm = torch.linalg.vector_norm(torch.stack(norms)).item()
        if not (math.isfinite(loss.item()) and math.isfinite(norm)):
            raise divergence(self.name, loss.item())
        if grads:
            with torch.no_grad():
                self._step(grads, min(1.0, self.max_grad_norm / (norm + 1e-6)), float(lr))
            self.steps += 1
        return norm

    def _step(self, by_name: dict[str, Tensor], clip: float, lr: float) -> None:
        weights: list[Tensor] = [self.parameters[name] for name in by_name]
        first, second = ([self.moments[name][which] for name in by_name] for which in (0, 1))
        # The fused step walks raw memory, so the layouts must agree.
        grads = [
            grad if grad.stride() == weight.stride() else torch.empty_like(weight).copy_(grad)
            for weight, grad in zip(weights, by_name.values())
        ]
        if clip < 1:
            grads = list(torch._foreach_mul(grads, clip))
        if self.weight_decay and self.kind == "adamw":
            torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
        elif self.weight_decay:
            grads = list(torch._foreach_add(grads, weights, alpha=self.weight_decay))
        if self.kind.startswith("adam"):
            device = weights[0].device
            steps = torch.full((len(weights),), float(self.steps), dtype=torch.float32, device=device)
            adam(
                *(weights, grads, first, second, [], list(steps.unbind())),
                fused=device.type in ("cpu", "cuda"),
                amsgrad=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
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
        """A copy of the step count, of both moments of each parameter, and of any option assigned here."""
        moments = {name: [to_array(moment) for moment in pair] for name, pair in self.moments.items()}
        assigned = {name: None if value == math.inf else value for name, value in self._assigned.items()}
        return {"steps": self.steps, "moments": moments} | ({"assigned": assigned} if assigned else {})

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`."""
        self.steps = state["steps"]
        for name, pair in self.moments.items():
            for moment, saved in zip(pair, state["moments"][name]):
                moment.copy_(torch.from_numpy(saved))
        for name in state.get("assigned", {}).keys() & OPTIONS:
            setattr(self, name, state["assigned"][name])


def divergence(name: str, loss: float) -> DivergenceError:
    """The error for a step of the optimiser `name` whose loss or gradient is not finite."""
    source = "gradient is not finite" if math.isfinite(loss) else f"loss is {loss}"
    return DivergenceError(
        f"the {name} {source}, so that step was not taken; "
        "lower the learning rate, or scale down the rewards or observations"
    )


def to_array(tensor: Tensor) -> np.ndarray:
    """A C-contiguous NumPy copy of `tensor`."""
    return np.array(tensor.numpy(force=True), order="C")
