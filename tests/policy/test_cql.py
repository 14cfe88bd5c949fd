"""CQL against numbers worked out on paper."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import tianshou_like as tl
from tests.learning.test_encoders import Encoder
from tests.policy.helpers import OBS, make, observations
from tests.policy.paper import PLANE, assign, backends, bias, linear, steps
from tianshou_like.learning import q_of_many


class Draws:
    """A generator whose normal draws are all 0, and whose uniform ones are all `unit`."""

    def __init__(self, unit):
        self.unit = unit

    def standard_normal(self, shape, dtype):
        return np.zeros(shape, dtype)

    def random(self, shape, dtype):
        return np.full(shape, self.unit, dtype)


def on_a_box(**settings):
    """pi(s) is tanh of N((s, 0), 1). The critics give s + 2 a_0 and 3, and the lower target gives 4 a_0."""
    policy = linear("cql", **settings)
    assign(policy.actor, [[1.0], [0], [0], [0]], [0.0])
    assign(policy.critic1, [[1.0, 2, 0]], [0.0])
    assign(policy.critic2, [[0.0]], [3.0])
    assign(policy.critic1_target, [[0.0]], [100.0])
    assign(policy.critic2_target, [[0.0, 4, 0]], [0.0])
    return policy


def discrete(**settings):
    """Q(s, .) = (s, 1, 2), and the target's is (10, 30, 20)."""
    policy = linear("cql", Discrete(3, start=1), **{"tau": 1e-12, **settings})
    assign(policy.q_net, [[1.0], [0], [0]], [0.0, 1, 2])
    assign(policy.q_net_target, [[0.0]], [10.0, 30, 20])
    return policy


@backends
def test_the_losses_on_a_box(backend):
    policy = on_a_box(gamma=0.5, alpha=0.1, n_action_samples=4, backend=backend)
    policy.rng = Draws(unit=0.125)
    update = policy.update(steps([[0.25, 0]], rew=1, obs_next=math.atanh(0.5)))
    # The target is 1 + 0.5 * 4 * 0.5 = 2, with no entropy in it, and the critics say 0.5 and 3.
    assert update.metrics["td_loss"] == pytest.approx(1.5**2 + 1**2)
    assert update.priorities == pytest.approx([1.25])
    # Four draws each of a_0 = 0 from pi(s), 0.5 from pi(s') and -0.75 from the Box, all scored at s = 0.
    inverse_densities = np.array([2 * math.pi, 2 * math.pi * (1 - 0.5**2), 4])
    first = math.log(4 * inverse_densities @ np.exp([0, 1, -1.5])) - 0.5
    second = math.log(4 * inverse_densities.sum())
    assert update.metrics["conservative_loss"] == pytest.approx(first + second)
    assert update.metrics["actor_loss"] == pytest.approx(-0.1 * math.log(2 * math.pi) - 0)


def test_the_draws_estimate_the_integral_of_exp_q_over_the_box():
    policy = on_a_box(n_action_samples=3000)
    assign(policy.actor, [[1.0], [0], [0], [0]], [0.0, 0, 0.3, 0.3])
    metrics = policy.update(steps([[0.0, 0]] * 2, obs_next=0.3)).metrics
    integrals = 2 * math.sinh(2), 4  # of exp(Q(s, a) - Q(s, the data's action)), for each critic
    wanted = sum(math.log(9000 * integral) for integral in integrals)
    assert metrics["conservative_loss"] == pytest.approx(wanted, abs=0.05)


@backends
@pytest.mark.parametrize(("weight", "change"), [(0, 0.1), (5, -0.1)])
def test_the_penalty_turns_a_critic_from_actions_outside_the_data(backend, weight, change):
    policy = on_a_box(conservative_weight=weight, critic_lr=0.1, backend=backend)
    # The TD error alone asks for a steeper slope, which would raise the values of a_0 > 0 further.
    policy.update(steps([[-0.5, 0]], rew=-2, terminated=True))
    assert policy.critic1.layers[0].weight[0, 1].item() == pytest.approx(2 + change)
    assert bias(policy.actor) == [0] * 4


