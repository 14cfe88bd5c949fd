"""The fused backend runs only where it computes the same thing, and follows the networks when they change."""

import copy
import functools
import time

import numpy as np
import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import (
    BACKENDS,
    BOX,
    CLASSES,
    OBS,
    assert_same_weights,
    batch_for,
    main_net,
    make,
    make_raw,
    weights,
)

algorithms = pytest.mark.parametrize("name", CLASSES)


@algorithms
def test_auto_is_fused_for_the_default_networks(name):
    assert make(name).backend == "fused"
    assert make(name, activation=nn.Tanh).backend == "fused"


def test_a_custom_module_is_fused_unless_it_reads_what_cannot_be_watched():
    class Timed(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (time.time() > 0)

    plain, timed = make("ppo", actor=nn.Linear(5, 3)), make("ppo", actor=Timed(5, 3))
    for policy in (plain, timed):
        policy.update(batch_for(policy))
    assert plain.backend == "fused"
    assert "(time.time() > 0)): time cannot be watched" in timed.backend_reason


def test_an_overridden_loss_is_used():
    class Frozen(tl.SACPolicy):
        def actor_loss(self, obs, act, log_prob):
            return 0 * super().actor_loss(obs, act, log_prob)

    class Renamed(tl.SACPolicy):
        pass

    patched = make("sac")
    patched.actor_loss = lambda obs, act, log_prob: 0 * log_prob.sum()
    vouched = Frozen(OBS, BOX, backend="fused")
    for policy in (Frozen(OBS, BOX), patched, vouched):
        before = weights(policy)["actor.layers.0.weight"]
        policy.update(batch_for(policy))
        assert policy.backend == "fused"
        assert (weights(policy)["actor.layers.0.weight"] == before).all()
    assert Renamed(OBS, BOX).backend == "fused"


def assign(policy):
    policy.load_state_dict({key: value.clone() for key, value in policy.state_dict().items()}, assign=True)
    return policy


def revector(policy):
    parameters = list(main_net(policy).parameters())
    nn.utils.vector_to_parameters(torch.cat([p.detach().reshape(-1) for p in parameters]), parameters)
    return policy


def there_and_back(policy):
    return policy.to(torch.float64).to(torch.float32)


@functools.cache
def undisturbed(name):
    """A policy after three updates, and their batches."""
    policy, batches = make(name), []
    for seed in range(3):
        batches.append(batch_for(policy, seed=seed))
        policy.update(batches[-1])
    return policy, batches


@algorithms
@pytest.mark.parametrize("detach", [copy.deepcopy, assign, revector, there_and_back])
def test_views_are_bound_again_after_torch_detaches_them(name, detach):
    untouched, batches = undisturbed(name)
    policy = make(name)
    for batch in batches:
        policy.update(batch)
        policy = detach(policy)
    assert policy.backend == "fused"
    assert_same_weights(policy, untouched)
    with torch.no_grad():
        wanted = main_net(policy)(policy.inputs(policy.features(batch.obs))).numpy()
    np.testing.assert_allclose(
        policy.infer("q_net" if name == "dqn" else "actor", policy.features(batch.obs)), wanted, atol=1e-5
    )


def test_a_copy_shares_nothing():
    policy = make("sac")
    twin = copy.deepcopy(policy)
    twin.update(batch_for(twin))
    assert_same_weights(policy, make("sac"))


@algorithms
def test_freezing_a_layer_midway_is_honoured_and_keeps_the_moments(name):
    fused, plain = make(name), make(name, backend="torch")
    for seed in range(4):
        batch = batch_for(plain, seed=seed)
        for policy in (fused, plain):
            main_net(policy).layers[0].requires_grad_(seed < 2)
            frozen = main_net(policy).layers[0].weight.clone()
            policy.update(batch, repeat=1) if policy.on_policy else policy.update(batch)
    assert fused.backend == "fused"
    assert (main_net(plain).layers[0].weight == frozen).all()
    assert_same_weights(fused, plain, atol=3e-5)


def test_hooks_and_replaced_networks_are_honoured():
    obs, hooked, replaced = np.ones(5, np.float32), make("ddpg"), make("ddpg")
    hooked.actor.register_forward_hook(lambda module, inputs, out: out * 0)
    assert hooked.predict(obs).tolist() == [0, 0.5, 20]
    replaced.actor = nn.Linear(5, 3)
    wanted = np.tanh(replaced.actor(torch.ones(5)).detach().numpy()) * [2, 0.5, 10] + [0, 0.5, 20]
    np.testing.assert_allclose(replaced.predict(obs), wanted, atol=1e-5)


@algorithms
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_non_finite_loss_is_named_and_moves_nothing(name, backend):
    policy = make_raw(
        name, backend=backend, **({"normalize_returns": False} if name in ("ppo", "a2c") else {})
    )
    batch = batch_for(policy)
    batch.rew[3] = np.nan
    with pytest.raises(tl.DivergenceError, match=r"the (Q|critic|actor-critic) loss is nan"):
        policy.update(batch)
    assert_same_weights(policy, make_raw(name))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_non_finite_gradient_under_a_finite_loss_is_named(backend):
    policy = make_raw("dqn", hidden_sizes=(), max_grad_norm=1, backend=backend)
    batch = batch_for(policy)
    batch.obs[0] = 1e30
    with pytest.raises(tl.DivergenceError, match="the Q gradient is not finite"):
        policy.update(batch)
    assert_same_weights(policy, make_raw("dqn", hidden_sizes=()))
