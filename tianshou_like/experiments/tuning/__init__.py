"""Searching for good settings with Optuna, which is imported only once a search starts."""

from tianshou_like.experiments.tuning.search import TuneResult, tune

__all__ = ["TuneResult", "tune"]
