"""Timing by turns, and Markdown tables."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def by_turns(
    jobs: Mapping[str, Callable[[], object]],
    repeat: int,
    calls: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The median seconds a call of each job, over `repeat` rounds after one to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeat + 1):
        for name, job in jobs.items():
            start = clock()
            for _ in range(calls):
                job()
            seconds[name].append((clock() - start) / calls)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Rows with the same keys as a Markdown table."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
