"""Optimisers whose state is plain tensors by name, so that both backends share it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError, check_choice, check_number
from tianshou_like.core.hdf5 import State
from tianshou_like.nets.step import RECORDING, TAKEN, KnownSteps, Step, checking_divergence, take_step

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
        self._steps = torch.zeros((), dtype=torch.int64)
        self._known = KnownSteps()
        self._refresh: Callable[[], object] | None = None
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}
        self.configure(eps=eps, max_grad_norm=max_grad_norm, betas=betas, weight_decay=weight_decay)
        self.attach(parameters)

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        known = None if RECORDING.get() else self._known.count
        return int(self._steps.item()) if known is None else known

    @steps.setter
    def steps(self, steps: int) -> None:
        self._known.count = None
        self._steps.fill_(steps)

    def configure(self, **options: Any) -> None:
        """Change any of the constructor's `eps`, `max_grad_norm`, `betas` and `weight_decay`."""
        vars(self).update({name: self._checked(name, value) for name, value in options.items()})
        self._assigned = {name: value for name, value in self._assigned.items() if name not in options}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("kind", "lr"):
            raise UsageError(f"an optimiser's {name} cannot be assigned; it is a setting of the policy")
        if name in OPTIONS and "_assigned" in vars(self):
            value = self._assigned[name] = self._checked(name, value)
        super().__setattr__(name, value)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "eps":
            return (
                DEFAULT_EPS[self.kind]
                if value is None
                else check_number("optimizer_eps", value, 0, above=True)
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
        self.parameters, self._known.count = dict(parameters), None
        for name, parameter in self.parameters.items():
            first = torch.zeros_like(parameter)
            second = torch.full_like(parameter, float(self.kind == "rmsprop_tf"))
            if name in known and known[name][0].shape == parameter.shape:
                first.copy_(known[name][0])
                second.copy_(known[name][1])
            self.moments[name] = first, second
            self._steps = self._steps.to(parameter.device)

    def restart(self) -> None:
        """Forget the moments and the number of steps."""
        self.steps = 0
        for first, second in self.moments.values():
            first.zero_()
            second.fill_(float(self.kind == "rmsprop_tf"))

    def follow(self, refresh: Callable[[], object]) -> None:
        """Call `refresh` before each step, so that the parameters' owner can attach those it now has."""
        self._refresh = refresh

    def minimize(self, loss: Tensor, lr: float, *, unless: Tensor | bool = False) -> Any:
        """Take one step down `loss` at the rate `lr`, and return the gradient's norm before clipping.

        Only this optimiser's parameters are differentiated, so no `.grad` needs clearing. The norm is a
        float, and inside a compiled method a 0-d tensor.

        Args:
            loss: One number.
            lr: The learning rate.
            unless: Take no step, and return 0, if this is true. A compiled method cannot branch on a tensor.
        """
        recording = RECORDING.get()
        if self._refresh and not recording:
            self._refresh()
        trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True) if trained else ()
        grads = {name: grad for name, grad in zip(trained, found) if grad is not None}
        first, second = ([self.moments[name][which] for name in grads] for which in (0, 1))
        tensors = [trained[name] for name in grads], list(grads.values()), first, second
        options = (self.eps, self.max_grad_norm, *self.betas, self.weight_decay)
        step = Step(self.name, self.kind, options, *tensors, self._steps, loss, lr, unless, self._known)
        if recording:
            return recording.step(step, list(grads))
        if TAKEN.get() is not None:
            return take_step(step)
        with checking_divergence():
            return take_step(step).item()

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


def to_array(tensor: Tensor) -> np.ndarray:
    """A C-contiguous NumPy copy of `tensor`."""
    return np.array(tensor.numpy(force=True), order="C")
