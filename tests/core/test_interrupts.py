"""Ctrl-C around code that would drop it."""

import signal
from contextlib import suppress

import pytest

from tianshou_like.core import interrupts


def test_a_postponed_interrupt_comes_after_the_block():
    events = []

    def work():
        with interrupts.postponed(lambda: events.append("notified")):
            signal.raise_signal(signal.SIGINT)
            events.append("finished")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert events == ["notified", "finished"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("fails", [False, True])
def test_an_interrupt_that_was_dropped_or_became_another_error_is_raised_again(fails):
    def work():
        with interrupts.never_lost():
            with suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            if fails:
                raise RuntimeError("no compiled object yet")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
