"""What every registered algorithm owes its users. A new one needs no line here; select it with `-k NAME`.

What an algorithm serves is found out from its declarations, and by asking it to build.
"""

import functools
import inspect
import json
import pickle
import re
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import tianshou_like as tl
from tests.experiments.test_export import LOPSIDED, NESTED, PICTURE, VECTOR, check, shaken
from tests.learning.test_encoders import Encoder, trained_encoders
from tests.policy import helpers
from tests.policy.helpers import (
    BACKENDS,
    OBS,
    assert_same_weights,
    batch_for,
    narrow,
    observations,
    refusal,
    weights,
)
from tests.raw_units import raw_units
from tests.toy_envs import Masked
from tests.training.helpers import rows, state_in, tiny
from tianshou_like.core.spaces import space_from_json
from tianshou_like.experiments.presets import has_preset
from tianshou_like.experiments.runs import rehearse
from tianshou_like.experiments.settings import defaults
from tianshou_like.learning.settings import declared, is_network
from tianshou_like.policy import ALGORITHMS
from tianshou_like.studies.search_space import corners, make_space

SPACES = {
    "box": LOPSIDED,
    "choice": Discrete(5, start=-2),
    "unbounded": Box(-np.inf, np.inf, (2,)),
    "choices": MultiDiscrete([2, 3]),
    "bits": MultiBinary(3),
}
REFUSALS = {(name, kind): refusal(name, space) for name in ALGORITHMS for kind, space in SPACES.items()}
KINDS = {name: [kind for kind in ("box", "choice") if not REFUSALS[name, kind]] for name in ALGORITHMS}
CASES = [(name, kind) for name in ALGORITHMS for kind in KINDS[name]]
REPLAY_CASES = [(name, kind) for name, kind in CASES if not ALGORITHMS[name].on_policy]

each_algorithm = pytest.mark.parametrize("name", ALGORITHMS)
each_kind_of_action = pytest.mark.parametrize(("name", "kind"), CASES)


def short_periods(name):
    """Settings under which what happens only every so many updates happens within a few."""
    settings = declared(ALGORITHMS[name])
    return {key: 2 for key in settings if key.endswith("_every") and settings[key].default != 1}


def make(name, kind=None, obs=OBS, **settings):
    """A small policy. It is on torch unless told otherwise, as a recording costs more than a few updates."""
    act = SPACES[kind or KINDS[name][0]]
    return helpers.make(name, obs, act, **{"backend": "torch", **short_periods(name), **settings})


