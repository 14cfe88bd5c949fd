"""Dict and Tuple actions in policies: the heads against torch.distributions, and who serves which space."""

import re

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import distributions, nn

import tianshou_like as tl
from tests.nested_envs import BOXES, CHOICES, MIXED, check, numbers
from tests.policy.helpers import (
    BACKENDS,
    OBS,
    assert_same_weights,
    batch_for,
    learn,
    make,
    observations,
    refusal,
    update,
)
from tianshou_like.core.spaces import tree_leaves, tree_map
from tianshou_like.learning import action_codec, action_head
from tianshou_like.policy import ALGORITHMS

COUNTS = [2, 2, 2, 3, 2, 4]  # of the switches, the gear and the arm; the five means come before their logits
ON_BOXES = [name for name in ALGORITHMS if name not in ("dqn", "qrdqn", "rainbow", "discrete_sac")]


def masks(rows, rng):
    mask = rng.random((rows, 15)) < 0.5
    for start, count in zip(np.cumsum([0, *COUNTS]), COUNTS):
        mask[np.arange(rows), start + rng.integers(count, size=rows)] = True
    return mask


def in_torch(outputs, log_std, mask):
    logits = outputs[:, 5:].masked_fill(~torch.as_tensor(mask), -torch.inf).split(COUNTS, 1)
    normal = distributions.Independent(distributions.Normal(outputs[:, :5], log_std.exp()), 1)
    return [normal, *(distributions.Categorical(logits=part) for part in logits)]


def log_prob(parts, sample):
    return sum(part.log_prob(x) for part, x in zip(parts, [sample[:, :5], *sample[:, 5:].T]))


