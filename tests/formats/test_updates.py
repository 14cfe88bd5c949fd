"""Today's code draws the releases' random numbers and reaches their weights, on either backend."""

import pytest

from tests.formats import subclasses, updates
from tests.formats.records import assert_matches, golden

backends = pytest.mark.parametrize("backend", ["auto", "torch"])


@backends
@pytest.mark.parametrize("name", updates.CASES)
def test_a_few_updates(name, backend):
    assert_matches(updates.play(*updates.CASES[name], backend), golden("updates")[name])


@backends
@pytest.mark.parametrize("name", subclasses.CASES)
def test_a_few_updates_of_a_users_subclass(name, backend):
    assert_matches(updates.play(*subclasses.CASES[name], backend), golden("subclasses")[name])


def test_a_users_algorithm_trains_loads_and_resumes(tmp_path):
    assert_matches(subclasses.train_and_resume(tmp_path), golden("trained_subclasses")["Reinforce"])


@pytest.mark.parametrize("name", ["dqn-plain", "ppo-plain", "sac-plain", "tqc-plain", "iql-plain"])
def test_the_tolerance_notices_a_rate_that_is_one_percent_off(name):
    cls, options = updates.CASES[name]
    with pytest.raises(AssertionError):
        assert_matches(updates.play(cls, options | {"lr": 3.03e-3}, "torch"), golden("updates")[name])
