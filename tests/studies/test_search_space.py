"""Search spaces: the defaults, and what a user writes."""

import pytest

from tianshou_like.core.errors import UsageError
from tianshou_like.experiments.settings import defaults
from tianshou_like.policy import ALGORITHMS
from tianshou_like.studies.search_space import Choice, Range, corners, make_space


def space(changes=None, algorithm="ppo", fixed=()):
    return make_space(algorithm, {"total_steps": 1000}, defaults(ALGORITHMS[algorithm]), changes, fixed)


def test_the_setting_and_not_the_spelling_decides_whether_a_range_is_whole(tmp_path):
    path = tmp_path / "space.toml"
    path.write_text(
        "gae_lambda = { low = 0, high = 1 }\n"
        "batch-size = { low = 1e1, high = 1e3, log = true }\n"
        'target_kl = ["none", 0.02, 0.02]\n'
    )
    found = space(path, fixed=["lr", "clip-range"])
    assert found["gae_lambda"] == Range(0, 1, log=False, whole=False)
    assert found["batch_size"] == Range(10, 1000, log=True, whole=True)
    assert found["target_kl"] == Choice([None, 0.02])
    assert space().keys() - found.keys() == {"lr", "clip_range"}


def test_a_thousands_mark_in_a_range_of_counts_is_refused(tmp_path):
    path = tmp_path / "space.toml"
    path.write_text("step_per_collect = { low = 1.000, high = 4.000 }")
    with pytest.raises(UsageError, match=r"step_per_collect = 1\.000 is ambiguous"):
        space(path)


def test_corners_hold_every_choice_and_both_ends():
    points = corners({"a": Choice([1, 2, 3]), "b": Range(0.1, 0.2, log=False, whole=False)})
    assert points == [{"a": 1, "b": 0.1}, {"a": 2, "b": 0.2}, {"a": 3, "b": 0.2}]


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"lr": 0.1}, "lr must be a list"),
        ({"lr": []}, "lr must be a list"),
        ({"lr": {"min": 0, "max": 1}}, "lr must be a list"),
        ({"lr": {"low": "small", "high": 1}}, "lr's low must be a finite number"),
        ({"lr": {"low": 1, "high": 0.1}}, "below its high"),
        ({"lr": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"repeat": {"low": 0.5, "high": 3}}, "whole number"),
        ({"tau": [0.1]}, "not a setting of ppo"),
        ({"total_steps": [1, 2]}, "cannot be searched"),
        ({3: [1]}, "unknown key"),
    ],
)
def test_bad_entries_are_named(changes, text):
    with pytest.raises(UsageError, match=text):
        space(changes)
