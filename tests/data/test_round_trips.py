"""What is written is read back as it was, and a file is not taken for more than it holds."""

import json
import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
import xxhash
from gymnasium.spaces import Box, Dict, Tuple

from tests.data.steps import NUMBER, assert_same, counting, each_row_once, make, seen
from tests.data.test_buffer_file import wrapped
from tests.data.test_datasets import d4rl, minari_episode, tianshou, write
from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import replacing
from tianshou_like.core.hdf5 import read_state, write_state
from tianshou_like.data import Batch, CachedReplayBuffer, export_minari, import_dataset, offline
from tianshou_like.experiments.buffers import spaces_of

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and locks")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def mode(path):
    return path.stat().st_mode & 0o777


@posix
@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o444, 0o664], ids=oct)
def test_saving_over_a_file_keeps_its_mode(path, wanted):
    path.touch()
    path.chmod(wanted)
    with replacing(path) as temporary:
        temporary.write_text("secret")
        assert mode(temporary) == 0o600
    wrapped().save_hdf5(path)
    assert (mode(path), len(import_dataset(path))) == (wanted, 9)


@posix
def test_a_new_file_has_the_usual_mode_and_an_export_keeps_that_of_its_folder(path, tmp_path):
    (tmp_path / "usual").touch()
    wrapped().save_hdf5(path)
    assert mode(path) == mode(tmp_path / "usual")
    (tmp_path / "out").mkdir(0o700)
    export_minari(wrapped(), tmp_path / "out")
    assert mode(tmp_path / "out") == 0o700


def test_no_file_holds_a_secret_of_the_env(path, tmp_path):
    buffer = wrapped()
    buffer.env_spec_json = json.dumps({"id": "Shop-v0", "kwargs": {"api_key": "hunter2", "size": 3}})
    buffer.save_hdf5(path)
    export_minari(buffer, tmp_path / "out")
    for source in (path, tmp_path / "out"):
        assert json.loads(import_dataset(source).env_spec_json)["kwargs"] == {"api_key": "***", "size": 3}
    assert "hunter2" in buffer.env_spec_json


@pytest.mark.parametrize(("start", "total"), [(100, 1), (2, 6)], ids=["elsewhere", "following"])
def test_a_rebuilt_run_joins_a_running_episode_only_where_it_follows_on(start, total):
    first, second = make(), make()
    first.add(counting(1, 2))
    second.add(counting(start, start + 3))
    first.add(Batch(**vars(second.transitions())))
    assert each_row_once(first, n_step=3, gamma=1.0).rew[0] == total


def test_tianshous_actions_need_their_units_named_for_an_env_with_other_bounds(path, tmp_path):
    fields = tianshou([1, 2, 3], act=np.float32([[-1], [0.5], [1.4]])) | {"last_index": [2]}
    import_dataset(write(path, fields, _size=3)).resized(9).save_hdf5(tmp_path / "copy.h5")
    torque = Box(-2, 2, (1,))
    for source in (path, tmp_path / "copy.h5"):
        for fit in (offline.fit_to_spaces, CachedReplayBuffer.bind):
            with pytest.raises(UsageError, match=r"scale_actions=env\.action_space or scale_actions=False"):
                fit(import_dataset(source), NUMBER, torque)
            for scale, expected in ((torque, [-2, 1, 2]), (False, [-1, 0.5, 1.4])):
                buffer = import_dataset(source, scale_actions=scale)
                fit(buffer, NUMBER, torque)
                assert buffer.transitions().act[:, 0] == pytest.approx(expected)
    with pytest.raises(UsageError, match="scale_actions=False"):
        spaces_of(import_dataset(path))  # without an env, the bounds are not known
    import_dataset(path).bind(NUMBER, Box(-1, 1, (1,)))
    with pytest.raises(UsageError, match="scale_actions must be False, or a bounded Box"):
        import_dataset(path, scale_actions=True)


HOLD_OPEN = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); sys.stdin.read()"


