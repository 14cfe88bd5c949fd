"""Torch building blocks: the MLP, the CNN, distributions and optimisers."""

from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.mlp import MLP
from tianshou_like.nets.optim import Optimizer

__all__ = ["CNN", "MLP", "Optimizer"]
