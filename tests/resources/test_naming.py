"""Leaks are named with their line, and what only fills up is not. The limit here is pretended."""

import functools
import gc
import linecache
import logging.handlers
import re
import sys
import weakref
from collections import OrderedDict, deque

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import harness
from harness.devices.allocator import keep_freed_memory, return_freed_memory
from harness.devices.limits import GROUP, Limit, Limits
from harness.resources import leaks, lines
from harness.resources.growth import Growth
from harness.resources.lines import LineMeter
from tests.helpers import Blobs, fit, loss_fn, make_model
from tests.resources.leaky import native

MB = 2**20
ROOM = 256 * MB


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    """Each block gets pages of its own, so that what earlier tests have freed hides no growth."""

    def used():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    gc.collect()
    return_freed_memory()
    size = used() + ROOM
    monkeypatch.setattr(Limits, "shared", lambda _: Limit(size - used(), size, GROUP))
    yield
    keep_freed_memory()


def block():
    return torch.ones(MB // 4)


def leaks_in(summary):
    assert not [note for note in summary.notes if "could not" in note]
    return [text for text in summary.warnings if text.endswith("[memory_growth]")]


def assert_named(summary, *phrases):
    assert len(leaks_in(summary)) == 1, summary
    (text,) = leaks_in(summary)
    file, line = re.search(r"(\S+\.py):(\d+)", text).groups()
    assert re.search("# here|# the native line", linecache.getline(file, int(line))), text
    assert all(phrase in text for phrase in phrases), text


def protected(after, steps=170):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    batch = next(iter(DataLoader(Blobs(), 16)))

    def train_step(batch):
        optimizer.zero_grad()
        (loss := loss_fn(model, batch)).backward()
        optimizer.step()
        return loss

    with harness.protect(train_step, run_dir="run", quiet=True) as step:
        for number in range(steps):
            step(batch)
            after(number, model)
    assert sys.gettrace() is None and not LineMeter.is_in_use()
    return step.summary


def with_a_graph(model):
    return (block() * model[0].bias[0]).mean()


def test_a_list_of_losses_with_their_graphs():
    losses = []

    def loss(model, batch):
        extra = with_a_graph(model)
        losses.append(extra)  # here
        return loss_fn(model, batch)

    summary = fit(loss, max_steps=100, lr=1e-3)
    assert_named(summary, "`losses` holds", "with their graphs", "Append `extra.item()`")
    assert summary.weights_sha256 == fit(max_steps=100, lr=1e-3).weights_sha256


def test_a_sum_that_keeps_its_graph():
    total = 0

    def after(step, model):
        nonlocal total
        total = total + with_a_graph(model)  # here

    assert_named(protected(after, 100), "`total` holds a graph")


def test_a_cache_whose_keys_never_come_again():
    cache = {}

    def after(step, model):
        if step not in cache:
            cache[step] = np.ones(MB // 8)  # here

    assert_named(protected(after), "`cache` holds", "arrays")


@pytest.mark.further
@pytest.mark.parametrize("hole_mb", [0, 800])
def test_a_tensor_that_is_joined_to(hole_mb):
    """With a hole in the heap, the old copies stay in the pool, and the memory grows in jumps."""
    keep_freed_memory()
    blocks = [torch.empty(MB) for _ in range(hole_mb // 4 + 1)]
    del blocks[:-1]
    return_freed_memory()
    joined = torch.zeros(0)

    def after(step, model):
        nonlocal joined
        joined = torch.cat([joined, block()])  # here

    assert_named(protected(after), "`joined` holds")


def warnings_that_stand(held_mb, has_a_pool=False):
    """The pool is as large as what is held, and is trimmed in every step. A fall is a trim too."""

    def look(is_thorough):
        yield
        return leaks.Leak("`joined` holds it.")

    growth, found, was_named = Growth("memory", look), [], False
    for step, megabytes in enumerate(held_mb):
        held = megabytes * MB
        growth.add(step, held * (1 + has_a_pool), Limit(ROOM - held, ROOM, GROUP))
        if has_a_pool or held < growth.marks[-1].level:
            growth.drop_to(held)
        found = [each for each in found if not each.is_refuted()] + growth.investigate(None)
        was_named |= bool(found)
    assert was_named
    return found


def test_a_leak_counts_though_the_pool_is_trimmed_in_every_step():
    assert warnings_that_stand(range(200), has_a_pool=True)
    assert not warnings_that_stand([*range(110), *[110] * 90], has_a_pool=True)


def test_a_trim_of_much_of_the_growth_is_not_its_end():
    assert warnings_that_stand([*range(100), 30, 31])
    assert not warnings_that_stand([*range(100), *[30] * 60])


def test_a_creep_to_one_more_record_keeps_no_warning_alive():
    assert not warnings_that_stand([*range(112), *[111.9] * 90, 112])


def test_a_warning_comes_back_with_the_growth():
    assert warnings_that_stand([*range(112), *[111.9] * 90, *range(112, 124)])


def test_what_is_kept_from_each_validation():
    kept = []

    def metrics(model, batch):
        kept.extend(block() for _ in range(8))  # here
        return {}

    options = {"valid": Blobs(16), "metrics_fn": metrics, "validate_every_steps": 10, "lr": 1e-3}
    assert_named(fit(max_steps=340, **options), "`kept` holds")


def test_native_code():
    summary = protected(lambda *_: native(MB))
    assert_named(summary, "native code", "# the native line")


def test_what_a_library_keeps():
    logger = logging.getLogger("kept")
    logger.addHandler(handler := logging.handlers.BufferingHandler(10**6))

    def after(step, model):
        logger.error("%s", block())  # here

    logger.propagate = False
    try:
        assert_named(protected(after), "buffer` holds")
    finally:
        logger.removeHandler(handler)


class Replay:
    def __init__(self, size):
        self.items, self.size = [], size

    def guarded(self, item):
        if len(self.items) < self.size:
            self.items.append(item)

    def evicting(self, item):
        self.items.append(item)
        del self.items[: -self.size]


def evicting_cache():
    cache = OrderedDict()

    def add(item):
        cache[id(item)] = item
        while len(cache) > 140:
            cache.popitem(last=False)

    return add


def reserved():
    frames, places = np.zeros((140, MB // 4), np.float32), iter(range(10**6))
    return lambda item: frames[next(places) % 140].fill(1)


def limited_function():
    keys, cached = iter(range(10**6)), functools.lru_cache(140)(lambda key: block())
    return lambda item: cached(next(keys))


BOUNDED = {
    "guarded list": lambda: Replay(140).guarded,
    "evicting list": lambda: Replay(140).evicting,
    "deque": lambda: functools.partial(deque.append, deque(maxlen=140)),
    "evicting dict": evicting_cache,
    "reserved array": reserved,
    "lru_cache": limited_function,
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", BOUNDED)
def test_a_buffer_that_fills_half_of_the_room_is_not_accused(kind):
    add = BOUNDED[kind]()
    summary = protected(lambda *_: add(block()), steps=145)
    assert not leaks_in(summary) and summary.status == "completed"


class Cached(Dataset):
    def __init__(self):
        self.blobs, self.cache = Blobs(600), {}

    def __len__(self):
        return len(self.blobs)

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = np.ones(MB // 32)
        return self.blobs[index]


def test_a_cache_that_fills_in_the_first_epoch_is_not_accused():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with harness.Guard(model, optimizer, loss_fn, DataLoader(Cached(), 4), run_dir="run") as guard:
        list(guard)
    assert not leaks_in(guard.summary)


def test_a_warning_is_withdrawn_if_the_growth_stops():
    kept = []
    assert not leaks_in(protected(lambda step, _: step < 125 and kept.append(block()), steps=400))


def test_the_check_can_be_skipped():
    losses = []

    def loss(model, batch):
        losses.append(with_a_graph(model))
        return loss_fn(model, batch)

    assert not leaks_in(fit(loss, max_steps=100, heal={"skip_checks": ["memory_growth"]}))


def test_a_debuggers_hook_is_left_alone():
    def hook(frame, event, argument):
        return None

    sys.settrace(hook)
    try:
        with LineMeter(lambda: 0) as meter:
            assert not meter.is_on
        assert sys.gettrace() is hook
    finally:
        sys.settrace(None)


def test_the_hook_makes_a_compiled_step_compile_nothing_more():
    compiled = torch.compile(lambda x: x.sin().sum(), backend="eager")
    compiled(torch.ones(2))
    count, ticks = torch._dynamo.utils.counters["frames"]["total"], iter(range(10**6))
    with LineMeter(lambda: next(ticks)) as meter:
        compiled(torch.ones(2))
    assert meter.highest() and torch._dynamo.utils.counters["frames"]["total"] == count


def a_look_at_a_ring(adds_in):
    """The memory grows by a quarter of `enough` in each turn, whatever the ring does."""
    ring, level = [block()], 0
    looking = leaks.look(leaks.Subject([], lambda: level, 4 * MB), is_thorough=False)
    with pytest.raises(StopIteration) as done:
        for turn in range(40):
            next(looking)
            ring += [block() for _ in range(4 * (turn in adds_in))]
            level += MB
    return done.value.value


@pytest.mark.parametrize("events", [lines.MAX_EVENTS, 1])
def test_a_container_that_has_stopped_growing_is_not_blamed_for_what_else_grows(
    monkeypatch, events
):
    monkeypatch.setattr(lines, "MAX_EVENTS", events)
    assert a_look_at_a_ring(adds_in=[1]) is None


def test_a_container_that_grows_too_seldom_to_be_watched_is_still_blamed(monkeypatch):
    monkeypatch.setattr(lines, "MAX_EVENTS", 1)
    assert "`ring` holds" in a_look_at_a_ring(adds_in=[1, 8]).text


def test_a_look_that_waits_for_more_growth_keeps_nothing_alive(monkeypatch):
    monkeypatch.setattr(lines, "MAX_EVENTS", 1)
    ring, level = [block()], 0
    looking = leaks.look(leaks.Subject([], lambda: level, MB), is_thorough=False)
    for turn in range(10):
        next(looking)
        if turn < 2:
            ring.append(block())
            level += MB
    first, ring = weakref.ref(ring[0]), None
    locals()  # This refreshes the copy of the variables that the look has made Python keep.
    gc.collect()
    assert first() is None
