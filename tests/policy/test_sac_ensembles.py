"""The settings that make SAC DroQ or REDQ, against numbers worked out on paper."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, assert_same_weights, batch_for, learn, make, make_raw, weights
from tests.policy.paper import UNIT, one_step, set_outputs

backends = pytest.mark.parametrize("backend", BACKENDS)
DROQ = {"critic_dropout": 0.1, "critic_norm": "layer", "actor_every": 2, "actor_q": "mean"}
REDQ = {"n_critics": 5, "n_target_critics": 2, "actor_every": 2, "actor_q": "mean"}


def constant_sac(values, targets, **settings):
    """Each critic gives a fixed value, and nothing learns."""
    still = {"alpha": 0.0, "gamma": 1, "lr": 0, "tau": 1e-30, "hidden_sizes": ()}
    policy = make_raw("sac", UNIT, UNIT, n_critics=len(values), **still | settings)
    for number, (value, target) in enumerate(zip(values, targets), 1):
        set_outputs(getattr(policy, f"critic{number}"), [value])
        set_outputs(getattr(policy, f"critic{number}_target"), [target])
    return policy


@backends
def test_the_target_takes_the_lowest_of_a_fresh_subset_for_the_whole_batch(backend):
    policy = constant_sac([0.0] * 4, [3.0, 1.0, 4.0, 2.0], n_target_critics=2, backend=backend)
    batch = batch_for(policy, 3)
    batch.rew, batch.terminated = np.zeros(3), np.zeros(3, bool)
    targets = np.array([policy.update(batch).priorities for _ in range(150)])
    assert (targets == targets[:, :1]).all()
    # Of the six pairs, three hold the 1, two more the 2, and one is (3, 4). No critic is drawn twice.
    shares = {value: count / 150 for value, count in Counter(targets[:, 0].tolist()).items()}
    assert shares == pytest.approx({1: 3 / 6, 2: 2 / 6, 3: 1 / 6}, abs=0.12)
    assert constant_sac([0.0] * 3, [3.0, 4.0, 1.0], backend=backend).update(one_step()).priorities[0] == 1


@backends
def test_the_actor_climbs_the_min_or_the_mean_of_all_critics(backend):
    policy = constant_sac([4.0, 7.0, 1.0], [0.0] * 3, n_target_critics=1, backend=backend)
    assert policy.update(one_step()).metrics["actor_loss"] == -1
    policy.actor_q = "mean"
    assert policy.update(one_step()).metrics["actor_loss"] == -4


@backends
def test_dropout_stays_on_for_the_target_and_the_actor_but_not_for_predictions(backend):
    policy = constant_sac([0.0], [0.0], critic_dropout=0.5, hidden_sizes=(1,), backend=backend)
    for critic, height in ((policy.critic1, 1.0), (policy.critic1_target, 10.0)):
        set_outputs(critic, [height])
        nn.init.ones_(critic.layers[-1].weight)
        nn.init.zeros_(critic.layers[-1].bias)
    updates = [policy.update(one_step()) for _ in range(40)]
    # A hidden unit is either dropped or doubled, so Q is 0 or 2, and its target 0 or 20.
    assert {update.priorities[0] for update in updates} == {0, 2, 18, 20}
    assert {update.metrics["actor_loss"] for update in updates} == {0, -2}
    assert policy.predict_q(np.zeros((20, 1)), np.zeros((20, 1))).tolist() == [1] * 20


def test_droqs_layers_are_in_the_critics_alone():
    policy = make("sac", hidden_sizes=(8,), **DROQ)
    assert [*map(type, policy.critic2.layers)] == [nn.Linear, nn.Dropout, nn.LayerNorm, nn.ReLU, nn.Linear]
    assert [*map(type, policy.actor.layers)] == [nn.Linear, nn.ReLU, nn.Linear]


@backends
def test_the_actor_and_the_temperature_wait_and_the_targets_do_not(backend):
    policy, moved = make_raw("sac", actor_every=3, backend=backend), []
    for seed in range(6):
        before = weights(policy)
        after = weights(learn(policy, [seed]))
        moved.append({name.split(".")[0] for name in before if (before[name] != after[name]).any()})
    critics = {"critic1", "critic2", "critic1_target", "critic2_target"}
    assert moved == [critics, critics, critics | {"actor", "log_alpha"}] * 2


@pytest.mark.parametrize("settings", [DROQ, REDQ], ids=["droq", "redq"])
def test_the_draws_follow_the_policys_own_state_on_both_backends(settings, tmp_path):
    torch_state = torch.get_rng_state()
    whole = learn(make("sac", **settings), range(4))
    assert whole.backend == "fused"
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert_same_weights(whole, learn(make("sac", backend="torch", **settings), range(4)), atol=2e-5)
    learn(make("sac", **settings), [0]).save(tmp_path / "policy.h5")
    assert_same_weights(whole, learn(tl.load_policy(tmp_path / "policy.h5"), [1, 2, 3]), atol=0)


def test_settings_that_cannot_be_met_are_refused():
    with pytest.raises(tl.UsageError, match="n_target_critics must be at most n_critics, 2; got 3"):
        make("sac", n_target_critics=3)
    with pytest.raises(tl.UsageError, match="critic_dropout would do nothing"):
        make("sac", critic_dropout=0.1, critic1=tl.MLP(8, (), 1), critic2=tl.MLP(8, (), 1))
