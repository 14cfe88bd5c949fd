"""Batch renormalisation against numbers worked out on paper."""

import math

import pytest
import torch
from torch import nn

import tianshou_like as tl
from tianshou_like.nets import BatchRenorm

ROWS = torch.tensor([[1.0], [5.0]])  # the mean is 3, and the variance 4


def layer_with(mean=0.0, var=1.0, **options):
    layer = BatchRenorm(1, **{"eps": 1e-12, "warmup": 0} | options)
    layer.running_mean.fill_(mean)
    layer.running_var.fill_(var)
    return layer


@pytest.mark.parametrize(
    ("mean", "var", "r", "d"),
    [(1, 16, 0.5, 0.5), (2.9, 0.01, 3, 1), (3, 400, 1 / 3, 0), (-7, 1, 2, 5), (13, 1, 2, -5)],
)
def test_r_and_d_follow_the_running_statistics_within_their_limits(mean, var, r, d):
    layer = layer_with(mean, var)
    nn.init.constant_(layer.weight, 2.0)
    nn.init.constant_(layer.bias, 10.0)
    assert layer(ROWS)[:, 0].tolist() == pytest.approx([2 * (d - r) + 10, 2 * (d + r) + 10])


def test_the_warm_up_is_plain_batch_norm_and_its_count_is_saved():
    first, second = (layer_with(1, 16, warmup=2, momentum=1e-12) for _ in range(2))
    assert first(ROWS)[:, 0].tolist() == [-1, 1]
    second.load_state_dict(first.state_dict())
    assert second(ROWS)[:, 0].tolist() == [-1, 1]
    assert second(ROWS)[:, 0].tolist() == [0, 1]


def test_a_batch_has_a_hundredth_of_the_running_statistics_and_only_in_training():
    layer = BatchRenorm(1)
    layer(ROWS)
    outputs = layer.eval()(ROWS)[:, 0].tolist()
    assert [value.item() for value in layer.buffers()] == pytest.approx([0.03, 1.03, 1])
    assert outputs == pytest.approx([0.97 / math.sqrt(1.031), 4.97 / math.sqrt(1.031)])


def test_the_gradient_goes_through_the_batchs_statistics_and_not_through_r_and_d():
    x = torch.tensor([[-1.0], [-1.0], [1.0], [1.0]], requires_grad=True)
    layer_with(1, 4)(x)[0, 0].backward()
    # With r = 1/2, the first output's slope is r (1[i = 0] - 1/4 - x_0 x_i / 4).
    assert x.grad[:, 0].tolist() == pytest.approx([0.25, -0.25, 0, 0])


def test_during_the_warm_up_all_gradients_are_those_of_torchs_batch_norm():
    x, slopes = torch.randn(2, 7, 3, generator=torch.Generator().manual_seed(0))
    grads = []
    for layer in (BatchRenorm(3), nn.BatchNorm1d(3, eps=1e-3)):
        nn.init.constant_(layer.weight, -1.5)
        loss = (layer(x.requires_grad_()) * slopes).sum()
        grads.append(torch.autograd.grad(loss, [x, *layer.parameters()]))
    for ours, torchs in zip(*grads, strict=True):
        assert torch.allclose(ours, torchs, atol=1e-5)


def test_a_nan_stays_out_of_the_running_statistics():
    layer = layer_with(1, 16)
    layer(torch.tensor([[1.0], [math.nan]]))
    assert layer.eval()(ROWS)[:, 0].tolist() == [0, 1]


def test_one_row_is_refused_in_training():
    with pytest.raises(tl.UsageError, match="2 or more flat rows"):
        BatchRenorm(1)(ROWS[:1])
