"""Other libraries' formats, on files that the tests write."""

import io
import json
import pickle

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tests.data.steps import NUMBER, assert_same, counting, make, seen
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.data import CachedReplayBuffer, export_minari, import_dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def write(path, arrays, **attrs):
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs)
        for name, value in arrays.items():
            if isinstance(value, bytes):
                file[name] = np.frombuffer(value, np.int8)
                file[name].attrs["__data_type__"] = "pickled_ndarray"
            elif value is not None:
                file[name] = value
    return path


def episodes(buffer):
    return [(int(episode.env_id[0]), seen(episode)) for episode in buffer.episodes()]


def tianshou(obs, /, terminated=(), truncated=(), **changes):
    """The rows in the order of storage. The flags are given as the observations of the flagged rows."""
    t = np.array(obs, np.float32)
    meta = {"obs": t[:, None], "obs_next": t[:, None] + 1, "act": t.astype(int) % 2, "rew": t.astype(float)}
    meta |= {"terminated": np.isin(t, terminated), "truncated": np.isin(t, truncated), "info/note": b"junk"}
    meta |= {name.replace("__", "/"): value for name, value in changes.items()}
    return {f"_meta/{name}": value for name, value in meta.items()} | {"buffers": b"no valid pickle"}


def test_a_plain_tianshou_buffer_part_filled_and_wrapped(path, monkeypatch):
    monkeypatch.setattr(pickle, "loads", None)
    write(path, tianshou([1, 2, 3, 0, 0], [2]) | {"last_index": [2]}, _size=3)
    assert episodes(import_dataset(path)) == [(0, [1, 2]), (0, [3])]

    write(path, tianshou([6, 20, 3, 4, 5], truncated=[4]) | {"last_index": [1]}, _size=5)
    buffer = import_dataset(path)
    assert episodes(buffer) == [(0, [3, 4]), (0, [5, 6]), (0, [20])]  # the env was reset after 6
    rows = buffer.transitions()
    assert (rows.rew.tolist(), rows.act.tolist()) == ([3, 4, 5, 6, 20], [1, 0, 1, 0, 0])
    assert (rows.truncated.tolist(), rows.terminated.any()) == ([False, True, False, False, False], False)
    assert rows.obs_next[:, 0].tolist() == [4, 5, 6, 7, 21]


def test_a_tianshou_vector_buffer_with_dict_observations(path):
    t = np.array([4, 2, 3, 0, 0, 0, 5, 6, 0])
    nested = {"obs": None, "obs_next": None, "obs__arm__angle": t * 0.5, "obs__cell": t}
    nested |= {"obs_next__arm__angle": t * 0.5 + 0.5, "obs_next__cell": t + 1}
    rings = {"_offset": [0, 3, 6], "_lengths": [3, 0, 2], "last_index": [0, 3, 7]}
    rows = import_dataset(write(path, tianshou(t, **nested) | rings, _size=0)).transitions()
    assert (rows.obs["cell"].tolist(), rows.env_id.tolist()) == ([2, 3, 4, 5, 6], [0, 0, 0, 2, 2])
    assert rows.obs_next["arm"]["angle"].tolist() == [1.5, 2, 2.5, 3, 3.5]
    assert np.flatnonzero(rows.last).tolist() == [2, 4]


def test_a_cached_tianshou_buffer_is_sorted_by_env(path):
    env_id = [1, 1, 0, 0, 0, 0, 1, 1]
    arrays = tianshou([11, 12, 1, 2, 3, 0, 13, 14], [12, 2], info__env_id=env_id)
    rings = {"_offset": [0, 4, 6], "_lengths": [4, 1, 2], "last_index": [3, 4, 7]}
    buffer = import_dataset(write(path, arrays | rings, _size=0, cached_buffer_num=2))
    assert episodes(buffer) == [(0, [1, 2]), (0, [3]), (1, [11, 12]), (1, [13, 14])]


def test_an_old_tianshou_buffer_with_one_done_flag(path):
    flags = {"done": [False, True, True], "info__TimeLimit.truncated": [False, False, True]}
    arrays = tianshou([1, 2, 3], **flags) | {"_meta/terminated": None, "_meta/truncated": None}
    rows = import_dataset(write(path, arrays | {"last_index": [2]}, _size=3)).transitions()
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([False, True, False], [False, False, True])


