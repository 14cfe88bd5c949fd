"""Ctrl-C while a method is being recorded."""

import signal
import sys

import pytest
import torch

from tests.compiler.programs import Program


@pytest.mark.parametrize("function", ["_push_mode", "_pop_mode", "__enter__", "__exit__", "rewind"])
@pytest.mark.parametrize("moment", ["call", "return"])
def test_an_interrupt_as_torch_switches_its_hooks_leaves_none_behind(function, moment):
    policy = Program(lambda x: torch.nn.functional.softsign(x) + torch.rand(1), backend="fused")
    x, generator = torch.ones(1), torch.get_rng_state()

    def interrupt(frame, event, _):
        if (frame.f_code.co_name, event) == (function, moment) and armed:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)
        if frame.f_code.co_name == "active":
            armed.append(True)

    armed = []
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            policy.run(x)
    finally:
        sys.setprofile(None)
    assert torch.get_rng_state().equal(generator)
    assert 0.5 <= policy.run(x).item() <= 1.5
    assert policy.backend == "fused"
