"""Time tianshou_like beside its peers and an earlier commit, and print Markdown tables.

Linux only; run it on an idle machine, through `make bench`. docs/performance.md has the method.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "c5a4ad4"  # 0.1.0
MLP_WORKS = ("sac", "td3", "ppo", "dqn")
WORKS = (*MLP_WORKS, "lstm", "pong")
WITH_PEERS = ("one-core", "all-cores", "beyond-mlps", "collecting", "buffer", "offline")
PARTS = (*WITH_PEERS, "threads", "start-up", "released", "compiler")
IN_THE_PEERS_VENV = ("collecting", "buffer", "offline")  # they import a peer beside this library


def machine() -> str:
    import numpy  # noqa: F401 (loads the BLAS to be described)
    import threadpoolctl

    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((flag for flag in ("avx512f", "avx2") if flag in info), "other")
    blas = [(i["internal_api"], i["version"], i.get("architecture")) for i in threadpoolctl.threadpool_info()]
    return f"CPU: {name and name[1]}, {len(os.sched_getaffinity(0))} cores, {vectors}. NumPy's BLAS: {blas}"


def install_peers() -> str:
    """The Python of the peers' venv, which make builds unless it is up to date."""
    make = ["make", "--silent", "--no-print-directory", "-C", ROOT, "peers"]
    return subprocess.run(make, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]


def measure(part: str, args: argparse.Namespace) -> str:
    from timing import training

    mlp_works = [work for work in args.works if work in MLP_WORKS]
    if part == "released":
        from timing.baseline import against_baseline

        return against_baseline(args.baseline, args.works, args.repeat)
    if part == "compiler":
        from timing.updates import compiled_updates

        return compiled_updates(args.repeat)
    if part in ("one-core", "all-cores"):
        cores = training.CORES[:1] if part == "one-core" else training.CORES
        return training.against_peers(args.peers, mlp_works, args.repeat, cores)
    if part == "beyond-mlps":
        return training.beyond_mlps(args.peers, args.repeat)
    if part == "threads":
        return training.default_threads(mlp_works, args.repeat)
    if part == "start-up":
        return training.start_up(args.repeat)
    if part == "collecting":
        from timing.collecting import collecting

        return collecting(args.repeat)
    if part == "offline":
        from timing.offline import against_d3rlpy

        return against_d3rlpy(args.repeat)
    from timing import buffers

    return "\n\n".join(job(args.repeat) for job in (buffers.against_tianshou, buffers.scaling, buffers.files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python with the peers and this library (default: `make peers`)")
    parser.add_argument("--baseline", default=RELEASE, metavar="REV", help="the commit for --parts released")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--repeat", type=int, default=3, help="timed rounds, of which the median counts")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(measure(args.parts[0], args))
        return
    if args.repeat < 1:
        parser.error("--repeat must be at least 1")
    if {"one-core", "all-cores", "threads"} & set(args.parts) and not set(args.works) & set(MLP_WORKS):
        parser.error(f"one-core, all-cores and threads time only these works: {', '.join(MLP_WORKS)}")
    options = sys.argv[1:]
    if args.peers is None and set(args.parts) & set(WITH_PEERS):
        args.peers = install_peers()
        options += ["--peers", args.peers]
    print(machine(), flush=True)
    for part in args.parts:
        print(f"\n## {part}\n", flush=True)
        python = args.peers if part in IN_THE_PEERS_VENV else sys.executable
        if status := subprocess.call([python, __file__, *options, "--parts", part, "--here"]):
            sys.exit(status)


if __name__ == "__main__":
    main()
