"""Ctrl-C at every line of what changes a buffer, and while one is saved."""

import copy
import itertools
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from tests.data.steps import NUMBER, assert_same, counting, make, seen
from tianshou_like import data
from tianshou_like.core import hdf5
from tianshou_like.core.acting import Column
from tianshou_like.data import CachedReplayBuffer

PACKAGE = str(Path(data.__file__).parent)


def interrupted(action, line):
    """Run `action` with a KeyboardInterrupt at the `line`-th line of the package. False if it ends before."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def add(buffer, start, stop, env):
    """One-step episodes in env 1 fill the side table, while env 0 has a running episode."""
    extras = {name: np.zeros(stop - start) for name in buffer.columns}
    buffer.add(counting(start, stop, env=env, terminated=np.full(stop - start, env == 1), **extras))


CHANGES = {
    "add": lambda buffer: add(buffer, 200, 206, env=1),
    "cut": lambda buffer: buffer.cut([1]),
    "clear": lambda buffer: buffer.clear(),
    "bind": lambda buffer: buffer.bind(NUMBER, Discrete(2), columns={"cost": Column()}),
    "relabel": lambda buffer: buffer.relabel_rewards(lambda rows: -rows.rew, batch_size=3),
    "prioritize": lambda buffer: setattr(buffer, "prioritized", True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_buffer_goes_on_after_an_interrupt_at_any_line(name):
    original = make(100, 2, frame_stack=3)
    add(original, 0, 3, env=0)
    add(original, 100, 101, env=1)
    changed = copy.deepcopy(original)
    CHANGES[name](changed)
    for line in itertools.count():
        buffer = copy.deepcopy(original)
        if not interrupted(lambda buffer=buffer: CHANGES[name](buffer), line):
            break
        if name == "add":  # its first rows may have been stored
            assert_same(buffer.transitions(), changed.transitions()[: len(buffer)])
        else:
            same = [x for x in (original, changed) if (len(x), x.columns) == (len(buffer), buffer.columns)]
            assert buffer.transitions().rew.tolist() in [x.transitions().rew.tolist() for x in same]
        add(buffer, 300, 320, env=1)
        add(buffer, 3, 4, env=0)
        rows = buffer.sample(400, gamma=0.9)
        assert rows.obs_next[:, -1, 0].tolist() == [t + 1 for t in seen(rows)]
        assert rows.obs[seen(rows).index(3), :, 0].tolist() == [1, 2, 3]
    assert line > 5


def test_the_first_bind_happens_whole_or_not_at_all():
    for line in itertools.count():
        buffer = CachedReplayBuffer(10)
        if not interrupted(lambda buffer=buffer: buffer.bind(NUMBER, Discrete(2), seed=1), line):
            break
        buffer.bind(NUMBER, Discrete(2), seed=1)
        buffer.add(counting(0, 2))
        assert seen(buffer.transitions()) == [0, 1]


@pytest.mark.parametrize("raises", [True, False], ids=["interrupt", "noted"])
def test_a_signal_while_hdf5_writes_keeps_the_old_file_or_if_only_noted_gives_the_new(tmp_path, raises):
    def write():
        with hdf5.create_file(path) as file:
            signal.raise_signal(signal.SIGINT)
            buffer.write_to(file)

    buffer, path = make(), tmp_path / "buffer.h5"
    buffer.save_hdf5(path)
    buffer.add(counting(0, 3))
    if raises:
        with pytest.raises(KeyboardInterrupt):
            write()
    else:  # as a trainer does, which stops after its checkpoint
        before = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            write()
        finally:
            signal.signal(signal.SIGINT, before)
    assert list(tmp_path.iterdir()) == [path]
    assert len(CachedReplayBuffer.load_hdf5(path)) == (0 if raises else 3)
