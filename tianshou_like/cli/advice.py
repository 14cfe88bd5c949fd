"""The verbs that help when an agent does not learn: `check` and `tune`."""

import argparse
from collections.abc import Callable

__all__ = ["VERBS", "add_parsers"]


def add_parsers(verb: Callable[..., argparse.ArgumentParser]) -> None:
    """Declare the verbs. `verb(name, text, epilog=None)` returns a new sub-parser."""
    verb("check", "find the mistakes in an env that keep agents from learning")
    verb("tune", "search for good settings with Optuna")


VERBS: dict[str, Callable[..., int | None]] = {}
