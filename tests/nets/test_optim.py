import numpy as np
import pytest
import torch

import tianshou_like as tl


@pytest.mark.parametrize(
    ("kind", "reference"), [("adam", torch.optim.Adam), ("rmsprop", torch.optim.RMSprop)]
)
def test_steps_equal_those_of_torch_with_clipping(kind, reference):
    ours, theirs = (tl.MLP(3, (4,), 2, seed=0) for _ in range(2))
    optimizer = tl.Optimizer("test", dict(ours.named_parameters()), kind=kind, eps=1e-3, max_grad_norm=0.7)
    other = reference(theirs.parameters(), lr=0.01, eps=1e-3)
    for step in range(6):
        x = torch.randn(8, 3, generator=torch.Generator().manual_seed(step)) * 3**step / 10
        norm = optimizer.minimize(ours(x).square().mean(), 0.01)
        other.zero_grad()
        theirs(x).square().mean().backward()
        assert norm == pytest.approx(
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.7).item(), rel=1e-5
        )
        other.step()
    for got, wanted in zip(ours.parameters(), theirs.parameters()):
        np.testing.assert_allclose(got.detach(), wanted.detach(), atol=1e-6)


def test_tensorflow_rmsprop_on_paper():
    weight = torch.nn.Parameter(torch.zeros(1))
    tl.Optimizer("test", {"w": weight}, kind="rmsprop_tf", eps=2.01).minimize(10 * weight.sum(), 0.1)
    # The accumulator is 0.99 * 1 + 0.01 * 100, and with epsilon the root is 2.
    assert weight.item() == pytest.approx(-0.1 * 10 / 2)


def test_mlp_joins_its_inputs_and_places_its_layers():
    net = tl.MLP(7, (4, 3), 2, activation="silu", norm="layer", seed=0)
    assert [type(layer).__name__ for layer in net.layers] == ["Linear", "LayerNorm", "SiLU"] * 2 + ["Linear"]
    x = torch.arange(14.0).reshape(2, 7)
    assert (net({"a": x[:, :4].reshape(2, 2, 2), "b": (x[:, 4],)}, x[:, 5:]) == net.layers(x)).all()
