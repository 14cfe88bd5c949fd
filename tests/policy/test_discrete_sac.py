"""Discrete SAC's update on numbers worked out on paper, for three actions."""

from math import log

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import tianshou_like as tl
from tests.policy.helpers import BACKENDS
from tests.policy.tabular import STATES, fill, step, tabular


def make(backend="torch", **settings):
    """Each critic is the lower one for some action, so a minimum taken after the sum would show."""
    policy = tabular(tl.DiscreteSACPolicy, 3, backend=backend, **{"lr": 0, "initial_alpha": 2} | settings)
    fill(policy.actor, np.log([0.25, 0.25, 0.5]), np.log([0.5, 0.25, 0.25]))
    fill(policy.critic1, [1, 8, 2], [0, 0, 0])
    fill(policy.critic2, [3, 4, 6], [0, 0, 0])
    fill(policy.critic1_target, [0, 0, 0], [2, 9, 8])
    fill(policy.critic2_target, [0, 0, 0], [6, 4, 9])
    return policy


ENTROPY = 1.5 * log(2)  # at both states
NEXT_VALUE = 0.5 * 2 + 0.25 * 4 + 0.25 * 8 + 2 * ENTROPY
TARGETS = {
    "plain": ({}, 1 + NEXT_VALUE / 2),
    "time limit": ({"truncated": True}, 1 + NEXT_VALUE / 2),
    "terminal": ({"terminated": True}, 1),
    "terminal with no legal action": ({"terminated": True, "mask_next": [False] * 3}, 1),
    "n steps": ({"discount": 0.25}, 1 + NEXT_VALUE / 4),
    "masked": ({"mask_next": [False, True, True]}, 1 + (6 + 2 * log(2)) / 2),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", TARGETS)
def test_the_losses_and_the_priority(case, backend):
    fields, y = TARGETS[case]
    update = make(backend).update(step(weight=0.5, **fields))
    assert update.metrics["critic_loss"] == pytest.approx(0.5 * ((1 - y) ** 2 + (3 - y) ** 2), rel=1e-5)
    assert update.priorities == pytest.approx([(abs(1 - y) + abs(3 - y)) / 2], rel=1e-5)
    assert update.metrics["entropy"] == pytest.approx(ENTROPY)
    assert update.metrics["actor_loss"] == pytest.approx(-(0.25 * 1 + 0.25 * 4 + 0.5 * 2) - 2 * ENTROPY)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_actor_and_the_temperature_heed_only_legal_actions(backend):
    policy = make(backend, lr=1.0, critic_lr=0, optimizer_eps=1.0, target_entropy_ratio=0.75)
    metrics = policy.update(step(mask=[True, True, False])).metrics
    assert metrics["actor_loss"] == pytest.approx(-2.5 - 2 * log(2))
    # Adam's first step is g / (|g| + eps). A logit's gradient is -pi (Q - V), which is 3/4 and -3/4.
    np.testing.assert_allclose(policy.actor.layers[0].bias.detach(), [-3 / 7, 3 / 7, 0], atol=1e-6)
    excess = log(2) - 0.75 * log(2)
    assert log(metrics["alpha"]) == pytest.approx(log(2) - excess / (excess + 1), rel=1e-5)


@pytest.mark.parametrize("ratio", [0.5, 0.98])
def test_the_temperature_steers_the_entropy_to_a_positive_target(ratio):
    policy = make(lr=1.0, optimizer_eps=1.0, target_entropy_ratio=ratio)
    policy.update(step())
    excess = ENTROPY - ratio * log(3)
    assert log(policy.temperature) == pytest.approx(log(2) - excess / (abs(excess) + 1), rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fixed_temperature_stays(backend):
    metrics = make(backend, alpha=0.5, lr=1.0, critic_lr=0).update(step()).metrics
    assert metrics["alpha"] == 0.5
    assert metrics["actor_loss"] == pytest.approx(-2.25 - 0.5 * ENTROPY)


def test_the_targets_move_by_tau_every_target_every_updates():
    policy = make(tau=0.25, target_every=2)
    seen = []
    for _ in range(2):
        policy.update(step())
        seen.append(policy.q_values(torch.from_numpy(STATES), target=True)[:, 0].tolist())
    assert seen == [[[0, 0, 0], [0, 0, 0]], [[0.25, 2, 0.5], [0.75, 1, 1.5]]]


@pytest.mark.parametrize(
    ("legal", "chances"), [([1, 1, 1], [0.25, 0.25, 0.5]), ([1, 0, 1], [1 / 3, 0, 2 / 3])]
)
def test_exploring_draws_from_the_predicted_distribution(legal, chances):
    policy, rows = make(), 20_000
    act = policy.act(STATES[[0] * rows], mask=np.tile(legal, (rows, 1)), rng=np.random.default_rng(0)).act
    np.testing.assert_allclose(np.bincount(act) / rows, chances, rtol=0.04)
    np.testing.assert_allclose(policy.predict_distribution(STATES[:1], mask=[legal]).probs[0], chances, 1e-6)


def test_predictions_use_the_lower_critic_and_the_likeliest_action():
    policy = make()
    assert policy.predict_batch(STATES).tolist() == [2, 0]
    assert policy.predict_q(STATES[:1]).tolist() == [[1, 4, 2]]
    assert policy.predict_value(STATES[:1]).tolist() == [2]


def test_a_box_is_refused_with_advice():
    with pytest.raises(tl.UsageError, match=r"DiscreteSAC needs a Discrete.*SAC or PPO"):
        tl.DiscreteSACPolicy(Box(0, 1, (2,)), Box(-1, 1, (1,)))
