import gc
import os
import signal
from collections import Counter

import pytest
from hypothesis import settings

from tests.quick import QuickTier, function_of

# Test processes run side by side, and each would otherwise start a thread for every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing makes a million lasting objects, which the garbage collector would scan again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def freeze_what_lasts():
    """The same for what a file's tests import. A scan also makes a forked child copy its parent's memory."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and the tests send real ones."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_data_folder(tmp_path_factory):
    """Keep the signatures of the tests' runs out of the real home folder, in child processes too."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", autouse=True)
def taxi_v4():
    """The oldest Gymnasium that we serve has only the version before."""
    import gymnasium  # not above, where NumPy would load before its threads are limited

    if "Taxi-v4" not in gymnasium.registry:
        gymnasium.register("Taxi-v4", gymnasium.spec("Taxi-v3").entry_point, max_episode_steps=200)


def pytest_collection_modifyitems(config, items):
    """With `--brief`, keep only every third case of a test that is marked `long`."""
    if config.option.brief:
        seen, kept, dropped = Counter(), [], []
        for item in items:
            name, is_long = function_of(item.nodeid), item.get_closest_marker("long") is not None
            seen[name] += is_long
            (dropped if is_long and seen[name] % 3 else kept).append(item)
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept


def pytest_addoption(parser):
    parser.addoption("--brief", action="store_true", help="run only every third case of the long tests")
    parser.addoption("--quick", action="store_true", help="run the quick tier; see tests/quick.py")
    parser.addoption("--list-slow", action="store_true", help="run it, and add its slowest tests to slow.txt")


def pytest_configure(config):
    if config.option.quick or config.option.list_slow:
        # Under xdist the controller sees every report, so it alone writes the list.
        list_slow = config.option.list_slow and not hasattr(config, "workerinput")
        config.pluginmanager.register(QuickTier(list_slow=list_slow))
