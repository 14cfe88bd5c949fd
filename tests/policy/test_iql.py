"""IQL against numbers worked out on paper."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from tests.policy.paper import assign, backends, bias, linear, steps

LOG_2PI = math.log(2 * math.pi)


def on_paper(**settings):
    """V(s) = s and pi's mean is 0. The lower target critic gives a_0, and the critics 0 and 1."""
    policy = linear("iql", **settings)
    assign(policy.value_net, [[1.0]], [0.0])
    assign(policy.actor, [[0.0]], [0.0])
    assign(policy.critic1_target, [[0.0]], [1e3])
    assign(policy.critic2_target, [[0.0, 1, 0]], [0.0])
    assign(policy.critic1, [[0.0]], [0.0])
    assign(policy.critic2, [[0.0]], [1.0])
    return policy


@backends
def test_the_three_losses(backend):
    policy = on_paper(gamma=0.5, backend=backend)
    batch = steps([[1.0, 0], [0, 0]], obs=[0, 2], rew=1, obs_next=4, terminated=[False, True])
    update = policy.update(batch)
    # The advantages are 1 and -2, and the targets 3 and 1.
    assert update.metrics["value_loss"] == pytest.approx((0.7 * 1 + 0.3 * 4) / 2)
    assert update.metrics["critic_loss"] == pytest.approx((9 + 1) / 2 + (4 + 0) / 2)
    assert update.priorities == pytest.approx([2.5, 0.5])
    first, second = math.exp(3) * (0.5 + LOG_2PI), math.exp(-6) * LOG_2PI
    assert update.metrics["actor_loss"] == pytest.approx((first + second) / 2)


@backends
def test_importance_weights_reach_the_value_and_the_actor(backend):
    metrics = on_paper(backend=backend).update(steps([[1.0, 0], [0, 0]], obs=[0, 2], weight=[0, 0.5])).metrics
    assert metrics["value_loss"] == pytest.approx(0.5 * 0.3 * 4 / 2)
    assert metrics["actor_loss"] == pytest.approx(0.5 * math.exp(-6) * LOG_2PI / 2)


@backends
@pytest.mark.parametrize("advantage", [2, 1e4])
def test_a_weight_is_limited_even_where_it_overflows(backend, advantage):
    metrics = on_paper(backend=backend).update(steps([[0.0, 0]], obs=-advantage)).metrics
    assert metrics["actor_loss"] == pytest.approx(100 * LOG_2PI)


@backends
def test_each_part_steps_at_its_own_rate_from_the_value_as_it_was(backend):
    policy = on_paper(lr=0.01, critic_lr=0.5, tau=0.5, backend=backend)
    metrics = policy.update(steps([[0.25, -1.0]], rew=-0.1)).metrics
    assert bias(policy.value_net) == pytest.approx([0.5])
    assert bias(policy.critic1) == pytest.approx([-0.5])  # the new value would have raised it
    assert bias(policy.critic2_target) == pytest.approx([0.25])
    assert bias(policy.actor) == pytest.approx([0.01, -0.01])
    assert policy.log_std[0].item() == pytest.approx(-0.01)
    assert metrics["actor_loss"] == pytest.approx(math.exp(0.75) * (1.0625 / 2 + LOG_2PI))


def test_the_value_settles_at_the_expectile():
    policy = on_paper(expectile=0.9, critic_lr=0.02, tau=1e-12)
    for _ in range(300):
        policy.update(steps([[0.0, 0], [1, 0]]))
    assert policy.predict_value([[0.0]]) == pytest.approx([0.9], abs=1e-3)  # 0.9 (1 - v) = 0.1 v


def test_it_explores_by_the_gaussian_that_it_predicts():
    policy = linear("iql", Box(0, 20, (2,)))
    assign(policy.actor, [[0.0]], [math.atanh(0.5), 0.0])
    with torch.no_grad():
        policy.log_std.copy_(torch.tensor([math.log(0.1), -30]))
    obs, wanted = np.zeros((5000, 1), np.float32), [1, 10 * math.exp(-5)]
    drawn = policy.act(obs, rng=np.random.default_rng(0)).act
    assert drawn.mean(0) == pytest.approx([15, 10], abs=0.05)
    assert drawn.std(0) == pytest.approx(wanted, rel=0.04)
    distribution = policy.predict_distribution(obs[:1])
    assert distribution.mean[0].tolist() == pytest.approx([15, 10])
    assert distribution.stddev[0].tolist() == pytest.approx(wanted)
