"""A call with the names of Stable-Baselines3 works once the error has been followed."""

import re

import pytest
from gymnasium.spaces import Box, Discrete
from torch import nn

import tianshou_like as tl
from docs import algorithm_pages as pages
from tianshou_like.core.other_names import NAMES
from tianshou_like.experiments.settings import defaults
from tianshou_like.policy import ALGORITHMS

COMMON = {
    "policy": "MlpPolicy",
    "total_timesteps": 64,
    "n_envs": 2,
    "learning_rate": 2e-4,
    "gamma": 0.9,
    "batch_size": 8,
    "verbose": 0,
    "policy_kwargs": {"net_arch": [8], "activation_fn": nn.ELU},
}
REPLAY = {"learning_starts": 16, "train_freq": 4, "gradient_steps": 2, "n_steps": 3, "buffer_size": 100}


def followed(settings, message):
    """`settings` as a reader of `message` would rewrite them, by its words alone."""
    facts = {"n_envs": settings.get("num_envs"), "total_steps": 64, "Schedule": tl.Schedule}
    facts |= {name.removeprefix("exploration_"): value for name, value in settings.items()}
    new = dict(settings)
    for name, advice in re.findall(r"\n  (\w+): (.*)", message):
        value = new.pop(name)
        if "each of its entries" in advice:
            new |= value
        elif ours := re.match(r"use (\w+)", advice):
            if formula := re.search(r"give (Schedule\(.*\)|\w+ [*/] [^;]*)", advice):
                value = eval(formula[1], facts)
            elif "multiply by update_per_step" in advice:
                value = round(value * new["update_per_step"])
            new[ours[1]] = bool(value) if "True or False" in advice else value
        else:
            assert advice.startswith("leave it out")
    return new


@pytest.mark.parametrize(
    ("algorithm", "env", "theirs", "wanted", "updates"),
    [
        (
            "ppo",
            "CartPole-v1",
            {"n_steps": 8, "n_epochs": 3, "ent_coef": 0.02, "vf_coef": 0.3, "use_sde": False},
            {"entropy_weight": 0.02, "value_weight": 0.3},
            4 * 3 * 2,  # rollouts, passes, minibatches
        ),
        (
            "sac",
            "Pendulum-v1",
            REPLAY | {"ent_coef": 0.1, "target_update_interval": 1},
            {"alpha": 0.1, "n_step": 3},
            6 * 2,  # collects after the start, gradient steps
        ),
        (
            "dqn",
            "CartPole-v1",
            REPLAY
            | {"target_update_interval": 40, "exploration_fraction": 0.5}
            | {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.1},
            {"target_every": 10, "epsilon": tl.Schedule(1.0, 0.1, 32)},
            6 * 2,
        ),
    ],
)
def test_following_the_errors(algorithm, env, theirs, wanted, updates):
    settings = COMMON | theirs
    for _ in ("the call", "what was in policy_kwargs"):
        with pytest.raises(tl.UsageError, match="names of Stable-Baselines3") as error:
            tl.train(algorithm, env, **settings)
        settings = followed(settings, str(error.value))
    result = tl.train(algorithm, env, eval_every=None, **settings)
    wanted |= {"lr": 2e-4, "gamma": 0.9, "hidden_sizes": (8,), "activation": "elu"}
    assert {name: getattr(result.policy, name) for name in wanted} == wanted
    assert (result.env_steps, result.updates) == (64, updates)


def test_a_constructor_gives_our_name_too():
    with pytest.raises(tl.UsageError, match="learning_rate: use lr\n  ent_coef: use entropy_weight"):
        tl.PPOPolicy(Box(-1, 1, (2,)), Discrete(2), learning_rate=1e-3, ent_coef=0.1)


def test_each_of_our_names_is_a_setting():
    valid = {name for cls in ALGORITHMS.values() for name in defaults(cls)}
    assert {name for row in NAMES if row.ours for name in row.ours.split(", ")} <= valid
    assert not {row.theirs for row in NAMES} & valid


def test_the_docs_have_the_same_table():
    assert pages.MIGRATING.read_text(encoding="utf-8") == pages.current_migrating(), "run: make publish"
