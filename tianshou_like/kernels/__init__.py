"""The fused backend: whole updates of the built-in MLPs, compiled for the CPU.

Each kernel computes what a torch method in `tianshou_like.policy` defines, and is tested against it.
"""
