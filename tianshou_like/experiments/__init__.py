"""Whole runs, composed from presets."""

from tianshou_like.experiments.runs import resume, train

__all__ = ["resume", "train"]
