"""What the releases stored opens whole, acts as it did and resumes, on either backend."""

import pytest

from tests.formats import stored_files, stored_runs
from tests.formats.records import assert_matches, golden, policy_record

pytestmark = [
    pytest.mark.parametrize("backend", ["auto", "torch"]),
    pytest.mark.filterwarnings("ignore:this run began with other versions"),
    pytest.mark.filterwarnings("ignore:this run goes on without the callbacks.*_crash"),
]


@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_stored_run_opens_whole_and_acts_as_it_did(name, backend, tmp_path):
    run = stored_runs.unpack(name, tmp_path)
    assert policy_record(stored_runs.load(run, backend)) == golden("runs")[name]["stored"]
    assert_matches(stored_runs.opened(run, backend), golden("opened")[name])


@pytest.mark.parametrize("name", stored_runs.RUNS)
@pytest.mark.long
def test_a_stored_run_resumes(name, backend, tmp_path):
    run = stored_runs.unpack(name, tmp_path)
    assert_matches(stored_runs.resume(run, backend), golden("runs")[name]["resumed"])


def test_a_policy_with_assigned_settings_learns_on_from_a_saved_buffer(backend, tmp_path):
    folder = stored_runs.unpack("files", tmp_path)
    assert_matches(stored_files.opened(folder, backend), golden("opened")["files"])
