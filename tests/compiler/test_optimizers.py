"""A replayed optimiser's step equals that of torch's own optimisers, and that of the torch backend."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.compiler.programs import Program, make

NET = nn.Sequential(nn.Linear(3, 19), nn.Tanh(), nn.Linear(19, 1))
for weight in NET.parameters():
    weight.data.copy_(torch.linspace(-1, 0.7, weight.numel()).view(weight.shape))


class Learner(Program):
    def __init__(self, module=NET, **settings):
        super().__init__(None, module, **settings)
        self.add_optimizer("net", "module")

    @tl.compiled
    def learn(self, x, y, lr, limit=math.inf):
        loss = (self.module(x) - y).square().mean()
        return self.optimizers["net"].minimize(loss, lr, unless=loss > limit)


def steps(n):
    rng = np.random.default_rng(0)
    return [(*make("f9x3 f9x1", rng), 0.01 / (1 + i)) for i in range(n)]


def assert_same_state(fused, plain):
    assert fused.backend == "fused"
    parts = [{key: x.get_state()[key] for key in ("weights", "optimizers")} for x in (fused, plain)]
    torch.testing.assert_close(*parts, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize(
    ("kind", "options", "reference"),
    [
        ("adam", {}, torch.optim.Adam),
        ("adam", {"betas": (0.5, 0.9), "weight_decay": 0.1}, torch.optim.Adam),
        ("adam", {"betas": (0.0, 0.0)}, torch.optim.Adam),
        ("adamw", {}, torch.optim.AdamW),
        ("adamw", {"betas": (0.8, 0.99), "weight_decay": 2.0}, torch.optim.AdamW),
        ("rmsprop", {}, torch.optim.RMSprop),
        ("rmsprop", {"weight_decay": 0.1}, torch.optim.RMSprop),
        ("rmsprop_tf", {"weight_decay": 0.1}, None),
    ],
)
def test_steps_equal_those_of_torch(kind, options, reference, max_grad_norm):
    settings = {"optimizer": kind, "max_grad_norm": max_grad_norm, **options}
    fused, plain = (Learner(backend=backend, **settings) for backend in ("fused", "torch"))
    for step in steps(6):
        assert float(fused.learn(*step)) == pytest.approx(float(plain.learn(*step)), rel=1e-4)
    assert_same_state(fused, plain)
    if reference:
        net = copy.deepcopy(NET)
        optimizer = reference(net.parameters(), **options)
        for x, y, optimizer.param_groups[0]["lr"] in steps(6):
            optimizer.zero_grad()
            (net(x) - y).square().mean().backward()
            nn.utils.clip_grad_norm_(net.parameters(), max_grad_norm or math.inf)
            optimizer.step()
        torch.testing.assert_close(fused.module.state_dict(), net.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("limits", [(0.0, 1e9, 0.0, 1e9), (1e9, 0.0, 0.0, 1e9)])
def test_unless_is_decided_at_each_replay(limits):
    fused, plain = Learner(backend="fused"), Learner(backend="torch")
    for step, limit in zip(steps(4), limits):
        assert float(fused.learn(*step, limit)) == pytest.approx(float(plain.learn(*step, limit)), rel=1e-4)
    assert fused.optimizers["net"].steps == 2
    assert_same_state(fused, plain)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_step_that_is_not_finite_moves_nothing(bad):
    policy = Learner(backend="fused")
    (x, y, lr), second = steps(2)
    policy.learn(*second)
    before = copy.deepcopy(policy)
    y[4] = bad
    with pytest.raises(tl.DivergenceError, match="the net loss is"):
        policy.learn(x, y, lr)
    assert_same_state(policy, before)


@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_idle_moments_reach_zero_without_becoming_denormal(kind):
    policy = Learner(nn.Linear(19, 1, bias=False), backend="fused", optimizer=kind, weight_decay=0.0)
    (moments,) = policy.optimizers["net"].moments.values()
    used = [moment.fill_(1e-29).numpy() for moment in (moments if kind == "adam" else moments[1:])]
    x, y = torch.zeros(1, 19), torch.zeros(1, 1)
    for _ in range(2400):
        policy.learn(x, y, 1e-3)
        assert all(((moment == 0) | (moment >= np.finfo(np.float32).tiny)).all() for moment in used)
    assert not np.any(used)
    assert policy.backend == "fused"
