"""TQC's target and losses against numbers worked out on paper."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import tianshou_like as tl
from examples.tqc import TQC
from tests.policy.helpers import BACKENDS, assert_same_weights, batch_for, learn, make, make_raw
from tests.policy.paper import UNIT, one_step, set_outputs
from tianshou_like.learning import files

backends = pytest.mark.parametrize("backend", BACKENDS)


def constant_tqc(quantiles, targets, **settings):
    """Each critic gives fixed quantiles, and the actor a standard normal before the squashing."""
    sizes = {"n_critics": len(quantiles), "n_quantiles": len(quantiles[0]), "hidden_sizes": ()}
    policy = make_raw("tqc", UNIT, UNIT, **{"alpha": 0.0, "gamma": 0.5, "lr": 0, **sizes, **settings})
    set_outputs(policy.actor, [0.0, 0.0])
    nets = policy.critics.networks() + policy.critics.networks(target=True)
    for net, values in zip(nets, quantiles + targets):
        set_outputs(net, values)
    return policy


def test_the_target_pools_all_critics_and_then_drops_some_for_each():
    targets = [[30.0, 10.0, 20.0], [1.0, 3.0, 2.0]]
    policy = constant_tqc([[0.0] * 3] * 2, targets, n_dropped=1, alpha=2.0)
    kept = policy.target_value(torch.zeros(1, 1), torch.zeros(1, 1))
    # Dropping within each critic would keep 1, 2, 10 and 20. At the mean, -2 log pi is log(2 pi).
    assert kept[0].tolist() == pytest.approx(np.array([1, 2, 3, 10]) + math.log(2 * math.pi))


@backends
def test_the_critic_loss_is_a_mean_over_critics_quantiles_and_samples(backend):
    policy = constant_tqc([[0.0, 2.5], [2.0, 6.0]], [[2.0, 50.0], [40.0, 6.0]], n_dropped=1, backend=backend)
    # The samples are y = 1 + 0.5 (2, 6) = (2, 4), and the fractions 1/4 and 3/4.
    first = (1.5 + 3.5) / 4 + (0.125 * 1 / 4 + 1.0 * 3 / 4)
    second = (0 + 1.5) / 4 + (3.5 + 1.5) / 4
    update = policy.update(one_step(rew=1.0, weight=np.array([0.5])))
    assert update.metrics["critic_loss"] == pytest.approx(0.5 * (first + second) / 8)
    assert update.priorities.tolist() == pytest.approx([(abs(1.25 - 3) + abs(4 - 3)) / 2])
    assert policy.backend == backend


@backends
def test_only_termination_stops_bootstrapping(backend):
    def target(**fields):
        policy = constant_tqc([[0.0]], [[8.0]], n_dropped=0, backend=backend)
        return policy.update(one_step(rew=1.0, **fields)).priorities[0]

    assert target() == 5
    assert target(discount=np.array([0.25])) == 3
    assert target(terminated=True) == 1


@backends
def test_the_actor_climbs_the_mean_of_all_quantiles(backend):
    quantiles = [[0.0, 1.0, 20.0], [2.0, 3.0, 4.0]]
    policy = constant_tqc(quantiles, [[-9.0] * 3] * 2, n_dropped=1, alpha=0.5, backend=backend)
    metrics = policy.update(one_step()).metrics
    assert metrics["actor_loss"] == pytest.approx(-0.5 * metrics["entropy"] - 5)


def test_critics_settle_on_the_quantiles_of_the_reward():
    policy = constant_tqc([[0.0, 0.0]], [[0.0, 0.0]], n_dropped=0, critic_lr=0.5)
    batch = batch_for(policy, 101)
    batch.obs, batch.act = np.zeros_like(batch.obs), np.zeros_like(batch.act)
    batch.rew, batch.terminated = np.arange(101.0), np.ones(101, bool)
    for _ in range(600):
        policy.update(batch)
    assert policy.critic1.layers[0].bias.tolist() == pytest.approx([25, 75], abs=0.5)


def test_five_critics_of_their_own_size_run_fused_and_equal_torch():
    sizes = {"n_critics": 5, "n_quantiles": 7, "critic_hidden_sizes": (9, 9, 9)}
    fused, plain = (learn(make("tqc", backend=backend, **sizes)) for backend in ("auto", "torch"))
    assert fused.backend == "fused"
    assert [layer.out_features for layer in fused.critic5.layers[::2]] == [9, 9, 9, 7]
    assert_same_weights(fused, plain, atol=2e-5)


def test_a_target_without_quantiles_is_refused():
    with pytest.raises(tl.UsageError, match="n_dropped must be less than n_quantiles, 2"):
        make("tqc", n_quantiles=2)
    policy = make("tqc", n_quantiles=3)
    with pytest.raises(tl.UsageError, match="n_dropped must be less than n_quantiles, 3"):
        policy.n_dropped = 4


class Critic(nn.Module):
    def __init__(self, in_size, out_size):
        super().__init__()
        self.linear = nn.Linear(in_size, out_size)

    def forward(self, obs, act):
        return self.linear(torch.cat([obs, act], 1))


def test_a_factory_builds_any_number_of_a_users_critics(tmp_path):
    policy = learn(make("tqc", n_critics=3, critic1=Critic, critic2=Critic))
    assert len({net.linear.bias[0].item() for net in policy.critics.networks()}) == 3
    policy.save(tmp_path / "policy.h5")
    assert_same_weights(tl.load_policy(tmp_path / "policy.h5", critic1=Critic, critic2=Critic), policy)
    with pytest.raises(tl.UsageError, match="must be a factory"):
        make("tqc", n_critics=3, critic1=Critic(8, 25), critic2=Critic(8, 25))
    with pytest.raises(tl.UsageError, match="critic2 was given with n_critics=1"):
        make("tqc", n_critics=1, critic1=Critic, critic2=Critic)


@pytest.mark.parametrize("name", ["n_critics", "n_quantiles"])
def test_a_file_that_claims_larger_critics_than_it_holds_is_refused(name, tmp_path):
    saved = files.describe(make("tqc"))
    saved["settings"][name] = 1000
    files.write(saved, tmp_path / "policy.h5")
    with pytest.raises(tl.FileFormatError, match=r"claim \d+ layers with [\d,]+ weights"):
        tl.load_policy(tmp_path / "policy.h5")


def test_a_users_class_of_the_same_name_stays_apart(tmp_path):
    make(TQC).save(tmp_path / "own.h5")
    with pytest.raises(tl.UsageError, match=r"is a examples\.tqc\.TQC"):
        tl.load_policy(tmp_path / "own.h5")
    assert type(tl.load_policy(tmp_path / "own.h5", cls=TQC)) is TQC