class Fixed(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = nn.Parameter(torch.tensor(outputs, dtype=torch.float32))

    def forward(self, obs):
        return self.outputs.expand(obs.shape[0], -1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_joint_head_is_the_product_of_torchs_distributions(backend):
    rng = np.random.default_rng(0)
    policy = make("ppo", act=MIXED, orthogonal_init=False, normalize_obs=False, backend=backend)
    policy.log_std.data[:] = torch.tensor([-1, 0, 0.5, -2, 0.2])
    obs, mask = observations(OBS, 50, rng), masks(50, rng)
    extras = policy.act(obs, mask=mask, rng=rng).extras
    outputs, sample = policy.actor(torch.tensor(obs)).detach(), torch.tensor(extras["sample"])
    old = in_torch(outputs, policy.log_std.detach(), mask)
    np.testing.assert_allclose(extras["log_prob"], log_prob(old, sample), atol=1e-5)

    moved = outputs + torch.tensor(rng.normal(size=(50, 20)), dtype=torch.float32), torch.linspace(-1, 1, 5)
    new, head = in_torch(*moved, mask), action_head(policy.actions, *moved, torch.tensor(mask))
    ours, entropy = head.log_prob_and_entropy(sample)
    torch.testing.assert_close(ours, log_prob(new, sample))
    torch.testing.assert_close(entropy, sum(part.entropy().mean() for part in new))
    kl = action_head(policy.actions, outputs, policy.log_std.detach(), torch.tensor(mask)).kl(head)
    torch.testing.assert_close(kl, sum(map(distributions.kl_divergence, old, new)))


def test_outputs_become_actions_with_their_bounds_dtypes_and_starts():
    logits = [0, 1, 1, 0, 0, 1, 2, 0, 1, 0, 1, 0, 0, 3, 0]
    policy = make("ppo", act=MIXED, actor=Fixed([0.5, 7, -0.5, 0.1, -1, *logits]))
    act = policy.predict(np.zeros(5))
    check(MIXED, act)
    assert list(act) == list(MIXED)
    assert numbers(MIXED, act).tolist() == [1, 0, 1, 1, 30, -1, 5.25, 2, 9, 5, 0]
    nested = {"gear": [0, 1, 1], "switches": None, "arm": (None, ([1, 0], [1, 1, 1, 1]))}
    for mask in (nested, [1] * 6 + [0, 1, 1] + [1, 0, 1, 1, 1, 1]):
        act = policy.agent().predict(np.zeros(5), mask=mask)
        assert (act["gear"], act["arm"][1].tolist()) == (1, [1, 9])
    for mask, message in (
        ({"gear": [1] * 3}, "'switches'.* missing"),
        (nested | {"gear": [1]}, "expected 3"),
    ):
        with pytest.raises(tl.UsageError, match=message):
            policy.predict(np.zeros(5), mask=mask)
    with pytest.raises(tl.UsageError, match="allows no action"):
        policy.predict(np.zeros(5), mask=nested | {"gear": [0, 0, 0]})


def test_samples_follow_the_predicted_distributions():
    policy = make("ppo", act=MIXED, actor=Fixed(np.linspace(-0.3, 1, 20) ** 2), initial_log_std=-2.0)
    obs, mask = np.zeros((20_000, 5)), np.ones((20_000, 15), bool)
    mask[:, 7] = False
    act = policy.predict_batch(obs, deterministic=False, mask=mask)
    predicted = policy.predict_distribution(obs[:1], mask=mask[:1])
    np.testing.assert_allclose(act["push"].mean(0), predicted["push"].mean[0], atol=0.03)
    np.testing.assert_allclose(act["push"].std(0), predicted["push"].stddev[0], rtol=0.02)
    np.testing.assert_allclose(act["arm"][0].std(), predicted["arm"][0].stddev[0], rtol=0.02)
    np.testing.assert_allclose(act["switches"].mean(0), predicted["switches"].mean[0], atol=0.01)
    for gear in (-1, 0, 1):
        chance = predicted["gear"].log_prob(torch.tensor([float(gear)])).exp().item()
        assert (act["gear"] == gear).mean() == pytest.approx(chance, abs=0.01)
    chance = predicted["arm"][1].log_prob(torch.tensor([[2.0, 10.0]])).exp().item()
    assert (act["arm"][1] == [2, 10]).all(1).mean() == pytest.approx(chance, abs=0.01)
    assert not (act["gear"] == 0).any()


@pytest.mark.parametrize("space", [MIXED, BOXES, CHOICES])
def test_actions_survive_the_way_to_the_networks_and_back(space):
    space.seed(0)
    act = tree_map(lambda *rows: np.stack(rows), *(space.sample() for _ in range(20)))
    codec = action_codec(space)
    np.testing.assert_allclose(
        numbers(space, codec.to_env(codec.from_env(act))), numbers(space, act), atol=1e-5
    )


@pytest.mark.parametrize("name", ["ppo", "a2c", "trpo", "bc"])
def test_mixed_heads_stay_fused_and_learn_as_torch_does(name, tmp_path):
    fused, eager = (make(name, act=MIXED, backend=backend) for backend in ("auto", "torch"))
    batch, rng = batch_for(eager), np.random.default_rng(0)
    batch.mask = masks(40, rng)
    batch.act, _, extras = eager.act(batch.obs, mask=batch.mask, rng=rng)
    vars(batch).update(extras or {})
    assert update(fused, batch).metrics == pytest.approx(update(eager, batch).metrics, rel=1e-3, abs=1e-5)
    assert_same_weights(fused, eager, atol=1e-4)
    fused.save(tmp_path / "p.h5")
    acts = [x.act(batch.obs, mask=batch.mask, rng=np.random.default_rng(1)).act for x in (fused, eager)]
    np.testing.assert_allclose(*(numbers(MIXED, act) for act in acts), atol=1e-2)
    assert fused.backend_reason is None
    assert_same_weights(fused, tl.load_policy(tmp_path / "p.h5"))


def test_trpo_bounds_the_divergence_of_all_parts():
    policy = make("trpo", act=MIXED, normalize_obs=False, backend="torch")
    batch = batch_for(policy)

    def parts():
        outputs = policy.actor(torch.tensor(batch.obs)).detach()
        return in_torch(outputs, policy.log_std.detach().clone(), np.ones((40, 15), bool))

    old, metrics = parts(), update(policy, batch).metrics
    assert metrics["kl"] == pytest.approx(
        sum(map(distributions.kl_divergence, old, parts())).mean().item(), rel=1e-3
    )
    assert 0.002 < metrics["kl"] <= 0.01


def test_bc_adds_the_squared_error_and_the_cross_entropy():
    space = Dict(a=Discrete(2, start=5), b=Box(0, 4, (2,)))
    policy = make("bc", act=space, actor=Fixed([0.3, -0.2, 1.0, 0.0]))
    batch = tl.Batch(obs=np.zeros((1, 5)), act={"b": np.array([[3.0, 0.0]]), "a": np.array([6])})
    wanted = np.mean((np.tanh([0.3, -0.2]) - [0.5, -1]) ** 2) + np.log(1 + np.e)
    assert policy.update(batch).metrics["loss"] == pytest.approx(wanted)
    batch.mask = np.array([[True, False]])
    with pytest.raises(tl.UsageError, match="whose mask forbids it"):
        policy.update(batch)
    batch.act = {"a": batch.act["a"]}
    with pytest.raises(tl.UsageError, match=r"act\['b'\] is in the space but missing"):
        policy.update(batch)


def test_ppo_takes_over_a_cloned_actor(tmp_path):
    cloned = learn(make("bc", act=MIXED, backend="torch"))
    cloned.save(tmp_path / "bc.h5")
    policy = make("ppo", act=MIXED, activation="relu", squash_mean=True).load_weights(tmp_path / "bc.h5")
    policy.save(tmp_path / "ppo.h5")
    obs = batch_for(cloned).obs
    acts = [numbers(MIXED, x.predict_batch(obs)) for x in (cloned, tl.load_policy(tmp_path / "ppo.h5"))]
    np.testing.assert_allclose(*acts, atol=1e-4)


@pytest.mark.parametrize("name", ON_BOXES)
def test_nested_boxes_learn_as_one_box_does(name):
    nested = Tuple([Box(-2, 2, ()), Dict(a=Box(np.float32([[0, 10]]), np.float32([[1, 30]])))])
    first, second = (learn(make(name, act=act, backend="torch"), [0]) for act in (nested, None))
    assert_same_weights(first, second)
    obs = batch_for(first).obs
    act = first.predict_batch(obs)
    assert [part.shape for part in tree_leaves(act)] == [(40,), (40, 1, 2)]
    assert (numbers(nested, act) == second.predict_batch(obs)).all()
    if name in ("sac", "cql"):
        assert (first.predict_q(obs, act) == second.predict_q(obs, second.predict_batch(obs))).all()
        ours = first.predict_distribution(obs)
        both = ours[0].log_prob(torch.tensor(act[0])) + ours[1]["a"].log_prob(torch.tensor(act[1]["a"]))
        whole = second.predict_distribution(obs).log_prob(torch.tensor(second.predict_batch(obs)))
        torch.testing.assert_close(both, whole)


@pytest.mark.parametrize("space", [MIXED, BOXES, CHOICES, Discrete(3), Dict(a=Box(0, np.inf, (1,)))])
def test_a_refusal_names_algorithms_that_serve_the_space(space):
    refusals = {refusal(name, space) for name in ("sac", "dqn", "iql", "cql", "discrete_sac")} - {None}
    assert refusals
    for advice in {text.rpartition("; ")[2] for text in refusals}:
        online, offline = re.fullmatch("with an env use (.*), and with a dataset (.*)", advice).groups()
        assert all(not make(name, act=space).offline_only for name in online.lower().split(" or "))
        assert all(not make(name, act=space).on_policy for name in offline.lower().split(" or "))
