"""The cache of compiled kernels."""

import os
import subprocess
import sys

import pytest

TRAIN = """
import hashlib, tianshou_like as tl
policy = tl.train("ppo", "Pendulum-v1", total_steps=2048, eval_every=None, progress=False).policy
print(hashlib.sha256(b"".join(w.tobytes() for w in policy.get_state()["weights"].values())).hexdigest())
"""


@pytest.mark.long
def test_only_the_first_run_compiles_and_says_so_and_the_second_gets_the_same_weights(tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", TRAIN], env=variables, capture_output=True, text=True, check=True
        )
        for _ in range(2)
    )
    assert (first.stderr.count("compiling kernels"), second.stderr) == (1, "")
    assert first.stdout == second.stdout != ""
