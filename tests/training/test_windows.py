"""`train` and `resume` in a Python that lacks what Windows lacks. Real Windows is not tested."""

import subprocess
import sys

from tests.training.helpers import assert_same_run, train

SCRIPT = """
import os, signal, sys
import subprocess, multiprocessing, torch  # these pick their own platform's modules as they are imported

for name in [name for name in sys.modules if name.partition(".")[0] == "filelock"]:
    del sys.modules[name]
sys.modules["fcntl"] = None
for name in ("fork", "register_at_fork", "killpg", "setsid", "sched_getaffinity"):
    if hasattr(os, name):
        delattr(os, name)
signal.SIGBREAK = signal.SIGUSR1
del signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1

import pytest
import tianshou_like as tl
from tests.training.helpers import at_step, checkpoint_step, train

def intrude(trainer):
    with pytest.raises(tl.UsageError, match="being written by another run"):
        tl.resume(sys.argv[1])
    signal.raise_signal(signal.SIGBREAK)

with pytest.raises(SystemExit):
    train("dqn", sys.argv[1], backend="torch", callbacks=[at_step(152, intrude)])
assert checkpoint_step(sys.argv[1]) == 152
tl.resume(sys.argv[1])
"""


def test_a_run_is_locked_stopped_and_resumed_without_fcntl_or_fork(tmp_path, pytestconfig):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".lock").touch()  # as a run on another system leaves it
    command = [sys.executable, "-c", SCRIPT, tmp_path / "run"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_same_run(tmp_path / "run", train("dqn", tmp_path / "whole", backend="torch").run_dir)
