"""Random small programs of covered operations, with odd shapes, views and ties, against torch.

Set RANDOM_PROGRAMS for a longer search.
"""

import functools
import os
import random
import warnings

import pytest
import torch
from torch.nn import functional as F

from tests.compiler.programs import assert_replays, with_gradients
from tianshou_like.compiler import passes

N_PROGRAM = int(os.environ.get("RANDOM_PROGRAMS", 40))
N_STEP = 10


def axis(r, x):
    return r.randrange(-x.ndim, x.ndim) if x.ndim else 0


def axes(r, x):
    return r.sample(range(x.ndim), r.randint(1, x.ndim))


def flag(r):
    return r.random() < 0.5


def sliced(r, x):
    return x[tuple(slice(r.choice([0, 0, 1]), r.choice([None, None, -1]), r.choice([1, 2])) for _ in x.shape)]


def indices(y, n):
    """Indices below `n` that depend on data."""
    return (2 * y.detach()).long() % n


def gather(r, x, y):
    along = axis(r, x)
    return x.gather(along, indices(y, x.shape[along]))


def scatter_add(r, x, y):
    along = axis(r, x)
    return x.scatter_add(along, indices(y, x.shape[along]), y.to(x.dtype))


def subscript(r, x, y):
    chosen, y = axes(r, x), torch.atleast_1d(y)
    return x[
        tuple(indices(y, n) - r.choice([0, n]) if i in chosen else slice(None) for i, n in enumerate(x.shape))
    ]


# An operation takes a source of choices and two tensors. Where ties decide a result, rounding must not, so
# those in EXACT get only values that no operation has rounded.
VIEWS = [
    lambda r, x, y: x.transpose(axis(r, x), axis(r, x)),
    lambda r, x, y: sliced(r, x),
    lambda r, x, y: x.select(axis(r, x), r.choice([0, -1])),
    lambda r, x, y: x.unsqueeze(r.randint(0, x.ndim)),
    lambda r, x, y: x.expand(r.choice([1, 2]), *x.shape),
    lambda r, x, y: x.reshape(r.choice([(-1,), (-1, 1), x.shape[::-1]])),
    lambda r, x, y: r.choice(x.split(2, axis(r, x))),
    lambda r, x, y: x.diagonal(),
    lambda r, x, y: x.detach(),
]
ANY = [
    *VIEWS,
    lambda r, x, y: r.choice([torch.add, torch.sub, torch.mul])(x, y),
    lambda r, x, y: r.choice([torch.add, torch.sub, torch.mul, torch.rsub])(x, r.choice([2, 0.5, True])),
    lambda r, x, y: torch.add(x, y, alpha=2),
    lambda r, x, y: r.choice([torch.clone, torch.neg, torch.square, torch.Tensor.contiguous])(x),
    lambda r, x, y: x.sum(r.choice([None, axes(r, x)]), flag(r)),
    lambda r, x, y: x.cumsum(axis(r, x)),
    lambda r, x, y: x.flip(axes(r, x)),
    lambda r, x, y: torch.cat([x, r.choice([x, y])], axis(r, x)),
    lambda r, x, y: torch.stack([x, y], axis(r, x)),
    lambda r, x, y: x.repeat([r.choice([1, 2]) for _ in range(x.ndim + flag(r))]),
    lambda r, x, y: x.float() @ y.float(),
    lambda r, x, y: x.float().mT @ x.float(),
    lambda r, x, y: F.linear(x.float(), y.float(), y.float().sum(1)),
    lambda r, x, y: F.dropout(x, 0.5),
    lambda r, x, y: torch.randint_like(x, 2) + x,
    lambda r, x, y: x.to(r.choice([torch.float32, torch.float64])),
]
EXACT = [
    lambda r, x, y: r.choice([torch.abs, torch.relu, torch.sign, torch.floor, torch.round, F.leaky_relu])(x),
    lambda r, x, y: r.choice([torch.maximum, torch.minimum, torch.eq, torch.lt, torch.ge, torch.logical_or])(
        x, y
    ),
    lambda r, x, y: x.to(r.choice([torch.int64, torch.int32, torch.bool])),
    lambda r, x, y: x.clamp(r.choice([None, -0.5, y]), r.choice([1, y + 1])),
    lambda r, x, y: torch.where(x > y, x, r.choice([y, 2])),
    lambda r, x, y: x.masked_fill(y > 0, 1.5),
    lambda r, x, y: r.choice([torch.remainder, torch.fmod, torch.floor_divide])(
        x.detach(), r.choice([2, -1.5])
    ),
    lambda r, x, y: r.choice([torch.amax, torch.amin, torch.any, torch.all])(x, axes(r, x), flag(r)),
    lambda r, x, y: r.choice([torch.argmax, torch.argmin])(x, r.choice([None, axis(r, x)]), flag(r)),
    lambda r, x, y: r.choice(r.choice([torch.max, torch.min])(x, axis(r, x), flag(r))),
    lambda r, x, y: r.choice([torch.max, torch.min])(x),
    lambda r, x, y: r.choice(x.sort(dim=axis(r, x), descending=flag(r), stable=True)),
    lambda r, x, y: x.detach().topk(r.choice([1, 2]), axis(r, x), flag(r)).values,
    lambda r, x, y: r.choice([torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.copy_])(x, y.clone()),
    lambda r, x, y: r.choice([torch.Tensor.add_, torch.Tensor.fill_, torch.Tensor.clamp_])(sliced(r, x), 1),
    lambda r, x, y: x.relu_(),
    gather,
    scatter_add,
    subscript,
]
ROUNDING = [
    lambda r, x, y: r.choice(
        [torch.tanh, torch.sigmoid, torch.erf, F.elu, F.gelu, F.silu, F.mish, F.softplus]
    )(x),
    lambda r, x, y: r.choice([torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal])(x * x + 1),
    lambda r, x, y: x / (y * y + 1),
    lambda r, x, y: torch.lerp(x, y, r.random()),
    lambda r, x, y: r.choice([torch.mean, torch.logsumexp])(x, axes(r, x), flag(r)),
    lambda r, x, y: x.var(axes(r, x), correction=0, keepdim=flag(r)),
    lambda r, x, y: r.choice([torch.softmax, torch.log_softmax])(x, axis(r, x)),
    lambda r, x, y: r.choice([F.layer_norm, F.rms_norm])(x.float(), x.shape[r.randrange(x.ndim) :], eps=0.5),
    lambda r, x, y: F.batch_norm(x, None, None, training=True, eps=0.5),
    lambda r, x, y: r.choice([F.mse_loss, F.huber_loss, F.smooth_l1_loss])(
        *torch.broadcast_tensors(x, y.to(x.dtype)), reduction=r.choice(["none", "mean", "sum"])
    ),
    lambda r, x, y: x + torch.randn_like(x),
]