def test_next_observations_that_tianshou_ignored_are_never_invented(path):
    write(path, tianshou([12, 1, 2, 3, 10, 11], [3], obs_next=None) | {"last_index": [0]}, _size=6)
    with pytest.warns(UserWarning, match="left out 1 of 6 rows, 1 of them with a reward.*no next") as caught:
        buffer = import_dataset(path)
    assert len(caught) == 1
    assert episodes(buffer) == [(0, [1, 2, 3]), (0, [10, 11])]
    assert buffer.transitions().obs_next[:, 0].tolist() == [2, 3, 3, 11, 12]  # 3 is terminal


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_meta/obs": b"objects"}, "is a pickle, and pickles are never loaded"),
        ({"last_index": [7]}, "cursor lies outside"),
        ({"_offset": [0, 1], "_lengths": [2, 1], "last_index": [0, 1]}, "length or cursor lies outside"),
        ({"_offset": [0, 1], "_lengths": [1]}, "differ in number"),
        ({"_meta/rew": [1.0, 2.0]}, "differ in length"),
        ({"_meta/rew": np.ones((3, 2))}, "one number a step"),
        ({"_meta/rew": [1, np.nan, 3]}, "step 2: rew holds nan"),
        ({"_meta/info/env_id": [0, -1, 0]}, "env_id -1 is out of range"),
    ],
)
def test_a_bad_tianshou_file_is_refused(path, changes, message):
    write(path, tianshou([1, 2, 3]) | {"last_index": [2]} | changes, _size=3)
    with pytest.raises(FileFormatError, match=message):
        import_dataset(path)


def d4rl(form=np.asarray, **changes):
    """A terminated episode, a truncated one, and one with no end."""
    t = np.array([1, 2, 10, 11, 12, 20, 21], np.float32)
    arrays = {"observations": t[:, None], "next_observations": t[:, None] + 1, "actions": t[:, None] / 32}
    arrays |= {"rewards": form(t), "terminals": form(t == 2), "timeouts": form(t == 12)}
    return arrays | {"infos/qpos": np.zeros((7, 3)), "metadata/algorithm": "SAC"} | changes


@pytest.mark.parametrize(
    "form", [np.asarray, lambda x: x[:, None].astype(float)], ids=["flat", "float-columns"]
)
def test_d4rl_with_and_without_next_observations(path, form):
    buffer = import_dataset(write(path, d4rl(form)))
    assert episodes(buffer) == [(0, [1, 2]), (0, [10, 11, 12]), (0, [20, 21])]
    rows = buffer.transitions()
    assert (rows.rew[rows.terminated].tolist(), rows.rew[rows.truncated].tolist()) == ([2], [12])
    assert (rows.act * 32 == rows.obs).all()

    with pytest.warns(UserWarning, match="left out 2 of 7 rows, 2 of them with a reward"):
        rows = import_dataset(write(path, d4rl(form, next_observations=None))).transitions()
    assert (seen(rows), rows.obs_next[:, 0].tolist()) == ([1, 2, 10, 11, 20], [2, 2, 11, 12, 21])
    assert rows.last.tolist() == [False, True, False, True, True]


def test_d4rl_without_timeouts(path):
    assert [len(x) for x in import_dataset(write(path, d4rl(timeouts=None))).episodes()] == [2, 3, 2]
    with pytest.warns(UserWarning, match="left out 1 of 7 rows.*no 'timeouts' either"):
        import_dataset(write(path, d4rl(timeouts=None, next_observations=None)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "'actions' is missing"),
        ({"terminals": np.full(7, 0.5)}, "only 0 and 1"),
        ({"next_observations": np.zeros((7, 2))}, "differ in keys or shapes"),
        ({"rewards": h5py.ExternalLink("other.h5", "rewards")}, "links are not followed"),
        ({"observations": None}, "not a Tianshou, Minari or D4RL dataset"),
    ],
)
def test_a_bad_d4rl_file_is_refused(path, changes, message):
    with pytest.raises(FileFormatError, match=message):
        import_dataset(write(path, d4rl(**changes)))


def test_a_dataset_that_claims_more_than_memory_is_refused(path):
    with h5py.File(write(path, d4rl(observations=None)), "r+") as file:
        file.create_dataset("observations", (10**13, 17), np.float32, chunks=(1000, 17))
    with pytest.raises(FileFormatError, match="more than this machine's"):
        import_dataset(path)


def test_inferred_spaces_give_way_to_those_of_the_env(path):
    import_dataset(write(path, d4rl())).save_hdf5(path)
    buffer = CachedReplayBuffer.load_hdf5(path).resized(20, num_envs=4)
    with pytest.raises(UsageError, match=r"shapes \{'obs': \(1,\)\}"):
        buffer.bind(Box(0, 99, (2,)), NUMBER)
    buffer.bind(Box(0, 99, (1,), np.float64), Box(-1, 1, (1,)))
    buffer.add(counting(50, 51, env=3, act=[[0.5]]))
    assert seen(buffer.transitions()) == [1, 2, 10, 11, 12, 20, 21, 50]
    assert buffer.sample(1).obs.dtype == np.float64
    with pytest.raises(UsageError, match="action_space is Box"):
        buffer.bind(Box(0, 99, (1,), np.float64), Box(-2, 2, (1,)))


def minari_episode(number, obs, **changes):
    n = len(obs) - 1
    arrays = {"observations": obs, "actions": np.zeros(n, int), "rewards": np.full(n, float(number))}
    arrays |= {"terminations": np.arange(n) == n - 1, "truncations": np.zeros(n, bool)} | changes
    return {f"episode_{number}/{name}": value for name, value in arrays.items()}


