"""What a replay could not repeat runs in torch, with a reason that names it and its line."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

import tianshou_like as tl
from tests.compiler.programs import (
    VALIDATES_BY_A_BRANCH,
    Program,
    assert_replays,
    make,
    outcomes,
    with_gradients,
)


class ThroughPython(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * max(ctx.saved_tensors[0].flatten().tolist())


def seeded(x):
    torch.manual_seed(3)
    return x + torch.randn(3)


def forked(x):
    with torch.random.fork_rng([]):
        return x + torch.randn(3)


def caught(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


def subtract_first_column(x):
    x -= x[:, :1]
    return x


REFUSED = {
    "aten.cumprod": lambda x: x.cumprod(0),
    "aten.median": lambda x: x.median(),
    "aten.nonzero": lambda x: x.nonzero(),
    "aten.sort.values": lambda x: torch.sort(x, out=(x.clone(), x.long()))[0],
    "aten.bitwise_and": lambda x: x.long() & 3,
    "aten.linspace": lambda x: torch.linspace(x.min(), x.max(), 5),
    "aten.any.dims": lambda x: torch.ops.aten.any.dims(x > 0, []),
    "aten.poisson": lambda x: torch.poisson(x.abs()),
    "aten.unsqueeze_": lambda x: x.unsqueeze_(0),
    "aten.resize_": lambda x: x.clone().resize_(2),
    "aten._foreach_norm": lambda x: torch._foreach_norm([x, x + 1]),
    "scatter with reduce": lambda x: x.scatter(1, x.argmax(1, True), 2.0, reduce="multiply"),
    "out= of another": lambda x: torch.sum(x, 0, out=torch.zeros(3, dtype=torch.float64)),
    "indexing by a mask": lambda x: x[x > 0],
    "not in float32": lambda x: x.double() @ x.double().T,
    "torch.float16": lambda x: x.half().float(),
    "as another dtype": lambda x: x.view(torch.int32) + 1,
    "memory as another dtype": lambda x: x.view(torch.bool).float(),
    "a branch depends": lambda x: x if x.sum() > 0 else -x,
    "item takes": caught,
    "tolist takes": with_gradients(ThroughPython.apply),
    "numpy takes": lambda x: torch.from_numpy(np.sin(x.numpy())),
    "apply_ takes": lambda x: x.clone().apply_(abs),
    "needed in Python": lambda x: x[x[:, 0].argmax()],
    "value is needed in Python": lambda x: F.one_hot(x.argmax(1)),
    "tensor reads a list": lambda x: torch.tensor([x.min(), x.max()]),
    "as_tensor reads a list": lambda x: torch.as_tensor([[x.min(), 1.0]]),
    "new_tensor reads a list": lambda x: x.new_tensor(data=(x.min(), x.max())),
    "new reads a list": lambda x: x.new([x.min(), x.max()]),
    "passed around torch": lambda x: torch.from_dlpack(torch.to_dlpack(x * 2)) + 1,
    "a list of tensors": lambda x: x[:, [x[0].argmax(), x[0].argmin()]],
    "tensor_split": lambda x: x.tensor_split(x[0].argmax()[None])[1].sum(),
    "beyond 2**53": lambda x: (x.long() + 2**60) % 7,
    "an integer beyond": lambda x: (x.long() * 2**40 + 1) * (2**20 + 1) % 7,
    "writes over what it reads": subtract_first_column,
    "state of a generator": seeded,
    "makes at each call": lambda x: x + torch.randn(3, generator=torch.Generator().manual_seed(1)),
}
# These show only once the call has ended, so at no one line.
REFUSED_AS_A_WHOLE = {
    "state of a generator": forked,
}


def reason_for(function):
    """The reason for running `function` in torch, once that has given torch's results."""
    rng = np.random.default_rng(0)
    calls = [make("f4x3", rng) for _ in range(3)]
    policy, plain = Program(function), Program(function, backend="torch")
    torch.testing.assert_close(outcomes(policy, calls), outcomes(plain, calls), rtol=0, atol=0)
    assert policy.backend == "torch"
    return policy.backend_reason


