"""TD3+BC against numbers worked out on paper."""

import math

import pytest
import torch

import tianshou_like as tl
from tests.policy.paper import assign, backends, bias, linear, steps


def acting_half(critic_weight, critic_bias, **settings):
    """pi(s) = (0.5, 0). The second critic is far lower than the first, which alone must count."""
    policy = linear("td3_bc", **{"actor_every": 1, "critic_lr": 0, **settings})
    assign(policy.actor, [[0.0]], [math.atanh(0.5), 0.0])
    assign(policy.critic1, [critic_weight], [critic_bias])
    assign(policy.critic2, [[0.0]], [-1e3])
    return policy


@backends
def test_the_target_takes_the_lower_target_critic_at_the_target_actors_action(backend):
    policy = linear("td3_bc", gamma=0.5, target_noise=0, backend=backend)
    assign(policy.actor_target, [[0.0]], [math.atanh(0.5), 0.0])
    assign(policy.critic1_target, [[1.0, 4, 0]], [0.0])  # 4 at s' = 2
    assign(policy.critic2_target, [[0.0]], [5.0])
    assign(policy.critic1, [[0.0]], [0.0])
    assign(policy.critic2, [[0.0]], [1.0])
    update = policy.update(steps([[0.0, 0]] * 2, rew=1, obs_next=2, terminated=[False, True]))
    # The targets are 3 and 1.
    assert update.metrics["critic_loss"] == pytest.approx((9 + 1) / 2 + (4 + 0) / 2)
    assert update.priorities == pytest.approx([2.5, 0.5])


def test_the_smoothing_is_scaled_and_clipped_and_stays_in_bounds():
    policy = linear("td3_bc")
    assign(policy.actor_target, [[0.0]], [math.atanh(0.7), 0.0])
    for critic in (policy.critic1_target, policy.critic2_target):
        assign(critic, [[0.0, 1, 0]], [0.0])
    noise = torch.tensor([[1.0, 0], [-10, 0], [2, 0]])
    assert policy.target_value(torch.zeros(3, 1), noise).tolist() == pytest.approx([0.9, 0.2, 1])


@backends
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_actors_loss_is_blind_to_the_scale_of_q_and_averages_over_dimensions(backend, scale):
    policy = acting_half([scale, 2.0 * scale, 0], 0.0, backend=backend)
    metrics = policy.update(steps([[1.0, 1], [0.5, -0.5]], obs=[5, -3])).metrics
    # Q is 6 and -2, so its mean is 2 and its mean size 4. The rows' errors are 1.25 / 2 and 0.25 / 2.
    assert metrics["cloning_error"] == pytest.approx(0.375)
    assert metrics["actor_loss"] == pytest.approx(0.375 - 2.5 * 2 / 4)


@backends
def test_no_gradient_goes_through_lambda(backend):
    # Q / |Q| is constant, so with such a gradient the critic would have no say against the data.
    policy = acting_half([0.0, 1, 0], 1.0, lr=0.1, backend=backend)
    policy.update(steps([[0.0, -1]]))
    assert bias(policy.actor) == pytest.approx([math.atanh(0.5) + 0.1, -0.1])


def test_a_critic_that_says_zero_leaves_plain_cloning():
    assert acting_half([0.0], 0.0).update(steps([[0.0, 0]])).metrics["actor_loss"] == pytest.approx(0.125)


@backends
def test_the_critics_weight_follows_its_schedule(backend):
    policy = acting_half([0.0], 3.0, q_weight=tl.Schedule(0, 10, 100), backend=backend)
    for env_steps in (0, 40):
        policy.set_clock(env_steps)
        loss = policy.update(steps([[0.5, 0]])).metrics["actor_loss"]
        assert loss == pytest.approx(-policy.env_steps / 10, abs=1e-6)


def test_the_actor_and_all_targets_move_at_every_second_update():
    policy = acting_half([0.0], 8.0, actor_every=2, tau=0.25)
    assign(policy.actor_target, [[0.0]], [0.0, 4.0])
    assign(policy.critic1_target, [[0.0]], [0.0])
    seen = []
    for _ in range(4):
        metrics = policy.update(steps([[0.0, 0]])).metrics
        seen.append(("actor_loss" in metrics, bias(policy.actor_target)[1], *bias(policy.critic1_target)))
    assert seen == [(False, 4, 0), (True, 3, 2), (False, 3, 2), (True, 2.25, 3.5)]
