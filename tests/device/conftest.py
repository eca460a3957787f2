"""These tests run on the device that `--device` chooses, and so do the processes they start."""

import gc
import os
import sys

import pytest
import torch

from tests.device import simulated
from tests.helpers import ROOT


@pytest.fixture(scope="session")
def device(request, tmp_path_factory):
    if request.config.getoption("device") == "real":
        if not torch.accelerator.is_available():
            pytest.skip("this machine has no accelerator")
        return torch.accelerator.current_accelerator().type
    simulated.register()
    # Any process that imports torch loads the backends that are listed like this on its path.
    listing = tmp_path_factory.mktemp("backends") / "sim-0.dist-info"
    listing.mkdir()
    (listing / "METADATA").write_text("Name: sim\nVersion: 0\n")
    entry = "[torch.backends]\nsim = tests.device.simulated:register\n"
    (listing / "entry_points.txt").write_text(entry)
    paths = str(listing.parent), str(ROOT), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    sys.path.append(str(listing.parent))  # The doctor gives its child this path.
    return "sim"


@pytest.fixture(autouse=True)
def on_a_fresh_device(request, device):
    marker = request.node.get_closest_marker("only_on")
    if marker and device not in marker.args:
        pytest.skip(f"for {' and '.join(marker.args)} only")
    simulated.sim.reset()


class SimulatedMemory:
    def restart(self):
        gc.collect()
        simulated.sim.peak = simulated.sim.allocated

    def held(self):
        return simulated.sim.allocated

    def peak(self):
        return simulated.sim.peak

    def limit(self, size):
        simulated.sim.cap = size


class CudaMemory:
    """The limit is on what the allocator reserves, so that is what is measured."""

    def restart(self):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    held = staticmethod(torch.cuda.memory_reserved)
    peak = staticmethod(torch.cuda.max_memory_reserved)

    def limit(self, size):
        share = 1.0 if size is None else size / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)


@pytest.fixture
def memory(device):
    if device not in ("sim", "cuda"):
        pytest.skip("its memory cannot be capped")
    gauge = SimulatedMemory() if device == "sim" else CudaMemory()
    gauge.restart()
    yield gauge
    gauge.limit(None)
