"""An edit of a policy's code takes effect at the next call, on both backends, or is refused by name."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters

import tianshou_like as tl
from examples.new_algorithm import Reinforce
from tests.experiments.test_export import check
from tests.policy.helpers import (
    BACKENDS,
    CLASSES,
    OBS,
    assert_same_weights,
    batch_for,
    learn,
    main_net,
    make,
    weights,
)
from tests.raw_units import RAW
from tianshou_like.learning import BoxActions, Choices

PICTURE = Box(0, 255, (36, 36, 1), np.uint8)


def tie(policy):
    main_net(policy).layers[2] = (policy.critic if policy.on_policy else policy.critic1).layers[2]


def swap_activation(policy):
    main_net(policy).layers[1] = nn.GELU()


def swap_layer(policy):
    main_net(policy).layers[2] = make("dqn", seed=9).q_net.layers[2]


def hook_gradient(policy):
    main_net(policy).layers[0].weight.register_hook(lambda grad: -grad)


def hook_output(policy):
    main_net(policy).layers[0].register_forward_hook(lambda module, inputs, out: out / 2)


def set_forward(policy):
    layers = main_net(policy).layers
    main_net(policy).forward = lambda obs: layers(-obs)


def set_inputs(policy):
    policy.inputs = lambda features: -tl.Policy.inputs(policy, features)


def prune_half(policy):
    prune.l1_unstructured(main_net(policy).layers[0], "weight", 0.5)


def clip_more(policy):
    for optimizer in policy.optimizers.values():
        optimizer.max_grad_norm = 1e-7


def wrap_minimize(policy):
    optimizer = next(iter(policy.optimizers.values()))
    usual = optimizer.minimize
    optimizer.minimize = lambda loss, lr, **options: usual(loss, 3 * lr, **options)


STAY_FUSED = [swap_activation, swap_layer, clip_more, hook_gradient, hook_output, set_forward, set_inputs]
EDITS = [(name, edit) for name in ("dqn", "ppo") for edit in (*STAY_FUSED, wrap_minimize, prune_half)]


@pytest.mark.parametrize(("name", "edit"), [*EDITS, ("ppo", tie), ("sac", tie), ("sac", set_inputs)])
def test_an_edit_between_updates_takes_effect(name, edit, tmp_path):
    auto, plain, unedited = (make(name, backend=backend) for backend in ("auto", "torch", "torch"))
    for policy in (auto, plain):
        edit(learn(policy))
        learn(policy, (2, 3))
    assert auto.backend == ("torch" if edit is prune_half else "fused")  # pruning assigns at each call
    assert_same_weights(auto, plain, atol=3e-5)
    obs = batch_for(plain).obs
    np.testing.assert_allclose(auto.predict_batch(obs), plain.predict_batch(obs), atol=1e-3)
    moved = main_net(auto).layers[0].weight - main_net(learn(unedited, range(4))).layers[0].weight
    assert moved.abs().max() > 1e-4

    auto.save(tmp_path / "p.h5")
    again = make(name)
    edit(again)
    assert_same_weights(learn(again.load(tmp_path / "p.h5")), learn(auto), atol=1e-6)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (swap_activation, "actor.layers.1 is GELU"),
        (hook_output, "a hook or a forward of its own altered the saved actor"),
        (set_forward, "a hook or a forward of its own altered the saved actor"),
        (prune_half, r"actor.layers.0.weight is absent"),
        (tie, "one parameter in the saved policy only"),
    ],
)
def test_an_edited_network_does_not_load_as_the_default_one(edit, message, tmp_path):
    policy, fresh = make("sac", backend="fused"), make("sac")
    edit(policy)
    policy.save(tmp_path / "p.h5")
    for load in (tl.load_policy, fresh.load):
        with pytest.raises(tl.UsageError, match=message):
            load(tmp_path / "p.h5")
    assert_same_weights(fresh, make("sac"))


class Sine(nn.Module):
    def __init__(self, in_size, out_size):
        super().__init__()
        self.first, self.last = nn.Linear(in_size, 9), nn.Linear(9, out_size)

    def forward(self, *inputs):
        return self.last(self.first(torch.cat(inputs, 1)).sin())


class Cautious(tl.SACPolicy):
    def critic_loss(self, q, target, weight):
        weight *= 0.5
        return super().critic_loss(q, target, weight) + q.square().mean()


class Mirrored(tl.PPOPolicy):
    def inputs(self, features):
        return -super().inputs(features)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        ("sac", {"actor": Sine, "critic1": Sine, "critic2": Sine}),
        ("ppo", {"critic": Sine}),
        ("dqn", {"q_net": Sine}),
        (Cautious, {}),
        (Mirrored, {}),
    ],
)
def test_a_users_networks_and_methods_are_fused_and_compute_what_torch_does(cls, settings, monkeypatch):
    fused, plain = (learn(make(cls, backend=backend, **settings)) for backend in ("auto", "torch"))
    assert fused.backend == "fused"
    assert_same_weights(fused, plain, atol=3e-5)

    monkeypatch.setattr(torch, "_fused_adam_", None)  # what torch takes its step with, and a replay does not
    before = weights(fused)
    assert any((array != before[key]).any() for key, array in weights(learn(fused)).items())


def test_fused_raises_where_it_cannot_serve_and_the_policy_can_still_be_saved(tmp_path):
    class Branching(tl.DQNPolicy):
        def loss(self, q, target, weight):
            return super().loss(q, target, weight) * (1 if q.mean().item() > 0 else 2)

    policy = make(Branching, backend="fused", **RAW)
    with pytest.raises(tl.UsageError, match=r"backend='fused' cannot serve.*test_edits.py.*item\(\)"):
        learn(policy)
    assert_same_weights(policy, make("dqn", **RAW))
    policy.to(torch.float64).save(tmp_path / "p.h5")
    assert_same_weights(tl.load_policy(tmp_path / "p.h5", cls=Branching), make("dqn", **RAW))
    with pytest.raises(tl.UsageError, match="it has a CNN"):
        make("dqn", PICTURE, backend="fused")


def test_the_backend_can_be_assigned(monkeypatch):
    policy = learn(make("ppo", act=Discrete(3)))
    policy.backend = "torch"
    calls = []
    monkeypatch.setattr(torch, "minimum", lambda *args, call=torch.minimum: calls.append(0) or call(*args))
    learn(policy, [0])
    assert len(calls) == 3  # in drawing the actions, and in each minibatch's loss
    policy.backend = "auto"
    assert (policy.backend, policy.settings["backend"]) == ("fused", "auto")
    pixels = make("dqn", PICTURE)
    with pytest.raises(tl.UsageError, match="it has a CNN"):
        pixels.backend = "fused"
    assert (pixels.backend, pixels.settings["backend"]) == ("torch", "auto")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_that_scales_its_weights_in_place_changes_no_other(backend):
    batch = batch_for(make("sac"), weighted=True)
    before, wanted = batch.weight.copy(), learn(make("sac", backend=backend))
    learn(make(Cautious, backend=backend)).update(batch)
    assert (batch.weight == before).all()
    assert_same_weights(learn(make("sac", backend=backend)), wanted)


@pytest.mark.parametrize(("name", "obs"), [*((name, OBS) for name in CLASSES), ("dqn", PICTURE)])
def test_parameters_go_to_a_vector_and_back(name, obs):
    policy, other = learn(make(name, obs)), learn(make(name, obs, seed=4))
    vector_to_parameters(parameters_to_vector(other.parameters()).detach().clone(), policy.parameters())
    policy.load_state_dict({k: v for k, v in other.state_dict().items() if "_extra" in k}, strict=False)
    seen = batch_for(policy).obs
    np.testing.assert_allclose(policy.predict_value(seen), other.predict_value(seen), atol=1e-5)
    np.testing.assert_allclose(policy.predict_batch(seen), other.predict_batch(seen), atol=1e-5)


def test_a_pruned_convolution_keeps_its_zeros():
    policy, zeroed = make("dqn", PICTURE, target_every=1), make("dqn", PICTURE)
    conv = prune.l1_unstructured(policy.q_net.towers[0].conv1, "weight", 0.9)
    zeroed.q_net.towers[0].conv1.weight.data *= conv.weight_mask
    obs = batch_for(policy).obs
    np.testing.assert_allclose(policy.predict_q(obs), zeroed.predict_q(obs), atol=1e-6)
    with pytest.raises(tl.UsageError, match=r"conv1.weight of shape .* edit both alike"):
        learn(policy)
    prune.identity(policy.q_net_target.towers[0].conv1, "weight")
    target = learn(policy).q_net_target.towers[0].conv1
    assert (target.weight_orig * target.weight_mask).equal(conv.weight_orig * conv.weight_mask)
    assert not (target.weight_orig * target.weight_mask).equal(zeroed.q_net.towers[0].conv1.weight)


def test_another_first_convolution_sees_the_same_pixels_in_acting():
    policy = make("dqn", PICTURE)
    policy.q_net.towers[0].conv1.padding = (1, 1)
    obs = batch_for(policy).obs
    np.testing.assert_allclose(policy.infer("q_net", policy.features(obs)), policy.predict_q(obs), atol=1e-6)


def test_a_pruned_policy_exports(tmp_path):
    policy = make("sac")
    prune_half(policy)
    check(learn(policy), tmp_path)


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_actors_loss_does_not_reach_a_shared_encoder_through_the_critics(name, backend):
    encoder = nn.Linear(5, 6)

    class Head(nn.Module):
        def __init__(self, in_size, out_size):
            super().__init__()
            self.encoder, self.out = encoder, nn.Linear(in_size + 1, out_size)

        def forward(self, obs, *act):
            features = self.encoder(obs)
            return self.out(torch.cat([features if act else features.detach(), *act], 1))

    networks = dict.fromkeys(["actor", *(["critic"] if name == "ddpg" else ["critic1", "critic2"])], Head)
    policy = make(name, backend=backend, critic_lr=0, **networks)
    before = weights(policy)
    after = weights(learn(policy))
    assert (after["actor.encoder.weight"] == before["actor.encoder.weight"]).all()
    assert (after["actor.out.weight"] != before["actor.out.weight"]).any()
    policy.critic_lr = 1e-3
    assert (weights(learn(policy))["actor.encoder.weight"] != before["actor.encoder.weight"]).any()


def test_network_takes_its_own_norm_and_a_misspelt_optimiser_is_refused():
    class Own(tl.Policy):
        def __init__(self, *spaces, moved="net", **settings):
            super().__init__(*spaces, **settings)
            self.net = self.network("net", None, 2, norm="layer")
            self.add_optimizer("all", moved)

    assert isinstance(make(Own).net.layers[1], nn.LayerNorm)
    with pytest.raises(tl.UsageError, match="for the all optimiser 'nett'; did you mean 'net'"):
        make(Own, moved="nett")


def test_the_example_algorithm_runs_fused_and_refuses_a_batch_size_by_name():
    policy = make(Reinforce)
    policy.update(batch_for(policy))
    assert policy.backend == "fused"
    with pytest.raises(tl.UsageError, match="batch_size"):
        tl.train(Reinforce, "CartPole-v1", batch_size=32, total_steps=10, progress=False)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tl.gae(np.ones(9), np.ones(3), np.ones(9), np.zeros(9), np.zeros(9), gamma=1, lam=1),
        lambda: tl.gae(np.ones(9), np.ones(9), np.ones(9), np.zeros(9), np.zeros(2), gamma=1, lam=1),
        lambda: BoxActions(OBS).to_env(np.ones((2, 9), np.float32)),
        lambda: Choices(Discrete(3)).from_env(np.array([3])),
        lambda: setattr(make("ppo").obs_moments, "mean", np.ones(9)),
        lambda: make("dqn").act(np.ones((2, 5)), mask=np.ones((1, 4))),
        lambda: make("sac").act(np.ones((2, 9))),
        lambda: make("sac").update(tl.Batch(**vars(batch_for(make("sac"))) | {"act": np.ones((40, 2))})),
        lambda: make("ppo").update(tl.Batch(**vars(batch_for(make("ppo"))) | {"rew": np.ones(3)})),
        lambda: make("ppo").update(tl.Batch(**vars(batch_for(make("ppo"))) | {"sample": np.ones(3)})),
        lambda: make("ppo", recurrent="gru").act(np.ones((2, 5)), state={"actor_state": np.ones((2, 1))}),
    ],
)
def test_arrays_of_the_wrong_shape_reach_no_kernel(call):
    with pytest.raises(tl.UsageError):
        call()
