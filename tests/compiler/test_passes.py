"""Narrowed products and blocked chains: that they happen, and compute what torch does."""

import numpy as np
import pytest
import torch

from tests.compiler.programs import assert_replays, make, with_gradients
from tianshou_like.compiler import passes
from tianshou_like.kernels import encoding
from tianshou_like.learning import quantile_huber_loss


@pytest.fixture
def code(monkeypatch):
    """The instructions of every plan that the test makes."""
    found, block_chains = [], passes.block_chains

    def keeping(*arguments):
        found.extend(blocked := block_chains(*arguments))
        return blocked

    monkeypatch.setattr(passes, "block_chains", keeping)
    return found


def calls(spec):
    return [make(spec, np.random.default_rng(seed)) for seed in range(2)]


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        (lambda x, w, b: (x @ w)[:, 3:8] * 2, 5),
        (lambda x, w, b: torch.addmm(b, x, w.t().contiguous().t())[1:, 70:].exp(), 10),
        (lambda x, w, b: (x.t().contiguous().t() @ w)[:, 2:12:3].sum(0) + 1, 10),
        (lambda x, w, b: (y := torch.addmm(b, x, w))[:, 4:6].mul_(3) + y[:, 8:10].flip(0), 6),
        (lambda x, w, b: (x @ w)[:, 8:10].flip(1), 80),
        (lambda x, w, b: (x @ w).diagonal() + 1, 80),
        (lambda x, w, b: (x @ w).flatten()[78:82] + 1, 80),
        (lambda x, w, b: (x @ w)[:, :3], 80),
        (lambda x, w, b: (x @ w)[:1, :4] @ w[:, :2].contiguous(), 80),
    ],
)
def test_a_product_computes_only_the_columns_that_are_read(function, columns, code):
    assert passes.MIN_SAVED <= 70
    assert_replays(function, calls("f6x4 f4x80 f80"), rtol=1e-4)
    assert next(x.sizes[2] for x in code if x.opcode == encoding.MATMUL) == columns


def test_a_pairwise_loss_runs_in_blocks(code):
    assert_replays(with_gradients(quantile_huber_loss), calls("f2x70x25 f70x46 p70"))
    assert max(x.inputs[0].size for x in code if x.opcode == encoding.MAP) in passes.BLOCKS


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * y).exp().sum(-1),
        lambda x, y: (z := x * y) - z.sum(-1, keepdim=True),
        lambda x, y: (z := x + y) * z.flip(0),
        lambda x, y: (z := x + y) * z.transpose(0, 1),
        lambda x, y: (z := x + y) - z[3],
        lambda x, y: (x.flip(0) + y, x.clone().mul_(2).add_(1)),
        lambda x, y: (z := y + 1, x.detach() * z, z.mul_(2) * x.detach()),
        lambda x, y: ((z := x.exp()) + 1, z[0].sum(), z * y.sin()),
    ],
)
def test_a_block_never_reads_what_another_has_yet_to_write(function, monkeypatch):
    monkeypatch.setattr(passes, "LARGE", 100)
    monkeypatch.setattr(passes, "BLOCKS", range(3, 20))
    assert_replays(with_gradients(function), calls("u6x6x5 u5"), atol=1e-5)
