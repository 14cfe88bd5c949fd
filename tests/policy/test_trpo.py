"""TRPO's step on numbers worked out on paper."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import distributions, nn

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, BOX, OBS, batch_for, make, weights
from tianshou_like.learning import ActorWeights, conjugate_gradient
from tianshou_like.nets import categorical_kl, gaussian_kl

LINE = Box(-np.inf, np.inf, (1,), np.float32)
backends = pytest.mark.parametrize("backend", BACKENDS)


def blank(act=LINE, **settings):
    """Linear networks of zeros, so the actor is N(0, 1) or uniform, and an advantage is a reward."""
    plain = {"normalize_obs": False, "normalize_returns": False, "normalize_advantages": False}
    plain |= {"hidden_sizes": (), "initial_log_std": 0, "gamma": 0, "cg_damping": 0}
    policy = make("trpo", LINE, act, **plain | settings)
    for parameter in policy.parameters():
        nn.init.zeros_(parameter)
    return policy


def step(policy, sample, advantage, obs=0.0, **fields):
    """One update, and its metrics."""
    sample = np.array(sample, np.float32)[:, None]
    obs, ended = np.zeros_like(sample) + np.float32(obs), np.ones(len(sample), bool)
    fields.setdefault("log_prob", -0.5 * sample[:, 0] ** 2 - 0.5 * math.log(2 * math.pi))
    ends = {"terminated": ended, "truncated": ~ended, "last": ended}
    batch = tl.Batch(obs=obs, obs_next=obs, sample=sample, rew=np.array(advantage, float), **ends, **fields)
    return policy.update(batch, repeat=1).metrics


def mean_and_log_std(policy):
    return [policy.actor.layers[0].bias.item(), policy.log_std.item()]


def kl_from_unit(mean, log_std):
    return log_std + (1 + mean**2) / (2 * math.exp(2 * log_std)) - 0.5


@backends
def test_the_step_is_the_natural_gradient_at_the_edge_of_the_region(backend):
    # g = mean(A z, A (z^2 - 1)) = (1, 2) and F = diag(1, 2), so x = (1, 1), and sqrt(2 * 0.015 / 3) = 0.1.
    policy = blank(max_kl=0.015, backend=backend)
    metrics = step(policy, [2, 0], [1, -1])
    assert mean_and_log_std(policy) == pytest.approx([0.1, 0.1], rel=1e-5)
    # KL(new || old) would be 0.0157, and so too far.
    assert (metrics["kl"], metrics["step_share"]) == (pytest.approx(kl_from_unit(0.1, 0.1), rel=1e-4), 1)
    ratios = [math.exp(z**2 / 2 - 0.1 - (z - 0.1) ** 2 / (2 * math.exp(0.2))) for z in (2, 0)]
    assert metrics["policy_loss"] == pytest.approx(-(ratios[0] - ratios[1]) / 2, rel=1e-5)
    assert metrics["value_loss"] == pytest.approx(1)
    assert policy.backend == backend


@pytest.mark.parametrize(
    ("settings", "advantage", "direction", "curvature"),
    [
        ({"cg_damping": 1}, [1, -1], [1 / 2, 2 / 3], 1 / 2 + 4 / 3),  # it is in the step's length too
        ({"cg_steps": 1}, [1, -1], [1, 2], 9),  # the plain gradient
        ({"normalize_advantages": True}, [30, 10], [1, 1], 3),
        ({"entropy_weight": 2}, [1, -1], [1, 2], 9),  # the entropy's gradient is (0, 1)
    ],
)
def test_settings_that_turn_the_step(settings, advantage, direction, curvature):
    policy = blank(**settings)
    step(policy, [2, 0], advantage)
    assert mean_and_log_std(policy) == pytest.approx(np.sqrt(0.02 / curvature) * np.array(direction), 1e-5)


@backends
def test_a_step_beyond_the_bound_is_shortened_or_else_undone(backend):
    assert kl_from_unit(-0.08, -0.08) < 0.015 < kl_from_unit(-0.1, -0.1)
    policy = blank(max_kl=0.015, line_search_steps=1, lr=0, backend=backend)
    metrics = step(policy, [2, 0], [-1, 1])
    assert (mean_and_log_std(policy), metrics["kl"], metrics["step_share"]) == ([0, 0], 0, 0)
    policy.line_search_steps = 2
    assert step(policy, [2, 0], [-1, 1])["step_share"] == 0.8
    assert mean_and_log_std(policy) == pytest.approx([-0.08, -0.08], rel=1e-5)


def test_a_step_within_the_bound_must_also_improve_the_surrogate():
    # The surrogate exp(m - m^2 / 2) is above 1 only for a mean m below 2. The lengths are 3, 2.4 and 1.92.
    policy = blank(max_kl=4.5)
    policy.log_std.requires_grad_(False)
    step(policy, [1], [1])
    assert mean_and_log_std(policy) == pytest.approx([1.92, 0], rel=1e-5)


@backends
def test_a_masked_action_takes_no_part(backend):
    # p = (1/2, 1/2, 0) and g = (1/2, -1/2, 0), so x = (1, -1, 0) and x'F x = 1.
    policy = blank(Discrete(3), max_kl=0.02, backend=backend)
    metrics = step(policy, [0], [1], log_prob=np.log([0.5]), mask=np.array([[True, True, False]]))
    assert policy.actor.layers[0].bias.tolist() == pytest.approx([0.2, -0.2, 0], rel=1e-5)
    assert metrics["kl"] == pytest.approx(math.log(math.cosh(0.2)), rel=1e-4)


def test_a_subsample_gives_the_fisher_matrix_and_all_steps_the_kl():
    # Only the slope w learns. F = mean(s^2) is 1 or 9 for one row, and the KL over both is 5 w^2 / 2.
    policy = blank(cg_subsample=2, max_kl=0.045)
    policy.log_std.requires_grad_(False)
    policy.actor.layers[0].bias.requires_grad_(False)
    metrics = step(policy, [1, 1], [1, 1], obs=[[1], [3]])
    slope = policy.actor.layers[0].weight.item()
    assert round(slope / metrics["step_share"], 5) in (0.3, 0.1)
    assert metrics["kl"] == pytest.approx(5 * slope**2 / 2, rel=1e-4)


def test_no_gradient_moves_nothing_and_a_bad_one_raises():
    policy = blank()
    assert step(policy, [2, 0], [0, 0])["step_share"] == 0
    with pytest.raises(tl.DivergenceError, match="actor's loss or gradient"):
        step(policy, [2, 0], [1, -1], log_prob=np.array([-1e3, 0]))
    assert not any(parameter.any() for parameter in policy.parameters())


def shared_trunk():
    trunk = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    return {"actor": nn.Sequential(trunk, nn.Linear(8, 3)), "critic": nn.Sequential(trunk, nn.Linear(8, 1))}


def encoder(observation_space):
    return nn.Linear(5, 8)


@pytest.mark.parametrize(
    ("obs", "settings", "critics_own"),
    [
        (OBS, lambda: {"backend": "fused", **shared_trunk()}, ("critic.1.",)),
        (OBS, lambda: {"encoder": encoder, "share_encoder": True}, ("critic.",)),
        (Box(0, 255, (8, 8), np.uint8), lambda: {"cg_steps": 1}, ("critic.",)),
    ],
)
def test_what_the_critic_shares_moves_only_with_the_actor(obs, settings, critics_own):
    def moved():
        before = weights(policy)
        policy.update(batch_for(policy, 8), repeat=2)
        return {name for name, array in weights(policy).items() if (array != before[name]).any()}

    plain = {"normalize_obs": False, "normalize_returns": False, "hidden_sizes": ()}
    policy = make("trpo", obs, BOX, max_kl=0, optimizer="adamw", **plain, **settings())
    assert moved() == {name for name in weights(policy) if name.startswith(critics_own)}
    policy.max_kl = 0.01
    assert moved() == {name for name, _ in policy.named_parameters(remove_duplicate=False)}


def test_conjugate_gradients_solve_n_unknowns_in_n_steps():
    matrix, b = np.array([[4.0, 1], [1, 3]]), np.array([1.0, 2])
    x, curvature = conjugate_gradient(matrix.dot, b, 1)
    assert (x.tolist(), curvature) == ([0.25, 0.5], 1.25)
    for steps in (2, 50):
        x, curvature = conjugate_gradient(matrix.dot, b, steps)
        assert [*x, curvature] == pytest.approx([1 / 11, 7 / 11, 15 / 11])


def test_float32_conjugate_gradients_keep_up_with_exact_ones():
    # Without reorthogonalising, rounding brings the large eigenvalues back, and 12 steps are far too few.
    eigenvalues = np.geomspace(0.1, 1000, 12, dtype=np.float32)
    x, _ = conjugate_gradient(eigenvalues.__mul__, np.ones(12, np.float32), 12)
    np.testing.assert_allclose(x, 1 / eigenvalues, rtol=1e-3)


def test_the_divergences_are_torchs():
    old, new, old_log_std, log_std = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0))
    normals = distributions.Normal(old, old_log_std.exp()), distributions.Normal(new, log_std.exp())
    np.testing.assert_allclose(
        gaussian_kl(old, old_log_std, new, log_std), distributions.kl_divergence(*normals).sum(1), rtol=1e-5
    )
    expected = sum(
        distributions.kl_divergence(*(distributions.Categorical(logits=x[:, span]) for x in (old, new)))
        for span in (slice(2), slice(2, 4))
    )
    mask = (torch.arange(5) < 4).expand(6, 5)
    np.testing.assert_allclose(categorical_kl(old, new, [2, 3], mask), expected, atol=1e-6)


def test_the_actors_weights_are_one_vector():
    vector = ActorWeights(policy := blank())
    vector.set(torch.tensor([1.0, 2, 3]))
    assert (vector.get().tolist(), mean_and_log_std(policy)) == ([1, 2, 3], [2, 3])


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("recurrent", "lstm", "use PPO"), ("recurrent_size", 8, "unknown"), ("seq_len", 4, "unknown")],
)
def test_memory_is_refused(name, value, error):
    with pytest.raises(tl.UsageError, match=error):
        make("trpo", **{name: value})
