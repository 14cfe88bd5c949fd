"""Write the tables of settings in algorithms.md from their declarations: `python docs/settings_tables.py`."""

import re
from collections import defaultdict
from pathlib import Path

from tianshou_like import Schedule
from tianshou_like.learning.settings import declared
from tianshou_like.policy.registry import ALGORITHMS

PAGE = Path(__file__).with_name("algorithms.md")
TABLE = re.compile(r"(<!-- settings of (.*?) -->\n\n)(?:\|.*\n)*")
FIRST = ("hidden_sizes", "activation", "norm", "lr", "gamma")


def current(text):
    """`text` with a table under each `<!-- settings of ppo a2c -->`, less what an earlier table shows.

    A table has the settings that no other algorithm has. That of "all" has those which every one has.
    """
    shown = set()

    def table(marker):
        names = list(ALGORITHMS) if marker[2] == "all" else marker[2].split()
        rows = []
        for setting, owners in _settings().items():
            is_here = len(owners) == len(ALGORITHMS) if marker[2] == "all" else owners.keys() <= set(names)
            if is_here and setting not in shown:
                shown.add(setting)
                rows.append(_row(setting, owners, len(owners) == len(names)))
        return marker[1] + "| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(rows)

    text = TABLE.sub(table, text)
    if missing := _settings().keys() - shown:
        raise ValueError(f"no table of {PAGE.name} takes {sorted(missing)}; add a marker for one")
    return text


def _settings():
    """Each setting's declarations, by algorithm. Networks have a table of their own."""
    found = defaultdict(dict)
    for algorithm, cls in ALGORITHMS.items():
        for name, one in declared(cls).items():
            if not one.is_network:
                found[name][algorithm] = one
    widest_first = sorted(found, key=lambda name: -len(found[name]))
    return {name: found[name] for name in (*FIRST, *widest_first)}


def _row(name, owners, is_for_all):
    marks = "&nbsp;↘" * any(Schedule in one.kinds for one in owners.values())
    marks += "&nbsp;†" * any(one.fixed for one in owners.values())
    defaults = _by_value({algorithm: _code(one.default) for algorithm, one in owners.items()})
    meaning = _by_value({algorithm: one.meaning for algorithm, one in owners.items()}, joint=" ")
    only = "" if is_for_all else f" Only {', '.join(owners).upper()}."
    return f"| `{name}`{marks} | {defaults} | {meaning}{only} |\n"


def _by_value(values, joint="; "):
    """The most common text, and then each other one with its algorithms."""
    groups = defaultdict(list)
    for algorithm, text in values.items():
        groups[text].append(algorithm.upper())
    usual, *others = sorted(groups, key=lambda text: -len(groups[text]))
    return joint.join([usual, *(f"{', '.join(groups[text])}: {text}" for text in others)])


def _code(value):
    if isinstance(value, Schedule):
        return f"`Schedule({value.start:g}, {value.end:g}, {value.horizon})`"
    return f'`"{value}"`' if isinstance(value, str) else f"`{value}`"


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
