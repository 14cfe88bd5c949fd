"""Each covered operation gives torch's values, gradients, side effects and random numbers."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal, kl_divergence
from torch.nn import functional as F

from tests.compiler.programs import VALIDATES_BY_A_BRANCH, Program, assert_replays, make, with_gradients
from tianshou_like.nets.mlp import ACTIVATIONS


@pytest.fixture(autouse=True)
def _validation_that_can_be_replayed(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", not VALIDATES_BY_A_BRANCH)


# A row is its arguments, as `make` reads them, and a function. These also get NaN and infinities.
TOTAL = {
    "signs": ("f5x19", lambda x: (-x, x.abs(), x.sign(), x.sgn(), x.square(), x.reciprocal())),
    "rounding": ("f5x19", lambda x: (x.floor(), x.ceil(), x.trunc(), x.round(), x.round(decimals=1))),
    "rounding of halves": ("t19", lambda x: (x.round(), (30 * x).round(decimals=-1))),
    "exponentials": ("f5x19", lambda x: (x.exp(), x.expm1(), x.exp2(), 3**x, x.erf(), x.sin(), x.cos())),
    "logarithms": ("p5x19", lambda x: (x.log(), x.log1p(), x.log2(), x.log10(), x.sqrt(), x.rsqrt())),
    "powers": ("p5x19", lambda x: [x**n for n in (0, 1, 2, 3, 0.5, 1.5, -0.5, -1, -2, 0.3)]),
    "tensor powers": ("p5x19 f19 s", lambda x, y, s: (x**y, x**s)),
    "tan and atanh": ("u5x19", lambda x: (x.tan(), x.atanh(), x.tanh(), x.sigmoid())),
    "arithmetic": ("f4x1x19 p5x1", lambda a, b: (a + b, a - b, a * b, a / b, 1 - a, 2 / b, a + 1)),
    "alpha": ("f5x19 f19", lambda a, b: (a.add(b, alpha=2), a.sub(b, alpha=3), torch.rsub(a, b, alpha=2))),
    "addcmul": ("f5x3 f3 p5x1", lambda a, b, c: (a.addcmul(b, c), a.addcmul(b, c, value=2), a.addcdiv(b, c))),
    "float arguments": ("f5x3 s", lambda x, s: (x * s, s - x, x.add(x, alpha=s), x.addcmul(x, x, value=s))),
    "filled by a float": ("f5x3 s", lambda x, s: (torch.full_like(x, s), x.masked_fill(x > 0, s))),
    "lerp": ("f5x19 f19 u5x1", lambda a, b, w: (a.lerp(b, w), a.lerp(b, 0.3), a.lerp(b, 0.9))),
    "remainders": ("t5x19 t19", lambda a, b: (a % 0.75, a.fmod(0.75), (a % b).detach(), 2 % b.detach())),
    "remainder by a tenth": ("i99", lambda a: (a / 10) % 0.1),
    "floor division": ("t9x19 t19", lambda a, b: (a.detach() // b.detach(), 2 // b.detach())),
    "rounded division": ("t9x19 t19", lambda a, b: [a.div(b, rounding_mode=m) for m in ("floor", "trunc")]),
    "extremes": ("t5x19 t19", lambda a, b: (torch.max(a, b), torch.min(a, b), a.clamp_min(0))),
    "clamp": ("t5x19", lambda x: (x.clamp(-0.5, 0.5), x.clamp(min=0), x.clip(max=0), x.clamp(1, -1))),
    "clamp by tensors": ("t5x19 t19 s", lambda x, b, s: (x.clamp(b, b + 1), x.clamp(-s, s), x.clamp(0, s))),
    "comparisons": ("t5x19 t19", lambda a, b: (a == b, a != b, a < b, a <= b, a > b, a >= b, a > 0.5)),
    "where": ("f5x19 f19 b5x1", lambda a, b, c: (a.where(c, b), a.where(c, 0), torch.where(c, 1.0, b))),
    "masked_fill": ("f5x3 b3", lambda x, m: (x.masked_fill(m, -1e9), x.masked_fill(~m, -math.inf))),
    "finiteness": ("f5x19", lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(), x.bool())),
    "xlogy": ("t5x19 p19", lambda a, b: (torch.xlogy(a, b), torch.xlogy(a, 2.0), torch.logaddexp(a, b))),
    "float64": (
        "d5x3",
        lambda x: (x.exp(), x.tanh(), x.abs().log(), x * 0.1, x.softmax(1), x.var(), F.elu(x)),
    ),
    "mixed floats": ("d5x3 f3", lambda a, b: (a + b, a.add(b, alpha=0.1), a > b, b * a[0, 0], a.float())),
    "softplus": ("f5x19", lambda x: (F.softplus(9 * x), F.softplus(x, 2, 3), F.logsigmoid(9 * x))),
    "elu's kin": ("f5x19", lambda x: (F.elu(x, 0.5), F.selu(x), F.celu(x, 2.0), F.elu(x + 0, inplace=True))),
    "relu's kin": ("t5x19", lambda x: (F.relu6(6 * x), F.hardtanh(x), F.threshold(x, 0.5, 3), x.relu())),
    "other activations": ("f5x18", lambda x: (F.hardsigmoid(x), F.hardswish(x), F.softsign(x), F.glu(x))),
    "sums": ("f4x5x3", lambda x: (x.sum(), x.sum(0), x.sum(-1, True), x.sum((0, 2)), x.mT.sum((0, 1)))),
    "means": ("f4x5x3", lambda x: (x.mean(), x.mean(1), x.mean((0, 2), True), x.mean(dtype=torch.float64))),
    "variances": ("f4x5", lambda x: (x.var(), x.std(0), x.var(1, False), x.std((0, 1), keepdim=True))),
    "largest": ("t4x5x3", lambda x: (x.max(), x.amax((0, 2)), *x.max(1), *x.max(0, keepdim=True))),
    "smallest": ("t4x5x3", lambda x: (x.min(), x.amin(-1), *x.min(1), *x.mT.min(2))),
    "argmax": ("t4x5", lambda x: (x.argmax(), x.argmax(1), x.argmin(0, True), x.T.argmin(keepdim=True))),
    "cumsum": ("f4x5", lambda x: (x.cumsum(0), x.cumsum(-1), x.flip(1).cumsum(1), x.flip(0, 1))),
    "norms": ("f4x5", lambda x: (x.norm(), x.norm(1, 1), x.norm(math.inf, 0), x.norm(3), F.normalize(x))),
    "softmax": ("f9x4x3", lambda x: (x.softmax(-1), x.softmax(0), x.log_softmax(1), (9 * x).log_softmax(2))),
    "logsumexp": ("f9x4x3", lambda x: (x.logsumexp(-1), x.logsumexp((0, 1), True), (50 * x).logsumexp(2))),
    "sort": ("t4x37", lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True))),
    "topk's values": ("f4x9", lambda x: (x.topk(3).values, x.topk(2, 0, largest=False).values, x.msort())),
    "squared error": (
        "f5x3 f5x3",
        lambda a, b: [F.mse_loss(a, b, reduction=r) for r in ("none", "mean", "sum")],
    ),
    "l1 loss": ("t5x3 t5x3", lambda a, b: (F.l1_loss(a, b), F.smooth_l1_loss(a, b, reduction="none"))),
    "huber": ("f5x3 f5x3", lambda a, b: (F.huber_loss(a, b, "none", 2.0), F.smooth_l1_loss(a, b, beta=0.5))),
    "product": ("f9x2", lambda x: x @ torch.linspace(1, 2, 8).view(2, 4)),
    "logit": ("u5x19", lambda x: (x.logit(), x.logit(0.2))),
} | {name: ("f5x19", layer()) for name, layer in ACTIVATIONS.items() if name != "gelu"}


def assign(x, y):
    z = x.clone()
    z[0] = y
    z[1:, ::2] *= 2
    z[:, 0] += z[:, 1]
    z.T[2].sigmoid_()
    return z


def put(x, index, mask):
    a, b, c = x.clone(), x.clone(), x.clone()
    a[torch.arange(4), index] = x[:, 0]
    b[mask] = 0
    c.index_put_((index,), x, accumulate=True)
    return a, b, c


def squashed(mean, log_std):
    normal = Normal(mean, log_std.clamp(-2, 1).exp())
    action = normal.rsample()
    return action, Independent(normal, 1).log_prob(action.detach()), normal.entropy(), normal.sample((2,))


def categorical(logits, action):
    choice = Categorical(logits=logits)
    return choice.sample(), choice.log_prob(action), choice.entropy(), choice.probs, choice.mode


def gradient_penalty(x, w):
    (slope,) = torch.autograd.grad(F.elu(x @ w).tanh().sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


def without_autograd(x, w):
    with torch.inference_mode():
        y = F.linear(x, w).T.reshape(-1).double().contiguous().std()
    return y.clone()


FINITE = {
    "gelu": ("f5x19", lambda x: (ACTIVATIONS["gelu"]()(x), F.gelu(x, approximate="tanh"))),
    "int arithmetic": ("i5x9 i9", lambda a, b: (a + b, a - 3 * b, a * b, -a, a.abs(), a**2, a / 2, a.sign())),
    "int division": (
        "i5x9 n9",
        lambda a, n: (a // (n + 1), a % -4, a.fmod(4), a.div(4, rounding_mode="trunc")),
    ),
    "ints and floats": ("i5x9 f9", lambda a, x: (a * x, a + 0.5, a > x, a.exp(), a.clamp(-0.5, 2), x.long())),
    "int reductions": ("i5x9", lambda a: (a.sum(), a.max(), a.argmin(1), a.cumsum(1), a.logsumexp(0))),
    "ints past float32": (
        "i9 b9",
        lambda a, m: ((big := a + 2**40) > 2**40, big.masked_fill(m, 1.0), big // 3),
    ),
    "narrow ints": ("j9 y9", lambda a, b: (a * 2**29, a + b, b + b, b * b, -b, b / 255, b.sum(), b.any())),
    "bools": ("b5x9 b9", lambda a, b: (a & b, a | b, a ^ b, ~a, a + b, a * b, a == b, a.float(), a & True)),
    "bool reductions": ("b5x2", lambda a: (a.any(), a.all(1), a.any(0, True), a.sum(1), a.cumsum(0))),
    "into bools": ("d9", lambda x: ((x * 1e-60).bool(), x.new_full((2,), 2, dtype=torch.bool).float())),
    "sums into ints": ("f5x9", lambda x: (x.detach().sum(1, dtype=torch.int64), x.long().cumsum(0))),
    "moments": ("f4x5", lambda x: (*torch.std_mean(x, 1, keepdim=True), *torch.var_mean(x))),
    "products": ("f5x3 f3x4 f3", lambda a, b, v: (a @ b, b.T @ a.T, a @ v, v @ b, v @ v, v.outer(v))),
    "linear": ("f5x3 f4x3 f4", lambda x, w, b: (F.linear(x, w, b), F.linear(x, w), F.linear(x[0], w, b))),
    "linear on 3-D": (
        "f2x5x3 f4x3 f4",
        lambda x, w, b: (F.linear(x, w, b), F.linear(x.transpose(0, 1), w, b)),
    ),
    "linear and relu": (
        "f5x3 f4x3 f4",
        lambda x, w, b: (F.linear(x, w, b).relu_(), (y := x @ w.T).relu(), y),
    ),
    "batched products": ("f2x5x3 f2x3x4 f2x1x4", lambda a, b, c: (a @ b, c.baddbmm(a, b), a @ b[0])),
    "einsum": ("f5x3 f2x3x4", lambda a, b: torch.einsum("bi,eio->ebo", a, b)),
    "addmm": ("f5x4 f5x3 f3x4", lambda c, a, b: (c.addmm(a, b, beta=2, alpha=3), c.clone().addmm_(a, b))),
    "topk": ("f4x9", lambda x: (*x.topk(3), *x.topk(1, 0), x.argsort())),
    "gather": ("f4x3 n4x2 n2x3", lambda x, i, j: (x.gather(1, i), x.gather(0, j), x.take_along_dim(i, 1))),
    "scatter": ("f4x3 n4x1 f4x5", lambda x, i, v: (x.scatter(1, i, v[:, :1]), x.scatter(1, i, 2.0))),
    "scatter_add": ("f4x3 n4x5 f4x5", lambda x, i, v: (x.scatter_add(1, i, v), x.index_add(0, i[:, 0], x))),
    "indexing": ("f4x3x3 n4", lambda x, i: (x[i], x[torch.arange(4), i], x[:, i - 3], x[i, :, i], x[[2, 0]])),
    "index_select": ("f4x3 n5", lambda x, i: (x.index_select(1, i), F.embedding(i, x, 1), F.one_hot(i, 3))),
    "index_put": ("f4x3 n4 b4", put),
    "slices": ("f4x6", lambda x: (x[1], x[:, -1], x[1:, ::2], x[None, ..., 2:2], x.diagonal(), x.T[2:])),
    "triangles": ("f2x4x3", lambda x: (x.tril(), x.triu(1))),
    "cat": ("f4x3 f4x2 i4x1", lambda a, b, i: (torch.cat([a, b, i], 1), torch.cat([a.T, b.T, a.T[:0]]))),
    "stack": ("f4x3 f4x3", lambda a, b: (torch.stack([a, b]), torch.stack([a, b, a], -1))),
    "split": ("f4x6", lambda x: (*x.split(4, 1), x.chunk(2)[1], x.unbind(1)[2], x.split([1, 3])[0])),
    "repeat": ("f2x3", lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0), x[:, None].expand(2, 4, 3))),
    "reshape": ("f2x3x4", lambda x: (x.permute(2, 0, 1).reshape(4, 6), x.flatten(1), x.mT.contiguous())),
    "many axes": ("f2x3x2x3x2x3", lambda x: (x + x.permute(4, 3, 2, 5, 0, 1), x.sum((0, 2, 4)))),
    "made from numbers": (
        "f3",
        lambda x: (x + torch.arange(3), torch.eye(3) @ x, torch.tensor([1, 2]).add_(1)),
    ),
    "nothing": ("f0x3 f3x2", lambda x, w: (x.sum(0), x.mean(), x @ w, x.softmax(0), x.any(), x.logsumexp(0))),
    "one number": ("f1", lambda x: (x[0].sum(), x[0].softmax(0), x[0].argmax(), *x[0].max(0), *x[0].sort())),
    "writes to views": ("f4x3 f3", assign),
    "cross-entropy": (
        "f5x3 n5",
        lambda x, y: (F.cross_entropy(x, y), F.cross_entropy(x, y, reduction="none")),
    ),
    "weighted classes": ("f9x3 n9 p3", lambda x, y, w: F.cross_entropy(x, y, w.detach(), ignore_index=1)),
    "soft classes": ("f5x3 f5x3", lambda x, y: F.cross_entropy(x, y.softmax(1), label_smoothing=0.1)),
    "classes on 3-D": ("f5x3x2 n5x2", lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1)),
    "kl": ("f5x3 u5x3", lambda x, p: F.kl_div(x.log_softmax(1), p, reduction="batchmean")),
    "kl of logs": ("f5x3 f5x3", lambda x, y: F.kl_div(x, y, reduction="sum", log_target=True)),
    "binary": (
        "f5x3 u5x3",
        lambda x, y: (F.binary_cross_entropy_with_logits(x, y), F.cosine_similarity(x, y)),
    ),
    "binary on chances": ("u5x3 u5x3", F.binary_cross_entropy),
    "masked logits": ("f5x3", lambda x: x.masked_fill(torch.arange(3) == 1, -math.inf).softmax(1)),
    "dropout": ("f5x19", lambda x: (F.dropout(x, 0.3), F.dropout(x.T, 0.5), F.dropout(x, 0.3, False))),
    "draws": (
        "f5x19",
        lambda x: (torch.randn(3), torch.rand(2, 9), torch.randn_like(x), torch.rand_like(x.T)),
    ),
    "drawn ints": ("f3", lambda x: (torch.randint(5, (9,)), torch.randint(2, 9, (3,)), x[torch.randperm(3)])),
    "draws into views": ("f9x8", lambda x: (x.detach()[:, ::2].normal_(1, 2), x.detach().T.uniform_(-1, 1))),
    "unused draw": ("f3", lambda x: (torch.randn(20), torch.rand(3))[1]),
    "draws after a transpose": ("f5x7", lambda x: [torch.randn_like(y) for y in (x.T.softmax(0), x.T**2)]),
    "normal": (
        "f5x7 p7",
        lambda m, s: (torch.normal(m, s), torch.normal(m.T, 2.0), torch.normal(0, 1, (3,))),
    ),
    "bernoulli": ("u5x7", lambda p: (p.bernoulli(), p.T.bernoulli(), p.detach().T.clone().bernoulli_(p.T))),
    "multinomial": ("u5x7", lambda p: (p.multinomial(1), p[0].multinomial(1, True), p.multinomial(3))),
    "several of a Categorical": ("f5x3", lambda x: Categorical(logits=x).sample((9,))),
    "full": (
        "f3 s",
        lambda x, s: (torch.full((2,), s), x.new_full((2,), s), torch.full_like(x, fill_value=2)),
    ),
    "gumbel": ("f5x3", lambda x: F.gumbel_softmax(x, hard=True)),
    "Normal": ("f5x4 f4", squashed),
    "Categorical": ("f5x3 n5", categorical),
    "Categorical of chances": ("u5x3", lambda p: (Categorical(p).sample(), Categorical(p).entropy())),
    "Bernoulli": ("f5x3", lambda x: Bernoulli(logits=x).log_prob(Bernoulli(logits=x).sample())),
    "kl of Normals": ("f5 p5", lambda m, s: kl_divergence(Normal(m, s), Normal(0.0, 1.0))),
    "kl of Categoricals": ("u5x3 u5x3", lambda p, q: kl_divergence(Categorical(p), Categorical(q))),
    "second derivatives": ("f5x3 t3x4", gradient_penalty),
    "custom Function": ("f5x3", Reversed.apply),
    "inference mode": ("f5x3 f4x3", without_autograd),
}

LAYERS = {
    "linear": ("f2x5x3", nn.Linear(3, 4)),
    "linear without bias": ("f5x3", nn.Linear(3, 4, bias=False)),
    "layer norm": ("f5x19", nn.LayerNorm(19)),
    "layer norm on two axes": ("f5x4x3", nn.LayerNorm((4, 3), bias=False)),
    "bare layer norm": ("f2x5x7", nn.LayerNorm(7, elementwise_affine=False)),
    "rms norm": ("f2x5x7", nn.RMSNorm(7)),
    "batch norm": ("f9x4", nn.BatchNorm1d(4, momentum=0.3)),
    "batch norm on 3-D": ("f5x4x3", nn.BatchNorm1d(4, affine=False)),
    "batch norm without statistics": ("f9x4", nn.BatchNorm1d(4, track_running_stats=False)),
    "dropout": ("f9x4", nn.Dropout(0.4)),
    "prelu": ("f9x4", nn.PReLU(4)),
    "embedding": ("n4x2", nn.Embedding(3, 5)),
}


def calls(spec, n=3, **options):
    rng = np.random.default_rng(0)
    return [make(spec, rng, **options) for _ in range(n)]


@pytest.mark.parametrize("name", TOTAL | FINITE)
def test_values_and_gradients(name):
    spec, function = (TOTAL | FINITE)[name]
    assert_replays(with_gradients(function), calls(spec), atol=1e-5)


@pytest.mark.parametrize("name", TOTAL)
def test_nan_and_infinities(name):
    spec, function = TOTAL[name]
    assert_replays(function, calls(spec, 1) + calls(spec, 4, special=True), atol=1e-5)


def test_float64_keeps_its_precision():
    for spec, function in (TOTAL["float64"], ("d5x3 f3", lambda a, b: a.add(b, alpha=0.1).addcdiv(b, b + 9))):
        assert_replays(function, calls(spec), rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_statistics(name, training):
    spec, layer = LAYERS[name]
    for tensor in layer.state_dict().values():
        tensor.copy_(torch.linspace(0.5, 2, tensor.numel()).view(tensor.shape))
    function = with_gradients(lambda module, x: module(x))
    assert_replays(function, calls(spec), layer.train(training), atol=1e-5)
    assert Program(function, layer).module.training == training


def test_writes_to_arguments_reach_the_caller():
    def write(x, counts, flags):
        x[1].mul_(2).add_(x[0])
        counts += x[0] > 0
        flags.copy_(x[1] / 100)
        return x.clamp_(-1, 1).sum()

    assert_replays(write, calls("f2x5 i5 b5"))


def test_writes_to_buffers_are_seen_by_later_lines_and_calls():
    def count(module, x):
        before = module.total.clone()
        module.total += x
        module.calls += 1
        module.flags.copy_(x / 100)
        module.peak.copy_(torch.maximum(module.peak, x.max()))
        return before, module.total / module.calls, module.flags, module.peak

    module = nn.Module()
    module.total, module.calls = nn.Buffer(torch.zeros(5)), nn.Buffer(torch.tensor(1))
    module.flags, module.peak = (
        nn.Buffer(torch.zeros(5, dtype=torch.bool)),
        nn.Buffer(torch.zeros(()).double()),
    )
    assert_replays(count, calls("f5"), module)


def test_a_float_is_not_changed_through_another_name():
    def discounted(rewards, gamma):
        total, discount, rest = gamma, gamma, 1 - gamma
        for reward in rewards:
            total += discount * reward
            discount *= gamma
        others = [rest] * 6
        others[0] -= gamma
        others[1] /= gamma
        others[2] **= gamma
        others[3] %= gamma
        others[4] //= gamma
        copy = torch.as_tensor(gamma).clone()
        copy.mul_(2)
        return [total * x for x in (gamma, copy, *others)]

    assert_replays(discounted, calls("f4x3 s"))


def test_floats_keep_their_precision_and_leave_dtypes_alone():
    def scaled(x, wide, whole, beta):
        return x / (1 - beta), x[0] * beta, whole * -beta, (wide * beta - wide) / (1 - beta), wide < beta

    wide = torch.tensor([1 - 2e-9, 0.5], dtype=torch.float64)
    assert_replays(scaled, [[torch.ones(2), wide, torch.arange(2), 1 - gap] for gap in (1e-6, 3e-9, 1e-9)])


def each_pair(move):
    return lambda targets, sources, tau: [move(*pair, tau) for pair in zip(targets, sources)]


POLYAK = {
    "copy_": each_pair(lambda t, s, tau: t.data.copy_(tau * s.data + (1 - tau) * t.data)),
    "lerp_": each_pair(lambda t, s, tau: t.lerp_(s, tau)),
    "mul_ and add_": each_pair(lambda t, s, tau: t.mul_(1 - tau).add_(s, alpha=tau)),
    "out=": each_pair(lambda t, s, tau: torch.add(t.data.mul_(1 - tau), s.data, alpha=tau, out=t.data)),
    "subscript": each_pair(lambda t, s, tau: t.__setitem__(..., t + tau * (s - t))),
    "foreach lerp": lambda t, s, tau: torch._foreach_lerp_(t, s, tau),
    "foreach add": lambda t, s, tau: (torch._foreach_mul_(t, 1 - tau), torch._foreach_add_(t, s, alpha=tau)),
    "foreach copy": lambda t, s, tau: torch._foreach_copy_(t, torch._foreach_lerp(t, s, tau)),
}


@pytest.mark.parametrize("name", POLYAK)
def test_polyak_steps_follow_tau(name):
    @torch.no_grad()
    def move(nets, tau):
        POLYAK[name](list(nets[0].parameters()), list(nets[1].parameters()), tau)

    torch.manual_seed(0)
    assert_replays(move, calls("s"), nn.ModuleList([nn.Linear(3, 4), nn.Linear(3, 4)]))


@pytest.mark.parametrize("function", [torch.std, torch.var, lambda x: torch.std_mean(x, 1)])
def test_a_spread_near_the_root_of_the_largest_float_does_not_overflow(function):
    values = torch.tensor([[1.5e19, -1.5e19, 1e19, 0], [3, 1, 2, 2]])
    assert_replays(function, [[values * scale] for scale in (1e-19, 1, -1)])
    assert Program(torch.std).run(values[0]).item() == pytest.approx(1.3229e19, rel=1e-4)


def test_the_logit_of_bytes_does_not_wrap():
    assert_replays(torch.logit, [[torch.tensor(x, dtype=torch.uint8)] for x in ([0, 1, 1], [2, 200, 0])])


def test_a_probability_too_small_for_a_normal_float_is_zero_but_log_softmax_is_exact():
    policy = Program(lambda x: (x.softmax(0).log(), x.log_softmax(0)), backend="fused")
    by_two, by_one = policy.run(torch.tensor([0.0, -86.0, -90.0]))
    assert by_two.tolist() == pytest.approx([0, -86, -np.inf])
    assert by_one.tolist() == pytest.approx([0, -86, -90])
