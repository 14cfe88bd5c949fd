"""Settings: declared once, assigned later, saved, and given again when loading."""

import inspect
import pickle
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, OBS, assert_same_weights, batch_for, learn, make
from tests.training.helpers import tiny
from tianshou_like.cli import main
from tianshou_like.core.settings import adjustable
from tianshou_like.learning import files
from tianshou_like.learning.settings import search_space

RELEASED_KEYS = ("class", "observation_space", "action_space", "settings", "custom", "state")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.h5"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dqn", {"double": True, "huber_delta": None, "max_grad_norm": 0.01, "betas": (0.5, 0.6)}),
        ("sac", {"alpha": 0.2, "tau": 0.5, "weight_decay": 0.3, "optimizer_eps": 0.01, "gamma": 0.5}),
        ("ppo", {"value_clip": 0.01, "max_grad_norm": None, "normalize_advantages": False, "lr": 0.01}),
    ],
)
def test_an_assigned_setting_acts_as_a_given_one_and_is_saved(name, changes, backend, path):
    assigned, given = learn(make(name, backend=backend)), make(name, backend=backend, **changes)
    given.set_state(assigned.get_state())
    for setting, value in changes.items():
        setattr(assigned, setting, value)
    assigned.save(path)
    loaded = tl.load_policy(path, backend=backend)
    assert assigned.settings == given.settings
    assert_same_weights(learn(assigned), learn(given))
    assert_same_weights(learn(loaded), given)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lr", -1.0, "lr must be"),
        ("double", "yes", "True or False"),
        ("betas", (2, 0), "betas"),
        ("optimizer", "rmsprop", "optimizer cannot be changed"),
        ("activation", "elu", "activation cannot be changed"),
        ("normalize_obs", False, "normalize_obs cannot be changed"),
        ("encoder", nn.Identity, "encoder cannot be changed"),
        ("device", "meta", r"policy.to\(device\)"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(name, value, message):
    policy = make("dqn")
    with pytest.raises(tl.UsageError, match=message):
        setattr(policy, name, value)
    assert policy.settings == make("dqn").settings


class Regularized(tl.SACPolicy):
    gamma = 0.5

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.weight_decay, self.actor_every = 0.1, 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_a_subclass_assigns_takes_effect_and_is_saved(backend, path):
    policy = learn(make(Regularized, backend=backend), range(5))
    given = learn(make("sac", weight_decay=0.1, actor_every=4, gamma=0.5, backend=backend), range(5))
    assert_same_weights(policy, given)
    assert policy.optimizers["actor"].steps == 1
    policy.actor_every = 2
    policy.save(path)
    assert tl.load_policy(path, cls=Regularized).settings == policy.settings | {"backend": "auto"}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n_critics", 5, "n_critics cannot be changed"),
        ("hidden_sizes", (3,), "hidden_sizes cannot be changed"),
        ("encoder", nn.Identity, "encoder cannot be changed"),
        ("norm", nn.LayerNorm(3), "norm is a setting"),
        ("optimizer", None, "unknown optimizer"),
    ],
)
def test_what_a_subclass_assigns_in_vain_is_refused(name, value, message):
    class Late(tl.SACPolicy):
        def __init__(self, *spaces, **settings):
            super().__init__(*spaces, **settings)
            setattr(self, name, value)

    with pytest.raises(tl.UsageError, match=message):
        make(Late)


def test_a_subclass_may_declare_its_own_network_as_the_default(path):
    class Linear(tl.DQNPolicy):
        q_net = tl.setting(linear)

    policy = learn(make(Linear))
    policy.save(path)
    assert type(policy.q_net) is type(tl.load_policy(path, cls=Linear).q_net) is nn.Linear


def test_policies_that_update_by_turns_draw_as_each_does_alone():
    def dropping(in_size, out_size):
        return tl.MLP(in_size, (8,), out_size, dropout=0.5, seed=0)

    alone = learn(make("dqn", q_net=dropping), range(4))
    first, second = make("dqn", q_net=dropping), make("dqn", q_net=dropping, seed=4)
    before = torch.get_rng_state()
    for seed in range(4):
        learn(second, [seed])
        learn(first, [seed])
    assert_same_weights(first, alone)
    assert torch.get_rng_state().equal(before)


