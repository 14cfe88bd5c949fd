"""The quick tier: the first case of every test, but for the tests and files that slow.txt lists.

A new test or folder is in it from the start. If the tier outgrows its minute it says so, and
`make test-quick ARGS=--list-slow` then adds the slowest tests to the list.
"""

import time
from collections import Counter
from pathlib import Path

SLOW = Path(__file__).with_name("slow.txt")
SLOW_SECONDS = 0.4
TIER_SECONDS = 60


def function_of(node_id):
    return node_id.partition("[")[0]


def choose(node_ids, slow):
    """The first case of each function that is not in `slow`, and whose file is not."""
    first_cases = {}
    for node_id in node_ids:
        if not {function_of(node_id), node_id.partition("::")[0]} & slow:
            first_cases.setdefault(function_of(node_id), node_id)
    return set(first_cases.values())


class QuickTier:
    """The pytest plugin behind `--quick`."""

    def __init__(self, *, list_slow):
        self.list_slow = list_slow
        self.slow = set(SLOW.read_text().split())
        self.seconds = Counter()
        self.started = time.monotonic()

    def pytest_collection_modifyitems(self, config, items):
        chosen = choose([item.nodeid for item in items], self.slow)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in chosen])
        items[:] = [item for item in items if item.nodeid in chosen]

    def pytest_runtest_logreport(self, report):
        self.seconds[function_of(report.nodeid)] += report.duration

    def pytest_terminal_summary(self, terminalreporter):
        if self.list_slow:
            found = {name for name, seconds in self.seconds.items() if seconds > SLOW_SECONDS}
            SLOW.write_text("".join(f"{name}\n" for name in sorted(self.slow | found)))
            terminalreporter.write_line(f"added {len(found)} tests to {SLOW}")
        elif time.monotonic() - self.started > TIER_SECONDS:
            terminalreporter.write_line(
                "The quick tier took over a minute. If no kernels were being compiled, "
                "run: make test-quick ARGS=--list-slow"
            )
