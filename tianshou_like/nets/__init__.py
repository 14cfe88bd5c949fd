"""Torch building blocks: the MLP, distributions and optimisers."""

from tianshou_like.nets.mlp import MLP
from tianshou_like.nets.optim import Optimizer

__all__ = ["MLP", "Optimizer"]
