"""Damage to a file is noticed, and a sound file is not blamed for other faults."""

import errno
import tracemalloc

import h5py
import numpy as np
import pytest

from tests.data.steps import assert_same, counting, make
from tests.data.test_buffer_file import EVERYTHING, header, wrapped
from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError
from tianshou_like.core.files import blaming, running_user_code
from tianshou_like.core.hdf5 import read_state, write_state
from tianshou_like.data import CachedReplayBuffer, import_dataset


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.h5"


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


def load(path):
    with hdf5.open_file(path, "checkpoint") as file:
        return read_state(file)["weights"], CachedReplayBuffer.read_from(hdf5.member(file, "buffer"))


@pytest.mark.parametrize("compression", [None, "lzf"])
def test_no_flipped_bit_loads_as_other_data(path, compression):
    buffer, weights = make(200, 2, **EVERYTHING), np.arange(500.0)
    for start in range(0, 300, 6):
        buffer.add(counting(start, start + 6, "truncated" if start % 5 else None, env=start % 12 // 6))
    with hdf5.create_file(path, "checkpoint") as file:
        write_state(file, {"weights": weights})
        buffer.write_to(file.create_group("buffer"), compression=compression)
    content, expected = path.read_bytes(), buffer.sample(300, n_step=2, gamma=0.9)
    heap = 8 * content.index(b"GCOL")  # the attributes' text, where damage can hang HDF5
    bits = [*np.random.default_rng(0).integers(0, 8 * len(content), 100), *range(heap + 192, heap + 208)]
    refused = 0
    for bit in bits:
        path.write_bytes(flipped(content, bit))
        try:
            loaded_weights, loaded = load(path)
        except FileFormatError:
            refused += 1
            continue
        np.testing.assert_array_equal(loaded_weights, weights)
        assert_same(loaded.transitions(), buffer.transitions())
        assert_same(loaded.sample(300, n_step=2, gamma=0.9), expected)
    assert refused > 50


def test_every_array_of_a_buffer_has_a_checksum(path):
    wrapped(**EVERYTHING).save_hdf5(path)
    content, first_bytes = path.read_bytes(), {}

    def note(name, node):
        if isinstance(node, h5py.Dataset) and node.size:
            first_bytes[name] = node.id.get_chunk_info(0).byte_offset if node.chunks else node.id.get_offset()

    with h5py.File(path) as file:
        file.visititems(note)
    assert {"steps/rew", "book/priority", "final/obs_next", "history/obs"} < first_bytes.keys()
    for offset in first_bytes.values():
        path.write_bytes(flipped(content, 8 * offset))
        with pytest.raises(FileFormatError, match=r"is (damaged|inconsistent)"):
            CachedReplayBuffer.load_hdf5(path)


def test_an_array_edited_on_purpose_loads_once_its_checksum_is_deleted(path):
    wrapped().save_hdf5(path)
    with h5py.File(path, "r+") as file:
        file["steps/rew"][0] = -1
    with pytest.raises(
        FileFormatError, match=r"'/steps/rew' fails its checksum.*delete its attribute 'xxh3'"
    ):
        CachedReplayBuffer.load_hdf5(path)
    with h5py.File(path, "r+") as file:
        del file["steps/rew"].attrs["xxh3"]
    assert CachedReplayBuffer.load_hdf5(path).transitions().rew[0] == -1


@pytest.mark.parametrize("locking", [None, True, False])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_h5py_has_open_loads_and_stays_open(path, mode, locking):
    wrapped().save_hdf5(path)
    with h5py.File(path, mode, locking=locking) as file:
        rewards = file["steps/rew"]
        assert_same(CachedReplayBuffer.load_hdf5(path).transitions(), wrapped().transitions())
        assert rewards[0] == 3


def test_a_copy_taken_while_a_program_had_the_file_open_to_edit_loads(path, tmp_path):
    wrapped().save_hdf5(path)
    with h5py.File(path, "r+", locking=False):
        (tmp_path / "copy.h5").write_bytes(path.read_bytes())
    assert len(CachedReplayBuffer.load_hdf5(tmp_path / "copy.h5")) == 9


def test_errors_of_a_users_code_and_of_the_system_stay_what_they_are(path):
    def set_state(state):
        return state["cuont"]

    class Own(CachedReplayBuffer):
        def bind(self, *spaces):
            self.cuont += 1

    with pytest.raises(KeyError, match="cuont") as caught, blaming(path), running_user_code():
        set_state({"count": 1})
    assert str(path) in caught.value.__notes__[0]
    wrapped().save_hdf5(path)
    with pytest.raises(AttributeError, match="cuont"):
        Own.load_hdf5(path)
    with pytest.raises(OSError, match="Too many open files"), blaming(path):
        raise OSError(errno.EMFILE, "Too many open files")


def test_a_compression_that_is_not_installed_is_named(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("observations", (4, 1), "f4", compression=32001, allow_unknown_filter=True)
    with pytest.raises(FileFormatError, match="filter 32001, which is not loaded"):
        import_dataset(path)


def test_the_limit_on_a_space_holds_for_all_its_arrays_together(path):
    box = {"type": "Box", "shape": [2**21], "low": 0, "high": 1, "dtype": "uint8"}
    make().save_hdf5(path)
    with h5py.File(path, "r+") as file:
        header(observation_space={"type": "Tuple", "spaces": [box] * 100})(file)
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match="209,715,200 numbers is past the limit"):
            CachedReplayBuffer.load_hdf5(path)
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()