@pytest.mark.parametrize("what", REFUSED)
def test_it_runs_in_torch_and_the_reason_names_the_line(what):
    place, _, why = reason_for(REFUSED[what]).rpartition("): ")
    assert what in why
    assert place.startswith("run at test_refusals.py:")


@pytest.mark.parametrize("what", REFUSED_AS_A_WHOLE)
def test_it_runs_in_torch(what):
    assert what in reason_for(REFUSED_AS_A_WHOLE[what])


def test_a_generator_of_the_policy_draws_as_in_torch():
    policies = [Program(None, backend=backend) for backend in ("fused", "torch")]
    for policy in policies:
        policy.generator = generator = torch.Generator().manual_seed(1)
        policy.function = lambda x, generator=generator: (
            torch.normal(x, 1.0, generator=generator) + torch.rand(3)
        )
    torch.testing.assert_close(*(outcomes(policy, [[torch.ones(3)]] * 3) for policy in policies))
    assert policies[0].generator.get_state().equal(policies[1].generator.get_state())
    assert policies[0].backend == "fused"


def test_seeding_a_generator_of_the_policy_means_torch():
    policy = Program(lambda x: torch.rand(3, generator=policy.generator.manual_seed(1)))
    policy.generator = torch.Generator()
    assert policy.run(0.5).equal(policy.run(0.5))
    assert "sets the state of a generator" in policy.backend_reason


def test_a_write_to_one_of_two_overlapping_arguments_is_refused():
    policy, x = Program(lambda a, b: a.add_(1) + b, backend="fused"), torch.zeros(2, 2)
    assert policy.run(x[:, 0], x[:, 1]).tolist() == [1, 1]
    with pytest.raises(tl.UsageError, match="overlaps another"):
        policy.run(x[:, 0], x[0])
    assert x.tolist() == [[1, 0], [1, 0]]


def test_a_refused_recording_leaves_buffers_and_generators_alone():
    policy = Program(lambda norm, x: norm(x + torch.randn(4, 3)).median(), nn.BatchNorm1d(3), backend="fused")
    before = torch.get_rng_state()
    with pytest.raises(tl.UsageError, match=r"cannot serve.*aten\.median"):
        policy.run(torch.ones(3))
    torch.testing.assert_close(policy.module.state_dict(), nn.BatchNorm1d(3).state_dict())
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (lambda i: torch.ones(3).gather(0, i), [2], [3], IndexError),
        (lambda i: torch.ones(3).gather(0, i), [2], [-1], IndexError),
        (lambda i: torch.ones(3, 3)[:, i], [-3], [-4], IndexError),
        (lambda i: torch.ones(3, 3)[i - i, i], [2], [3], IndexError),
        (lambda i: F.one_hot(i, 3), [2], [3], IndexError),
        (lambda i: F.cross_entropy(torch.ones(1, 3), i), [2], [3], IndexError),
        (lambda i: i + 1, [2], [2**60], OverflowError),
        (lambda i: i * i, [2], [2**30 + 1], OverflowError),
        (lambda i: i[0] == i[1], [2, 3], [2**60, 2**60 + 1], OverflowError),
        (lambda i: i.int() * i.int(), [2], [2**30 + 1], OverflowError),
        (lambda i: 7 // i, [2], [0], OverflowError),
        pytest.param(
            lambda x: Normal(0.0, x).entropy(),
            [1.0],
            [-1.0],
            ValueError,
            marks=pytest.mark.skipif(VALIDATES_BY_A_BRANCH, reason="it runs in torch"),
        ),
        (lambda x: torch.normal(x, x), [1.0], [-1.0], ValueError),
        (lambda x: x.bernoulli(), [1.0], [2.0], ValueError),
        (lambda x: x.multinomial(1), [1.0, 2.0], [0.0, 0.0], ValueError),
    ],
)
def test_a_replay_raises_for_values_that_it_cannot_serve(function, good, bad, error):
    assert_replays(function, [[torch.tensor(good)]])
    policy = Program(function, backend="fused")
    policy.run(torch.tensor(good))
    with pytest.raises(error):
        policy.run(torch.tensor(bad))


def test_what_torch_refuses_is_not_replayed():
    with pytest.raises(RuntimeError, match="can't be cast"):
        Program(lambda i: i.add_(0.5, alpha=3)).run(torch.arange(3))
