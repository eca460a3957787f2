"""Read the memory of this process, of its workers and of its device."""

import math
import multiprocessing
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from harness.devices.budget import budget
from harness.devices.limits import ADDRESSES, DATA, Limit, Limits, own_limits

STATUS = Path("/proc/self/status")
COSTLY_EVERY = 10_000  # A costly reading waits this many times as long as it took,
URGENT_EVERY = 100  # this many if the node's memory is falling,
GROWING_EVERY = 10  # and at least this many while the workers grow.


def own_level(limits: Limits, limit: Limit) -> int:
    """What the program holds, as its tightest limit counts it, and without the harness's copies."""
    if limit.name in (DATA, ADDRESSES):
        return limit.size - limit.free - budget.held - budget.mapped * (limit.name == ADDRESSES)
    memory = limits.process.memory_info()
    return memory.rss - getattr(memory, "shared", 0) - budget.held


class PeakGauge:
    """A sample between steps does not see what a step needs. Linux notes the highest level."""

    def __init__(self) -> None:
        self._highest = math.inf
        self._peak = 0

    def read(self) -> int:
        """How far the peak lay above the level between steps, when the peak last rose."""
        with suppress(OSError, ValueError):
            found = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", STATUS.read_text(errors="replace"))
            highest, now = (1024 * int(each) for each in found)
            if highest > self._highest:
                self._peak = highest - now
            self._highest = highest
        return self._peak


class WorkerGauge:
    """What the workers have taken since each was first seen, also by copying shared pages."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.count = 0
        self._first: dict[psutil.Process, Any] = {}  # Each one's first reading.
        self._read_at = self._cost_s = 0.0
        self._taken = 0
        self._is_first = True  # One reading of a worker does not show whether it grows.
        self._unit_s = math.inf  # How long they take to grow by a unit.
        self._free = 0  # The most that the node has had since then.

    def read(self, unit: float) -> tuple[int, Limit] | None:
        """The workers' growth in bytes, and their tightest limit. None if no reading is due.

        Readings are spaced out, because each one walks the workers' page tables.
        """
        if not (children := multiprocessing.active_children()):
            return None
        shared, waited_s = self.limits.shared(), time.perf_counter() - self._read_at
        self._free = max(self._free, shared.free)
        is_new = any(child.pid not in (known.pid for known in self._first) for child in children)
        is_urgent = is_new or self._free - shared.free >= unit
        every = URGENT_EVERY if is_urgent or self._is_first else COSTLY_EVERY
        pause_s = min(self._cost_s * every, self._unit_s)
        if waited_s < max(pause_s, self._cost_s * GROWING_EVERY):
            return None
        start, levels, own = time.thread_time(), {}, {}
        for child in children:
            with suppress(psutil.Error):
                process = psutil.Process(child.pid)
                levels[process], own[process] = process.memory_full_info(), own_limits(process)
        self._first = {process: self._first.get(process, now) for process, now in levels.items()}
        self.count = len(levels)
        self._free = shared.free
        self._cost_s = time.thread_time() - start
        self._read_at = time.perf_counter()
        grown = {each: now.uss - self._first[each].uss for each, now in levels.items()}
        taken = sum(grown.values())
        self._unit_s = min(waited_s * unit / max(taken - self._taken, 1), 2 * self._unit_s)
        self._taken = taken
        self._is_first = is_new
        allocated = sum(now.vms - self._first[each].vms for each, now in levels.items())
        if allocated < taken / 2:  # A copied page does not count against a process's own limits.
            return taken, shared
        # Workers grow at different rates: a validation's may not grow at all. So each one's room
        # is converted to what all of them will have taken when that one is full.
        factors = {each: max(taken / max(size, 1), 1) for each, size in grown.items()}
        rooms = (
            one._replace(free=int(one.free * factors[each])) for each in own for one in own[each]
        )
        return taken, min([shared, *rooms])


def read_device(device: torch.device) -> tuple[int, Limit, int] | None:
    """What is allocated, the limit, and how much more a step has needed at its peak."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return None
    free, total = backend.mem_get_info(device)
    allocated = backend.memory_allocated(device)
    free += backend.memory_reserved(device) - allocated
    peak = backend.max_memory_allocated(device) - allocated
    return allocated, Limit(free, total, "the device's memory"), peak
