"""Noisy layers, on numbers worked out on paper."""

import pytest
import torch
from torch import nn

import tianshou_like as tl
from tianshou_like.nets import NoisyLinear, make_noisy, noise_size, perturbed


def layer():
    """Four inputs and one output, with all means 1 and all standard deviations 3 / sqrt(4)."""
    linear = nn.Linear(4, 1)
    nn.init.ones_(linear.weight)
    nn.init.ones_(linear.bias)
    return NoisyLinear(linear, sigma=3)


def test_the_noise_is_factorised_and_lasts_for_the_block():
    noisy, x = layer(), torch.tensor([[1.0, 2, 3, 4]])
    with perturbed(noisy, torch.tensor([4.0, -1, 0, 9, -4])):  # f gives (2, -1, 0, 3) and -2
        assert noisy(x).item() == 11 + 1.5 * -2 * (2 - 2 + 0 + 12 + 1)
    assert noisy(x).item() == 11


@pytest.mark.parametrize("bias", [True, False])
def test_a_row_of_noise_for_each_row_equals_a_draw_for_each(bias):
    generator = torch.Generator().manual_seed(0)
    net = make_noisy(nn.Sequential(nn.Linear(3, 5, bias), nn.Tanh(), nn.Linear(5, 2, bias)))
    x, noise = torch.randn(4, 3, generator=generator), torch.randn(4, 15, generator=generator)
    with perturbed(net, noise):
        together = net(x)
    for row in range(4):
        with perturbed(net, noise[row]):
            torch.testing.assert_close(net(x)[row], together[row])


def test_a_layer_over_sequences_takes_the_first_rows_noise():
    noisy, x, noise = layer(), torch.ones(2, 2, 4), torch.tensor([[1.0] * 5, [4.0] * 5])
    with perturbed(noisy, noise):
        assert noisy(x).flatten().tolist() == [5 + 1.5 * 5] * 4


def test_shared_layers_stay_shared_and_frozen_ones_plain():
    shared, frozen = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    net = make_noisy(nn.Sequential(frozen, shared, nn.Sequential(shared)))
    assert net[0] is frozen
    assert net[1] is net[2][0]
    assert net[1].weight is shared.weight
    assert noise_size(net) == 4


def test_noise_of_another_size_is_refused():
    with pytest.raises(tl.UsageError, match="take 5 numbers"), perturbed(layer(), torch.zeros(4)):
        pass
