"""Each float32 formula against torch in float64, over its whole range."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tianshou_like.compiler.code import F32, F64, constant, scratch
from tianshou_like.compiler.emitter import Emitter
from tianshou_like.compiler.program import Plan
from tianshou_like.kernels.formulas import CODES

aten = torch.ops.aten
EPS, TINY = 2.0**-23, 1e-35  # results near the denormals are flushed to zero

SIZES = np.concatenate([np.geomspace(1e-44, 3e38, 10_000), np.linspace(0, 100, 20_001)])
X = np.concatenate([SIZES, -SIZES, np.linspace(-3, 3, 20_001), [np.inf, -np.inf, np.nan]]).astype(F32)
# Further inputs are moderate, as a product of two extremes overflows float32 on the way.
Y, Z = np.random.default_rng(0).uniform(0.25, 2, (2, len(X))).astype(F32)

# A row is the inputs, the reference, and the relative and absolute error allowed, in units of EPS.
EXACT = ("neg", "abs", "sign", "floor", "ceil", "trunc", "round", "relu")
TESTS = ("maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or")
CASES = {
    **{name: ([X], getattr(torch, name), 0, 0) for name in EXACT},
    **{name: ([X.round(), np.roll(X.round(), 1)], getattr(torch, name), 0, 0) for name in TESTS},
    **{name: ([X], getattr(torch, name), 0.5, 0) for name in ("sqrt", "sin", "cos")},
    **{name: ([X, Y], getattr(torch, name), 0.5, 0) for name in ("add", "sub", "mul", "div", "pow")},
    "fmod": ([X.clip(-1e6, 1e6), Y], torch.fmod, 0, 0),
    "remainder": ([X.clip(-1e6, 1e6), Y], torch.remainder, 0.5, 0),
    "copy": ([X], torch.clone, 0, 0),
    "where": ([Y.round() - 1, X, Z], lambda c, a, b: torch.where(c != 0, a, b), 0, 0),
    "multiply_add": ([X, Y, Z], lambda a, b, c: a * b + c, 1, 1),
    "lerp": ([X.clip(-9, 9), Y, Z / 2], torch.lerp, 1, 5),
    "exp": ([X], torch.exp, 1, 0),
    "expm1": ([X], torch.expm1, 2, 0),
    "log": ([X], torch.log, 2, 0),
    "log1p": ([X], torch.log1p, 3, 0),
    "erf": ([X], torch.erf, 4, 0),
    "tanh": ([X], torch.tanh, 2, 0),
    "sigmoid": ([X], torch.sigmoid, 2, 0),
    "softplus": ([X, 1, 20], lambda x, *_: F.softplus(x), 3, 0),
    "elu": ([X, 0.5], lambda x, _: F.elu(x, 0.5), 2, 0),
    "silu": ([X], F.silu, 3, 0),
    "mish": ([X], F.mish, 4, 0),
    "gelu": ([X[:-3]], F.gelu, 2, 3),
    "threshold_backward": ([Y, X, 0], lambda g, x, _: aten.threshold_backward(g, x, 0), 0, 0),
    "leaky_relu_backward": ([Y, X, 0.25], lambda g, x, _: aten.leaky_relu_backward(g, x, 0.25, False), 0, 0),
    "tanh_backward": ([Y, np.tanh(X)], aten.tanh_backward, 1, 1),
    "sigmoid_backward": ([Y, np.tanh(abs(X))], aten.sigmoid_backward, 2, 0),
    "elu_backward": ([Y, X.clip(-1), 1], lambda g, y, _: torch.where(y > 0, g, g * (y + 1)), 1, 0),
    "gelu_backward": ([Y, X], aten.gelu_backward, 2, 4),
    "silu_backward": ([Y, X], aten.silu_backward, 2, 20),
    "mish_backward": ([Y, X], aten.mish_backward, 2, 20),
}


def evaluate(formula, inputs, dtype):
    emit, out = Emitter(), scratch(inputs[0].shape, dtype)
    emit.map(formula, out, *(constant(x, dtype) for x in inputs))
    plan = Plan(emit.code, [], [out])
    assert not plan.run()
    return plan.array(out).copy()


def test_every_formula_has_a_case():
    assert CASES.keys() == CODES.keys()


@pytest.mark.parametrize("formula", CASES)
def test_accuracy_with_nan_and_infinities_kept(formula):
    inputs, reference, relative, absolute = CASES[formula]
    exact = reference(*(torch.tensor(x, dtype=torch.float64) for x in inputs)).double()
    overflowed = torch.where(exact.float().isinf(), exact.float().double(), exact)
    found = evaluate(formula, inputs, F32)
    np.testing.assert_allclose(found, overflowed, rtol=relative * EPS, atol=absolute * EPS + TINY)
    np.testing.assert_allclose(evaluate(formula, inputs, F64), exact, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("length", [1, 7, 8, 9, 15, 16, 17, 33])
def test_a_value_does_not_depend_on_its_place_in_a_vector(length):
    np.testing.assert_array_equal(
        evaluate("tanh", [Y[5 : 5 + length]], F32), evaluate("tanh", [Y], F32)[5:][:length]
    )
