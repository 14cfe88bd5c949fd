"""A declared setting is checked when given or assigned, and an assignment takes effect or raises."""

import inspect
from collections.abc import Sequence

import pytest

from tianshou_like import Schedule, UsageError
from tianshou_like.core.settings import (
    adjustable,
    declared,
    differences,
    document_settings,
    init_settings,
    names_affecting,
    setting,
    settings_of,
)


@document_settings
class Oven:
    """Bakes."""

    heat: float | Schedule = setting(180.0, "In degrees.", at_least=0, at_most=300)
    trays: Sequence[int] = setting(None, "None for one of 12.", fixed=True, advice="buy another oven")
    light: bool = setting(False, "Whether the lamp is on.", affects="running")

    def __init__(self, brand, **settings):
        init_settings(self, settings)
        self.applied = []
        if self.trays is None:
            self.trays = [12]

    def _apply_setting(self, name, value):
        if value == 13:
            raise UsageError("not 13")
        self.applied.append((name, value))


class Dark(Oven):
    heat = setting(50.0)
    light = setting(False, withdrawn=True)


def test_values_are_checked_and_applied():
    oven = Oven("a", heat=200)
    oven.heat = {"start": 1, "end": 2, "horizon": 3}
    assert settings_of(oven) == {"heat": Schedule(1, 2, 3), "trays": (12,), "light": False}
    assert oven.applied == [("trays", (12,)), ("heat", Schedule(1, 2, 3))]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("heat", 400, "at most 300"),
        ("heat", 13, "not 13"),
        ("trays", [6], "buy another"),
        ("light", "no", "True"),
    ],
)
def test_a_refused_assignment_changes_nothing(name, value, message):
    oven = Oven("a")
    before = settings_of(oven)
    with pytest.raises(UsageError, match=message):
        setattr(oven, name, value)
    assert settings_of(oven) == before


def test_a_subclass_changes_a_default_and_withdraws_a_setting():
    assert settings_of(Dark("a")) == {"heat": 50.0, "trays": (12,)}
    assert (declared(Dark)["heat"].at_most, declared(Oven)["heat"].default) == (300, 180)
    with pytest.raises(UsageError, match="unknown Dark setting 'light'"):
        Dark("a", light=True)
    with pytest.raises(UsageError, match="no use for light"):
        Dark("a").light = True


def test_help_shows_the_settings():
    assert str(inspect.signature(Oven)) == "(brand, *, heat=180.0, trays=None, light=False)"
    assert "heat: In degrees. Default: `180.0`." in Oven.__doc__


def test_flags_select_settings():
    assert (adjustable(Oven), names_affecting(Oven, "running")) == ({"heat", "light"}, {"light"})


def test_settings_compare_equal_to_their_json():
    ours = {"heat": Schedule(1, 2, 3), "trays": (1, 2), "light": True, "seed": 1, "newer": 1}
    stored = {"heat": {"start": 1, "end": 2, "horizon": 3}, "trays": [1, 2], "light": False, "seed": 2}
    assert differences(stored, ours, ignore=["seed"]) == {"light": (False, True)}
