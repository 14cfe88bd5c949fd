"""Today's code draws the release's random numbers and reaches its weights, on either backend."""

import functools

import pytest

import tianshou_like as tl
from tests.released import parts, records, stored_runs, subclasses, updates

golden = functools.cache(records.read)
backends = pytest.mark.parametrize("backend", ["auto", "torch"])
pytestmark = pytest.mark.filterwarnings("ignore:this run began with other versions")


@backends
@pytest.mark.parametrize("name", updates.CASES)
def test_a_few_updates(name, backend):
    records.assert_matches(updates.play(*updates.CASES[name], backend), golden("updates")[name])


@backends
@pytest.mark.parametrize("name", subclasses.CASES)
def test_a_few_updates_of_a_users_subclass(name, backend):
    records.assert_matches(updates.play(*subclasses.CASES[name], backend), golden("subclasses")[name])


@pytest.mark.parametrize("name", subclasses.TRAINED)
def test_a_users_subclass_trains_loads_and_resumes(name, tmp_path):
    records.assert_matches(subclasses.train_and_resume(name, tmp_path), golden("trained_subclasses")[name])


@pytest.mark.parametrize("name", parts.CASES)
def test_a_users_subclasses_of_the_other_parts(name, tmp_path):
    records.assert_matches(parts.train_and_resume(name, tmp_path), golden("parts")[name])


@backends
@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_stored_run_opens_whole_and_resumes(name, backend, tmp_path):
    run, released = stored_runs.unpack(name, tmp_path), golden("runs")[name]
    assert records.policy_record(tl.load_policy(run, backend=backend)) == released["stored"]
    records.assert_matches(stored_runs.resume(run, backend), released["resumed"])


@pytest.mark.parametrize("name", ["dqn-plain", "ppo-plain", "sac-plain"])
def test_the_tolerance_notices_a_rate_that_is_one_percent_off(name):
    cls, options = updates.CASES[name]
    with pytest.raises(AssertionError):
        records.assert_matches(updates.play(cls, options | {"lr": 3.03e-3}, "torch"), golden("updates")[name])
