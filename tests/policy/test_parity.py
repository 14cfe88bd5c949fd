"""The fused backend against torch autograd, on the same batches and the same noise."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tests.policy.helpers import assert_same_weights, batch_for, make, observations, weights
from tianshou_like import Schedule
from tianshou_like.nets.mlp import ACTIVATIONS, NORMS

NESTED = Dict(a=Box(-1, 1, (2, 2)), b=Tuple([Discrete(3, start=-1), MultiBinary(2)]), c=MultiDiscrete([2, 3]))
MINIBATCH = 16
SHARED = [
    {},
    {"activation": "tanh"},
    {"activation": "relu"},
    {"hidden_sizes": ()},
    {"hidden_sizes": (7, 33, 5)},
    {"hidden_sizes": (136, 200), "activation": "relu"},
    {"optimizer": "adam", "optimizer_eps": 1e-3},
    {"optimizer": "rmsprop", "optimizer_eps": 1e-4, "lr": 2e-4},
    {"optimizer": "rmsprop_tf", "optimizer_eps": 1e-2, "lr": 3e-2},
    {"max_grad_norm": 0.05},
    {"max_grad_norm": None},
    {"gamma": 0.5, "lr": Schedule(2e-3, 0, 10)},
    {"obs": NESTED},
]
# The compiler knows no algorithm, so not every algorithm needs to show these.
LAYERS = [
    *({"activation": name} for name in ACTIVATIONS if name not in ("relu", "tanh")),
    # The gradient of a bias ahead of batch norm is rounding error, which Adam's usual epsilon would magnify.
    *({"norm": name, "optimizer_eps": 1e-3} for name in NORMS),
    {"optimizer": "adamw", "weight_decay": 0.5},
    {"optimizer": "adam", "betas": (0.5, 0.9), "weight_decay": 0.1},
]
REPLAY = [{"weighted": True}, {"tau": 0.3}]
CONTINUOUS = [*REPLAY, {"critic_lr": 3e-3}, {"act": Box(-1, 3, (1,))}]
ON_POLICY = [
    {"act": Discrete(5, start=2), "entropy_weight": 0.1},
    {"act": Discrete(5), "masked": True, "entropy_weight": 0.1},
    {"act": MultiDiscrete([2, 4, 3]), "entropy_weight": 0.1},
    {"act": MultiBinary(3)},
    {"entropy_weight": Schedule(0.2, 0, 10), "initial_log_std": 0.3},
    {"normalize_advantages": True},
    {"normalize_advantages": False, "normalize_obs": False, "normalize_returns": False},
    {"orthogonal_init": False, "critic_hidden_sizes": (9,), "value_weight": 2.0, "gae_lambda": 0.5},
    {"rows": 40},  # the last minibatch is short
]
OWN = {
    "dqn": [
        *REPLAY,
        {"double": True},
        {"dueling": True},
        {"double": True, "dueling": True, "masked": True},
        {"masked": True},
        {"huber_delta": None},
        {"huber_delta": 0.3},
        {"target_every": 2},
        {"act": Discrete(3, start=-1)},
    ],
    "ddpg": CONTINUOUS,
    "td3": [*CONTINUOUS, {"actor_every": 1}, {"target_noise": 1.5, "target_noise_clip": 1.2}],
    "sac": [
        *CONTINUOUS,
        *LAYERS[-3:],
        {"alpha": 0.3},
        {"alpha": 0.0},
        {"initial_alpha": 0.1, "target_entropy": 4.0},
    ],
    "ppo": [
        *ON_POLICY,
        *LAYERS[-3:],
        {"clip_range": 0.02, "lr": 3e-3},
        {"clip_range": Schedule(0.05, 0.01, 10), "act": Discrete(3), "lr": 3e-3},
        {"value_clip": 0.01, "lr": 3e-3},
        {"target_kl": 1e-4, "lr": 3e-3},
        {"recompute_advantages": False},
    ],
    "a2c": ON_POLICY,
}
CASES = [
    pytest.param(name, options, id=f"{name}-{i}-{'-'.join(options)}")
    for name, own in OWN.items()
    for i, options in enumerate(SHARED + own)
]


def pair(name, settings):
    fused, torch = (make(name, **settings, backend=backend) for backend in ("fused", "torch"))
    assert (fused.backend, torch.backend) == ("fused", "torch")
    return fused, torch


def assert_same_actions(fused, torch):
    fused.set_clock(5000)
    torch.set_clock(5000)
    obs = observations(torch.observation_space, 150, np.random.default_rng(0))
    for seed in (None, 1):
        got, wanted = (p.act(obs, rng=seed and np.random.default_rng(seed)).act for p in (fused, torch))
        np.testing.assert_allclose(got, wanted, atol=2e-5)
        assert all(torch.action_space.contains(action) for action in got)


def assert_same_first_gradients(fused, torch):
    """Of each optimiser that has taken one step. Adam's first moment is then a tenth of the gradient."""
    got, wanted = fused.get_state()["optimizers"], torch.get_state()["optimizers"]
    assert [one["steps"] for one in got.values()] == [one["steps"] for one in wanted.values()]
    scales = []
    for optimizer in (name for name in wanted if wanted[name]["steps"] == 1):
        for key, (first, _) in wanted[optimizer]["moments"].items():
            scales.append(np.abs(first).max())
            np.testing.assert_allclose(
                got[optimizer]["moments"][key][0], first, rtol=0, atol=1e-4 * scales[-1] + 1e-9
            )
    assert max(scales) > 1e-4


