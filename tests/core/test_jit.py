"""Kernels under Ctrl-C, and their cache when several processes share it."""

import importlib.util
import os
import signal
import sys

import numba
import numpy as np
import pytest
from numba.core.codegen import JITCPUCodegen

SOURCE = """
import numpy as np
from constants import FACTOR
from tianshou_like.core.jit import kernel

@kernel
def scaled(x: float) -> float:
    return FACTOR * x

@kernel
def slow(array: np.ndarray, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    for i in range(rounds):
        array[0] = np.sin(array[0] + i)
    return array, array
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Imports the kernels afresh, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def start(factor=2):
        folder = tmp_path / f"times_{factor}"
        folder.mkdir(exist_ok=True)
        (folder / "constants.py").write_text(f"FACTOR = {factor}")
        (folder / "kernels.py").write_text(SOURCE)
        for name in ("constants", "kernels"):
            spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, name, module)
            spec.loader.exec_module(module)
        return module

    return start


def compilations(function):
    return sum(function.stats.cache_misses.values())


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_an_interrupt_in_a_kernel_that_returns_arrays_is_a_keyboard_interrupt(start):
    slow, array = start().slow, np.zeros(1)
    assert slow(array, 1)[0] is array

    def until_interrupted():
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
        while True:
            slow(array, 2_000_000)

    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            until_interrupted()
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_a_process_that_saves_in_the_middle_of_anothers_save_mixes_nothing_up(start, monkeypatch):
    first, second = start().scaled, start().scaled
    replace = os.replace

    def overtaken(*paths):
        monkeypatch.setattr("os.replace", replace)
        second(1.5)
        replace(*paths)

    monkeypatch.setattr("os.replace", overtaken)
    first(1)
    later = start().scaled
    assert (later(1.5), later(1), compilations(later)) == (3.0, 2, 0)


def test_another_cpu_compiles_for_itself_and_leaves_the_first_ones_code(start, monkeypatch, tmp_path):
    start().scaled(1.0)
    (own,) = (tmp_path / "cache").rglob("*.nbc")
    content = own.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(JITCPUCodegen, "magic_tuple", lambda self: ("x86_64", "another", "+avx512f"))
        other = start().scaled
        assert (other(1.0), compilations(other)) == (2.0, 1)
    assert own.read_bytes() == content
    assert len(list((tmp_path / "cache").rglob("*.nbc"))) == 2


def test_a_damaged_entry_and_an_edited_constant_are_compiled_again(start, tmp_path):
    start().scaled(1.0)
    (entry,) = (tmp_path / "cache").rglob("*.nbc")
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    for expected in (1, 0):
        scaled = start().scaled
        assert (scaled(1.0), compilations(scaled)) == (2.0, expected)
    assert start(factor=3).scaled(1.0) == 3.0
