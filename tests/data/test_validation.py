"""Bad input is refused, by name, before anything is written."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Text, Tuple

from tests.data.steps import NUMBER, assert_same, counting, make
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.data import Batch, CachedReplayBuffer

pytestmark = pytest.mark.filterwarnings("error")


def refused(buffer, batch, error, message):
    before = buffer.transitions()
    with pytest.raises(error, match=message):
        buffer.add(batch)
    assert_same(buffer.transitions(), before)


@pytest.mark.parametrize("field", ["obs", "obs_next", "act", "rew"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e39])
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist], ids=["arrays", "lists"])
def test_a_number_that_is_not_finite_names_env_step_and_field(field, value, form):
    buffer = make(num_envs=2, action_space=NUMBER)
    buffer.add(counting(0, 5, env=1, act=np.zeros((5, 1))))
    batch = counting(5, 9, act=np.zeros((4, 1)), env_id=np.array([1, 0, 1, 1]))
    values = batch[field].astype(np.float64)
    values[2] = value
    setattr(batch, field, form(values))
    refused(buffer, batch, DivergenceError, f"env 1, step 7: {field} holds")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("position", [0, 37, 99])
def test_a_nan_is_found_in_every_floating_dtype_and_place(dtype, position):
    buffer = make(observation_space=Dict({"arm": Box(-1, 1, (100,), dtype)}))
    good, bad = np.zeros((2, 1, 100), dtype)
    bad[0, position] = np.nan
    batch = counting(0, 1, obs={"arm": good}, obs_next={"arm": bad})
    refused(buffer, batch, DivergenceError, r"env 0, step 1: obs_next\['arm'\] holds nan")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"obs": np.zeros((2, 3), np.float32)},
            r"env 1, step 3: obs has the shape \(2, 3\), expected \(2, 1\)",
        ),
        ({"obs": [[1], [1, 2]]}, r"env 1, step 4: obs has the shape \(2,\), expected \(1,\)"),
        ({"obs": np.zeros(2, np.float32)}, r"obs has the shape \(2,\)"),
        ({"rew": np.zeros(3, np.float32)}, r"rew has the shape \(3,\), expected \(2,\)"),
        ({"rew": 1.0}, r"rew has the shape \(\)"),
        ({"rew": np.array([None, 1])}, "rew must hold real numbers"),
        ({"rew": ["a", "b"]}, "rew must hold real numbers"),
        ({"rew": np.zeros(2, complex)}, "rew must hold real numbers"),
        ({"act": np.array([1, 0.5])}, "env 1, step 4: act holds 0.5, which its dtype int64 cannot"),
        ({"act": np.array([1, 2**63], np.uint64)}, "int64 cannot represent"),
        ({"terminated": np.array([0, 2])}, "terminated holds 2"),
        ({"last": np.array([True])}, r"last has the shape \(1,\)"),
        ({"env_id": np.array([0, 2])}, "env_id 2 is out of range for a buffer with num_envs=2"),
        ({"env_id": np.array([-1, 0])}, "env_id -1 is out of range"),
        ({"env_id": [0.5, 0]}, "env_id holds 0.5"),
        ({"env_id": 0}, "add takes a batch of rows"),
        ({"logp": np.zeros(2)}, "logp is not a field of this buffer; declare it in columns"),
        ({"info": {"speed": np.zeros(2)}}, "declare it in info_keys"),
    ],
)
def test_bad_rows_leave_the_buffer_unchanged(fields, message):
    buffer = make(num_envs=2)
    buffer.add(counting(0, 2, env=1))
    refused(buffer, counting(2, 4, env=1, **fields), UsageError, message)


@pytest.mark.parametrize("field", ["obs_next", "env_id", "logp"])
def test_a_missing_field_is_named(field):
    batch = counting(0, 1, logp=[0])
    delattr(batch, field)
    refused(make(num_envs=2, columns={"logp": Column()}), batch, UsageError, f"{field} is missing")


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({}, r"obs\['eye'\] is missing"),
        ({"eye": ([[1, 2]],), "ear": [0]}, r"obs\['ear'\] is not a field"),
        ({"eye": ([[1, 2, 3]],)}, r"env 0, step 1: obs\['eye'\]\[0\] has the shape \(1, 3\)"),
        ({"eye": ([[1, 256]],)}, "holds 256, which its dtype uint8 cannot"),
        ({"eye": np.zeros((1, 2))}, "must be a tuple of 1 arrays"),
        (np.zeros((1, 2)), "obs must be a dict"),
    ],
)
def test_a_bad_nested_observation_names_its_key(obs, message):
    buffer = make(observation_space=Dict({"eye": Tuple([Box(0, 255, (2,), np.uint8)])}))
    refused(buffer, counting(0, 1, obs=obs, obs_next={"eye": ([[1, 2]],)}), UsageError, message)


def test_the_layout_comes_from_the_spaces_and_not_from_the_first_row():
    buffer = make(observation_space=Box(0, 255, (2,), np.uint8))
    for rew in (0, 0.5):
        buffer.add(
            Batch(obs=[[1, 2]], act=[1.0], rew=[rew], terminated=[0], truncated=[0], obs_next=[[3, 4]])
        )
    rows = buffer.transitions()
    assert (rows.rew.tolist(), rows.obs.dtype, rows.obs.tolist()) == ([0, 0.5], np.uint8, [[1, 2], [1, 2]])


def test_arrays_in_any_memory_order_and_empty_batches_are_accepted():
    buffer, obs = make(observation_space=Box(0, 99, (3,))), np.arange(12, dtype=np.float32).reshape(4, 3)
    for form in (obs[:2], np.asfortranarray(obs[:2]), obs[::2], obs[:2].astype(">f4"), obs[:2].astype(float)):
        buffer.clear()
        buffer.add(counting(0, 2, obs=form, obs_next=form, info={}))
        buffer.add(counting(0, 0, obs=obs[:0], obs_next=[]))
        assert buffer.transitions().obs.tolist() == form.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be a whole number"),
        ({"size": 10**15}, "more than this machine's"),
        ({"num_envs": 1.5}, "num_envs must be"),
        ({"cache_size": 0}, "cache_size must be"),
        ({"frame_stack": 10**9}, "frame_stack must be"),
        ({"alpha": -1}, "alpha must be"),
        ({"prioritized": "no"}, "prioritized must be True or False"),
        ({"obs_dtype": "uint8"}, "obs_dtype must be a floating dtype"),
        ({"columns": {"rew": Column()}}, "uses the name 'rew' itself"),
        ({"columns": {"note": Column((), str)}}, "the dtype of 'note'"),
        ({"columns": {"h": Column(3)}}, "shape is a tuple"),
        ({"columns": {"life_lost": Column()}}, "'life_lost' must be"),
        ({"info_keys": "speed"}, "info_keys must be a list of names"),
        ({"action_space": None}, "give both"),
        ({"action_space": Tuple([])}, "action space Tuple.. holds no array"),
        ({"observation_space": Text(5)}, "is not supported"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        make(**options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buffer: buffer.sample(0), "batch_size must be"),
        (lambda buffer: buffer.sample(1, n_step=3), "n_step=3 needs gamma"),
        (lambda buffer: buffer.sample(1, gamma=1.5), "gamma must be"),
        (lambda buffer: buffer.sample(1, beta=np.nan), "beta must be"),
        (lambda buffer: buffer.sample(1, reward_clip=0), "reward_clip must be"),
        (lambda buffer: buffer.sample(1), "empty buffer"),
        (lambda buffer: buffer.cut([1]), "env_ids must be"),
        (lambda buffer: buffer.cut([-1]), "env_ids must be"),
        (lambda buffer: buffer.add({"rew": [1]}), "add takes a Batch"),
        (lambda buffer: CachedReplayBuffer(5).add(counting(0, 1)), "no spaces yet"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call(make())
