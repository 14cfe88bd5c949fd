"""This checkout beside an earlier commit, by turns on one core: whole loops, start-up and memory."""

import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from timing.processes import CORES, FIRST_UPDATES, evaluate_after, peak_megabytes, seconds
from timing.tables import table
from timing.training import Contestant, race

ROOT = Path(__file__).resolve().parents[2]
CORE = CORES[:1]
SAC_RUN = """import tianshou_like as tl
tl.train("sac", "HalfCheetah-v5", total_steps=1300, start_steps=1000, eval_episodes=1, progress=False)"""


def unpack(revision: str) -> Path:
    """A folder with the package as of `revision`. It is kept, so that its kernels stay in the cache."""
    git = ["git", "-C", str(ROOT)]
    found = subprocess.run(
        [*git, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"],
        capture_output=True,
        text=True,
    )
    if found.returncode:
        raise SystemExit(f"error: --baseline must name a commit of this repository, got {revision!r}")
    commit = found.stdout.strip()
    folder = ROOT / "build" / "baselines" / commit
    archive = subprocess.run([*git, "archive", commit, "tianshou_like"], check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def against_baseline(revision: str, works: Sequence[str], repeat: int) -> str:
    """A table of both sides' figures, with this checkout's over the baseline's."""
    sides = {"Now": str(ROOT), "Baseline": str(unpack(revision))}
    for folder in sides.values():
        package = evaluate_after("import tianshou_like", "tianshou_like.__path__[0]", CORE, PYTHONPATH=folder)
        assert Path(package).parent == Path(folder), f"{package} is imported in place of {folder}"

    def both(measure: Callable[..., float], code: str) -> dict[str, float]:
        return {side: measure(code, CORE, PYTHONPATH=folder) for side, folder in sides.items()}

    contestants = {
        side: Contestant(sys.executable, "auto", CORE, 1, PYTHONPATH=folder) for side, folder in sides.items()
    }
    speeds = race(contestants, works, repeat)
    rows = [_row(f"{work.upper()}, env steps a second", speed, ",.0f") for work, speed in speeds.items()]

    for name in ("PPO on CartPole-v1", "SAC on HalfCheetah-v5"):
        rounds = [both(seconds, FIRST_UPDATES[name]) for _ in range(repeat)]
        medians = {side: statistics.median(times[side] for times in rounds) for side in sides}
        rows.append(_row(f"Seconds to the first update, {name}", medians, ".2f"))
    first_ever = both(_seconds_with_an_empty_cache, FIRST_UPDATES["SAC on HalfCheetah-v5"])
    rows.append(_row("The same the first time, which compiles", first_ever, ".1f"))

    both(peak_megabytes, SAC_RUN)  # the first run may compile, which takes memory
    rows.append(_row("Peak memory of a SAC run, MB", both(peak_megabytes, SAC_RUN), ",.0f"))
    return f"{table(rows)}\n\nThe baseline is {revision}."


def _seconds_with_an_empty_cache(code: str, cores: list[int], **variables: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return seconds(code, cores, NUMBA_CACHE_DIR=empty, **variables)


def _row(name: str, figures: dict[str, float], style: str) -> dict[str, str]:
    cells = {side: format(figure, style) for side, figure in figures.items()}
    return {"Work": name, **cells, "Now / baseline": f"{figures['Now'] / figures['Baseline']:.2f}"}
