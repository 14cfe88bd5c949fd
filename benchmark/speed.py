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
RELEASE = "c6cfae0"  # the latest release
MLP_WORKS = ("sac", "td3", "ppo", "dqn")
RELEASED_WORKS = (*MLP_WORKS, "lstm", "pong")
CONTRIB_WORKS = ("tqc", "crossq", "qrdqn", "qrdqn-zoo", "trpo")
GPU_WORKS = ("sac", "td3", "ppo", "pong", "dqn-pong", "simulator")
WORKS = (*RELEASED_WORKS, *CONTRIB_WORKS, "dqn-pong", "simulator")
WORKS_OF_PART = {
    **dict.fromkeys(("one-core", "all-cores", "two-cores", "threads"), MLP_WORKS),
    "released": RELEASED_WORKS,
    "contrib": CONTRIB_WORKS,
    "gpu": GPU_WORKS,
}
# These import a peer too.
IN_THE_PEERS_VENV = ("collecting", "batches", "batched-mujoco", "buffer", "offline", "gpu")
WITH_PEERS = ("one-core", "all-cores", "beyond-mlps", "contrib", *IN_THE_PEERS_VENV)
PARTS = (*WITH_PEERS, "two-cores", "threads", "start-up", "released", "compiler", "td7", "hindsight")


def vector_unit() -> str:
    """The widest SIMD instructions of this CPU."""
    info = Path("/proc/cpuinfo").read_text()
    return "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else "other"


def machine() -> str:
    import numpy  # noqa: F401 (loads the BLAS to be described)
    import threadpoolctl

    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    vectors = vector_unit()
    blas = [(i["internal_api"], i["version"], i.get("architecture")) for i in threadpoolctl.threadpool_info()]
    return f"CPU: {name and name[1]}, {len(os.sched_getaffinity(0))} cores, {vectors}. NumPy's BLAS: {blas}"


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def install_peers() -> str:
    """The Python of the peers' venv, which make builds unless it is up to date."""
    make = ["make", "--silent", "--no-print-directory", "-C", ROOT, "peers"]
    return subprocess.run(make, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]


def measure(part: str, args: argparse.Namespace) -> str:
    from timing import training

    works = [work for work in args.works if work in WORKS_OF_PART.get(part, ())]
    if part == "released":
        from timing.baseline import against_baseline

        return against_baseline(args.baseline, works, args.repeat)
    if part == "gpu":
        from timing.gpu import on_gpu

        return on_gpu(works, args.repeat, args.device)
    if part == "compiler":
        from timing.updates import compiled_updates

        return compiled_updates(args.repeat)
    if part == "td7":
        from timing.updates import td7_update

        return td7_update(args.repeat)
    if part == "hindsight":
        from timing.hindsight import hindsight_samples

        return hindsight_samples(args.repeat)
    if part in ("one-core", "all-cores"):
        cores = training.CORES[:1] if part == "one-core" else training.CORES
        return training.against_peers(args.peers, works, args.repeat, cores)
    if part == "beyond-mlps":
        return training.against_sb3(args.peers, ("lstm", "pong"), args.repeat)
    if part == "contrib":
        return training.against_sb3(args.peers, works, args.repeat)
    if part == "two-cores":
        return training.two_cores(works, args.repeat)
    if part == "threads":
        return training.default_threads(works, args.repeat)
    if part == "start-up":
        return training.start_up(args.repeat)
    if part == "collecting":
        from timing.collecting import collecting

        return collecting(args.repeat)
    if part == "batches":
        from timing.batches import batches

        return batches(args.repeat)
    if part == "batched-mujoco":
        from timing.batched_mujoco import batched_mujoco

        return batched_mujoco(args.repeat)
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
    parser.add_argument("--device", default="cuda", help="for --parts gpu; cpu only tries its loops out")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(measure(args.parts[0], args))
        return
    if args.repeat < 1:
        parser.error("--repeat must be at least 1")
    if args.parts is PARTS:  # left out, so only those with something to time
        args.parts = [part for part in PARTS if set(args.works) & set(WORKS_OF_PART.get(part, WORKS))]
        args.parts = [part for part in args.parts if part != "gpu" or has_gpu()]
    if "gpu" in args.parts and args.device != "cpu" and not has_gpu():
        parser.error("the part gpu needs a CUDA device, and this machine's torch finds none")
    for part in args.parts:
        if not set(args.works) & set(WORKS_OF_PART.get(part, WORKS)):
            parser.error(f"{part} times only these works: {', '.join(WORKS_OF_PART[part])}")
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
