"""QR-DQN's update on numbers worked out on paper. With two quantiles, tau is 1/4 and 3/4."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import tianshou_like as tl
from tests.policy.helpers import BACKENDS
from tests.policy.tabular import STATES, fill, step, tabular


def make(backend="torch", **settings):
    """At s', the target prefers action 0 by its mean though not by its highest quantile; the network, 1."""
    policy = tabular(tl.QRDQNPolicy, n_quantiles=2, backend=backend, **{"lr": 0} | settings)
    fill(policy.q_net, [[2.5, 1], [0, 0]], [[0, 0], [1, 1]])  # crossed, so that sorting them would show
    fill(policy.q_net_target, [[9, 9], [9, 9]], [[2, 6], [-4, 8]])
    return policy


# The estimates are (2.5, 1). A loss sums over them the mean over targets of |tau - 1(u < 0)| huber(u).
BOOTSTRAPPED = (0.75 * 0.125 + 0.25 * 1) / 2 + (0.75 * 0.5 + 0.75 * 2.5) / 2  # y = (2, 4)
OTHER_ACTION = (0.75 * 3 + 0.25 * 2) / 2 + (0.25 * 1.5 + 0.75 * 3.5) / 2  # y = (-1, 5)
CASES = {
    "plain": ({}, {}, BOOTSTRAPPED, 1.25),
    "time limit": ({}, {"truncated": True}, BOOTSTRAPPED, 1.25),
    "terminal": ({}, {"terminated": True}, 0.75 * 1, 0.75),  # y = (1, 1)
    "weighted": ({}, {"weight": 0.5}, BOOTSTRAPPED / 2, 1.25),
    "masked": ({}, {"mask_next": [False, True]}, OTHER_ACTION, 0.25),
    "double": ({"double": True}, {}, OTHER_ACTION, 0.25),
    "double and masked": ({"double": True}, {"mask_next": [True, False]}, BOOTSTRAPPED, 1.25),
    "n steps": ({}, {"rew": 0.5, "discount": 0.25}, (0.75 + 0.75 * 0.125) / 2 + 0.75 * 0.5 / 2, 0.25),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_priority(case, backend):
    settings, fields, loss, priority = CASES[case]
    update = make(backend, **settings).update(step(**fields))
    assert update.metrics["loss"] == pytest.approx(loss)
    assert update.metrics["q"] == pytest.approx(1.75)
    assert update.priorities == pytest.approx([priority])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_first_step_shows_the_summed_gradient_against_adams_epsilon(backend):
    policy = make(backend, lr=1.0, optimizer_eps=1.0)
    policy.update(step())
    gradient = np.array([(0.75 * 0.5 - 0.25 * 1) / 2, -0.75, 0, 0])
    moved = policy.q_net.layers[0].bias.detach().numpy()
    np.testing.assert_allclose(moved, -gradient / (abs(gradient) + 1), rtol=1e-5)


def test_the_target_is_copied_every_target_every_updates():
    policy = make(lr=0.1, target_every=2)
    copied = []
    for _ in range(4):
        policy.update(step())
        copied.append(torch.equal(policy.q_net.layers[0].weight, policy.q_net_target.layers[0].weight))
    assert copied == [False, True, False, True]


def test_acting_and_predicting_use_the_mean_quantile():
    policy = make("fused")
    fill(policy.q_net, [[2, 6], [-4, 8]], [[0, 0], [1, 2]])
    assert policy.predict_q(STATES).tolist() == [[4, 2], [0, 1.5]]
    assert policy.predict_value(STATES).tolist() == [4, 1.5]
    assert policy.predict_batch(STATES).tolist() == [0, 1]
    assert policy.predict(STATES[0], mask=[False, True]) == 1


def test_a_box_is_refused_with_advice():
    with pytest.raises(tl.UsageError, match=r"QRDQN needs a Discrete.*SAC"):
        tl.QRDQNPolicy(Box(0, 1, (2,)), Box(-1, 1, (1,)))
