"""Targets, losses and distributions against numbers worked out on paper."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, batch_for, inputs, make, make_raw, weights
from tests.toy_envs import Counter

LINE = Box(0, np.inf, (1,), np.float32)
backends = pytest.mark.parametrize("backend", BACKENDS)


def set_linear(net, weight, bias):
    with torch.no_grad():
        net.layers[0].weight.copy_(torch.as_tensor(weight))
        net.layers[0].bias.copy_(torch.as_tensor(bias))


def one_step(act, rew=0.0, terminated=False, **extras):
    zero = np.zeros((1, 1), np.float32)
    flags = {"terminated": np.array([terminated]), "truncated": np.array([False])}
    return tl.Batch(obs=zero, act=np.array([act]), rew=np.array([rew]), obs_next=zero + 1, **flags, **extras)


def test_gae_on_paper():
    rew, value, value_next = np.array([1.0, 2, 3, 4]), np.array([1.0, 1, 1, 1]), np.array([1.0, 1, 6, 8])
    terminated, last = np.array([0, 0, 0, 1], bool), np.array([0, 0, 1, 1], bool)
    # The errors are 0.5, 1.5, 5 and 3, and each passes a quarter of the next one's advantage on.
    got = tl.gae(rew, value, value_next, terminated, last, gamma=0.5, lam=0.5)
    assert got.tolist() == [1.1875, 2.75, 5.0, 3.0]


@backends
@pytest.mark.parametrize("name", ["ppo", "a2c"])
@pytest.mark.parametrize(("end", "target"), [("truncated", 12.7), ("terminated", 1.0), ("both", 1.0)])
def test_only_termination_stops_bootstrapping(name, backend, end, target):
    plain = {"normalize_obs": False, "normalize_returns": False, "normalize_advantages": False}
    policy = make(
        name, LINE, Discrete(2), hidden_sizes=(), gamma=0.9, gae_lambda=1, lr=0, backend=backend, **plain
    )
    set_linear(policy.critic, [[1.0]], [10.0])
    buffer = tl.CachedReplayBuffer(6)
    tl.Collector(policy, tl.make_envs(lambda: Counter(3, end=end)), buffer).collect(n_step=6)
    targets = np.array([1 + 0.9 * (1 + 0.9 * target), 1 + 0.9 * target, target])  # the same in both episodes
    metrics = policy.update(buffer.transitions(), batch_size=6, repeat=1).metrics
    assert metrics["value_loss"] == pytest.approx(np.mean((targets - [10, 11, 12]) ** 2), rel=1e-5)
    assert metrics["explained_variance"] == pytest.approx(
        1 - np.var(targets - [10, 11, 12]) / np.var(targets), 1e-4
    )


@backends
def test_return_normalisation_scales_value_targets_and_not_advantages(backend):
    policy = make(
        "a2c", LINE, Discrete(2), hidden_sizes=(), gamma=0, lr=0, normalize_obs=False, backend=backend
    )
    set_linear(policy.critic, [[0.0]], [1.0])
    set_linear(policy.actor, [[0.0], [0.0]], [0.0, 0.0])
    batch = batch_for(policy, 2)
    batch.rew = np.array([10.0, 30.0])
    policy.update(batch)  # from here on the returns' standard deviation is 10, so V = 10
    metrics = policy.update(batch).metrics
    assert metrics["value_loss"] == pytest.approx(((1 - 1) ** 2 + (3 - 1) ** 2) / 2)
    assert metrics["policy_loss"] == pytest.approx(math.log(2) * (0 + 20) / 2)


@backends
@pytest.mark.parametrize("name", ["ppo", "a2c"])
def test_the_critics_unit_comes_from_each_envs_discounted_rewards_and_never_from_the_critic(name, backend):
    def build():
        return make(name, LINE, Discrete(2), hidden_sizes=(), gamma=0.5, reward_clip=8, backend=backend)

    def learn(policy, env_id, rew, truncated):
        batch = batch_for(policy, len(rew))
        batch.env_id, batch.rew = np.array(env_id), np.array(rew, np.float32)
        batch.terminated, batch.truncated = np.zeros(len(rew), bool), np.array(truncated, bool)
        policy.update(batch)

    policy, restored = build(), build()
    set_linear(policy.critic, [[0.0]], [1e6])
    learn(policy, [0, 0, 1, 1], [2, 4, 100, 2], [0, 0, 0, 1])
    restored.set_state(policy.get_state())
    learn(restored, [0, 1, 2], [1, 1, 3], [0, 0, 0])  # env 0 carries on, and the others begin
    assert restored.return_moments.std[0] == pytest.approx(np.std([2, 5, 8, 6, 3.5, 1, 3]))


def dqn_with(q_next, backend, online_next=None, **settings):
    """Q is 0 at observation 0, so the TD error of `one_step` is its target."""
    policy = make_raw("dqn", LINE, Discrete(3), hidden_sizes=(), gamma=0.9, backend=backend, **settings)
    set_linear(policy.q_net_target, [[q] for q in q_next], [0.0] * len(q_next))
    set_linear(policy.q_net, [[q] for q in online_next or q_next], [0.0] * len(q_next))
    return policy


@backends
@pytest.mark.parametrize("double", [False, True])
def test_dqn_target_takes_the_best_legal_action(backend, double):
    def target(**fields):
        return dqn_with([1.0, 100.0, 3.0], backend, double=double).update(one_step(0, **fields)).priorities[0]

    mask = np.array([[True, False, True]])
    assert target() == pytest.approx(90)
    assert target(mask_next=mask) == pytest.approx(2.7)
    assert target(mask_next=mask, discount=np.array([0.81])) == pytest.approx(2.43)
    assert target(mask_next=np.zeros((1, 3), bool), terminated=True, rew=5.0) == 5


@backends
@pytest.mark.parametrize(("settings", "target"), [({}, 90), ({"double": True}, 0.9)])
def test_dqn_is_plain_unless_double_is_asked_for(backend, settings, target):
    policy = dqn_with([1.0, 100.0, 3.0], backend, online_next=[7.0, 0.0, 0.0], **settings)
    assert policy.update(one_step(0)).priorities[0] == pytest.approx(target)


@backends
def test_dueling_and_huber_on_paper(backend):
    policy = dqn_with([1.0, 2.0, 6.0, 10.0], backend, dueling=True, huber_delta=2)
    update = policy.update(one_step(0))
    assert update.priorities[0] == pytest.approx(0.9 * (10 + 6 - 3))
    assert update.metrics["loss"] == pytest.approx(2 * (11.7 - 1))


@backends
def test_dqn_targets_move_hard_or_soft(backend):
    hard, key = make("dqn", target_every=2, backend=backend), "q_net_target.layers.0.weight"
    start = weights(hard)[key]
    hard.update(batch_for(hard))
    assert (weights(hard)[key] == start).all()
    hard.update(batch_for(hard))
    assert (weights(hard)[key] == weights(hard)["q_net.layers.0.weight"]).all()

    soft = make("dqn", tau=0.25, lr=0.1, backend=backend)
    soft.update(batch_for(soft))
    np.testing.assert_allclose(
        weights(soft)[key], 0.75 * start + 0.25 * weights(soft)["q_net.layers.0.weight"], atol=1e-7
    )


@backends
def test_epsilon_follows_its_schedule_over_legal_actions(backend):
    policy = dqn_with([0.0, 1.0, 2.0], backend, epsilon=tl.Schedule(1, 0, 100))
    policy.set_clock(40)
    obs, rng = np.ones((30_000, 1), np.float32), np.random.default_rng(0)
    assert np.bincount(policy.act(obs, rng=rng).act) / 30_000 == pytest.approx([0.2, 0.2, 0.6], abs=0.01)
    act = policy.act(obs, mask=np.tile([True, True, False], (30_000, 1)), rng=rng).act
    assert np.bincount(act) / 30_000 == pytest.approx([0.3, 0.7], abs=0.01)


@backends
@pytest.mark.parametrize(("name", "target"), [("ddpg", 1 + 0.9 * 6), ("td3", 1 + 0.9 * 4)])
def test_deterministic_targets_on_paper(backend, name, target):
    quiet = {"target_noise": 0} if name == "td3" else {}
    policy = make_raw(name, LINE, Box(0, 10, (1,)), hidden_sizes=(), gamma=0.9, backend=backend, **quiet)
    set_linear(policy.actor_target, [[math.atanh(0.5)]], [0.0])
    for critic, slope in zip(["critic"] if name == "ddpg" else ["critic1", "critic2"], (8.0, 4.0)):
        set_linear(getattr(policy, critic + "_target"), [[2.0, slope]], [0.0])
        set_linear(getattr(policy, critic), [[0.0, 1.0]], [0.0])  # Q is the action in [-1, 1]: 0 is -1
    assert policy.update(one_step([0.0], rew=1.0)).priorities[0] == pytest.approx(target + 1)


@backends
def test_td3_delays_its_actor_and_targets(backend):
    policy = make_raw("td3", actor_every=3, backend=backend)
    changed = []
    for _ in range(3):
        before = weights(policy)
        policy.update(batch_for(policy))
        changed.append(
            {key.split(".")[0] for key, now in weights(policy).items() if (now != before[key]).any()}
        )
    assert changed[0] == changed[1] == {"critic1", "critic2"}
    assert changed[2] == {
        f"{net}{suffix}" for net in ("actor", "critic1", "critic2") for suffix in ("", "_target")
    }


@backends
def test_sac_target_is_the_lower_critic_plus_entropy(backend):
    policy = make_raw("sac", LINE, Box(-3, 3, (1,)), hidden_sizes=(), gamma=0.9, alpha=0.5, backend=backend)
    set_linear(policy.actor, [[0.3], [-1.0]], [0.0, 0.0])
    for critic, value in (("critic1", 7.0), ("critic2", 5.0)):
        set_linear(getattr(policy, critic + "_target"), [[value, 0.0]], [0.0])
        set_linear(getattr(policy, critic), [[0.0, 0.0]], [0.0])
    policy.rng = np.random.default_rng(0)
    u = 0.3 + math.exp(-1) * np.random.default_rng(0).standard_normal(dtype=np.float32)
    log_prob = torch.distributions.Normal(0.3, math.exp(-1)).log_prob(torch.tensor(u)) - math.log(
        1 - math.tanh(u) ** 2
    )
    update = policy.update(one_step([0.0], rew=1.0))
    assert update.priorities[0] == pytest.approx(1 + 0.9 * (5 - 0.5 * log_prob.item()), rel=1e-5)
    assert policy.temperature == 0.5


@backends
@pytest.mark.parametrize(("target_entropy", "sign"), [(-50.0, -1), (50.0, 1)])
def test_sac_temperature_moves_the_entropy_towards_its_target(backend, target_entropy, sign):
    policy = make("sac", target_entropy=target_entropy, initial_alpha=0.5, lr=0.01, backend=backend)
    policy.update(batch_for(policy))
    assert policy.temperature == pytest.approx(0.5 * math.exp(sign * 0.01))


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0.0), ("ou", 0.85)])
@pytest.mark.parametrize("name", ["ddpg", "td3"])
def test_exploration_noise_has_its_size_and_memory(name, noise, correlation):
    policy = make(name, LINE, Box(0, 20, (1,)), hidden_sizes=(), noise=noise, noise_std=0.2)
    set_linear(policy.actor, [[0.0]], [0.0])
    buffer = tl.CachedReplayBuffer(20_000, num_envs=10)
    envs = tl.make_envs(lambda: Counter(action_space=policy.action_space), 10)
    tl.Collector(policy, envs, buffer).collect(n_step=20_000)
    offsets = buffer.transitions().act.reshape(10, -1) - 10
    assert offsets.std() == pytest.approx(2, rel=0.05)
    assert np.mean(offsets[:, 1:] * offsets[:, :-1]) / offsets.var() == pytest.approx(correlation, abs=0.03)
    assert policy.predict(np.zeros(1, np.float32)) == [10]


@backends
def test_ppo_clips_only_where_the_ratio_flatters(backend):
    plain = {"normalize_obs": False, "normalize_returns": False, "normalize_advantages": False}
    policy = make("ppo", LINE, Discrete(2), hidden_sizes=(), gamma=0, backend=backend, **plain)
    set_linear(policy.critic, [[0.0]], [0.0])
    set_linear(policy.actor, [[0.0], [0.0]], [0.0, 0.0])
    batch, ratio = batch_for(policy, 5), np.array([2, 2, 0.5, 0.5, 1.1])
    batch.rew, batch.log_prob = np.array([1.0, -1, 1, -1, 1]), np.log(0.5 / ratio)
    metrics = policy.update(batch, repeat=1).metrics
    assert metrics["policy_loss"] == pytest.approx(-(1.2 - 2 + 0.5 - 0.8 + 1.1) / 5, abs=1e-6)
    assert metrics["clip_fraction"] == pytest.approx(0.8)
    assert metrics["approx_kl"] == pytest.approx(np.mean(ratio - 1 - np.log(ratio)), rel=1e-5)
    assert metrics["entropy"] == pytest.approx(math.log(2))


def test_ppo_value_clipping_takes_the_worse_error():
    value, old, target = torch.tensor([3.0, 3.0]), torch.zeros(2), torch.tensor([4.0, -1.0])
    assert make("ppo", value_clip=1).value_loss(value, old, target).item() == (3**2 + 4**2) / 2


@backends
@pytest.mark.parametrize(
    "space", [Box(-0.1, 0.1, (2, 2)), Discrete(3, start=5), MultiDiscrete([2, 3]), MultiBinary(4)]
)
def test_the_first_minibatch_has_ratio_one_even_with_clipped_actions(backend, space):
    policy = make(
        "ppo", act=space, initial_log_std=1.0, orthogonal_init=False, clip_range=1e-4, backend=backend
    )
    for seed in range(3):  # the observation statistics change in between
        metrics = policy.update(batch_for(policy, seed=seed), repeat=1).metrics
        assert metrics["clip_fraction"] == 0
        assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)


def test_samples_follow_their_distributions():
    rng, obs = np.random.default_rng(0), np.zeros((40_000, 1), np.float32)
    policy = make("ppo", LINE, MultiDiscrete([3, 2], start=[1, 0]), hidden_sizes=())
    set_linear(policy.actor, np.zeros((5, 1)), np.log([0.1, 0.2, 0.7, 0.4, 0.6]))
    action = policy.act(obs, rng=rng)
    joint = np.outer([0.1, 0.2, 0.7], [0.4, 0.6]).ravel()
    index = 2 * (action.act[:, 0] - 1) + action.act[:, 1]
    assert np.bincount(index) / len(obs) == pytest.approx(joint, abs=0.01)
    np.testing.assert_allclose(np.exp(action.extras["log_prob"]), joint[index], rtol=1e-5)
    assert policy.predict(obs[0]).tolist() == [3, 1]

    policy = make("ppo", LINE, Box(0, 200, (1,)), hidden_sizes=(), initial_log_std=math.log(0.1))
    set_linear(policy.actor, [[0.0]], [0.25])
    action = policy.act(obs, rng=rng)
    assert (action.act.mean(), action.act.std()) == pytest.approx((125, 10), abs=0.2)
    wanted = torch.distributions.Normal(0.25, 0.1).log_prob(torch.tensor(action.extras["sample"][:, 0]))
    np.testing.assert_allclose(action.extras["log_prob"], wanted, atol=1e-4)


@backends
def test_many_actions_with_few_legal_keep_a_finite_entropy(backend):
    policy = make("ppo", act=Discrete(5000), entropy_weight=0.1, backend=backend)
    batch, mask = batch_for(policy), np.zeros((40, 5000), bool)
    mask[:, [7, 4999]] = True
    action = policy.act(batch.obs, mask=mask, rng=np.random.default_rng(0))
    assert set(action.act) == {7, 4999}
    assert set(policy.act(batch.obs, mask=mask).act) <= {7, 4999}
    batch = tl.Batch(**{**vars(batch), **action.extras, "mask": mask})
    assert policy.update(batch, repeat=1).metrics["entropy"] == pytest.approx(math.log(2), abs=1e-3)


@backends
def test_an_uneven_rollout_drops_no_row_and_constant_advantages_stay_finite(backend):
    settings = {"hidden_sizes": (), "gamma": 0, "normalize_returns": False, "backend": backend}
    policy = make("ppo", **settings)
    set_linear(policy.critic, np.zeros((1, 5)), [0.0])
    batch = batch_for(policy, 65)
    batch.rew = np.full(65, 0.1)
    assert policy.update(batch, batch_size=64, repeat=1).updates == 2
    assert all(np.isfinite(array).all() for array in weights(policy).values())
    assert (weights(policy)["log_std"] == -0.5).all()

    policy = make("ppo", lr=0, **settings)
    set_linear(policy.critic, np.zeros((1, 5)), [0.0])
    for row in range(65):
        batch.rew = np.eye(65)[row]
        assert policy.update(batch, batch_size=64, repeat=1).metrics["value_loss"] > 0.01


@backends
def test_target_kl_ends_the_update_early(backend):
    policy = make("ppo", target_kl=1e-3, lr=0.05, backend=backend)
    assert policy.update(batch_for(policy), batch_size=10, repeat=10).updates == 1


def test_observation_statistics_are_those_of_all_rollouts():
    policy, seen = make("a2c"), []
    for seed, n in enumerate((10, 70, 25)):
        batch = batch_for(policy, n, seed)
        batch.obs = batch.obs * (seed + 1) + 1000
        policy.update(batch)
        seen.append(batch.obs.astype(np.float64))
    seen = np.concatenate(seen)
    wanted = (seen - seen.mean(0)) / seen.std(0)
    np.testing.assert_allclose(inputs(policy, seen), wanted, atol=1e-4)
    assert (inputs(policy, seen + 1e6) == 10).all()


def test_default_networks_start_as_described():
    for name in ("td3", "sac"):
        start = weights(make(name))
        first, second = start["critic1.layers.0.weight"], start["critic2.layers.0.weight"]
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.3
        assert (start["critic1_target.layers.0.weight"] == first).all()
    start = weights(make("ppo", critic_hidden_sizes=(8,)))
    for key, gain in (("actor.layers.2", 2**0.5), ("actor.layers.4", 0.01), ("critic.layers.2", 1)):
        np.testing.assert_allclose(np.linalg.svd(start[key + ".weight"])[1], gain, rtol=1e-5)
    assert start["critic.layers.2.weight"].shape == (1, 8)