@posix
def test_a_file_that_another_process_is_writing_is_refused(path):
    command = [sys.executable, "-c", HOLD_OPEN, write(path, d4rl())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(FileFormatError, match="still being written by another process"):
            import_dataset(path)
    assert len(import_dataset(path)) == 7


@pytest.mark.parametrize("name", ["observations", "next_observations", "actions", "rewards"])
@pytest.mark.parametrize("chunked", [False, True], ids=["never", "partly"])
def test_arrays_that_were_not_written_are_refused(path, name, chunked):
    values = d4rl()[name]
    with h5py.File(write(path, d4rl(**{name: None})), "r+") as file:
        file.create_dataset(name, values.shape, "f4", chunks=(2, *values.shape[1:]) if chunked else None)
        if chunked:
            file[name][:4] = values[:4]
    with pytest.raises(FileFormatError, match=f"{name}' was declared, but all or part of it was never"):
        import_dataset(path)


def test_minari_arrays_and_flags_must_be_written(path):
    with h5py.File(write(path, minari_episode(0, [0, 1], observations=None)), "r+") as file:
        file.create_dataset("episode_0/observations", (2, 3), "f4")
    with pytest.raises(FileFormatError, match="never written"):
        import_dataset(path)
    with h5py.File(write(path, d4rl(timeouts=None)), "r+") as file:
        file.create_dataset("timeouts", (7,), bool)
    with pytest.raises(FileFormatError, match=r"timeouts.*never written"):
        import_dataset(path)


def test_keys_that_are_not_needed_need_not_be_readable(path, tmp_path):
    with h5py.File(write(path, d4rl()), "r+") as file:
        file.create_virtual_dataset("virtual", h5py.VirtualLayout((7,), "f4"))
        file.create_dataset("external", (7,), "f4", external=[(str(tmp_path / "absent"), 0, 28)])
        file["linked"] = h5py.ExternalLink("absent.h5", "costs")
        file["caf\xe9".encode("latin-1")] = np.zeros(7)
    assert seen(import_dataset(path).transitions()) == [1, 2, 10, 11, 12, 20, 21]


def saved(buffer, folder):
    buffer.save_hdf5(folder / "copy.h5")
    return CachedReplayBuffer.load_hdf5(folder / "copy.h5")


def exported(buffer, folder):
    export_minari(buffer, folder / "copy")
    return import_dataset(folder / "copy")


@pytest.mark.parametrize("copy", [saved, exported])
@pytest.mark.parametrize("keys", [("z", "a"), (1, 0), ((0, 1), "a")], ids=str)
def test_the_keys_of_a_dict_and_their_order_survive(copy, keys, tmp_path):
    buffer = make(observation_space=Dict([(keys[0], NUMBER), (keys[1], Tuple([NUMBER]))]))
    obs, obs_next = ({keys[0]: [[t], [t + 1]], keys[1]: ([[-t], [-t - 1]],)} for t in (1, 2))
    buffer.add(counting(0, 2, "terminated", obs=obs, obs_next=obs_next))
    again = copy(buffer, tmp_path)
    assert tuple(again.observation_space) == keys
    assert_same(again.transitions(), buffer.transitions())


@pytest.mark.parametrize("copy", [saved, exported])
def test_big_endian_spaces_survive(copy, tmp_path):
    spaces = {"observation_space": Box(0, 9, (1,), ">f4"), "action_space": Box(0, 9, (1,), ">i2")}
    buffer = make(**spaces)
    buffer.add(counting(1, 4, obs=np.array([[1], [2], [3]], ">f4"), act=np.array([[4], [5], [6]], ">i2")))
    again = copy(buffer, tmp_path)
    again.bind(**spaces)
    assert (seen(again.transitions()), again.transitions().act.tolist()) == ([1, 2, 3], [[4], [5], [6]])


def test_big_endian_arrays_of_an_earlier_release_load(path):
    wrapped().save_hdf5(path)
    with h5py.File(path, "r+") as file:
        file["steps/obs"] = obs = file.pop("steps/obs")[()].astype(">f4")
        file["steps/obs"].attrs["xxh3"] = np.uint64(xxhash.xxh3_64(obs.tobytes()).intdigest())
    assert_same(CachedReplayBuffer.load_hdf5(path).transitions(), wrapped().transitions())


def test_a_big_endian_number_in_a_state_survives(path):
    with hdf5.create_file(path) as file:
        write_state(file, {"count": np.array(7, ">i4")})
    with hdf5.open_file(path) as file:
        np.testing.assert_array_equal(read_state(file)["count"], np.array(7, ">i4"), strict=True)


@pytest.mark.parametrize("export", [False, True], ids=["gzip", "minari"])
def test_ctrl_c_stops_a_long_save_at_the_next_part(path, tmp_path, monkeypatch, export):
    buffer, writes = make(), []
    for start in range(0, 100, 2):
        buffer.add(counting(start, start + 2, "terminated"))
    wrapped().save_hdf5(path)
    owner = h5py.Group if export else h5py.Dataset
    write_part = owner.__setitem__

    def interrupted(*arguments):
        writes.append(arguments[1])
        signal.raise_signal(signal.SIGINT)
        write_part(*arguments)

    monkeypatch.setattr("tianshou_like.data.file._CHUNK_BYTES", 8)
    monkeypatch.setattr(owner, "__setitem__", interrupted)
    save = (
        (lambda: export_minari(buffer, tmp_path / "out"))
        if export
        else (lambda: buffer.save_hdf5(path, compression="gzip"))
    )
    with pytest.raises(KeyboardInterrupt):
        save()
    assert 1 <= len(writes) <= 5  # of hundreds
    assert (list(tmp_path.iterdir()), len(import_dataset(path))) == ([path], 9)
