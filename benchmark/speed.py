"""Time tianshou_like beside its peers, and print Markdown tables. Linux only; run it on an idle machine.

`make bench` installs the peers into a venv of their own and calls this. docs/performance.md has the method.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

WORKS = ("sac", "td3", "ppo", "dqn")
PARTS = ("one-core", "all-cores", "beyond-mlps", "threads", "start-up", "collecting", "buffer")
NEED_PEER_PACKAGES = ("collecting", "buffer")  # they import envpool or Tianshou beside this library


def machine() -> str:
    import numpy  # noqa: F401 (loads the BLAS to be described)
    import threadpoolctl

    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((flag for flag in ("avx512f", "avx2") if flag in info), "other")
    blas = [(i["internal_api"], i["version"], i.get("architecture")) for i in threadpoolctl.threadpool_info()]
    return f"CPU: {name and name[1]}, {len(os.sched_getaffinity(0))} cores, {vectors}. NumPy's BLAS: {blas}"


def measure(part: str, args: argparse.Namespace) -> str:
    from timing import training

    if part in ("one-core", "all-cores"):
        cores = training.CORES[:1] if part == "one-core" else training.CORES
        return training.against_peers(args.peers, args.works, args.repeat, cores)
    if part == "beyond-mlps":
        return training.beyond_mlps(args.peers, args.repeat)
    if part == "threads":
        return training.default_threads(args.works, args.repeat)
    if part == "start-up":
        return training.start_up(args.repeat)
    if part == "collecting":
        from timing.collecting import collecting

        return collecting(args.repeat)
    from timing import buffers

    return "\n\n".join(job(args.repeat) for job in (buffers.against_tianshou, buffers.scaling, buffers.files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python with the peers and this library installed")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--repeat", type=int, default=3, help="timed rounds, of which the median counts")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(measure(args.parts[0], args))
        return
    print(machine(), flush=True)
    for part in args.parts:
        print(f"\n## {part}\n", flush=True)
        python = args.peers if part in NEED_PEER_PACKAGES else sys.executable
        subprocess.run([python, __file__, *sys.argv[1:], "--parts", part, "--here"], check=True)


if __name__ == "__main__":
    main()