def update(policy, batch):
    """An update whose draws from torch's generator, as for dropout, are the same each time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return helpers.update(policy, batch)


def learn(policy, batch=None, **fields):
    """Enough updates for every part to move, on `batch` with `fields` replaced. None leaves a field out."""
    fields = vars(batch_for(policy) if batch is None else batch) | fields
    for _ in range(1 if policy.on_policy else 4):
        update(policy, tl.Batch(**{key: value for key, value in fields.items() if value is not None}))
    return policy


def differ(first, second):
    theirs = weights(second)
    return any((array != theirs[key]).any() for key, array in weights(first).items())


@functools.cache
def learns_from_rewards(name):
    batch = batch_for(make(name))
    return differ(learn(make(name), batch), learn(make(name), batch, rew=-batch.rew))


class Drift(gym.Env):
    """Random observations and episodes, and a reward that depends on the action."""

    def __init__(self, kind, observation_space=VECTOR):
        self.observation_space, self.action_space = observation_space, SPACES[kind]

    def _observe(self):
        space = self.observation_space
        return self.np_random.uniform(space.low, space.high).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self._observe(), float(np.mean(action)) / 10, self.np_random.random() < 0.1, False, {}


def toy_env(kind):
    """Where actions are discrete, an env that raises on an illegal one."""
    return partial(Drift, kind) if kind == "box" else partial(Masked, 7, n=5, start=-2)


def needs_dataset(name):
    return getattr(ALGORITHMS[name], "offline_only", False)


def random_dataset(env, folder):
    with tl.make_envs(env, seed=0) as envs:
        buffer = tl.CachedReplayBuffer(100)
        actor = helpers.make("ppo", envs.observation_space, envs.action_space)
        tl.Collector(actor, envs, buffer, seed=0).collect(n_step=100, random=True)
    buffer.save_hdf5(folder / "data.h5")
    return folder / "data.h5"


def source(name, env, folder):
    """The settings of `train` that give the algorithm steps of `env`: none, unless it needs a dataset."""
    return {"dataset": random_dataset(env, folder)} if needs_dataset(name) else {}


def first_other_named(name, message):
    """The first algorithm but `name` in `message`, where "td3_bc" may be spelt "TD3+BC"."""
    longest_first = sorted(ALGORITHMS, key=len, reverse=True)
    spellings = (f"(?P<{known}>{'[-_+ ]?'.join(known.replace('_', ''))})" for known in longest_first)
    found = re.finditer(rf"\b(?:{'|'.join(spellings)})(?:Policy)?\b", message, re.IGNORECASE)
    named = [match.lastgroup for match in found if match.lastgroup != name]
    assert named, f"no other algorithm is named in: {message}"
    return named[0]


# What it serves, and what it refuses


@each_algorithm
def test_an_action_space_is_served_or_refused_for_an_algorithm_that_serves_it(name):
    assert KINDS[name], REFUSALS[name, "box"]
    for kind, space in SPACES.items():
        if message := REFUSALS[name, kind]:
            assert not REFUSALS[first_other_named(name, message), kind], message
        else:
            policy = learn(make(name, kind))
            assert differ(policy, make(name, kind))
            assert all(space.contains(act) for act in batch_for(policy).act)


@each_algorithm
@pytest.mark.parametrize(("option", "value"), [("recurrent", "gru"), ("n_step", 3)])
def test_an_option_is_served_or_refused_for_an_algorithm_that_serves_it(name, option, value, tmp_path):
    env = toy_env(KINDS[name][0])
    try:
        rehearse(name, env, eval_every=None, **source(name, env, tmp_path), **{option: value})
    except tl.UsageError as error:
        served_by = first_other_named(name, str(error))
    else:
        served_by = name
    assert getattr(make(served_by, **{option: value}), option) == value


@each_algorithm
@pytest.mark.parametrize(("family", "kind"), [("classic", None), ("mujoco", "box"), ("atari", "choice")])
def test_each_family_that_it_can_serve_has_a_preset_that_builds(name, family, kind, tmp_path):
    kinds = [served for served in KINDS[name] if kind in (None, served)]
    assert has_preset(ALGORITHMS[name], family) == bool(kinds)
    for served in kinds:
        env = partial(Drift, served, Box(0, 255, (36, 36), np.uint8) if family == "atari" else VECTOR)
        rehearse(name, env, preset=family, eval_episodes=1, **source(name, env, tmp_path))


@each_algorithm
def test_every_value_of_its_search_space_builds(name, tmp_path):
    env, settings = toy_env(KINDS[name][0]), defaults(ALGORITHMS[name])
    space = make_space(name, {"total_steps": 1000, "total_updates": 1000}, settings, None, ())
    assert ("gamma" in space) == learns_from_rewards(name)
    data = source(name, env, tmp_path)
    for point in corners(space):
        rehearse(name, env, backend="torch", eval_every=None, **data, **point)


@each_algorithm
def test_every_setting_is_shown_and_takes_its_own_value(name):
    policy, cls = make(name), ALGORITHMS[name]
    shown = inspect.signature(cls).parameters
    for setting, value in policy.settings.items():
        assert shown[setting].default == declared(cls)[setting].default
        assert declared(cls)[setting].meaning
        assert f"{setting}: " in cls.__doc__
        if not is_network(declared(cls)[setting]):
            setattr(policy, setting, value)
    assert_same_weights(learn(policy), learn(make(name)))


# Acting


@each_kind_of_action
def test_the_seed_decides_the_weights_and_the_generator_the_exploration(name, kind):
    before = torch.get_rng_state()
    policy, twin = make(name, kind, backend="auto"), make(name, kind, backend="auto")
    obs = observations(OBS, 200, np.random.default_rng(0))
    first, second, again = (policy.act(obs, rng=np.random.default_rng(seed)).act for seed in (1, 2, 1))
    assert (first == again).all()
    assert (first != second).any()
    assert_same_weights(policy, twin)
    assert differ(policy, make(name, kind, seed=4))
    assert (torch.get_rng_state() == before).all()


@each_kind_of_action
def test_predict_batch_is_predict_for_each_row(name, kind):
    policy = learn(make(name, kind, normalize_obs=True))
    policy.backend = "auto"
    obs = batch_for(policy).obs * 5
    each = [policy.predict(row) for row in obs]
    np.testing.assert_allclose(policy.predict_batch(obs.tolist()), each, atol=1e-5)


@each_kind_of_action
def test_onnx_gives_the_actions_of_predict(name, kind, tmp_path):
    policy = shaken(learn(make(name, kind, NESTED)))
    policy.backend = "auto"
    session = check(policy, tmp_path, mask=kind == "choice")
    described = json.loads(session.get_modelmeta().custom_metadata_map["action_space"])
    assert space_from_json(described) == SPACES[kind]


# Learning


@each_kind_of_action
@pytest.mark.parametrize(
    "space", [PICTURE, Dict(picture=PICTURE, place=VECTOR, mode=Discrete(3))], ids=["image", "dict"]
)
def test_every_weight_learns_from_every_part_of_an_observation(name, kind, space):
    policy = make(name, kind, space)
    start, batch = policy.get_state(), batch_for(policy, 8)
    learned = weights(learn(policy, batch))
    for key, parameter in policy.named_parameters():
        assert parameter.isfinite().all(), key
        assert not parameter.requires_grad or (learned[key] != start["weights"][key]).any(), key
    for part in space.keys() if isinstance(space, Dict) else ():
        policy.set_state(start)
        other = weights(learn(policy, batch, obs=batch.obs | {part: np.roll(batch.obs[part], 1, 0)}))
        assert any(abs(other[key] - learned[key]).max() > 1e-5 for key, _ in policy.named_parameters()), part


@each_kind_of_action
@pytest.mark.parametrize("share", [False, True])
def test_an_encoder_is_trained_and_saved(name, kind, share, tmp_path):
    policy = make(name, kind, encoder=Encoder, share_encoder=share)
    encoders = trained_encoders(policy)
    assert len(encoders) == 1 if share else encoders
    before = [encoder.linear.weight.clone() for encoder in encoders]
    learn(policy).save(tmp_path / "p.h5")
    assert all((encoder.linear.weight != old).any() for encoder, old in zip(encoders, before))
    with pytest.raises(tl.UsageError, match="has a custom encoder"):
        tl.load_policy(tmp_path / "p.h5")
    loaded = tl.load_policy(tmp_path / "p.h5", encoder=Encoder, backend="torch")
    assert_same_weights(learn(loaded), learn(policy))


@pytest.mark.parametrize("name", [name for name, kind in CASES if kind == "choice"])
def test_masks_are_obeyed_in_acting_and_matter_in_learning(name):
    policy = make(name, "choice")
    batch = batch_for(policy, 200, masked=True)
    for act in (batch.act, policy.act(batch.obs, mask=batch.mask).act):
        assert batch.mask[np.arange(200), act - policy.action_space.start].all()

    batch.mask_next[batch.terminated] = False  # an env need allow nothing once it has ended
    field = "mask_next" if learns_from_rewards(name) and not policy.on_policy else "mask"
    unmasked = learn(make(name, "choice"), batch, **{field: None})
    assert differ(learn(policy, batch), unmasked)
    all_legal = learn(make(name, "choice"), batch, **{field: np.ones_like(batch.mask)})
    assert_same_weights(all_legal, unmasked, atol=1e-6)


@pytest.mark.parametrize(("name", "kind"), REPLAY_CASES)
def test_a_target_bootstraps_by_each_rows_own_discount(name, kind):
    if not learns_from_rewards(name):
        assert "n_step" not in declared(ALGORITHMS[name])
        return
    policy = make(name, kind, gamma=0.5)
    batch = batch_for(policy)
    learn(policy, batch, discount=np.where(batch.terminated, 0, 0.125))  # as for a sum of three rewards
    assert_same_weights(policy, learn(make(name, kind, gamma=0.125), batch))
    assert differ(policy, learn(make(name, kind, gamma=0.5), batch))


@pytest.mark.parametrize(("name", "kind"), REPLAY_CASES)
def test_importance_weights_change_the_step_unless_the_docstring_says_that_it_uses_none(name, kind):
    batch = batch_for(make(name, kind), weighted=True)
    uses_none = "no importance weights" in " ".join(ALGORITHMS[name].__doc__.lower().split())
    weighted = learn(make(name, kind), batch)
    assert differ(weighted, learn(make(name, kind), batch, weight=None)) != uses_none
    if not uses_none:
        batch.weight[:5] = 0
        raw = raw_units(ALGORITHMS[name])  # the rewards' unit follows all rows
        other_rew = batch.rew + 3 * (batch.weight == 0)
        first, second = (learn(make(name, kind, **raw), batch, rew=rew) for rew in (batch.rew, other_rew))
        # Not the buffers, which may hold statistics of all rows.
        assert all(a.equal(b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize(("name", "kind"), REPLAY_CASES)
def test_a_priority_follows_the_reward_of_its_row_and_not_the_weight(name, kind):
    batch = batch_for(make(name, kind))

    def priorities(**fields):
        policy = make(name, kind, **raw_units(ALGORITHMS[name]))  # the rewards' unit follows all rows
        return update(policy, tl.Batch(**vars(batch) | fields)).priorities

    plain = priorities()
    if not learns_from_rewards(name):
        assert plain is None  # it has no TD error
        return
    assert plain.shape == (40,)
    assert (plain >= 0).all()
    assert (priorities(weight=np.linspace(0.1, 1, 40)) == plain).all()
    assert np.flatnonzero(priorities(rew=batch.rew + 7 * (np.arange(40) == 3)) != plain).tolist() == [3]


# Backends, files and runs


def smooth(name):
    """Settings under which a difference in rounding stays small.

    The gradient of a bias ahead of batch norm is rounding error, which Adam's usual epsilon would magnify.
    Among FlashSAC's many ReLUs, rounding alone puts one on the other side of 0.
    """
    return {"optimizer_eps": 1e-4} | ({"activation": "elu"} if name == "flash_sac" else {})


@each_kind_of_action
def test_it_runs_fused_and_computes_what_torch_does(name, kind):
    fused, plain = (make(name, kind, backend=backend, **smooth(name)) for backend in ("auto", "torch"))
    start = weights(plain)
    for seed in range(6):
        batch = batch_for(plain, seed=seed, masked=kind == "choice", weighted=not plain.on_policy)
        got, wanted = update(fused, batch), update(plain, batch)
        assert got.updates == wanted.updates
        assert got.metrics == pytest.approx(wanted.metrics, rel=2e-4, abs=2e-5)
        if wanted.priorities is not None:
            np.testing.assert_allclose(got.priorities, wanted.priorities, atol=1e-4)
    assert_same_weights(fused, plain, atol=3e-5)
    assert max(abs(weights(plain)[key] - start[key]).max() for key in start if "weight" in key) > 1e-4
    for seed in (None, 1):
        got, wanted = (
            policy.act(batch.obs, mask=vars(batch).get("mask"), rng=seed and np.random.default_rng(seed)).act
            for policy in (fused, plain)
        )
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert fused.backend == "fused", fused.backend_reason


@each_algorithm
@pytest.mark.parametrize("saved_on", BACKENDS)
@pytest.mark.long
def test_a_file_carries_training_on_with_either_backend(name, saved_on, tmp_path, monkeypatch):
    settings = {"lr": tl.Schedule(1e-3, 0, 100), "activation": torch.nn.Tanh, "backend": saved_on}
    policy = make(name, **settings, **({"gamma": 0.9} if learns_from_rewards(name) else {}))
    policy.set_clock(30)
    for _ in range(3):  # which ends within a period
        update(policy, batch_for(policy))
    policy.save(tmp_path / "policy.h5")
    for entry in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, entry, None)
    twins = {backend: tl.load_policy(tmp_path / "policy.h5", backend=backend) for backend in BACKENDS}
    monkeypatch.undo()
    for loaded_on, loaded in twins.items():
        assert (type(loaded), loaded.backend) == (type(policy), loaded_on)
        assert loaded.settings == policy.settings | {"backend": loaded_on}
        np.testing.assert_equal(loaded.get_state(), policy.get_state())
    batch = batch_for(policy, seed=1)
    update(policy, batch)
    for loaded_on, loaded in twins.items():
        update(loaded, batch)
        assert_same_weights(loaded, policy, atol=0 if saved_on == loaded_on else 3e-5)


each_kind_of_run = pytest.mark.parametrize(
    ("name", "kind", "steps_from"),
    [(name, kind, "env") for name, kind in CASES if not needs_dataset(name)]
    + [(name, kind, "dataset") for name, kind in REPLAY_CASES],
)


@each_kind_of_run
@pytest.mark.filterwarnings("ignore:this run goes on without the callbacks")
@pytest.mark.long
def test_a_run_resumes_to_the_same_bits(name, kind, steps_from, tmp_path):
    assert_resumes(name, toy_env(kind), steps_from, tmp_path)


def assert_resumes(name, env, steps_from, tmp_path, **changes):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    if steps_from == "env":
        settings = tiny(name, total_steps=300, replay=True, checkpoint_every=100)
    else:
        settings = {"dataset": random_dataset(env, tmp_path), "total_updates": 60, "checkpoint_every": 20}
        settings |= {
            "eval_every": 25,
            "eval_episodes": 1,
            "log_every": 15,
            "batch_size": 8,
            "progress": False,
        }
    settings |= narrow(ALGORITHMS[name], (8,)) | dict.fromkeys(short_periods(name), 7) | changes
    if "n_step" in declared(ALGORITHMS[name]):
        settings["n_step"] = 3
    if learns_from_rewards(name) and not ALGORITHMS[name].on_policy:
        settings["prioritized"] = True
    period = settings["checkpoint_every"]

    def copy_as_a_kill_would_leave_it(trainer):
        if trainer.policy.env_steps >= 2.25 * period and not cut.exists():
            shutil.copytree(whole, cut)

    wanted = tl.train(name, env, run_dir=whole, callbacks=[copy_as_a_kill_would_leave_it], **settings)
    assert 2 * period <= tl.load_policy(cut).env_steps < 2.25 * period
    got = tl.resume(cut, env=env)
    assert (got.updates, got.evaluations) == (wanted.updates, wanted.evaluations)
    assert wanted.updates > 10
    for file in ("policy.h5", "best_policy.h5"):
        np.testing.assert_equal(state_in(cut / file)["state"], state_in(whole / file)["state"])
    untimed = {"wall_time": None, "steps_per_second": None, "updates_per_second": None}
    logs = [[row | untimed for row in rows(run / "progress.csv")] for run in (cut, whole)]
    assert logs[0] == logs[1] != []
