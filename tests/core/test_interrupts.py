"""Ctrl-C and SIGTERM around code that must finish first."""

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


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_deferred_signal_is_listed_and_ends_the_program_after_the_block(number, error):
    seen, handler = [], signal.getsignal(number)

    def work():
        with interrupts.deferred_signals() as signals:
            signal.raise_signal(number)
            signal.raise_signal(number)  # as a scheduler sends it, to the process and to its group
            seen.extend(signals)

    with pytest.raises(error):
        work()
    assert (seen, signal.getsignal(number)) == ([number] * 2, handler)
