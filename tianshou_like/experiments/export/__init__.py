"""A policy as an ONNX model: raw observations in, the env's actions out."""

from tianshou_like.experiments.export.writer import export_onnx

__all__ = ["export_onnx"]
