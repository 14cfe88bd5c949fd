"""Buffer files: exact, small, readable by h5py alone, and never trusted."""

import errno
import json
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from tests.data.steps import NUMBER, assert_same, counting, make, seen
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.data import CachedReplayBuffer, import_dataset

VERSION_1 = Path(__file__).with_name("buffer_v1.h5")
EVERYTHING = {"frame_stack": 3, "prioritized": True, "alpha": 1.0}


def wrapped(**options):
    """Its ring holds 3, 4 | 20, 21 (terminated) | 5, 6, and its caches 7 and 30, 31."""
    buffer = make(6, 2, cache_size=2, **options)
    buffer.add(counting(1, 6))
    buffer.add(counting(20, 22, "terminated", env=1))
    buffer.add(counting(6, 8))
    buffer.add(counting(30, 32, env=1))
    if buffer.prioritized:
        rows = buffer.sample(200)
        buffer.update_priorities(rows, rows.rew)
    return buffer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.h5"


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_a_reloaded_buffer_goes_on_as_if_never_saved(path, options, compression):
    original = wrapped(**options)
    original.save_hdf5(path, compression=compression)
    loaded = CachedReplayBuffer.load_hdf5(path)
    loaded.bind(NUMBER, Discrete(2), seed=99)
    for t in range(8, 16):
        assert_same(loaded.transitions(), original.transitions())
        assert_same(*(buffer.sample(16, n_step=3, gamma=0.9) for buffer in (loaded, original)))
        for buffer in (loaded, original):
            buffer.add(counting(t, t + 1))


def test_settings_and_awkward_names_survive(path):
    space = Dict({"a/b": Tuple([Box(-1, 1, (2,), np.float64)]), ".": Discrete(3, start=-1), "": NUMBER})
    options = {"columns": {"self": Column((0,))}, "info_keys": ["x/y"], "obs_dtype": "float32", "alpha": 0.3}
    original = make(9, 2, cache_size=4, seed=7, observation_space=space, **options)
    obs = {"a/b": ([[0.5, 1]],), ".": [-1], "": [[3]]}
    original.add(counting(0, 1, obs=obs, obs_next=obs, info={"x/y": [2]}, self=np.zeros((1, 0))))
    original.save_hdf5(path, compression="gzip")
    loaded = CachedReplayBuffer.load_hdf5(path)
    assert_same(loaded.transitions(), original.transitions())
    for name in ("size", "num_envs", "cache_size", "seed", "observation_space", "action_space", *options):
        assert getattr(loaded, name) == getattr(original, name)


def test_buffers_without_steps_or_spaces_reload(path):
    for buffer in (CachedReplayBuffer(5), make(5), make(5, **EVERYTHING)):
        buffer.save_hdf5(path, compression="gzip")
        loaded = CachedReplayBuffer.load_hdf5(path)
        assert (len(loaded), loaded.size, loaded.action_space) == (0, 5, buffer.action_space)


def test_a_buffer_is_restored_in_place_from_a_checkpoint(path):
    original, target = wrapped(), make(6, 2)
    with h5py.File(path, "w") as file:
        file.attrs["format"] = "tianshou_like.checkpoint"
        original.write_to(file.create_group("buffer"))
        target.restore_from(file["buffer"])
        with pytest.raises(UsageError, match="num_envs=2, this one 3"):
            make(6, 3).restore_from(file["buffer"])
        with pytest.raises(UsageError, match="action_space is Discrete"):
            make(6, 2, action_space=Discrete(5)).restore_from(file["buffer"])
    assert_same(target.sample(20), original.sample(20))
    assert_same(import_dataset(path).transitions(), original.transitions())


def test_plain_h5py_reads_the_stored_rows_oldest_first(path):
    wrapped().save_hdf5(path)
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"format": "tianshou_like.buffer", "format_version": 1}
        assert json.loads(file["header"][()].tobytes())["settings"]["size"] == 6
        assert file["steps/obs"][:, 0].tolist() == [3, 4, 20, 21, 5, 6, 7, 30, 31]
        assert file["steps/env_id"][()].tolist() == [0, 0, 1, 1, 0, 0, 0, 1, 1]
        assert np.flatnonzero(file["book/ends"]).tolist() == [3]


