"""Rainbow's update on numbers worked out on paper, for the atoms (0, 1, 2), and each of its switches."""

from math import log

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import BACKENDS
from tests.policy.tabular import STATES, fill, step, tabular
from tianshou_like.learning import project_onto_support

C51 = {"double": False, "dueling": False, "noisy": False, "n_step": 1}
ESTIMATE = [0.5, 0.3, 0.2]


def make(backend="torch", **settings):
    """At s', the target prefers action 0, whose mean is 1.4, and the network prefers action 1."""
    support = {"n_atoms": 3, "v_min": 0, "v_max": 2}
    policy = tabular(tl.RainbowPolicy, backend=backend, lr=0, **support, **C51 | settings)
    if not policy.dueling:
        fill(policy.q_net, np.log([ESTIMATE, [0.1, 0.1, 0.8]]), np.log([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]]))
        fill(policy.q_net_target, np.zeros(6), np.log([[0.2, 0.2, 0.6], [0.6, 0.3, 0.1]]))
    return policy


CASES = {  # with the target's probabilities
    "between atoms": ({}, {"rew": 0.25}, [0.2 * 0.75 + 0.2 * 0.25, 0.05 + 0.15 + 0.6 * 0.75, 0.6 * 0.25]),
    "on atoms": ({}, {}, [0, 0.3, 0.7]),  # the returns are (1, 1.5, 2)
    "time limit": ({}, {"truncated": True}, [0, 0.3, 0.7]),
    "terminal": ({}, {"terminated": True}, [0, 1, 0]),
    "below the support": ({}, {"rew": -0.75}, [0.85, 0.15, 0]),
    "above the support": ({}, {"rew": 7.0}, [0, 0, 1]),
    "n steps": ({}, {"discount": 0.25}, [0, 0.2 + 0.15 + 0.3, 0.05 + 0.3]),
    "masked": ({}, {"mask_next": [False, True]}, [0, 0.75, 0.25]),
    "double": ({"double": True}, {}, [0, 0.75, 0.25]),
    "double and masked": ({"double": True}, {"mask_next": [True, False]}, [0, 0.3, 0.7]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_loss_is_weighted_and_the_priority_is_not(case, backend):
    settings, fields, target = CASES[case]
    cross_entropy = -sum(m * log(p) for m, p in zip(target, ESTIMATE))
    update = make(backend, **settings).update(step(weight=0.5, **fields))
    assert update.priorities == pytest.approx([cross_entropy], rel=1e-5)
    assert update.metrics["loss"] == pytest.approx(cross_entropy / 2, rel=1e-5)
    assert update.metrics["edge_mass"] == pytest.approx(target[0] + target[2], abs=1e-6)
    assert update.metrics["q"] == pytest.approx(0.7, rel=1e-5)


def test_the_projection_keeps_all_mass_and_the_clipped_mean():
    generator = torch.Generator().manual_seed(0)
    atoms = torch.linspace(-10, 10, 51)
    returns = torch.cat([atoms[None], 12 * torch.randn(30, 51, generator=generator)])
    probs = torch.randn(31, 51, generator=generator).softmax(1)
    projected = project_onto_support(returns, probs, -10, 10)
    assert (projected >= 0).all()
    torch.testing.assert_close(projected[0], probs[0])
    torch.testing.assert_close(projected.sum(1), torch.ones(31))
    torch.testing.assert_close(projected @ atoms, (probs * returns.clamp(-10, 10)).sum(1))
    with pytest.raises(tl.UsageError, match="one shape"):
        project_onto_support(returns[:, :1], probs, -10, 10)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_in_the_target_is_a_divergence(backend):
    with pytest.raises(tl.DivergenceError):
        make(backend).update(step(rew=np.nan))


def test_dueling_joins_logits_and_takes_the_mean_over_actions():
    policy = make(dueling=True)
    # The advantages' mean is log (2, 1, 1), so the logits are log (2, 2, 4) and log (1/2, 2, 1/4).
    fill(policy.q_net, np.log([[4, 1, 4], [1, 1, 0.25], [1, 2, 1]]), np.zeros(9))
    np.testing.assert_allclose(policy.predict_q(STATES[:1]), [[10 / 8, 2.5 / 2.75]], rtol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_choice_the_target_and_the_estimate_each_draw_their_own_noise(backend):
    noisy = make(backend, noisy=True, double=True, noisy_sigma=3.0)
    plain = make(double=True)
    twin = np.random.default_rng()
    twin.bit_generator.state = noisy.rng.bit_generator.state

    def logits(net, state, draw):
        f = np.sign(draw) * np.sqrt(abs(draw))
        return net.layers[0].weight[:, state].detach().numpy() + 3 / 2**0.5 * f[2:] * (f[state] + 1)

    for _ in range(8):
        for_choice, for_target, for_estimate = twin.standard_normal((3, 8), np.float32)
        fill(plain.q_net, logits(noisy.q_net, 0, for_estimate), logits(noisy.q_net, 1, for_choice))
        fill(plain.q_net_target, np.zeros(6), logits(noisy.q_net_target, 1, for_target))
        assert noisy.update(step()).priorities == pytest.approx(plain.update(step()).priorities, rel=1e-4)


def test_noise_explores_row_by_row_and_evaluation_has_none():
    policy = make("fused", noisy=True, noisy_sigma=3.0)
    obs = STATES[[0] * 64]
    assert policy.epsilon == 0
    assert set(policy.act(obs, rng=np.random.default_rng(0)).act) == {0, 1}
    assert set(policy.act(obs, mask=np.tile([True, False], (64, 1)), rng=np.random.default_rng(0)).act) == {0}
    assert set(policy.act(obs).act) == {1}
    np.testing.assert_allclose(policy.predict_q(obs[:1]), [[0.7, 1.7]], rtol=1e-6)


def test_without_noise_it_explores_by_epsilon():
    policy = make()
    assert not any("sigma" in name for name in policy.state_dict())
    assert set(policy.act(STATES[[0] * 64], rng=np.random.default_rng(0)).act) == {0, 1}


def test_a_users_network_becomes_noisy():
    policy = tl.RainbowPolicy(
        Box(0, 1, (2,)), Discrete(2), n_atoms=3, q_net=nn.Linear(2, 9), normalize_obs=False
    )
    before = policy.q_net.weight_sigma.detach().clone()
    policy.update(step())
    assert not torch.equal(policy.q_net.weight_sigma, before)


@pytest.mark.parametrize(
    ("settings", "is_prioritized"),
    [({}, True), ({"preset": "plain"}, True), (C51 | {"prioritized": False}, False)],
)
def test_train_prioritises_unless_told_not_to(settings, is_prioritized):
    buffers = []
    small = {
        "total_steps": 24,
        "start_steps": 8,
        "buffer_size": 99,
        "step_per_collect": 8,
        "eval_every": None,
    }
    small |= {"callbacks": [lambda trainer: buffers.append(trainer.collector.buffer)], "backend": "torch"}
    tl.train("rainbow", "CartPole-v1", progress=False, **small, **settings)
    assert buffers[-1].prioritized == is_prioritized


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"v_min": 10}, "v_min must be below v_max"),
        ({"n_atoms": 1}, "n_atoms"),
        ({"noisy": False, "noisy_sigma": 0.1}, "noisy_sigma needs noisy"),
        ({"q_net": nn.Linear(2, 153).requires_grad_(False)}, "noisy needs a trainable"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.RainbowPolicy(Box(0, 1, (2,)), Discrete(2), **settings)
