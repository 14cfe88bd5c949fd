"""A critic may see more than the actor, and PPO's rate may follow its KL divergence."""

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import tianshou_like as tl
from tests.learning.test_readings import OneStep, train
from tests.policy.helpers import BACKENDS, assert_same_weights, batch_for, learn, make, weights
from tianshou_like.policy import ALGORITHMS

SPACE = Dict(cue=Box(-1, 1, (2,)), luck=Box(-1, 1, (1,)), mode=Discrete(3, start=4))
KEYS = {"actor_keys": ["cue"], "critic_keys": ["cue", "luck"]}
PICTURES = Dict(cue=Box(-1, 1, (2,)), luck=Box(0, 255, (8, 8), np.uint8))


def lucky():
    """The best action is the cue. Most of a reward is luck, which only the critic sees."""

    def observe(rng):
        return {
            "cue": np.float32(rng.uniform(-1, 1, 2)),
            "luck": np.float32(rng.uniform(-1, 1, 1)),
            "mode": 4,
        }

    def pay(obs, act):
        return 5 * obs["luck"][0] - 4 * (act[0] - obs["cue"][0] / 2) ** 2

    return OneStep(SPACE, Box(-1, 1, (1,)), observe, pay)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", {"total_steps": 12_288, "step_per_collect": 512}),
        ("sac", {"total_steps": 3000, "start_steps": 200, "hidden_sizes": (32, 32), "batch_size": 64}),
    ],
)
def test_the_actor_learns_from_its_keys_and_the_critic_from_more(name, settings, tmp_path):
    policy = train(name, lucky, **KEYS, **settings)
    cue = np.float32([[-0.8, 0], [0, 0], [0.8, 0]])
    act = policy.predict_batch({"cue": cue})
    np.testing.assert_allclose(act[:, 0], [-0.4, 0, 0.4], atol=0.12)
    assert policy.predict({"cue": cue[2]}) == pytest.approx(act[2], abs=1e-6)
    whole = {"cue": cue, "luck": np.float32([[-0.6], [0], [0.6]]), "mode": np.full(3, 5)}
    np.testing.assert_allclose(policy.predict_value(whole), [-3, 0, 3], atol=0.6)

    tl.export_onnx(policy, tmp_path / "p.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    assert [port.name for port in session.get_inputs()] == ["obs.cue"]
    np.testing.assert_allclose(session.run(None, {"obs.cue": cue})[0], act, atol=1e-5)
    assert policy.backend == "fused", policy.backend_reason


@pytest.mark.parametrize(
    ("name", "space", "settings"),
    [
        *((name, SPACE, {}) for name in ALGORITHMS),
        ("ppo", SPACE, {"recurrent": "gru"}),
        ("ppo", PICTURES, {}),
        ("sac", PICTURES, {}),
    ],
)
def test_no_other_key_reaches_an_action(name, space, settings, tmp_path):
    policy = learn(make(name, space, backend="torch", normalize_obs=True, **KEYS, **settings))
    policy.save(tmp_path / "p.h5")
    obs, other = (batch_for(policy, seed=seed).obs for seed in (5, 6))
    wanted = policy.agent().predict_batch(obs)
    for seen in (other | {"cue": obs["cue"]}, {"cue": obs["cue"]}):
        assert (
            tl.load_policy(tmp_path / "p.h5", backend="torch").agent().predict_batch(seen) == wanted
        ).all()


@pytest.mark.parametrize("group", ["policy", "actor"])
def test_a_simulators_groups_are_the_default(group):
    space = Dict({group: Box(-1, 1, (2,)), "critic": Box(-1, 1, (7,))})
    policy = make("ppo", space)
    assert (policy.actor_keys, policy.critic_keys) == ((group,), ("critic",))
    assert [weights(policy)[f"{net}.net.layers.0.weight"].shape[1] for net in ("actor", "critic")] == [2, 7]
    assert make("ppo", space, actor_keys=(), critic_keys=()).actor.layers[0].in_features == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor_keys": ["cue"]}, "need a Dict"),
        ({"obs": SPACE, "actor_keys": ["cues"]}, "did you mean 'cue'"),
        ({"obs": PICTURES, "share_encoder": True, **KEYS}, "to be the same"),
    ],
)
def test_keys_that_cannot_be_served_are_refused(settings, message):
    with pytest.raises(tl.UsageError, match=message):
        make("ppo", **settings)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("desired_kl", "rates"),
    [(1e-9, [1e-3, 1e-3 / 1.5, 1e-3 / 2.25, 1e-3 / 3.375]), (10.0, [1e-3, 1.5e-3, 2.25e-3, 3.375e-3])],
)
def test_the_rate_follows_the_kl_and_is_saved(desired_kl, rates, backend, tmp_path):
    raw = {"normalize_obs": False, "normalize_returns": False, "backend": backend}
    policy = make("ppo", lr=1e-3, desired_kl=desired_kl, **raw)
    plain, batch = make("ppo", **raw), batch_for(policy)
    for rate in rates:
        assert policy.update(batch, repeat=1).metrics["lr"] == pytest.approx(rate)
        plain.lr = rate
        plain.update(batch, repeat=1)
    for ours, theirs in zip(policy.parameters(), plain.parameters()):
        np.testing.assert_allclose(ours.detach(), theirs.detach(), atol=1e-6)

    policy.save(tmp_path / "p.h5")
    loaded = tl.load_policy(tmp_path / "p.h5", backend=backend)
    for one in (policy, loaded):
        one.update(batch, repeat=12)
    assert_same_weights(loaded, policy)
    assert 1e-3 * float(policy.rate_factor) == pytest.approx(1e-5 if desired_kl < 1 else 1e-2)