def execute(steps, *inputs):
    values = [x.clone() for x in inputs]
    for operation, seed, x, y in steps:
        values.append(operation(random.Random(seed), values[x], values[y]))
    return values


def is_tame(steps, inputs):
    """Whether torch can run these steps, backwards too, with results that are small in size and in value."""
    try:
        found = with_gradients(functools.partial(execute, steps))(*inputs)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return False
    return all(x.numel() < 5000 and x.ndim < 7 and (x.double().abs() < 200).all() for x in found)


def random_program(seed):
    """A function, and arguments for three calls."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    shape = [r.choice([0, *[1, 2, 3, 3, 5, 17] * 3]) for _ in range(r.choice([1, 2, 2, 3]))]
    shapes = [shape, shape, [r.choice([1, n]) for n in shape[r.randrange(len(shape)) :]]]
    calls = [[torch.randint(-3, 4, shape) / 2 for shape in shapes] for _ in range(3)]
    steps, exact = [], [0, 1, 2]
    while len(steps) < N_STEP:
        operation = r.choice(ANY + EXACT + ROUNDING)
        pool = exact if operation in EXACT else range(3 + len(steps))
        x, y = r.choice(pool[-3:]), r.choice(pool)
        step = (operation, r.random(), x, y)
        if is_tame([*steps, step], calls[0]):
            if operation not in ROUNDING and x in exact and y in exact:
                exact.append(3 + len(steps))
            steps.append(step)
    return functools.partial(execute, steps), calls


@pytest.mark.parametrize("seed", range(N_PROGRAM))
def test_values_and_gradients_equal_torchs(seed, monkeypatch):
    if seed % 2:  # small arrays go in blocks too
        monkeypatch.setattr(passes, "LARGE", 4)
        monkeypatch.setattr(passes, "BLOCKS", range(2, 18))
    with warnings.catch_warnings(action="ignore"):  # of variances without degrees of freedom
        function, calls = random_program(seed)
        assert_replays(with_gradients(function), calls, rtol=2e-4, atol=2e-4)
