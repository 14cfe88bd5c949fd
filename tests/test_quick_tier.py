"""The quick tier leaves out what it should, and no folder of tests."""

import re
from pathlib import Path

from tests import quick

ROOT = Path(__file__).parent.parent


def test_it_takes_the_first_case_of_what_is_not_listed():
    node_ids = ["a.py::f[1]", "a.py::f[2]", "a.py::g[1]", "a.py::gg", "b.py::f", "c/new.py::f[x::y]"]
    assert quick.choose(node_ids, {"a.py::g", "b.py"}) == {"a.py::f[1]", "a.py::gg", "c/new.py::f[x::y]"}


def test_every_folder_has_quick_tests():
    node_ids = [
        f"{path.relative_to(ROOT).as_posix()}::{name}"
        for path in ROOT.glob("tests/*/test_*.py")
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
    ]
    chosen = quick.choose(node_ids, set(quick.SLOW.read_text().split()))
    assert {node_id.split("/")[1] for node_id in chosen} == {node_id.split("/")[1] for node_id in node_ids}
