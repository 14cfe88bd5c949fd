"""One whole run: composed from flat settings and presets, resumed, and exported."""

from tianshou_like.experiments.export import export_onnx
from tianshou_like.experiments.runs import resume, train

__all__ = ["export_onnx", "resume", "train"]
