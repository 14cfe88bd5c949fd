"""An actor that is taken over from another algorithm acts as it did."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, BOX, OBS, assert_same_weights, batch_for, learn, make, weights
from tianshou_like.learning import files
from tianshou_like.learning.transfer import CRITIC_WARM_UP, starting_settings
from tianshou_like.policy import ALGORITHMS

SEEING = Dict(eye=Box(0, 255, (8, 8), np.uint8), speed=OBS)


def taken_over(source, name, path, **settings):
    source.save(path)
    fitting = starting_settings(ALGORITHMS[name], files.read(path))
    spaces = source.observation_space, source.action_space
    return ALGORITHMS[name](*spaces, seed=9, **fitting | settings).load_weights(path)


@pytest.mark.parametrize(
    ("first", "then", "act", "obs"),
    [
        *(("bc", name, BOX, OBS) for name in ("ppo", "trpo", "sac", "tqc", "td3", "iql")),
        ("bc", "ppo", Discrete(3), OBS),
        ("bc", "a2c", MultiDiscrete([2, 3]), OBS),
        ("bc", "discrete_sac", Discrete(3), OBS),
        ("bc", "ppo", Box(-np.inf, np.inf, (2,)), OBS),
        ("bc", "ppo", BOX, SEEING),
        ("td3_bc", "td3", BOX, OBS),
        ("cql", "sac", BOX, OBS),
        ("sac", "ppo", BOX, OBS),
        ("sac", "td3", BOX, OBS),
        ("ppo", "trpo", BOX, OBS),
    ],
)
def test_the_actor_acts_as_it_did_while_a_fresh_critic_learns(first, then, act, obs, tmp_path):
    source = make(first, obs, act, normalize_obs=True, backend="torch")
    seen = batch_for(source).obs
    wanted = learn(source).predict_batch(seen)
    policy = taken_over(source, then, tmp_path / "p.h5", backend="torch")
    np.testing.assert_allclose(policy.predict_batch(seen), wanted, atol=1e-5)
    if first in ("bc", "sac") and then != "td3":
        before = weights(policy)
        learn(policy, (2, 3)).save(tmp_path / "p.h5")
        np.testing.assert_allclose(tl.load_policy(tmp_path / "p.h5").predict_batch(seen), wanted, atol=1e-5)
        assert any((before[key] != weights(policy)[key]).any() for key in before if "critic" in key)


def test_td3_takes_over_the_critics_and_targets_too(tmp_path):
    source = learn(make("td3_bc"))
    policy, obs = taken_over(source, "td3", tmp_path / "p.h5"), batch_for(source).obs
    np.testing.assert_allclose(policy.predict_value(obs), source.predict_value(obs), atol=1e-5)
    assert all(a.equal(b) for a, b in zip(policy.actor_target.parameters(), source.actor.parameters()))
    assert policy.freeze_actor_steps is None


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_the_actor_learns_once_its_frozen_steps_are_over(name, backend):
    moved = []

    def note(trainer):
        now = [parameter.detach().clone() for parameter in trainer.policy.actor.parameters()]
        moved.append(any(not a.equal(b) for a, b in zip(now, first.actor.parameters())))

    envs = tl.make_envs("Pendulum-v1", seed=0)
    spaces = envs.observation_space, envs.action_space
    first, policy = (make(name, *spaces, freeze_actor_steps=64, backend=backend) for _ in range(2))
    loop = {} if policy.on_policy else {"start_steps": 0, "batch_size": 8}
    collector = tl.Collector(policy, envs, tl.CachedReplayBuffer(200))
    tl.Trainer(policy, collector, step_per_collect=32, callbacks=[note], progress=False, **loop).run(128)
    assert moved == [False, False, True, True]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_first_step_of_an_unfrozen_actor_has_the_length_of_the_rate(backend, tmp_path):
    envs = tl.make_envs("Pendulum-v1", seed=0)
    spaces = envs.observation_space, envs.action_space
    policy = make("ppo", *spaces, freeze_actor_steps=64, backend=backend, lr=1e-3)
    buffer = tl.CachedReplayBuffer(200)
    tl.Collector(policy, envs, buffer).collect(n_step=32)
    policy.update(buffer.transitions(), batch_size=4, repeat=100)
    policy.save(tmp_path / "frozen.h5")
    for one in (policy, tl.load_policy(tmp_path / "frozen.h5")):
        before = one.log_std.item()
        one.set_clock(96)
        one.update(buffer.transitions(), batch_size=32, repeat=1)
        assert abs(one.log_std.item() - before) == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(
    ("first", "then", "settings", "message"),
    [
        ("bc", "ppo", {"squash_mean": False}, "squash_mean"),
        ("bc", "sac", {"hidden_sizes": (5,)}, r"same layers, such as hidden_sizes=\(24, 16\)"),
        ("bc", "sac", {"activation": "elu"}, "activation='relu'"),
        ("ppo", "sac", {}, "not squashed"),
        ("td7", "sac", {}, "is a TD7Policy"),
    ],
)
def test_an_actor_that_would_act_otherwise_is_refused(first, then, settings, message, tmp_path):
    make(first).save(tmp_path / "p.h5")
    settings = starting_settings(ALGORITHMS[then], files.read(tmp_path / "p.h5")) | settings
    policy = make(then, **settings)
    with pytest.raises(tl.UsageError, match=message):
        policy.load_weights(tmp_path / "p.h5")
    assert_same_weights(policy, make(then, **settings))


@pytest.mark.parametrize("then", ["td3", "ppo"])
def test_train_builds_networks_that_fit_the_policy_that_it_starts_from(then, tmp_path):
    with tl.make_envs("Pendulum-v1") as envs:
        spaces = envs.observation_space, envs.action_space
    source = make("td3", *spaces, activation="elu", normalize_obs=False)
    source.save(tmp_path / "p.h5")
    options = {"total_steps": 16, "lr": 1e-12, "eval_every": None, "progress": False}
    tl.train(then, "Pendulum-v1", init_from=tmp_path / "p.h5", run_dir=tmp_path / "run", **options)
    obs = batch_for(source).obs
    for policy in (tl.load_policy(tmp_path / "run"), tl.resume(tmp_path / "run", total_steps=32).policy):
        np.testing.assert_allclose(policy.predict_batch(obs), source.predict_batch(obs), atol=1e-5)
    assert then != "ppo" or policy.target_kl == 0.01


@pytest.mark.parametrize(("first", "then"), [("sac", "td3"), ("cql", "sac"), ("td3_bc", "td3")])
def test_critics_that_are_taken_over_keep_their_unit(first, then, tmp_path):
    source = learn(make(first, backend="torch"))
    policy, batch = taken_over(source, then, tmp_path / "p.h5", backend="torch"), batch_for(source)
    np.testing.assert_allclose(policy.predict_q(batch.obs, batch.act), source.predict_q(batch.obs, batch.act))


def test_fresh_critics_scale_rewards_and_scaled_values_are_not_taken_for_raw_ones(tmp_path):
    for first in "bc", "sac":
        policy = taken_over(learn(make(first, backend="torch")), "td3", tmp_path / "p.h5", backend="torch")
        assert policy.normalize_rewards
    cql = taken_over(learn(make("sac", backend="torch")), "cql", tmp_path / "p.h5", backend="torch")
    assert cql.freeze_actor_steps == CRITIC_WARM_UP
