"""Whole training loops, ours and the peers' by turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from timing.processes import CORES, FIRST_UPDATES, seconds
from timing.tables import table


class Contestant:
    """A process that runs contestant.py on the given cores, and sleeps while the others are timed."""

    def __init__(self, python: str, library: str, cores: list[int], threads: int, **variables: str) -> None:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        self.process = subprocess.Popen(
            [python, str(Path(__file__).with_name("contestant.py")), library, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (limits if threads else {}) | variables,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )

    def ask(self, line: str) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        for reply in self.process.stdout:
            if reply.startswith("answer "):
                return json.loads(reply.removeprefix("answer "))
        raise RuntimeError(f"{self.process.args} ended with status {self.process.wait()}")

    def close(self) -> None:
        self.process.communicate()


def race(
    contestants: Mapping[str, "Contestant | Pair"], works: Sequence[str], repeat: int, stretches: int = 1
) -> dict[str, dict[str, float]]:
    """The median env steps a second of each contestant at each work."""
    medians = {}
    with ExitStack() as stack:
        for contestant in contestants.values():
            stack.callback(contestant.close)
        for work in works:
            line = f"{work} {stretches}"
            rounds = [{name: one.ask(line) for name, one in contestants.items()} for _ in range(repeat + 1)]
            medians[work] = {name: statistics.median(r[name] for r in rounds[1:]) for name in contestants}
    return medians


def against_peers(peers: str, works: Sequence[str], repeat: int, cores: list[int]) -> str:
    """Steps a second and ratios with every library on `cores`, with as many threads."""
    ours, count = sys.executable, len(cores)
    contestants = {name: Contestant(ours, name, cores, count) for name in ("fused", "torch")}
    contestants |= {name: Contestant(peers, name, cores, count) for name in ("sb3", "sbx", "tianshou")}
    if count == 1:
        contestants["limit"] = Contestant(ours, "limit", cores, 1)
        if "avx512f" in Path("/proc/cpuinfo").read_text():
            avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
            contestants["fused, AVX2"] = Contestant(ours, "fused", cores, 1, **avx2)
    found = [contestants[name].ask("versions") for name in ("fused", "sb3")]
    rows = []
    for work, speed in race(contestants, works, repeat).items():
        row = {"Work": work.upper()} | {name: f"{value:,.0f}" for name, value in speed.items()}
        row |= {
            f"fused / {peer}": f"{speed['fused'] / speed[peer]:.2f}" for peer in ("sb3", "sbx", "tianshou")
        }
        row["torch / sb3"] = f"{speed['torch'] / speed['sb3']:.2f}"
        rows.append(row | ({"fused / limit": f"{speed['fused'] / speed['limit']:.0%}"} if count == 1 else {}))
    return f"{table(rows)}\n\nOurs: {found[0]}\nPeers: {found[1]}"


def against_sb3(peers: str, works: Sequence[str], repeat: int) -> str:
    """Steps a second beside Stable-Baselines3 or its contrib package, on one core."""
    contestants = {
        "ours": Contestant(sys.executable, "auto", CORES[:1], 1),
        "sb3": Contestant(peers, "sb3", CORES[:1], 1),
    }
    return table(
        [
            {"Work": work, **{name: f"{value:,.{int(value < 100)}f}" for name, value in speed.items()}}
            | {"ours / sb3": f"{speed['ours'] / speed['sb3']:.2f}"}
            for work, speed in race(contestants, works, repeat).items()
        ]
    )


class Pair:
    """Two contestants on the same two cores that train at the same time. The slower one's speed counts."""

    def __init__(self, threads: int) -> None:
        self._both = [Contestant(sys.executable, "fused", CORES[:2], threads) for _ in range(2)]

    def ask(self, line: str) -> Any:
        with ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(lambda one: one.ask(line), self._both))
        return None if None in answers else min(answers)

    def close(self) -> None:
        for one in self._both:
            one.close()


def two_cores(works: Sequence[str], repeat: int) -> str:
    """The speed with `threads=2` over that with one thread, for one run and for two at a time."""
    if len(CORES) < 2:
        return "This needs two cores."
    contestants: dict[str, Contestant | Pair] = {}
    for threads in (1, 2):
        contestants[f"one run {threads}"] = Contestant(sys.executable, "fused", CORES[:2], threads)
        contestants[f"two runs at a time {threads}"] = Pair(threads)
    # Each call first sets the threads, which takes time, so the calls are long.
    speeds = race(contestants, works, repeat, stretches=5)
    return table(
        [
            {"Two threads / one, on two cores": label}
            | {work.upper(): f"{s[f'{label} 2'] / s[f'{label} 1']:.2f}" for work, s in speeds.items()}
            for label in ("one run", "two runs at a time")
        ]
    )


@contextmanager
def second_run() -> Iterator[None]:
    """Keep a core busy with training."""
    code = "import tianshou_like as tl\n"
    code += "tl.train('sac', 'Pendulum-v1', total_steps=10**6, progress=False, start_steps=0, callbacks=["
    code += "lambda trainer: trainer.updates == 1 and print(flush=True)])"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()


def default_threads(works: Sequence[str], repeat: int) -> str:
    """The speed with no thread setting over that with one thread, alone and beside a second run."""

    def ratios(label: str) -> list[dict[str, str]]:
        contestants = {
            f"{backend} {threads}": Contestant(sys.executable, backend, CORES, threads)
            for backend in ("fused", "torch")
            for threads in (0, 1)
        }
        speeds = race(contestants, works, repeat)
        return [
            {"Default / one thread": f"{backend}, {label}"}
            | {work.upper(): f"{s[f'{backend} 0'] / s[f'{backend} 1']:.2f}" for work, s in speeds.items()}
            for backend in ("fused", "torch")
        ]

    rows = ratios("alone")
    with second_run():
        return table(rows + ratios("beside a second run"))


def start_up(repeat: int) -> str:
    """Seconds from starting Python to the first update, beside those to import torch."""
    programs = {"`import torch`": "import torch", **FIRST_UPDATES}
    rounds = [{name: seconds(code, CORES) for name, code in programs.items()} for _ in range(repeat + 1)][1:]
    medians = {name: statistics.median(r[name] for r in rounds) for name in programs}
    with tempfile.TemporaryDirectory() as empty:
        medians["The same, compiling"] = seconds(
            programs["SAC on HalfCheetah-v5"], CORES, NUMBA_CACHE_DIR=empty
        )
    base = medians["`import torch`"]
    return table(
        [{"Until": k, "Seconds": f"{v:.2f}", "Beyond torch": f"{v - base:.2f}"} for k, v in medians.items()]
    )