def test_a_file_of_version_1_still_opens():
    buffer = import_dataset(VERSION_1)
    buffer.add(counting(8, 9))
    rows = buffer.transitions()
    assert seen(rows) == [3, 4, 5, 6, 7, 8, 20, 21, 30, 31]
    assert rows.obs[[0, 5, 7], :, 0].tolist() == [[1, 2, 3], [6, 7, 8], [20, 20, 21]]
    assert rows.obs_next[:, -1, 0].tolist() == [4, 5, 6, 7, 8, 9, 21, 22, 31, 32]
    assert np.flatnonzero(rows.last).tolist() == [5, 7, 9]
    sample = buffer.sample(500)
    np.testing.assert_allclose(sample.weight, 3 / np.where(sample.rew == 8, 31, sample.rew), rtol=1e-5)


LOAD_WITHOUT_UNPICKLING = """
import pickle, sys
from tianshou_like.data import CachedReplayBuffer
pickle.load = pickle.loads = pickle.Unpickler = None
print(CachedReplayBuffer.load_hdf5(sys.argv[1]).transitions().rew.sum())
"""


def test_a_file_loads_with_unpickling_disabled(path):
    wrapped().save_hdf5(path)
    command = [sys.executable, "-c", LOAD_WITHOUT_UNPICKLING, path]
    assert float(subprocess.run(command, stdout=subprocess.PIPE, timeout=120, check=True).stdout) == 127


def test_the_file_size_follows_the_stored_rows(path):
    buffer = make(20_000_000, **EVERYTHING)
    buffer.add(counting(0, 10))
    buffer.save_hdf5(path)
    assert path.stat().st_size < 50_000
    assert len(CachedReplayBuffer.load_hdf5(path)) == 10


@pytest.mark.parametrize("frame_stack", [1, 4])
def test_saving_and_loading_need_about_one_chunk_of_extra_memory(path, frame_stack):
    buffer = make(4000, observation_space=Box(0, 255, (100, 100), np.uint8), frame_stack=frame_stack)
    frames = np.repeat(np.arange(201, dtype=np.uint8), 10_000).reshape(-1, 100, 100)
    for _ in range(25):
        buffer.add(counting(0, 200, "truncated", obs=frames[:-1], obs_next=frames[1:]))
    tracemalloc.start()
    try:
        buffer.save_hdf5(path)
        loaded = CachedReplayBuffer.load_hdf5(path)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        buffer.save_hdf5(path)
        assert max(peak, tracemalloc.get_traced_memory()[1]) < kept + 6e6
    finally:
        tracemalloc.stop()
    assert path.stat().st_size < 1.02 * 4000 * 10_000 * (2 if frame_stack == 1 else 1)
    assert_same(loaded.sample(300), buffer.sample(300))


