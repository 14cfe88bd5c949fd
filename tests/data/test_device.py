"""A buffer on a device against one on the host. The CPU's tensors stand in for a GPU's."""

import copy
import io

import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import tianshou_like as tl
from tests.data.steps import assert_same, counting, make
from tianshou_like.core.spaces import tree_leaves, tree_map
from tianshou_like.envs.tensors import to_host

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDE = ("obs", "obs_next", "act", "sample", "actor_state", "critic_state")
LAYOUT = {
    "observation_space": Dict(x=Box(-np.inf, np.inf, (2,), np.float64), n=Discrete(10**6)),
    "action_space": Box(-np.inf, np.inf, (2,)),
    "obs_dtype": "float32",
    "columns": {"sample": tl.Column((3,)), "log_prob": tl.Column(), "pair": tl.Column((2,), summed=True)},
    "info_keys": ["cost"],
}


def random_steps(rng, env_id):
    n = len(env_id)
    return {
        **{key: {"x": rng.normal(size=(n, 2)), "n": rng.integers(10**6, size=n)} for key in WIDE[:2]},
        **{key: rng.random((n, k), np.float32) for key, k in (("act", 2), ("sample", 3), ("pair", 2))},
        **{key: rng.random(n, np.float32) for key in ("rew", "log_prob")},
        **{key: rng.random(n) < 0.1 for key in ("terminated", "truncated")},
        "env_id": env_id,
        "info": {"cost": rng.random(n)},
    }


def tensors(fields):
    return tl.Batch(**tree_map(lambda array: torch.tensor(array).to(DEVICE), fields))


def assert_equal_batches(got, wanted):
    for name, value in vars(got).items():
        for leaf in tree_leaves(value):
            assert leaf.device.type == DEVICE if name in WIDE else isinstance(leaf, np.ndarray)
    assert_same(tl.Batch(**to_host(vars(got))), wanted)


def file_of(buffer):
    with h5py.File(memory := io.BytesIO(), "w") as file:
        buffer.write_to(file)
    return memory


ADDS = st.tuples(st.sampled_from(["lockstep", "lockstep", "any envs", "one env"]), st.integers(1, 45))
OTHERS = st.tuples(st.sampled_from(["cut", "clear", "restore", "copy", "add a column"]), st.just(0))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 5), st.integers(1, 6)),
    prioritized=st.booleans(),
    n_step=st.integers(1, 4),
    events=st.lists(ADDS | ADDS | OTHERS, min_size=4, max_size=10),
)
def test_it_gives_the_samples_and_the_file_of_a_buffer_on_the_host(shape, prioritized, n_step, events):
    size, num_envs, cache_size = shape
    options = LAYOUT | {"cache_size": cache_size, "prioritized": prioritized}
    host, device = make(size, num_envs, **options), make(size, num_envs, device=DEVICE, **options)
    rng, added = np.random.default_rng(size), 0
    for event, count in events:
        if count:
            env_ids = {
                "lockstep": (added + np.arange(count)) % num_envs,
                "any envs": rng.integers(num_envs, size=count),
                "one env": np.zeros(count, int),  # so that the rows in the other caches grow old
            }
            steps, added = random_steps(rng, env_ids[event]), added + count
            steps |= {"flag": np.ones(count, bool)} if "flag" in host.columns else {}
            host.add(tl.Batch(**steps))
            device.add(tensors(steps) if count % 4 else tl.Batch(**steps))
        elif event == "restore":
            device.restore_from(h5py.File(file_of(host)))
        elif event == "copy":
            device = copy.deepcopy(device)
        for buffer in (host, device):
            if event == "add a column":
                buffer.bind(
                    buffer.observation_space, buffer.action_space, columns={"flag": tl.Column((), bool)}
                )
            elif event in ("cut", "clear"):
                getattr(buffer, event)()
        assert_equal_batches(device.transitions(), host.transitions())
        if len(host):
            got, wanted = (buffer.sample(16, n_step=n_step, gamma=0.5, beta=0.4) for buffer in (device, host))
            assert_equal_batches(got, wanted)
            if prioritized:
                host.update_priorities(wanted, wanted.act[:, 0])
                device.update_priorities(got, got.act[:, 0])
    assert file_of(device).getvalue() == file_of(host).getvalue()
    assert_equal_batches(device.resized(7).transitions(), host.resized(7).transitions())
    device.device = None
    assert file_of(device).getvalue() == file_of(host).getvalue()


