"""Starting runs from a script that has already used torch, or that has no `__main__` guard."""

import subprocess
import sys

import pytest

SWEEP = """
small = {"total_steps": 256, "hidden_sizes": [256, 256], "step_per_collect": 256, "eval_every": None}
config = {"algorithms": ["a2c"], "envs": ["CartPole-v1"], "threads": 2, "backend": "torch", **small}
print(tl.sweep(config, progress=False))
"""


def run(tmp_path, script):
    (tmp_path / "script.py").write_text(f"import torch\nimport tianshou_like as tl\n{script}")
    return subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_sweep_on_threads_ends_after_the_script_used_torch_on_threads(tmp_path):
    done = run(
        tmp_path, "torch.set_num_threads(2)\n(torch.ones(999, 999) @ torch.ones(999, 999)).exp()" + SWEEP
    )
    assert "1 finished" in done.stdout, done.stderr


@pytest.mark.long
def test_once_a_gpus_driver_is_open_nothing_is_forked_and_a_script_is_told_of_the_guard(tmp_path):
    driver = "from tianshou_like.studies import launcher\nlauncher._GPU_DEVICES = ('/dev/zero',)\n"
    driver += "driver = open('/dev/zero')\n" * (sys.platform == "linux")
    assert 'start sweeps under `if __name__ == "__main__":`' in run(tmp_path, driver + SWEEP).stderr
    guarded = 'if __name__ == "__main__":' + SWEEP.replace("\n", "\n    ")
    assert "1 finished" in run(tmp_path, driver + guarded).stdout
