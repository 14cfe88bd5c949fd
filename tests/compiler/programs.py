"""Runs a function of tensors as a policy's compiled method, on both backends."""

import copy
import inspect

import numpy as np
import torch
from gymnasium import spaces

import tianshou_like as tl
from tianshou_like.compiler.arguments import convert

VALIDATES_BY_A_BRANCH = "_is_all_true" not in inspect.getsource(torch.distributions.Distribution)
"""As torch 2.6 does, where only a distribution with `validate_args=False` can be replayed."""


class Program(tl.Policy):
    """Its compiled method is any function. With a module, that is the function's first argument."""

    def __init__(self, function, module=None, **settings):
        super().__init__(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), seed=0, **settings)
        self.function = function
        self.module = copy.deepcopy(module)

    def train(self, mode=True):
        """The module stays in the mode that it came in."""
        return self

    @tl.compiled
    def run(self, *arguments):
        return self.function(*arguments) if self.module is None else self.function(self.module, *arguments)


def with_gradients(function):
    """`function`, returning also the gradients of a weighted sum of its results, by all that has any."""

    def differentiated(*arguments):
        modules = [x for x in arguments if isinstance(x, torch.nn.Module)]
        arguments = [x.clone().requires_grad_() if _is_float_array(x) else x for x in arguments]
        results = function(*arguments)
        results = list(results) if isinstance(results, tuple | list) else [results]
        terms = [(y * _weights(y)).sum() for y in results if y.requires_grad]
        sources = [x for x in arguments if _is_float_array(x)]
        sources += [weight for module in modules for weight in module.parameters()]
        grads = torch.autograd.grad(sum(terms), sources, allow_unused=True) if terms else []
        return [x.detach() for x in (*results, *grads) if x is not None]

    return differentiated


def _is_float_array(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim > 0


def _weights(y):
    return torch.linspace(0.5, 1.5, y.numel()).reshape(y.shape)


def outcomes(policy, calls):
    """For each call: its result, its arguments and the weights after it, and the generator's state."""
    torch.manual_seed(0)
    found = []
    for arguments in copy.deepcopy(calls):
        result = convert(policy.run(*arguments), torch.Tensor, lambda x: x.detach().clone())
        arrays = [x for x in arguments if not isinstance(x, float)]
        state = {name: x.clone() for name, x in policy.state_dict().items()}
        found.append((result, arrays, state, torch.get_rng_state()))
    return found


def assert_replays(function, calls, module=None, *, rtol=2e-5, atol=2e-6):
    """All calls but the first replay on inputs that were not recorded, and must do what torch does."""
    fused, plain = (Program(function, module, backend=backend) for backend in ("fused", "torch"))
    found, expected = outcomes(fused, calls), outcomes(plain, calls)
    assert (fused.backend, fused.backend_reason) == ("fused", None)
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)


def make(spec, rng, *, special=False):
    """Random arguments from words such as "f3x4": a kind and a shape.

    The kinds are f (float32), d (float64), p (positive), u (within 0 to 1), t (few values, so with ties),
    i (signed int64), j (the same as int32), y (uint8), n (indices below 3), b (bool), and s (a Python float).
    With `special`, half of all floats are NaN, infinite or zero.
    """
    return [
        _argument(word[0], [int(n) for n in word[1:].split("x") if n], rng, special) for word in spec.split()
    ]


def _argument(kind, shape, rng, special):
    if kind == "s":
        return float(rng.uniform(0.05, 0.45))
    values, dtype = {
        "f": (2 * rng.standard_normal(shape), "float32"),
        "d": (2 * rng.standard_normal(shape), "float64"),
        "p": (rng.uniform(0.2, 3, shape), "float32"),
        "u": (rng.uniform(0.02, 0.98, shape), "float32"),
        "t": (rng.integers(-2, 3, shape) / 2, "float32"),
        "i": (rng.integers(-9, 10, shape), "int64"),
        "j": (rng.integers(-9, 10, shape), "int32"),
        "y": (rng.integers(0, 256, shape), "uint8"),
        "n": (rng.integers(0, 3, shape), "int64"),
        "b": (rng.random(shape) < 0.5, "bool"),
    }[kind]
    if special and dtype.startswith("float"):
        values = np.where(rng.random(shape) < 0.5, rng.choice([np.nan, np.inf, -np.inf, 0], shape), values)
    return torch.from_numpy(np.array(values, dtype))