def test_minari_episodes_are_read_in_numerical_order(path):
    parts = [minari_episode(i, 10.0 * i + np.arange(3)[:, None]) for i in range(12)]
    buffer = import_dataset(write(path, {name: value for part in parts for name, value in part.items()}))
    assert episodes(buffer) == [(0, [10 * i, 10 * i + 1]) for i in range(12)]
    assert buffer.transitions().obs_next[:4, 0].tolist() == [1, 2, 11, 12]
    with pytest.raises(FileFormatError, match="one more observation"):
        import_dataset(write(path, minari_episode(0, np.zeros((3, 1)), observations=np.zeros((2, 1)))))


def test_minari_images_are_decoded(tmp_path):
    image = pytest.importorskip("PIL.Image")
    encoded = np.empty(3, h5py.vlen_dtype(np.uint8))
    for i in range(3):
        image.fromarray(np.full((32, 40), 64 * i, np.uint8)).save(stream := io.BytesIO(), "JPEG")
        encoded[i] = np.frombuffer(stream.getvalue(), np.uint8)
    write(tmp_path / "main_data.hdf5", minari_episode(0, encoded))
    spaces = {
        "observation_space": {"type": "Box", "dtype": "uint8", "shape": [32, 40], "low": 0, "high": 255},
        "action_space": {"type": "Discrete", "n": 4, "start": 0},
    }
    (tmp_path / "metadata.json").write_text(json.dumps({k: json.dumps(v) for k, v in spaces.items()}))
    buffer = import_dataset(tmp_path)
    assert buffer.transitions().obs_next.mean(axis=(1, 2)).tolist() == [64, 128]
    assert buffer.action_space == Discrete(4)


def nested_buffer():
    arm = Tuple([Box(-9, 9, (2,), np.float64), Discrete(9, start=-1), MultiBinary(2), MultiDiscrete([9])])
    space = Dict({"arm": arm, "eye": Box(0, 255, (32, 32), np.uint8)})
    eyes = np.random.default_rng(0).integers(0, 256, (8, 32, 32), np.uint8)

    def observe(t):
        return {"arm": (np.c_[t, -t] / 2, t - 1, np.c_[t % 2, t % 2], t[:, None]), "eye": eyes[t]}

    buffer = make(observation_space=space)
    for start, stop, end in ((0, 3, "terminated"), (1, 3, "truncated"), (4, 7, None)):
        t = np.arange(start, stop)
        buffer.add(counting(start, stop, end, obs=observe(t), obs_next=observe(t + 1)))
    return buffer


def test_an_export_imports_as_it_was(tmp_path):
    buffer = nested_buffer()
    export_minari(buffer, tmp_path / "out")
    for source in ("out", "out/data", "out/data/main_data.hdf5"):
        again = import_dataset(tmp_path / source)
        assert_same(again.transitions(), buffer.transitions())
        assert again.observation_space == buffer.observation_space


def test_minaris_own_loader_reads_an_export(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffer = nested_buffer()
    export_minari(buffer, tmp_path / "ours" / "arm-v1", dataset_id="ours/arm-v1")
    export_minari(buffer, tmp_path / "plain-v0")
    assert set(minari.list_local_datasets()) == {"ours/arm-v1", "plain-v0"}
    dataset = minari.load_dataset("ours/arm-v1", download=False)
    assert (dataset.total_episodes, dataset.total_steps) == (3, 8)
    assert (dataset.observation_space, dataset.action_space) == (buffer.observation_space, Discrete(2))
    for theirs, ours in zip(dataset.iterate_episodes(), buffer.episodes(), strict=True):
        np.testing.assert_array_equal(theirs.observations["eye"][:-1], ours.obs["eye"])
        np.testing.assert_equal(tuple(x[1:] for x in theirs.observations["arm"]), ours.obs_next["arm"])
        np.testing.assert_equal(
            [theirs.actions, theirs.rewards, theirs.terminations, theirs.truncations],
            [ours.act, ours.rew, ours.terminated, ours.truncated],
        )


def test_an_export_holds_single_frames_and_keeps_every_next_observation(tmp_path):
    buffer = make(frame_stack=3)
    buffer.add(counting(0, 2))
    buffer.add(counting(7, 9))
    export_minari(buffer, tmp_path / "out")
    again = import_dataset(tmp_path / "out")
    assert episodes(again) == [(0, [0, 1]), (0, [7, 8])]
    assert again.transitions().obs_next.tolist() == [[1], [2], [8], [9]]


def test_bad_exports_and_folders_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="exists already"):
        export_minari(nested_buffer(), tmp_path)
    with pytest.raises(UsageError, match="dataset_id must look like"):
        export_minari(nested_buffer(), tmp_path / "out", dataset_id="no version")
    with pytest.raises(UsageError, match="empty buffer"):
        export_minari(make(), tmp_path / "out")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(FileFormatError, match="not a Minari dataset"):
        import_dataset(tmp_path)
    (tmp_path / "metadata.json").write_text('{"data_format": "arrow"}')
    with pytest.raises(FileFormatError, match="only Minari's 'hdf5' data format"):
        import_dataset(tmp_path)
