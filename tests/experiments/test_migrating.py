"""The configs in docs/migrating.md run with the settings of the library that they translate."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import tianshou_like as tl

PAGE = Path(__file__).parents[2] / "docs/migrating.md"

# The defaults of Stable-Baselines3 2.9.2, read from its source, under our names.
ON_POLICY = {"hidden_sizes": (64, 64), "activation": "tanh", "value_weight": 0.5, "entropy_weight": 0}
ON_POLICY |= {"max_grad_norm": 0.5, "optimizer_eps": 1e-5, "initial_log_std": 0, "orthogonal_init": True}
ON_POLICY |= {"normalize_obs": False, "normalize_returns": False}
REPLAY = {"activation": "relu", "start_steps": 100, "buffer_size": 10**6, "n_step": 1, "optimizer": "adam"}
CONTINUOUS = REPLAY | {"batch_size": 256, "tau": 0.005, "step_per_collect": 1, "update_per_step": 1}
SB3 = {
    "ppo": ON_POLICY
    | {"lr": 3e-4, "step_per_collect": 2048, "batch_size": 64, "repeat": 10, "gae_lambda": 0.95}
    | {"clip_range": 0.2, "value_clip": None, "target_kl": None, "optimizer": "adam"}
    | {"normalize_advantages": True, "recompute_advantages": False},
    "a2c": ON_POLICY
    | {"lr": 7e-4, "step_per_collect": 5, "gae_lambda": 1, "optimizer": "rmsprop"}
    | {"normalize_advantages": False},
    "sac": CONTINUOUS | {"lr": 3e-4, "hidden_sizes": (256, 256), "alpha": "auto", "initial_alpha": 1},
    "td3": CONTINUOUS
    | {"lr": 1e-3, "hidden_sizes": (400, 300), "noise_std": 0}
    | {"actor_every": 2, "target_noise": 0.2, "target_noise_clip": 0.5},
    "dqn": REPLAY
    | {"lr": 1e-4, "hidden_sizes": (64, 64), "batch_size": 32, "step_per_collect": 4, "update_per_step": 0.25}
    | {"tau": 1, "target_every": 10_000 / 4, "max_grad_norm": 10, "double": False, "huber_delta": 1}
    | {"epsilon": tl.Schedule(1, 0.05, 20)},
}


@functools.cache
def example():
    """The names that the page's example defines, and the keywords with which it calls `train`."""
    names, calls = {"tl": tl}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tl, "train", lambda *args, **keywords: calls.append(keywords))
        exec(re.search(r"```python\n(total_steps.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    return names, calls[0]


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        *((algorithm, "Hopper-v5") for algorithm in ("ppo", "a2c", "sac", "td3")),
        *((algorithm, "CartPole-v1") for algorithm in ("ppo", "a2c", "dqn")),
    ],
)
def test_a_translated_config_runs_with_sb3s_settings(algorithm, env):
    (names, call), trainers = example(), []
    options = {"total_steps": 4, "eval_every": None, "progress": False, "callbacks": [trainers.append]}
    tl.train(algorithm, env, preset=call.get("preset"), **options, **names["like_sb3"][algorithm])
    trainer = trainers[0]
    used = trainer.policy.settings | trainer.stored_settings()
    used |= {"buffer_size": trainer.collector.buffer.size, "num_envs": trainer.collector.envs.num_envs}
    wanted = SB3[algorithm] | {"gamma": 0.99, "num_envs": 1}
    assert {name: used[name] for name in wanted} == wanted


def test_translated_ou_noise_follows_their_process():
    sigma, theta, dt = 0.1, 0.15, 0.01
    policy = tl.TD3Policy(Box(-1, 1, (1,)), Box(-1, 1, (2,)), seed=0, **example()[0]["ou_noise"])
    obs, our_draws, their_draws = np.zeros((1, 1), np.float32), *map(np.random.default_rng, (0, 0))
    greedy, state, noise = policy.act(obs).act, None, 0
    for _ in range(300):
        action = policy.act(obs, state=state, rng=our_draws)
        state = action.state
        noise += -theta * noise * dt + sigma * dt**0.5 * their_draws.standard_normal((1, 2), np.float32)
        np.testing.assert_allclose(action.act - greedy, noise, atol=2e-4)
    assert np.abs(noise).max() > 0.05