def assert_same_update(fused, torch, batch, repeat):
    options = {"batch_size": MINIBATCH, "repeat": repeat} if torch.on_policy else {}
    got, wanted = fused.update(batch, **options), torch.update(batch, **options)
    assert got.updates == wanted.updates
    assert got.metrics == pytest.approx(wanted.metrics, rel=2e-4, abs=2e-5)
    if not torch.on_policy:
        np.testing.assert_allclose(got.priorities, wanted.priorities, atol=1e-4)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_actions_gradients_and_weights_after_several_updates(name, options):
    # One pair serves all three, and its minibatches have one shape, as recording takes most of the time.
    settings = {"optimizer": "adam"} | options
    kinds = {key: settings.pop(key) for key in ("masked", "weighted") if key in settings}
    rows = settings.pop("rows", 3 * MINIBATCH)
    fused, torch = pair(name, settings)
    start = weights(torch)
    if "optimizer" not in options:
        assert_same_actions(fused, torch)

    fused.set_clock(0)
    torch.set_clock(0)
    batch = batch_for(torch, MINIBATCH if torch.on_policy else rows, **kinds)
    if torch.on_policy and "target_kl" not in options:  # ratios away from 1, to meet both sides of the clip
        batch.log_prob = batch.log_prob + np.linspace(-0.5, 0.5, MINIBATCH, dtype=np.float32)
    assert_same_update(fused, torch, batch, repeat=1)
    has_first_moments = settings["optimizer"].startswith("adam")
    if has_first_moments:
        assert_same_first_gradients(fused, torch)

    for step in range(1, 5 if torch.on_policy else 4):
        fused.set_clock(step)
        torch.set_clock(step)
        assert_same_update(fused, torch, batch_for(torch, rows, seed=step, **kinds), repeat=2)
        if has_first_moments and step + 1 == getattr(torch, "actor_every", 1):  # TD3's actor waits
            assert_same_first_gradients(fused, torch)
    assert fused.backend == "fused"
    assert_same_weights(fused, torch, atol=3e-5)
    assert max(np.abs(weights(torch)[key] - start[key]).max() for key in start if "weight" in key) > 5e-4


def test_sac_log_std_outside_its_limits_gets_no_gradient():
    policies = pair("sac", {"hidden_sizes": ()})
    batch = batch_for(policies[1])
    for policy in policies:
        policy.actor.layers[0].bias.data[3] = 9.0
        policy.actor.layers[0].bias.data[4] = -40.0
        policy.update(batch)
        gradient = policy.get_state()["optimizers"]["actor"]["moments"]["actor.layers.0.bias"][0]
        assert (gradient[3:5] == 0).all()
        assert gradient[5] != 0


@pytest.mark.parametrize("name", ["dqn", "ddpg", "td3", "sac"])
def test_gradients_at_full_size_where_the_zeros_of_relu_are_skipped(name):
    fused, torch = pair(name, {"hidden_sizes": (256, 256)} | ({"actor_every": 1} if name == "td3" else {}))
    batch = batch_for(torch, 256)
    fused.update(batch)
    torch.update(batch)
    assert fused.backend == "fused"
    assert_same_first_gradients(fused, torch)
