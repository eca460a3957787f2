"""What the gauges read from real processes."""

import gc
import mmap
import multiprocessing
import resource
import sys

import psutil
import pytest

from harness.devices.limits import DATA, Limits
from harness.resources import gauges

MB = 2**20


def grow_on_request(pipe):
    """Grow by new pages alone. Those of the parent's heap would not count against the limit."""
    gc.disable()
    size = psutil.Process().memory_info().data + 100 * MB
    resource.setrlimit(resource.RLIMIT_DATA, (size, resource.RLIM_INFINITY))
    kept = []
    while True:
        pipe.send("ready")
        for _ in range(pipe.recv()):
            kept.append(mmap.mmap(-1, MB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limits")
@pytest.mark.parametrize(("growths", "room"), [((60, 60), 80), ((60, 0), 40), ((60, 30), 60)])
def test_the_workers_room_ends_when_the_first_of_them_is_full(growths, room, monkeypatch):
    pipes = [multiprocessing.Pipe() for _ in growths]
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=grow_on_request, args=[theirs]) for _, theirs in pipes]
    monkeypatch.setattr(multiprocessing, "active_children", lambda: workers)
    for name in "GROWING_EVERY", "URGENT_EVERY":
        monkeypatch.setattr(gauges, name, 0)
    gauge = gauges.WorkerGauge(Limits())
    try:
        for worker, (ours, _) in zip(workers, pipes, strict=True):
            worker.start()
            ours.recv()
        gauge.read(MB)
        for growth, (ours, _) in zip(growths, pipes, strict=True):
            ours.send(growth)
            ours.recv()
        _, limit = gauge.read(MB)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    assert (limit.name, limit.free / MB) == (DATA, pytest.approx(room, rel=0.3))