SAVE_UNTIL_THE_LIMIT = """
import resource, signal, sys
from tests.data.steps import counting, make
buffer = make(100_000)
buffer.add(counting(0, 100_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
try:
    buffer.save_hdf5(sys.argv[1])
except OSError as error:
    sys.exit(error.errno)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("killed", [False, True], ids=["disk-full", "killed"])
def test_a_save_that_fails_half_way_leaves_the_good_file(path, killed):
    good = wrapped()
    good.save_hdf5(path)
    # Past the limit a write fails as on a full disk or, by default, the system kills the process.
    command = [sys.executable, "-c", SAVE_UNTIL_THE_LIMIT, path, "SIG_DFL" if killed else "SIG_IGN"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=120, check=False)
    assert result.returncode == (-signal.SIGXFSZ if killed else errno.EFBIG)
    assert len(list(path.parent.iterdir())) == 1 + killed
    assert_same(CachedReplayBuffer.load_hdf5(path).transitions(), good.transitions())


def test_foreign_cut_off_and_newer_files_say_which(path):
    def refused(message):
        with pytest.raises(FileFormatError, match=message):
            CachedReplayBuffer.load_hdf5(path)

    path.write_text("steps")
    refused("not an HDF5 file")
    h5py.File(path, "w").close()
    refused("foreign")
    wrapped().save_hdf5(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 2
    refused("newer buffer format 2")
    path.write_bytes(path.read_bytes()[:5000])
    refused("cut off")
    with pytest.raises(UsageError, match="unknown compression 'zip'"):
        wrapped().save_hdf5(path, compression="zip")


def header(**changes):
    def edit(file):
        data = json.loads(file.pop("header")[()].tobytes())
        for name, value in changes.items():
            (data["settings"] if name in data["settings"] else data)[name] = value
        file["header"] = np.frombuffer(json.dumps(data).encode(), np.uint8)

    return edit


def entry(name, index, value):
    return lambda file: file[name].__setitem__(index, value)


def replaced(name, value):
    def edit(file):
        del file[name]
        if value is not None:
            file[name] = value

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (header(size=10**14), "more than this machine's"),
        (header(cache_size=10**14), "more than this machine's"),
        (header(num_envs=10**8), "a cache for each env"),
        (header(size=7), "cursor is out of place"),
        (header(size="six"), "size must be"),
        (header(cursor=6), "cursor is out of place"),
        (header(cursor=-1), "cursor must be"),
        (header(main_rows=60), "cursor is out of place"),
        (header(added=3), "step counts disagree"),
        (header(generator={"bit_generator": "PCG64"}), "it lacks 'state'"),
        (header(new_priority=1.0), "priority is out of range"),
        (replaced("header", np.frombuffer(b"[1", np.uint8)), "is damaged: Expecting"),
        (entry("book/cache_rows", 0, 3), "outside the cache"),
        (entry("book/cache_rows", 0, 2), r"'steps/env_id' is int64\[9\], but should be int64\[10\]"),
        (entry("steps/env_id", 0, 2), "env_id is out of range"),
        (entry("steps/env_id", 8, 0), "not one running episode"),
        (entry("book/ends", 3, False), "linked past the end"),
        (entry("book/ends", 6, True), "not one running episode"),
        (entry("book/ends", 0, True), "no next observation"),
        (entry("book/serial", 0, 99), "serial number is out of range"),
        (entry("book/priority", 0, np.nan), "priority is out of range"),
        (entry("steps/rew", 8, np.inf), "rew holds a NaN or an infinity"),
        (entry("final/obs_next", 0, np.nan), "obs_next holds a NaN"),
        (entry("final/rows", 2, 9), "links to no stored step"),
        (entry("history/rows", 0, 1), "two histories"),
        (replaced("history/envs", [0]), "two histories"),
        (replaced("steps/obs", None), "'steps/obs' is missing"),
        (replaced("steps/act", np.zeros(9)), "should be int64"),
        (replaced("steps/act", [b"a"] * 9), "not an array of numbers"),
    ],
)
def test_an_inconsistent_file_is_refused(path, edit, message):
    path.write_bytes(VERSION_1.read_bytes())
    with h5py.File(path, "r+") as file:
        edit(file)
    with pytest.raises(FileFormatError, match=f"{path.name}.*{message}"):
        CachedReplayBuffer.load_hdf5(path)


def test_a_running_episode_must_end_in_its_cache(path):
    buffer = make()
    buffer.add(counting(0, 3))
    buffer.cut()
    buffer.save_hdf5(path)
    with h5py.File(path, "r+") as file:
        file["book/ends"][2] = False
        del file["book/ends"].attrs["xxh3"]
    with pytest.raises(FileFormatError, match="linked to one that is not stored"):
        CachedReplayBuffer.load_hdf5(path)


@pytest.mark.parametrize("name", ["steps", "steps/rew", "header"])
def test_external_links_are_not_followed(path, tmp_path, name):
    for copy in (path, tmp_path / "other.h5"):
        copy.write_bytes(VERSION_1.read_bytes())
    with h5py.File(path, "r+") as file:
        replaced(name, h5py.ExternalLink(str(tmp_path / "other.h5"), name))(file)
    with pytest.raises(FileFormatError, match="links are not followed"):
        CachedReplayBuffer.load_hdf5(path)
