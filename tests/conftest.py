import gc
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    text = "run tests/device alone: on the simulated device (sim), or on this machine's own (real)"
    parser.addoption("--device", choices=("sim", "real"), help=text)


def pytest_ignore_collect(collection_path, config):
    """A device that is registered changes torch for its whole process."""
    if collection_path.is_file() and collection_path.name.startswith("test_"):
        is_for_a_device = collection_path.parent.name == "device"
        return is_for_a_device != bool(config.getoption("device")) or None
    return None


def pytest_collection_modifyitems(items):
    """The longest first, so that no worker is left waiting for them at the end."""
    items.sort(key=lambda item: item.path.parent.name != "distributed")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all that the test modules have imported.


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