def test_the_algorithms_are_shallow_and_no_two_classes_share_a_name():
    for cls in (tl.SACPolicy, tl.PPOPolicy, tl.DQNPolicy):
        assert cls.__mro__.index(nn.Module) <= 4
    sources = (path.read_text() for path in Path(tl.__file__).parent.rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_pickled_policy_keeps_its_settings():
    policy = learn(make("sac", normalize_obs=True, betas=(0.5, 0.6)))
    twin = pickle.loads(pickle.dumps(policy))
    assert (twin.settings, twin.betas) == (policy.settings, (0.5, 0.6))
    assert_same_weights(learn(twin), learn(policy))


def test_an_option_assigned_to_one_optimiser_is_saved(path):
    policy = make("sac")
    policy.optimizers["actor"].max_grad_norm = 0.25
    policy.save(path)
    norms = {name: optimizer.max_grad_norm for name, optimizer in tl.load_policy(path).optimizers.items()}
    assert norms == {"actor": 0.25, "critic": np.inf, "temperature": np.inf}
    with pytest.raises(tl.UsageError, match="lr cannot be assigned"):
        policy.optimizers["actor"].lr = 0.1


class Scaled(tl.DQNPolicy):
    """Has a keyword that it does not declare, and changes those that it passes on."""

    def __init__(self, observation_space, action_space, *, scale=1.0, squash=torch.tanh, **settings):
        settings.setdefault("double", True)
        settings["hidden_sizes"] = [2 * width for width in settings.get("hidden_sizes", [4])]
        self.scale, self.squash = scale, squash
        super().__init__(observation_space, action_space, dueling=True, **settings)

    def inputs(self, features):
        return self.squash(self.scale * super().inputs(features))


def test_train_leaves_a_default_to_the_subclass():
    assert tl.train(Scaled, "CartPole-v1", **tiny("dqn", total_steps=10)).policy.settings["double"] is True


@pytest.mark.parametrize("given", [{}, {"double": False, "scale": 3.0}])
def test_a_subclass_is_built_again_as_it_was(given, path):
    policy = learn(make(Scaled, **given))
    policy.scale, policy.gamma = 2.0, 0.5
    policy.save(path)
    loaded = tl.load_policy(path, cls=Scaled)
    assert (loaded.scale, loaded.gamma, loaded.hidden_sizes) == (2.0, 0.5, (48, 32))
    assert loaded.settings == policy.settings
    assert_same_weights(learn(loaded), learn(policy))


class OwnParts(tl.DQNPolicy):
    def __init__(self, observation_space, action_space, *, seed=None, **settings):
        super().__init__(observation_space, action_space, seed=seed, backend="torch", **settings)
        self.q_net, self.q_net_target = nn.Linear(5, 4), nn.Linear(5, 4).requires_grad_(False)


def test_what_a_subclass_builds_or_draws_itself_is_not_asked_for(path):
    policy = learn(OwnParts(OBS, Discrete(4)))
    policy.save(path)
    loaded = tl.load_policy(path, cls=OwnParts)
    assert loaded.seed == policy.seed
    assert_same_weights(learn(loaded), learn(policy))

    policy = make("dqn")
    policy.q_net = nn.Linear(5, 4)
    policy.save(path)
    with pytest.raises(tl.UsageError, match="has a custom q_net"):
        tl.load_policy(path)


def test_a_subclass_is_built_from_a_file_that_lists_only_its_settings(path):
    class Double(tl.DQNPolicy):
        def __init__(self, observation_space, action_space, **settings):
            super().__init__(observation_space, action_space, double=True, **settings)

    policy = learn(make(Double, gamma=0.5))
    saved = {key: value for key, value in files.describe(policy).items() if key in RELEASED_KEYS}
    saved["settings"]["double"] = False  # the release recorded the default
    files.write(saved, path)
    assert_same_weights(learn(tl.load_policy(path, cls=Double)), learn(policy))


@pytest.mark.parametrize(
    ("cls", "other", "message"),
    [
        ("sac", {"activation": "elu"}, "activation"),
        ("ppo", {"normalize_obs": False}, "normalize_obs=True, and this one False"),
        (Scaled, {"scale": 2.0}, "scale=1.0, and this one 2.0"),
    ],
)
def test_load_refuses_settings_under_which_the_weights_act_otherwise(cls, other, message, path):
    learn(make(cls)).save(path)
    policy = make(cls, **other)
    with pytest.raises(tl.UsageError, match=message):
        policy.load(path)
    assert_same_weights(policy, make(cls, **other))
    assert make(cls, lr=0.5).load(path).lr == 0.5


def test_a_file_that_is_older_than_a_setting_gets_its_former_value(path):
    class Newer(tl.DQNPolicy):
        sharp: bool = tl.setting(True, "Came later.", formerly=False, must_match=True)

    make("dqn").save(path)
    assert tl.load_policy(path, cls=Newer).sharp is False
    with pytest.raises(tl.UsageError, match="has sharp=False"):
        make(Newer).load(path)


def test_load_policy_takes_other_settings(path):
    policy = learn(make("ppo", gamma=0.5))
    policy.save(path)
    loaded = tl.load_policy(path, lr=0.5, device="auto")
    assert (loaded.lr, loaded.gamma) == (0.5, 0.5)
    assert loaded.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(tl.UsageError, match="did you mean 'gamma'"):
        tl.load_policy(path, gama=0.9)


def sine(x):
    return x.sin()


def linear(in_size, out_size):
    return nn.Linear(in_size, out_size)


def test_load_policy_asks_for_all_code_at_once(path):
    code = {"activation": nn.Softplus, "q_net": f"{__name__}:linear", "squash": sine}
    policy = learn(make(Scaled, **code))
    policy.save(path)
    with pytest.raises(tl.UsageError, match=r"\(path, cls=..., activation=..., q_net=..., squash=...\)"):
        tl.load_policy(path)
    assert_same_weights(learn(tl.load_policy(path, cls=Scaled, **code)), learn(policy))


@pytest.mark.parametrize("name", ["encoder", "activation", "q_net"])
def test_load_policy_imports_nothing_that_a_file_names(name, path, monkeypatch):
    (path.parent / "named_in_a_file.py").write_text("from torch.nn import Identity")
    monkeypatch.syspath_prepend(path.parent)
    saved = files.describe(make("dqn"))
    saved["settings"][name] = "named_in_a_file:Identity"
    files.write(saved, path)
    with pytest.raises(tl.UsageError, match=f"imports nothing; pass {name}="):
        tl.load_policy(path)
    assert "named_in_a_file" not in sys.modules


class Bonus:
    bonus: float | tl.Schedule = tl.setting(0.5, "Added to each reward.", at_least=0, search=[0.1, 1.0])

    def update(self, batch):
        return super().update(tl.Batch(**vars(batch) | {"rew": batch.rew + self.now(self.bonus)}))


class Optimist(Bonus, tl.DQNPolicy):
    shift: int = tl.setting(-1, "May be negative.", fixed=True)
    gamma = tl.setting(0.9)


def test_a_users_settings_serve_as_the_built_in_ones_do(path, capsys):
    assert inspect.signature(Optimist).parameters["bonus"].default == 0.5
    assert "bonus: Added to each reward." in Optimist.__doc__
    assert search_space(Optimist, 1000)["bonus"] == [0.1, 1.0]
    assert adjustable(Optimist) & {"bonus", "shift"} == {"bonus"}
    for bad in ({"bonus": -1}, {"gamma": 2}, {"shift": 0.5}):
        with pytest.raises(tl.UsageError, match=next(iter(bad))):
            make(Optimist, **bad)

    policy, plain = make(Optimist, bonus=2), make("dqn", gamma=0.9)
    batch = batch_for(plain)
    policy.update(batch)
    plain.update(tl.Batch(**vars(batch) | {"rew": batch.rew + 2}))
    assert_same_weights(policy, plain)

    flags = ["--bonus", "3", "--total-steps", "8", "--hidden-sizes", "4", "--eval-episodes", "1"]
    assert not main(["train", f"{__name__}:Optimist", "CartPole-v1", "--run-dir", str(path.parent), *flags])
    assert tl.load_policy(path, cls=Optimist).bonus == 3
