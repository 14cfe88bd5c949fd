"""An algorithm's own settings, as `--help` and the verb `settings` show them."""

import inspect
import json
import re
import textwrap
from typing import Any

from tianshou_like.experiments.fast import is_auto
from tianshou_like.experiments.recipe import stored
from tianshou_like.experiments.settings import policy_class, policy_defaults
from tianshou_like.learning.settings import declared

_ARGUMENT = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def describe_algorithm(algorithm: str) -> str:
    """Each setting of the algorithm as a flag, with its default and its meaning."""
    if is_auto(algorithm):
        return "auto chooses an algorithm for the env; `tianshou-like settings auto ENV` shows which."
    cls = policy_class(algorithm)
    meanings: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        meanings |= dict(_ARGUMENT.findall(inspect.cleandoc(base.__doc__ or "").partition("Args:")[2]))
    meanings |= {name: one.meaning for name, one in declared(cls).items() if one.meaning}
    lines = [f"The settings of {cls.__name__}, with the defaults that a preset may replace:"]
    for name, default in sorted(policy_defaults(cls).items()):
        lines.append(f"  {as_flag(name, default)}")
        meaning = " ".join(meanings.get(name, "").split())
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def as_flag(name: str, value: Any) -> str:
    """A setting as it is typed, in two columns."""
    value = stored(name, value)
    return f"--{name.replace('_', '-'):23} {value if isinstance(value, str) else json.dumps(value)}"
