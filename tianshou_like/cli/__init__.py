"""The `tianshou-like` command. Parsing imports neither torch nor numba; each verb imports what it needs."""

from tianshou_like.cli.parser import main

__all__ = ["main"]
