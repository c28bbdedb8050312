import gc
import os
import sys
from collections import defaultdict

import pytest

os.environ["LAMPWORK_VERIFY"] = "1"
# Otherwise torch's idle threads spin on the cores that other test processes need.
os.environ["OMP_WAIT_POLICY"] = "passive"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a sample of the slow tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            cases[item.function].append(item)
    sampled = {item for own in cases.values() if len(own) > 1 for item in own[::4]}
    left_out = {item for own in cases.values() for item in own} - sampled
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise go through every module and test.


def pytest_runtest_setup(item):
    for marker, is_met in (("posix", os.name == "posix"), ("linux", sys.platform == "linux")):
        if item.get_closest_marker(marker) and not is_met:
            pytest.skip(f"it needs {marker}")


@pytest.fixture(autouse=True, scope="session")
def private_compile_cache(tmp_path_factory):
    os.environ["LAMPWORK_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def without_the_runners_threads():
    """pytest-xdist has a thread that wakes at any time. It draws no random numbers."""
    from lampwork.runtime import snapshot

    frames, runners = snapshot._other_frames, snapshot._other_frames().keys()
    snapshot._other_frames = lambda: {n: top for n, top in frames().items() if n not in runners}


@pytest.fixture(autouse=True)
def scripts_as_written(request, monkeypatch):
    """A test of how a script runs its fallbacks needs the script to run, and not a trace of it."""
    if request.node.get_closest_marker("untraced"):
        monkeypatch.setattr("lampwork.api.callables._new_traces", lambda *call: None)


@pytest.fixture(params=["fast", "public"])
def each_binding(request):
    """Runs a test once by each way of calling torch."""
    from torch_bindings import reconnected

    with reconnected(request.param) as connection:
        assert (connection.misfit is None) == (request.param == "fast")
        yield request.param


@pytest.fixture
def thread_settings():
    """Puts back the numbers of threads, and whether lampwork follows torch's."""
    import torch

    from lampwork.runtime.native import threads

    settings, count = threads.thread_settings(), torch.get_num_threads()
    words, state = settings.words.copy(), vars(settings).copy()
    yield
    settings.words[:] = words
    vars(settings).update(state)
    torch.set_num_threads(count)
