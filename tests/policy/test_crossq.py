"""CrossQ's target and losses against numbers worked out on paper."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, assert_same_weights, learn, make, make_raw, weights
from tests.policy.paper import UNIT
from tianshou_like.learning.settings import search_space
from tianshou_like.nets import BatchRenorm

backends = pytest.mark.parametrize("backend", BACKENDS)


def linear_crossq(**settings):
    """With z the normalised observation, the critics are z and 3 z + 1, and the action is tanh(noise)."""
    still = {"alpha": 0.0, "gamma": 0.5, "lr": 0, "hidden_sizes": ()}
    policy = make_raw("crossq", UNIT, UNIT, **still | settings)
    lines = {
        "actor": ([[0.0], [0.0]], [0.0, 0.0]),
        "critic1": ([[1.0, 0]], [0.0]),
        "critic2": ([[3.0, 0]], [1.0]),
    }
    for name, (weight, bias) in lines.items():
        renorm, linear = getattr(policy, name).layers
        renorm.eps = 1e-12
        linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return policy


def two_steps(**fields):
    """From 1 to 5, twice. Together these have the mean 3 and the variance 4, so z goes from -1 to 1."""
    obs = np.ones((2, 1), np.float32)
    flags = {"terminated": np.array([False, True]), "truncated": np.array([True, False])}
    return tl.Batch(obs=obs, act=0 * obs, rew=np.array([2.0, 4.0]), obs_next=5 * obs, **flags, **fields)


@backends
def test_one_pass_normalises_steps_and_successors_together(backend):
    policy = linear_crossq(backend=backend)
    update = policy.update(two_steps(weight=np.array([1.0, 0.5])))
    # Q is (-1, -2) and then (1, 4), so the targets are 2 + 0.5 x 1, and 4 at the terminal state.
    assert update.priorities.tolist() == pytest.approx([(3.5 + 4.5) / 2, (5 + 6) / 2])
    assert update.metrics["critic_loss"] == pytest.approx((3.5**2 + 4.5**2 + 0.5 * (5**2 + 6**2)) / 2)
    renorm = policy.critic1.layers[0]
    assert (renorm.running_mean[0].item(), renorm.batches.item()) == pytest.approx((0.03, 1))
    assert policy.backend == backend


@backends
def test_the_target_pays_for_entropy_and_takes_no_gradient(backend):
    policy = linear_crossq(alpha=2.0, backend=backend)
    policy.rng = np.random.default_rng(0)
    noise = np.random.default_rng(0).standard_normal(2, np.float32)[0]
    log_prob = -(noise**2) / 2 - math.log(2 * math.pi) / 2 - math.log(1 - math.tanh(noise) ** 2)
    targets = np.array([2 + 0.5 * (1 - 2 * log_prob), 4])
    assert policy.update(two_steps()).priorities == pytest.approx(targets + 1.5)
    # Adam's first moment is half the gradient, which for the bias is 2 mean(Q - y).
    moment = policy.optimizers["critic"].moments["critic1.layers.1.bias"][0]
    assert moment.item() == pytest.approx(np.mean(-1 - targets))


@backends
def test_the_critics_judge_the_actor_by_their_running_statistics(backend):
    policy = linear_crossq(actor_every=1, renorm_momentum=0.5, backend=backend)
    z = (1 - 1.5) / math.sqrt(2.5)  # halfway from the mean 0 and the variance 1 to the batch's
    assert policy.update(two_steps()).metrics["actor_loss"] == pytest.approx(-min(z, 3 * z + 1))
    assert policy.critic1.layers[0].batches == 1


@backends
def test_the_actor_and_its_statistics_move_only_at_every_third_update(backend):
    policy, moved = make_raw("crossq", backend=backend), []
    for seed in range(6):
        before = weights(policy)
        after = weights(learn(policy, [seed]))
        moved.append({name.split(".")[0] for name in before if (before[name] != after[name]).any()})
    critics = {"critic1", "critic2"}
    assert moved == [critics, critics, critics | {"actor", "log_alpha"}] * 2
    assert (policy.actor.layers[0].batches, policy.critic2.layers[0].batches) == (2, 6)


def test_renormalisation_is_on_the_inputs_and_after_each_activation():
    policy = make("crossq", hidden_sizes=(8,), critic_hidden_sizes=(9,))
    for net, width in ((policy.actor, 8), (policy.critic1, 9)):
        assert [*map(type, net.layers)] == [BatchRenorm, nn.Linear, nn.ReLU, BatchRenorm, nn.Linear]
        assert net.layers[1].out_features == width


def test_it_runs_fused_and_resumes_across_the_end_of_the_warm_up(tmp_path):
    settings = {"renorm_warmup": 2, "actor_every": 1, "optimizer_eps": 1e-3}
    whole = learn(make("crossq", **settings), range(4))
    assert whole.backend == "fused"
    assert_same_weights(whole, learn(make("crossq", backend="torch", **settings), range(4)), atol=2e-5)
    learn(make("crossq", **settings), [0]).save(tmp_path / "policy.h5")
    assert_same_weights(whole, learn(tl.load_policy(tmp_path / "policy.h5"), [1, 2, 3]), atol=0)
    plain = learn(make("crossq", **settings | {"renorm_warmup": 4}), range(4))
    assert not torch.allclose(plain.critic1.layers[1].weight, whole.critic1.layers[1].weight, atol=1e-4)


def test_there_are_no_target_networks_to_set_or_tune():
    assert "tau" not in search_space(tl.CrossQPolicy, 1000)
    with pytest.raises(tl.UsageError, match="tau"):
        make("crossq", tau=0.01)
    with pytest.raises(tl.UsageError, match="no target critics"):
        make("crossq").q_values(torch.zeros(1, 5), torch.zeros(1, 3), target=True)