def test_the_host_holds_no_wide_row_and_a_file_opens_without_the_device(tmp_path):
    buffer = make(50, observation_space=Box(-1, 1, (1000,)), device=DEVICE)
    obs = np.full((3, 1000), 0.5, np.float32)
    buffer.add(tensors(vars(counting(0, 3, obs=obs, obs_next=obs))))
    assert buffer._storage.host.row_bytes < 50
    buffer.save_hdf5(tmp_path / "b.h5")
    loaded = tl.CachedReplayBuffer.load_hdf5(tmp_path / "b.h5")
    assert loaded.device is None
    assert_equal_batches(buffer.transitions(), loaded.transitions())
    assert "obs=torch.float32[3, 1000]" in repr(buffer.transitions())


def test_a_dataset_on_a_device_trains_as_one_on_the_host(tmp_path):
    states = []
    for device in (None, DEVICE):
        dataset = make(device=device)
        dataset.add(counting(0, 20))
        settings = {"total_updates": 3, "batch_size": 4, "backend": "torch", "seed": 0, "progress": False}
        run = tl.train("bc", dataset=dataset, run_dir=tmp_path / str(device), **settings)
        states.append(run.policy.get_state())
    np.testing.assert_equal(*states)


def test_runs_of_steps_from_another_buffer_continue_no_episode():
    source, host, device = make(device=DEVICE), make(), make(device=DEVICE)
    source.add(counting(10, 14))
    for buffer in (host, device):
        buffer.add(counting(0, 3))
    device.add(source.transitions())
    device.add(counting(14, 15))
    device.add(tensors(vars(counting(20, 22, last=np.array([False, True])))))
    assert [episode.rew.tolist() for episode in device.episodes()] == [
        [0, 1, 2],
        [10, 11, 12, 13],
        [14],
        [20, 21],
    ]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"obs_next": np.array([[1.0], [np.nan]])}, tl.DivergenceError, "env 0, step 3: obs_next holds nan"),
        ({"obs": np.array([[1e300], [0]])}, tl.DivergenceError, "infinite as float32"),
        ({"rew": np.array([0, np.inf])}, tl.DivergenceError, "step 3: rew holds inf"),
        ({"obs": np.zeros((2, 3))}, tl.UsageError, r"obs has the shape \(2, 3\)"),
        ({"act": np.array([0.5, 1])}, tl.UsageError, "act holds 0.5"),
        ({"env_id": np.array([0, 1])}, tl.UsageError, "env_id 1 is out of range"),
    ],
)
def test_bad_steps_are_refused_as_on_the_host_and_change_nothing(fields, error, message):
    buffer = make(1, cache_size=1, device=DEVICE)
    buffer.add(counting(0, 1))
    before = file_of(buffer).getvalue()
    with pytest.raises(error, match=message):
        buffer.add(tensors(vars(counting(1, 3, **fields))))
    assert file_of(buffer).getvalue() == before


@pytest.mark.parametrize("option", [{"frame_stack": 4}, {"store_obs_next": False}, {"sampler": tl.Sampler()}])
def test_what_needs_the_host_is_refused_by_name(option):
    ((name, value),) = option.items()
    message = f"{name}=.* needs the steps on the host, and not on device="
    with pytest.raises(tl.UsageError, match=message):
        tl.CachedReplayBuffer(9, device=DEVICE, **option)
    with pytest.raises(tl.UsageError, match=message):
        tl.CachedReplayBuffer(9, **option).device = DEVICE
    with pytest.raises(tl.UsageError, match=message):
        setattr(tl.CachedReplayBuffer(9, device=DEVICE), name, value)


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(tl.UsageError, match="cannot use device 'abacus'"):
        tl.CachedReplayBuffer(9, device="abacus")
