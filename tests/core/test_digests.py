"""Which edits of a user's source change its digest."""

import importlib
import sys

import pytest

from tianshou_like.core.digests import code_digest

FILES = {
    "idea/__init__.py": "raise RuntimeError('a digest imports nothing')",
    "idea/main.py": '''"""An idea."""
import math
import tianshou_like as tl
from . import parts
from .base import Base
from idea_helpers import *

WEIGHTS = {"cost": 1}
WEIGHTS["speed"] = 2
seed = 3

class Mine(Base):
    """Mine."""
    def loss(self, x, seed):
        from idea.late import late
        return -math.log(x) * WEIGHTS["cost"] + parts.bonus(x) + helper(x) + late + seed  # the loss

class Other(Base):
    rate = 4

if __name__ == "__main__":
    tl.train(Mine, "CartPole-v1", total_steps=5)
''',
    "idea/base.py": "class Base:\n    gamma = 6\n\nclass Unused:\n    gamma = 7",
    "idea/parts.py": "def bonus(x):\n    return 8",
    "idea/late.py": "late = 9",
    "idea_helpers.py": "def helper(x):\n    return 10\n\ndef spare(x):\n    return 11",
}


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "idea").mkdir()

    def digest_after(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        importlib.invalidate_caches()
        return code_digest("idea.main:Mine")

    yield digest_after
    sys.modules.pop("idea_helpers", None)


@pytest.mark.parametrize(
    "old", ["-math", '"cost": 1', "] = 2", "gamma = 6", "return 8", "late = 9", "return 10"]
)
def test_an_edit_of_whatever_the_class_uses_changes_it(digest, old):
    assert digest() != digest(old, "math" if old == "-math" else f"{old} + 1") is not None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# the loss", "# another comment"),
        ('"""Mine."""', ""),
        ('{"cost": 1}', "{\n    'cost' : 1,\n}"),
        ("\n", "\r\n"),
        ("import math\n", "import os, math\n"),
        *((old, f"{old} + 1") for old in ("seed = 3", "rate = 4", "steps=5", "gamma = 7", "return 11")),
    ],
)
def test_comments_layout_and_unrelated_code_do_not(digest, old, new):
    assert digest() == digest(old, new)


def test_an_imported_module_keeps_its_digest_until_it_is_reloaded(digest):
    digest()
    module = importlib.import_module("idea_helpers")
    before = code_digest(module.helper)
    digest("return 10", "return 100")
    assert code_digest("idea_helpers:helper") == before
    importlib.reload(module)
    assert code_digest(module.helper) != before


def test_libraries_and_plain_values_have_none():
    assert code_digest(["tianshou_like:SACPolicy", "os:getcwd", "no_such:Thing", "cuda:0", 1.5, None]) is None
