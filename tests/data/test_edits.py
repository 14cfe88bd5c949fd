"""Assigning a buffer's attributes, and relabelling its rewards."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tests.data.steps import NUMBER, assert_same, counting, each_row_once, make, seen
from tests.data.test_buffer_file import EVERYTHING, wrapped
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.settings import declared
from tianshou_like.data import CachedReplayBuffer

OTHER_LAYOUT = {
    "size": 50,
    "num_envs": 1000,
    "cache_size": 9,
    "frame_stack": 4,
    "store_obs_next": False,
    "obs_dtype": "float16",
    "columns": {"cost": Column()},
    "info_keys": ["cost"],
    "observation_space": Box(0, 99, (1,)),
    "action_space": Discrete(7),
}


def reloaded(buffer, folder):
    buffer.save_hdf5(folder / "buffer.h5")
    return CachedReplayBuffer.load_hdf5(folder / "buffer.h5")


@pytest.mark.parametrize("name", OTHER_LAYOUT)
def test_what_the_arrays_are_laid_out_by_is_refused_by_name(name, tmp_path):
    buffer = wrapped()
    with pytest.raises(UsageError, match=f"buffer's {name} cannot change"):
        setattr(buffer, name, OTHER_LAYOUT[name])
    setattr(buffer, name, getattr(buffer, name))
    buffer.cut()
    assert seen(reloaded(buffer, tmp_path).transitions()) == [5, 6, 7, 21, 30, 31]


def test_before_it_has_spaces_every_assignment_takes_effect(tmp_path):
    buffer = CachedReplayBuffer(5, seed=0)
    for name, value in OTHER_LAYOUT.items():
        setattr(buffer, name, value)
    built = make(**OTHER_LAYOUT)
    for each in (buffer, built):
        each.add(counting(0, 80, env=999, cost=np.ones(80), info={"cost": np.ones(80)}))
    assert_same(reloaded(buffer, tmp_path).sample(20), built.sample(20))


@pytest.mark.parametrize(
    ("name", "value"), [("alpha", np.nan), ("seed", -1), ("prioritized", "no"), ("num_envs", 0)]
)
def test_an_assigned_value_is_checked(name, value):
    for buffer in (CachedReplayBuffer(5), wrapped()):
        with pytest.raises(UsageError, match=f"{name} must be"):
            setattr(buffer, name, value)


def test_an_assigned_seed_seeds_sampling():
    buffer = wrapped()
    buffer.seed = 5
    assert seen(buffer.sample(30)) == seen(wrapped(seed=5).sample(30))


def test_priorities_can_be_switched_on_and_off_and_given_another_alpha(tmp_path):
    buffer = wrapped()
    buffer.prioritized = True
    rows = each_row_once(buffer)
    assert (len(rows), rows.weight.tolist()) == (9, [1] * 9)
    buffer.alpha = 0.5
    buffer.update_priorities(rows, rows.rew)
    buffer.prioritized = False
    buffer = reloaded(buffer, tmp_path)
    assert "weight" not in buffer.sample(1)
    buffer.prioritized = True
    np.testing.assert_allclose(each_row_once(buffer).weight, (3 / rows.rew) ** 0.5, rtol=1e-5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x])
def test_columns_and_spaces_cannot_be_edited_in_place(duplicate, tmp_path):
    buffer = duplicate(make(observation_space=Dict({"a": NUMBER}), info_keys=["x"], store_obs_next=False))
    with pytest.raises(UsageError, match="cannot be edited in place"):
        buffer.columns["cost"] = Column()
    with pytest.raises(UsageError, match="cannot be edited in place"):
        buffer.info_keys.clear()
    buffer.observation_space["a"] = Box(0, 1, (1000,))
    with pytest.raises(UsageError, match="was edited in place"):
        buffer.bind(buffer.observation_space, buffer.action_space)
    with pytest.raises(UsageError, match="was edited in place"):
        buffer.save_hdf5(tmp_path / "buffer.h5")


def test_the_settings_are_declared_once():
    settings = declared(CachedReplayBuffer)
    assert settings.keys() == inspect.signature(CachedReplayBuffer).parameters.keys()
    assert (settings["alpha"].default, settings["cache_size"].affects) == (0.6, "measuring")
    with pytest.raises(UsageError, match="did you mean 'frame_stack'"):
        CachedReplayBuffer(5, framestack=2)


def test_n_step_may_be_larger_than_a_kernel_can_count():
    buffer = make()
    buffer.add(counting(1, 4))
    assert each_row_once(buffer, n_step=10**30, gamma=1.0).rew.tolist() == [6, 5, 3]


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("as_function", [False, True], ids=["array", "function"])
def test_new_rewards_are_summed_moved_and_saved(options, as_function, tmp_path):
    def reward(rows):
        return -rows.obs_next.reshape(len(rows), -1)[:, -1:]

    buffer = wrapped(**options)
    buffer.relabel_rewards(reward if as_function else reward(buffer.transitions()), batch_size=4)
    assert buffer.transitions().rew.tolist() == [-4, -5, -6, -7, -8, -21, -22, -31, -32]
    for each in (reloaded(buffer, tmp_path), buffer):
        each.add(counting(8, 9, "terminated"))  # moves 7 from its cache to the ring
        rows = each_row_once(each, n_step=2, gamma=0.5)
        assert dict(zip(seen(rows), rows.rew.tolist())) == {
            **{5: -6 - 3.5, 6: -7 - 4, 7: -8 + 4, 8: 8},
            **{20: -21 - 11, 21: -22, 30: -31 - 16, 31: -32},
        }


def test_after_an_error_no_reward_has_changed():
    buffer = wrapped()
    for rewards, error, message in [
        (np.zeros(8), UsageError, r"each of 9 rows, got the shape \(8,\)"),
        (lambda rows: 1.0, UsageError, "each of 4 rows"),
        (lambda rows: None, UsageError, "must return them"),
        (lambda rows: np.where(rows.rew == 31, np.nan, 0), DivergenceError, "row 8 of transitions"),
        (np.full(9, 1e300), DivergenceError, "infinite as float32"),
    ]:
        with pytest.raises(error, match=message):
            buffer.relabel_rewards(rewards, batch_size=4)
        assert_same(buffer.transitions(), wrapped().transitions())
    with pytest.raises(UsageError, match="must not change the buffer"):
        buffer.relabel_rewards(lambda rows: buffer.clear() or rows.rew)


@pytest.mark.parametrize(
    "parts",
    [
        lambda other: [other.transitions()],
        lambda other: other.episodes(),
        lambda other: [other.transitions()[:1], other.transitions()[1:]],
    ],
    ids=["whole", "episodes", "slices"],
)
def test_another_buffers_steps_do_not_continue_a_running_episode(parts, tmp_path):
    first, other = make(num_envs=2), make()
    first.add(counting(0, 1, rew=[1]))
    first.add(counting(10, 11, env=1, rew=[1]))
    other.add(counting(1, 4, rew=[100] * 3))  # it even starts from the observation that `first` reached
    first = reloaded(first, tmp_path)
    for part in parts(other):
        first.add(part)
    first.add(counting(11, 12, env=1, rew=[1]))
    assert each_row_once(first, n_step=3, gamma=1.0).rew.tolist() == [1, 300, 200, 100, 2, 1]


def test_refused_steps_of_another_buffer_cut_nothing():
    first, other = make(), make(columns={"cost": Column()})
    first.add(counting(0, 1))
    other.add(counting(5, 6, cost=[1]))
    with pytest.raises(UsageError, match="cost is not a field"):
        first.add(other.transitions())
    first.add(counting(1, 2))
    assert first.transitions().last.tolist() == [False, True]


def test_resizing_keeps_just_the_info_keys_that_are_given():
    buffer = make(info_keys=["a", "b"])
    buffer.add(counting(0, 1, info={"a": [1], "b": [2]}))
    assert "info" not in buffer.resized(info_keys=[]).transitions()
    np.testing.assert_equal(
        buffer.resized(info_keys=["b", "c"]).transitions().info, {"b": [2], "c": [np.nan]}
    )
    np.testing.assert_equal(buffer.resized(5).transitions().info, {"a": [1], "b": [2]})
