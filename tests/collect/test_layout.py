"""What is stored for each kind of space, info and mask, and what is refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import TransformObservation

from tests.collect.fakes import Fake, Remembering, build, check_tagged
from tests.toy_envs import Counter, Masked, Tagged
from tianshou_like.collect import AsyncCollector, Collector, evaluate
from tianshou_like.collect.stepper import random_actions
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import DivergenceError, EnvError, UsageError
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import make_envs

both_pools = pytest.mark.parametrize("workers", [0, 2])


class Edited(Counter):
    """A Counter whose step `at` (None: every step) returns other values for the fields in `changes`."""

    def __init__(self, at=None, length=None, **changes):
        super().__init__(length)
        self.at, self.changes = at, changes

    def step(self, action):
        result = dict(zip(("obs", "rew", "terminated", "truncated", "info"), super().step(action)))
        if self.at in (None, self.t):
            result.update({key: v(self.t) if callable(v) else v for key, v in self.changes.items()})
        return tuple(result.values())


@both_pools
@pytest.mark.parametrize("nested", [False, True])
def test_an_env_may_reuse_its_observation_array(workers, nested):
    def factory():
        env, one = Counter(3), np.zeros(1, np.float32)

        def overwrite(obs):
            one[:] = obs
            return {"x": one} if nested else one

        space = env.observation_space
        return TransformObservation(env, overwrite, Dict(x=space) if nested else space)

    with make_envs(factory, workers=workers) as envs:
        collector = build(envs)
        collector.collect(n_step=4)
    rows = collector.buffer.transitions()
    obs, obs_next = (rows.obs["x"], rows.obs_next["x"]) if nested else (rows.obs, rows.obs_next)
    assert np.hstack([obs, obs_next]).tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]


def test_neither_env_nor_policy_can_change_what_is_stored():
    class Clipping(Counter):
        def step(self, action):
            action[:] = 0
            return super().step(action)

    class Scribbling(Fake):
        def act(self, obs, **options):
            obs[:] = 99
            return Action(np.ones((1, 1), np.float32))

    collector = build(make_envs(lambda: Clipping(action_space=Box(-1, 1, (1,)))), policy=Scribbling)
    collector.collect(n_step=2)
    rows = collector.buffer.transitions()
    assert (rows.obs.tolist(), rows.act.tolist()) == ([[0], [1]], [[1], [1]])


@both_pools
def test_nested_observations_keep_their_structure_and_dtypes(workers):
    pair = Tuple([Discrete(9, start=-1), MultiBinary(2)])
    space = Dict(image=Box(0, 255, (2, 2), np.uint8), pair=pair, dice=MultiDiscrete([9, 9]))

    def show(obs):
        t = int(obs[0])
        return {"pair": (t - 1, [t % 2, 1]), "image": np.full((2, 2), t, np.uint8), "dice": (t, 2 * t)}

    with make_envs(lambda: TransformObservation(Counter(2), show, space), 3, workers=workers) as envs:
        collector = build(envs)
        collector.collect(n_step=7)
    rows = collector.buffer.transitions()[:3]
    assert rows.obs["pair"][0].tolist() == [-1, 0, -1]
    assert rows.obs_next["pair"][1].tolist() == [[1, 1], [0, 1], [1, 1]]
    assert rows.obs_next["dice"].tolist() == [[1, 2], [2, 4], [1, 2]]
    assert rows.obs_next["image"].dtype == np.uint8
    assert rows.obs_next["image"][:, 1, 1].tolist() == [1, 2, 1]


@both_pools
@pytest.mark.parametrize("later", [0.5, np.float16(0.5), np.array([0.5])])
def test_an_integer_reward_does_not_round_the_next(workers, later):
    with make_envs(lambda: Edited(rew=lambda t: later if t > 1 else 0), workers=workers) as envs:
        collector = build(envs)
        collector.collect(n_step=2)
    assert collector.buffer.transitions().rew.tolist() == [0, 0.5]


@both_pools
def test_only_wanted_info_is_kept_and_the_rest_may_be_anything(workers):
    def info(t):
        junk = {"list": [0] * t, "text": "a", "none": None, "cannot be pickled": (i for i in ())}
        return {"speed": t / 2, "xy": [t, -t], **junk, **({"life_lost": True} if t == 2 else {})}

    keys = {"speed": Column(), "xy": Column((2,), "int64")}
    with make_envs(lambda: Edited(length=3, info=info), 2, workers=workers) as envs:
        collector = build(envs, info_keys=keys, columns={"life_lost": Column((), "bool")})
        collector.collect(n_step=7)
    rows = collector.buffer.transitions()[:4]
    assert rows.info["speed"].tolist() == [0.5, 1, 1.5, 0.5]
    assert rows.info["xy"].tolist() == [[1, -1], [2, -2], [3, -3], [1, -1]]
    assert rows.life_lost.tolist() == [False, True, False, False]


def test_a_missing_info_key_is_named():
    with pytest.raises(UsageError, match=r"env 0.*info\['speed'\].*\['sped'\]"):
        build(make_envs(lambda: Edited(info={"sped": 1})), info_keys=["speed"]).collect(n_step=1)


@both_pools
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros(2, np.float32)}, r"obs has shape \(2,\), expected \(1,\)"),
        ({"obs": 1.0}, r"obs has shape \(\), expected \(1,\)"),
        ({"obs": None}, "obs must be numbers"),
        ({"rew": None}, "rew must be numbers"),
        ({"rew": np.ones(2)}, r"rew has shape \(2,\)"),
        ({"terminated": {}}, "terminated must be numbers"),
    ],
)
def test_a_malformed_step_names_its_env_and_stores_nothing(workers, changes, message):
    with make_envs([Counter, lambda: Edited(3, **changes)], workers=workers) as envs:
        collector = build(envs)
        collector.collect(n_step=4)
        with pytest.raises(UsageError, match=f"env 1, in step: {message}"):
            collector.collect(n_step=2)
    assert len(collector.buffer) == collector.env_steps == 4


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"x": 1.5}, r"obs\['x'\] holds 1.5"),
        ({"x": [1]}, r"obs\['x'\] has shape"),
        ({}, r"obs\['x'\].*missing"),
    ],
)
def test_a_malformed_leaf_is_named(obs, message):
    envs = make_envs(lambda: TransformObservation(Counter(), lambda _: obs, Dict(x=Discrete(3))))
    with pytest.raises(UsageError, match=f"env 0, in reset: {message}"):
        envs.reset()


@both_pools
@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
@pytest.mark.parametrize(("field", "value"), [("rew", np.nan), ("obs", np.array([np.inf], np.float32))])
def test_a_non_finite_value_names_env_step_and_field(workers, kind, field, value):
    message = rf"env 1 .*\({field}\) at step 7 "
    with make_envs([lambda: Counter(9), lambda: Edited(7, 9, **{field: value})], workers=workers) as envs:
        collector = build(envs, kind)
        with pytest.raises(DivergenceError, match=message):
            collector.collect(n_episode=2)
        assert (collector.buffer.transitions().env_id == 1).sum() == 6
        with pytest.raises(DivergenceError, match=message):
            evaluate(collector.policy, envs, 2)


def test_a_non_finite_first_observation_never_reaches_the_policy():
    envs = make_envs(lambda: TransformObservation(Counter(), lambda obs: obs * np.nan, None))
    with pytest.raises(DivergenceError, match=r"env 0 .*\(obs\) from reset"):
        build(envs).collect(n_step=1)


@pytest.mark.parametrize(
    ("space", "act", "error", "message"),
    [
        (Box(-1, 1, (2,)), [[0, 0], [0, np.nan]], DivergenceError, r"\(act\) for env 1 at step 1"),
        (Box(-1, 1, (2,)), [0, 0], UsageError, r"action has shape \(2,\), expected \(2, 2\)"),
        (Discrete(2), [0.5, 1], UsageError, "action holds 0.5"),
    ],
)
def test_a_bad_action_never_reaches_the_env(space, act, error, message):
    collector = build(make_envs(lambda: Counter(action_space=space), 2))
    collector.policy.act = lambda obs, **options: Action(np.array(act))
    with pytest.raises(error, match=message):
        collector.collect(n_step=2)


@pytest.mark.parametrize("declared", [["count"], ["count", "chosen", "version", "logp"], []])
def test_extras_must_be_the_declared_ones(declared):
    envs = make_envs(Counter)
    policy = Remembering(envs)
    policy.extra_columns = dict.fromkeys(declared, Column())
    with pytest.raises(UsageError, match=r"extra_columns are .* returned \['chosen', 'count', 'version'\]"):
        Collector(policy, envs, CachedReplayBuffer(10)).collect(n_step=1)


def test_columns_of_another_policy_are_left_blank():
    first = build(make_envs(Counter), policy=Remembering)
    first.collect(n_step=2)
    Collector(Fake(first.envs), first.envs, first.buffer).collect(n_step=1)
    np.testing.assert_array_equal(first.buffer.transitions().count, [0, 1, np.nan])


def test_parts_that_disagree_are_refused_at_construction():
    envs, other = make_envs(Counter, 2), make_envs(Tagged, 2)
    for parts, message in [
        ((Fake(other), envs, CachedReplayBuffer(9, 2)), "policy's observation_space"),
        ((Fake(envs), envs, CachedReplayBuffer(9, 3)), "num_envs=3, but there are 2"),
        ((Fake(envs), envs, build(other).buffer), "buffer's observation_space"),
        ((Fake(envs), Counter(), CachedReplayBuffer(9)), "make_envs"),
        ((Fake(envs), envs, None), "CachedReplayBuffer"),
    ]:
        with pytest.raises(UsageError, match=message):
            Collector(*parts)


@pytest.mark.parametrize("counts", [{}, {"n_step": 1, "n_episode": 1}, {"n_step": 0}, {"n_episode": 1.5}])
def test_a_bad_count_is_refused_and_disturbs_nothing(counts):
    collector = build(make_envs(lambda: Counter(3)))
    collector.collect(n_step=2)
    with pytest.raises(UsageError, match=r"n_step|n_episode"):
        collector.collect(**counts)
    assert collector.collect(n_step=1).lengths.tolist() == [3]


@both_pools
@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("place", ["policy", "before add", "after add"])
def test_an_interrupted_collect_leaves_no_wrong_row(workers, kind, error, place):
    with make_envs([lambda i=i: Tagged(i, 4 + i) for i in range(3)], workers=workers) as envs:
        collector = build(envs, kind, Remembering)
        collector.collect(n_step=5)
        target, name = (collector.policy, "act") if place == "policy" else (collector.buffer, "add")

        def fail(*args, **kwargs):
            delattr(target, name)
            if place == "after add":
                target.add(*args)
            raise error

        setattr(target, name, fail)
        with pytest.raises(error):
            collector.collect(n_step=9)
        assert collector.collect(n_step=20).n_step == 20
    rows = check_tagged(collector.buffer)
    assert (rows.count == rows.obs[:, 2]).all()


@both_pools
def test_collecting_goes_on_after_an_env_raised(workers):
    def flaky(env):
        if (env.episode, env.t) == (0, 3):
            raise OSError("lost the simulator")

    with make_envs([Tagged, lambda: Tagged(1, on_step=flaky), lambda: Tagged(2)], workers=workers) as envs:
        collector = build(envs)
        with pytest.raises(EnvError, match="env 1 raised OSError in step: lost the simulator"):
            collector.collect(n_step=30)
        collector.collect(n_step=12)
    assert len(check_tagged(collector.buffer)) == collector.env_steps == 18


@pytest.mark.parametrize(("kind", "workers"), [(Collector, 0), (Collector, 2), (AsyncCollector, 2)])
@pytest.mark.parametrize("where", ["info", "obs"])
def test_masks_are_honoured_in_every_phase_and_stored(kind, workers, where):
    with make_envs(lambda: Masked(start=-1, where=where), 3, workers=workers) as envs:
        collector = build(envs, kind)
        collector.collect(n_step=31, random=True)
        collector.collect(n_step=31)
        for deterministic in (True, False):
            assert evaluate(collector.policy, envs, 4, deterministic=deterministic).mean == 5
    rows, legal = collector.buffer.transitions(), Masked().legal
    steps = (rows.obs["t"] if where == "obs" else rows.obs)[:, 0].astype(int)
    assert rows.mask.dtype == bool
    assert (rows.mask == [legal(t) for t in steps]).all()
    assert (rows.mask_next == [legal(t + 1) for t in steps]).all()
    assert set((rows.act + 1 - 7 * steps).tolist()) == {1, 2, 4}


def test_taxi_gets_no_illegal_action():
    collector = build(make_envs(next(name for name in gym.registry if name.startswith("Taxi")), 2, seed=0))
    collector.collect(n_step=600, random=True)
    rows = collector.buffer.transitions()
    assert rows.mask[np.arange(600), rows.act].all()
    assert not rows.mask.all(axis=1).any()


def test_a_mask_that_allows_nothing_is_refused():
    class Stuck(Masked):
        def legal(self, t):
            return super().legal(t) * (t != 2)

    with pytest.raises(UsageError, match="action_mask of env 1 allows no action at step 2"):
        build(make_envs([Masked, Stuck])).collect(n_step=10)


def test_masks_must_come_from_every_env():
    with pytest.raises(UsageError, match=r"env 1 began with no info\['action_mask'\]"):
        make_envs([lambda: Masked(n=2), Counter]).reset()


@pytest.mark.parametrize(
    ("space", "means"),
    [
        (Discrete(3, start=-1), 0),
        (MultiDiscrete([2, 5], start=[-3, 10]), [-2.5, 12]),
        (MultiBinary([1, 2]), [[0.5, 0.5]]),
        (Box(np.float32([-3, 10, 1]), np.float32([-1, 14, 1])), [-2, 12, 1]),
        (Box(0, 3, (1,), np.uint8), [1.5]),
        (Box(np.float32([-np.inf, 2, -np.inf]), np.float32([np.inf, np.inf, 0])), [0, 3, -1]),
    ],
    ids=str,
)
def test_random_actions_fill_their_space(space, means):
    collector = build(make_envs(lambda: Counter(action_space=space), 20))  # it asserts `contains`
    collector.collect(n_step=2000, random=True)
    act = collector.buffer.transitions().act
    np.testing.assert_allclose(act.mean(axis=0), means, atol=0.12)
    assert act.std(axis=0).max() > 0.4


def test_random_actions_are_uniform_over_the_legal_ones():
    mask = np.tile([False, True, False, True, True], (6000, 1))
    counts = np.bincount(random_actions(Discrete(5), 6000, np.random.default_rng(0), mask))
    assert counts[[0, 2]].tolist() == [0, 0]
    np.testing.assert_allclose(counts[[1, 3, 4]], 2000, atol=150)
