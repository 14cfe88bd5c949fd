"""Copies the benchmark's curves into the package, for `report(baselines=...)`. setup.cfg has the rest."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class WithResults(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "tianshou_like/results")
            shutil.rmtree(target, ignore_errors=True)  # an earlier build's
            shutil.copytree("benchmark/results", target, ignore=shutil.ignore_patterns("fast", "*.jsonl"))


setup(cmdclass={"build_py": WithResults})