@backends
@pytest.mark.parametrize(("target_entropy", "change"), [(-2, -0.1), (5, 0.1)])
def test_the_temperature_steers_the_entropy(backend, target_entropy, change):
    policy = on_a_box(lr=0.1, target_entropy=target_entropy, backend=backend)
    policy.update(steps([[0.0, 0]] * 20))
    assert policy.log_alpha.item() == pytest.approx(change)


@backends
def test_the_losses_on_discrete_actions(backend):
    policy = discrete(gamma=0.1, backend=backend)
    update = policy.update(steps([2, 3], rew=[0, 1.5], obs_next=1, terminated=[False, True]))
    # The network picks the last action, which the target scores 20. So the targets are 2 and 1.5.
    assert update.priorities == pytest.approx([1, 0.5])
    assert update.metrics["td_loss"] == pytest.approx((0.5 + 0.125) / 2)
    assert update.metrics["conservative_loss"] == pytest.approx(math.log(1 + math.e + math.e**2) - 1.5)


@backends
def test_only_legal_actions_are_pushed_down_or_bootstrapped_from(backend):
    policy = discrete(gamma=0.1, lr=0.1, backend=backend)
    update = policy.update(steps([2], mask=[[True, True, False]], mask_next=[[True, True, False]]))
    assert update.priorities == pytest.approx([3 - 1])
    assert update.metrics["conservative_loss"] == pytest.approx(math.log(1 + math.e) - 1)
    assert bias(policy.q_net) == pytest.approx([-0.1, 1.1, 2])


def test_the_discrete_penalty_is_weighted_and_the_target_follows():
    policy = discrete(conservative_weight=3, lr=1, optimizer_eps=1, tau=0.5)
    policy.update(steps([2], rew=1, terminated=True, mask=[[False, True, True]], weight=[0.5]))
    gradient = 3 * 0.5 * math.e / (1 + math.e)  # the TD error is 0
    step = gradient / (gradient + 1)
    assert bias(policy.q_net) == pytest.approx([0, 1 + step, 2 - step])
    assert bias(policy.q_net_target) == pytest.approx([5, (31 + step) / 2, (22 - step) / 2])


def test_predictions():
    policy = discrete()
    assert policy.predict_q([[5.0]]).tolist() == [[5, 1, 2]]
    assert policy.predict_q([[5.0], [5.0]], [1, 3]).tolist() == [5, 2]
    assert policy.predict_value([[5.0], [0.0]]).tolist() == [5, 2]
    policy = on_a_box()
    assert policy.predict_q([[1.0], [9.0]], [[0.5, 0]] * 2).tolist() == [2, 3]
    assert policy.predict_value([[0.5]]) == pytest.approx([0.5 + 2 * math.tanh(0.5)])
    with pytest.raises(tl.UsageError, match="one action for each of 1 rows"):
        policy.predict_q([[1.0]], [[0.5, 0]] * 2)


@pytest.mark.parametrize(
    ("space", "name", "value"),
    [(PLANE, "epsilon", 0.5), (PLANE, "q_net", tl.MLP), (Discrete(2), "critic_lr", 0.1)],
)
def test_a_setting_for_the_other_kind_of_action_is_refused(space, name, value):
    with pytest.raises(tl.UsageError, match=f"{name} would do nothing, as the action space is"):
        linear("cql", space, **{name: value})


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (Dict(place=OBS, mode=Discrete(3)), {}),
        (OBS, {"encoder": Encoder}),
        (Dict(picture=Box(0, 255, (36, 36), np.uint8), place=OBS), {}),
    ],
)
def test_many_actions_get_the_values_that_each_would_get_alone(space, settings):
    policy = make("cql", space, PLANE, **settings)
    obs = policy.inputs(policy.features(observations(space, 3, np.random.default_rng(0))))
    actions = torch.linspace(-1, 1, 24).reshape(4, 3, 2)
    alone = torch.stack([policy.critic1(obs, act)[:, 0] for act in actions])
    torch.testing.assert_close(q_of_many(policy.critic1, obs, actions), alone)
