"""`dask scheduler` and `dask worker` as processes that can reach nothing but 127.0.0.1."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.training.helpers import wait_for

_GUARDED_DASK = """
import sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host != "127.0.0.1":
        with open("refused", "a") as file:
            print(event, host, file=file)
        raise RuntimeError(f"{event} to {host}")

sys.addaudithook(guard)
from dask.__main__ import main
main()
"""
_LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def cluster(folder, n_workers=2):
    """The address of a scheduler, and its processes, scheduler first. They all run in `folder`."""
    processes, card = [], Path(folder, "scheduler.json")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(folder)}
    environment["XDG_DATA_HOME"] = str(Path(folder, "home"))  # as another machine, it trusts other runs

    def dask(*arguments):
        command = [sys.executable, "-c", _GUARDED_DASK, *arguments, *_LOCAL]
        with open(Path(folder, "dask.log"), "a") as log:
            processes.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))

    try:
        dask("scheduler", "--port", "0", "--scheduler-file", str(card))
        wait_for(lambda: card.exists() and card.read_text().endswith("}"))
        address = json.loads(card.read_text())["address"]
        for _ in range(n_workers):
            dask("worker", address, "--nthreads", "1", "--no-nanny")
        wait_for(lambda: Path(folder, "dask.log").read_text().count("Registered to:") == n_workers)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert not Path(folder, "refused").exists()
