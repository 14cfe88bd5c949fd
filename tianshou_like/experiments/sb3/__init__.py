"""Importing the models that Stable-Baselines3 saves."""

from tianshou_like.experiments.sb3.models import import_sb3

__all__ = ["import_sb3"]
