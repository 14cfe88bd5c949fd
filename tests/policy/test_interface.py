"""Spaces, custom modules, bad settings and policy files."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import BOX, CLASSES, OBS, assert_same_weights, batch_for, make, weights
from tests.toy_envs import Counter
from tianshou_like.training.settings import thread_limit

algorithms = pytest.mark.parametrize("name", CLASSES)


class Noisy(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(n_in, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, n_out))

    def forward(self, *inputs):
        return self.net(torch.cat(inputs, 1))


def noisy_modules(name, n=5):
    twins = {"critic1": Noisy(n + 3, 1), "critic2": Noisy(n + 3, 1)}
    return {
        "dqn": {"q_net": Noisy(n, 4), "target_every": 1},
        "ddpg": {"actor": Noisy(n, 3), "critic": Noisy(n + 3, 1)},
        "td3": {"actor": Noisy(n, 3), "actor_every": 1, **twins},
        "sac": {"actor": Noisy(n, 6), **twins},
    }.get(name, {"actor": Noisy(n, 3), "critic": Noisy(n, 1)})


def test_features_of_a_nested_observation():
    image = Box(0, 255, (1, 2), np.uint8)
    space = Dict(
        a=Discrete(3, start=-1), b=Tuple([image, MultiBinary(2)]), c=MultiDiscrete([2, 2], start=[4, 0])
    )
    obs = {
        "a": np.array([-1]),
        "b": (np.array([[[255, 51]]], np.uint8), np.array([[0, 1]])),
        "c": np.array([[5, 0]]),
    }
    policy = make("ppo", space, normalize_bytes=False)
    policy.update(batch_for(policy))  # normalisation leaves one-hots and bits alone
    inputs = policy.inputs(policy.features(obs))
    assert inputs["a"].tolist() == [[1, 0, 0]]
    np.testing.assert_allclose(inputs["b"][0], [[[1, 0.2]]], rtol=1e-6)
    assert (inputs["b"][1].tolist(), inputs["c"].tolist()) == ([[0, 1]], [[0, 1, 1, 0]])
    with pytest.raises(tl.UsageError, match=r"policy.inputs\(features\)"):
        np.asarray(policy.features(obs))
    with pytest.raises(tl.UsageError, match=r"obs\['a'\] holds 2, outside Discrete"):
        policy.features(obs | {"a": np.array([2])})


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg", "ppo"])
@pytest.mark.parametrize(
    "space",
    [
        Box(0.1, 0.7, (2, 3), np.float32),
        Box(-5, 9, (), np.float64),
        Box(0, 4, (2,), np.int64),
        Box(3, 3, (1,)),
    ],
)
def test_actions_stay_inside_any_bounded_box(name, space):
    policy = make(name, act=space)
    act = policy.act(np.random.default_rng(0).normal(size=(50, 5)) * 1e4, rng=np.random.default_rng(0)).act
    assert all(space.contains(np.asarray(row)) for row in act)
    assert np.isfinite(list(policy.update(batch_for(policy)).metrics.values())).all()


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("td3", Box(-np.inf, 1, (2,)), r"TD3 needs a bounded Box.*Box\(-inf.*PPO"),
        ("sac", Discrete(2), r"SAC needs a bounded Box.*Discrete\(2\).*DQN"),
        ("dqn", BOX, r"DQN needs a Discrete.*Box.*SAC"),
        ("dqn", MultiDiscrete([2, 2]), r"DQN needs a Discrete.*MultiDiscrete.*PPO"),
        ("sac", Dict(a=Discrete(2), b=BOX), r"SAC needs a bounded Box.*Dict.*PPO"),
    ],
)
def test_an_unfit_action_space_is_refused(name, space, message):
    with pytest.raises(tl.UsageError, match=message):
        make(name, act=space)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sac", {"gama": 0.9}, "did you mean 'gamma'"),
        ("sac", {"gamma": 1.5}, "gamma must be .* at most 1"),
        ("sac", {"lr": float("nan")}, "lr must be a finite"),
        ("sac", {"alpha": "automatic"}, "alpha"),
        ("sac", {"hidden_sizes": 64}, r"such as \(64, 64\)"),
        ("sac", {"device": "cuda:99"}, "cannot use device"),
        ("sac", {"obs": Text(5)}, "not supported"),
        ("td3", {"critic1": Noisy(8, 1)}, "critic1 and critic2"),
        ("ppo", {"optimizer": "rms_prop"}, "did you mean 'rmsprop'"),
        ("ppo", {"actor": nn.Linear(5, 2)}, r"actor must return a tensor of shape \(rows, 3\)"),
        ("dqn", {"obs": Discrete(10**12)}, "GB of memory"),
        ("ppo", {"obs": Discrete(10**12)}, "GB of memory"),
        ("ppo", {"recurrent": "gru", "recurrent_size": 10**7}, "recurrent_size=10,000,000 needs"),
        ("rainbow", {"n_atoms": 10**9}, "GB of memory"),
        ("tqc", {"n_quantiles": 10**9}, "GB of memory"),
        ("td7", {"embedding_size": 10**9}, "GB of memory"),
        ("sac", {"n_critics": 10**7}, "n_critics must be .* at most 1000"),
        ("dqn", {"double": "false"}, "True or False"),
        ("dqn", {"epsilon": tl.Schedule(2, 0, 10)}, "start of epsilon"),
    ],
)
def test_a_bad_setting_is_named(name, settings, message):
    with pytest.raises(tl.UsageError, match=message):
        make(name, **settings)


def test_bad_arrays_are_refused_before_they_reach_a_kernel():
    policy = make("dqn")
    with pytest.raises(tl.UsageError, match=r"obs has shape \(4,\), but its space has \(5,\)"):
        policy.predict(np.zeros(4))
    with pytest.raises(tl.UsageError, match="mask needs shape"):
        policy.predict(np.zeros(5), mask=[True, False])
    with pytest.raises(tl.DivergenceError, match="NaN"):
        policy.predict(np.full(5, np.nan))
    batch = batch_for(policy)
    with pytest.raises(tl.UsageError, match="act holds 4"):
        policy.update(tl.Batch(**vars(batch) | {"act": np.full(40, 4)}))
    with pytest.raises(tl.UsageError, match="one row a step"):
        policy.update(tl.Batch(**vars(batch) | {"rew": batch.rew[:-1]}))


def test_on_policy_learning_refuses_random_steps():
    envs, buffer = tl.make_envs(Counter), tl.CachedReplayBuffer(8)
    policy = tl.PPOPolicy(envs.observation_space, envs.action_space)
    tl.Collector(policy, envs, buffer).collect(n_step=8, random=True)
    with pytest.raises(tl.UsageError, match="steps that it chose itself"):
        policy.update(buffer.transitions())


@algorithms
def test_dropout_and_batch_norm_are_live_only_in_updates(name):
    envs = tl.make_envs(lambda: Counter(9, action_space=Discrete(4) if name == "dqn" else BOX), 2)
    policy = make(name, envs.observation_space, **noisy_modules(name, 1))
    before, buffer = weights(policy), tl.CachedReplayBuffer(100, 2)
    tl.Collector(policy, envs, buffer).collect(n_step=40)
    assert all((array == before[key]).all() for key, array in weights(policy).items())

    policy.update(buffer.transitions())
    after = weights(policy)
    for key in (key for key in after if key.endswith("running_mean")):
        assert (after[key] != before[key]).all()
        assert (after[key] == after[key.replace("_target", "")]).all()
    obs = np.arange(50, dtype=np.float32)[:, None]
    assert (policy.act(obs).act == policy.act(obs).act).all()


def test_a_trunk_shared_by_actor_and_critic_takes_one_step():
    trunk = nn.Linear(5, 4)
    heads = {"actor": nn.Sequential(trunk, nn.Linear(4, 3)), "critic": nn.Sequential(trunk, nn.Linear(4, 1))}
    policy, before = (
        make("a2c", optimizer="adam", optimizer_eps=1e-12, lr=0.01, **heads),
        trunk.weight.clone(),
    )
    policy.update(batch_for(policy))
    np.testing.assert_allclose((trunk.weight - before).abs().detach(), 0.01, rtol=1e-3)


def test_a_new_process_takes_the_same_actions_on_observations_near_1000(tmp_path):
    policy = make("ppo", orthogonal_init=False)
    batch = batch_for(policy)
    batch.obs += 1000
    policy.update(batch)
    before, wanted = weights(policy), policy.act(batch.obs).act
    assert wanted.std(0).min() > 0.01
    assert (weights(policy)["obs_moments._extra_state"] == before["obs_moments._extra_state"]).all()
    policy.save(tmp_path / "policy.h5")
    np.save(tmp_path / "obs.npy", batch.obs)
    code = "import numpy as np, tianshou_like as tl\n"
    code += "np.save('act.npy', tl.load_policy('.').act(np.load('obs.npy')).act)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (np.load(tmp_path / "act.npy") == wanted).all()


def test_custom_modules_load_into_an_instance(tmp_path):
    policy, path = make("sac", **noisy_modules("sac")), tmp_path / "policy.h5"
    policy.update(batch_for(policy))
    policy.save(path)
    with pytest.raises(tl.UsageError, match=r"custom actor and critic1 and critic2.*load\(path\)"):
        tl.load_policy(path)
    assert_same_weights(make("sac", **noisy_modules("sac")).load(path), policy)

    other = make("sac")
    with pytest.raises(tl.UsageError, match=r"does not fit.*actor\.layers\.0\.bias"):
        other.load(path)
    assert_same_weights(other, make("sac"))
    with pytest.raises(tl.UsageError, match="is a SACPolicy, not a TD3Policy"):
        make("td3").load(path)
    with pytest.raises(tl.UsageError, match="another action_space"):
        tl.SACPolicy(OBS, Box(-1, 1, (3,))).load(path)


@pytest.mark.parametrize(
    "settings",
    [{}, {"recurrent": "lstm"}, {"obs": Box(0, 255, (36, 36, 1), np.uint8)}],
    ids=["mlp", "lstm", "cnn"],
)
def test_a_seed_gives_the_same_first_weights_on_any_number_of_threads(settings):
    policies = []
    for threads in (1, 2):
        with thread_limit(threads):
            policies.append(make("ppo", hidden_sizes=(64, 64), **settings))
            assert torch.get_num_threads() == threads
    assert all(a.equal(b) for a, b in zip(*(policy.parameters() for policy in policies), strict=True))
