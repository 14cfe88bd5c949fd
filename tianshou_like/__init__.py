"""Fast, exact and crash-safe reinforcement learning in PyTorch."""

__version__ = "0.1.0"
