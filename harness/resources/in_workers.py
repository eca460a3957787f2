"""Find out why the loader's workers grow, by loading samples in one extra worker process.

A DataLoader's own workers cannot be inspected, and loading samples in the training process could
change its state.
"""

import itertools
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torch.utils.data import DataLoader, IterableDataset

from harness.data.fetching import Fetcher
from harness.data.samples import DatasetSamples, Draw, Samples
from harness.data.workers import Workers
from harness.devices.allocator import all_in_use, heap_in_use
from harness.resources import holders
from harness.resources.bounds import Bound, name_in
from harness.resources.holders import Variable
from harness.resources.leaks import Leak, Subject, look
from harness.resources.lines import LineMeter

LOOK_S = 3.0  # For the memory to grow in. The run waits meanwhile.
TIMEOUT_S = 30.0
BATCH_SIZE = 4
ENOUGH_BYTES = 4 * 2**20
MIN_COPIED_OBJECTS = 50_000  # In a data set's list, before the workers' copies of it matter.


def samples_of_a_loader(roots: list[Variable]) -> Samples | None:
    """Those of the longest loader with workers. A stream cannot be read without losing items."""
    values = (each.value for each in holders.walk(roots))
    loaders = (each for each in values if issubclass(type(each), DataLoader))
    found = [
        DatasetSamples(each.dataset, list if each.batch_sampler is None else each.collate_fn)
        for each in loaders
        if each.num_workers and not isinstance(each.dataset, IterableDataset)
    ]
    return max(found, key=len, default=None)


def look_in_a_worker(samples: Samples) -> Leak | None:
    workers = Workers(partial(_look, samples), 1, TIMEOUT_S)
    try:
        with suppress(OSError):
            return workers.result(os.getpid())
    finally:
        workers.close()
    return None


def _look(samples: Samples, trainer: int) -> Leak | None:
    if os.getpid() == trainer:  # No worker could be started.
        return None
    draws = (Draw(*divmod(count, len(samples))[::-1]) for count in itertools.count())

    def load() -> None:
        Fetcher(samples, 0)([list(itertools.islice(draws, BATCH_SIZE))])

    roots = [Variable("dataset", getattr(samples, "dataset", samples)), Variable("data", samples)]
    looking = look(Subject(roots, all_in_use, ENOUGH_BYTES, heap_in_use), is_thorough=True)
    load()
    highest, end = all_in_use(), time.monotonic() + LOOK_S
    try:
        while time.monotonic() < end:
            next(looking)
            load()
            if all_in_use() > highest + ENOUGH_BYTES:
                highest, end = all_in_use(), time.monotonic() + LOOK_S
    except StopIteration as done:
        return done.value
    looking.close()
    return _copied_objects(roots[0], load)


def _copied_objects(data: Variable, load: Callable[[], None]) -> Leak | None:
    """Reading an object changes its reference count, so a forked worker copies its page."""
    own = (each for each in holders.walk([data], only_these=True))
    lists = (each for each in own if type(each.value) in (list, dict, tuple))
    largest = max(lists, key=lambda each: len(each.value), default=None)
    if not largest or len(largest.value) < MIN_COPIED_OBJECTS:
        return None
    with LineMeter(time.perf_counter) as meter:
        load()
    reads = re.compile(rf"\b{name_in(largest.path)}\b *\[")
    line = next((each for each in meter.rises if each and reads.search(each.source)), None)
    text = (
        f"`{largest.path}` holds {len(largest.value):,} Python objects, and each worker copies "
        f"those that it reads{f', at {line}' if line else ''}. Keep them in a NumPy array."
    )
    return Leak(text, line and str(line), Bound.NONE)
