"""The closer look at memory that keeps growing: what holds it, and which line put it there?

A look is a generator. It yields whenever it needs the program to run on, so the same one serves
for the steps of a run and for the samples that a worker loads.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from harness.data.samples import Samples
from harness.data.source import BatchSource
from harness.devices.limits import in_words
from harness.process.code_owners import owner_of
from harness.resources import bounds, holders
from harness.resources.bounds import Bound
from harness.resources.holders import Holder, Variable
from harness.resources.lines import Line, LineMeter
from harness.step.module import TrainModule

EXPLAINS = 1 / 4  # Of the growth. The allocator adds to what the objects weigh.


@dataclass
class Leak:
    text: str  # What holds the memory, where it is added, and what to do.
    line: str | None = None
    bound: Bound = Bound.UNSURE
    is_certain: bool = False  # No program keeps such things on purpose.
    when_full: float | None = None  # Its bytes with an entry for each sample, if it may be a cache.
    stands_at: tuple[str, int] | None = None  # The holder's path and count, if it stood still.


Look = Generator[None, None, Leak | None]


@dataclass
class Subject:
    """The memory to look into."""

    roots: list[Variable]  # Besides the variables of the running functions.
    used: Callable[[], float]  # Its level now, in bytes.
    enough: float  # The growth to wait for between two measurements.
    allocated: Callable[[], float] | None = None  # The bytes in use, exact at any line.
    device: str = "cpu"
    lasting_frames: frozenset[CodeType] = frozenset()  # The functions that outlive the run.


def roots_of(module: TrainModule, source: BatchSource) -> list[Variable]:
    """What only the harness may have a reference to, as in a run of a recipe."""
    own = {"model": module.model, "data": source.samples, "task": module.task}
    found = {each.path: each.value for each in module.program.search.roots}
    return [Variable(*pair) for pair in (*own.items(), *found.items())]


def look(subject: Subject, is_thorough: bool) -> Look:
    """A thorough look also searches the libraries, and then the lines that allocate."""
    leak = yield from _search(subject, is_thorough)
    if leak and leak.stands_at:
        # The holder is either full or seldom added to, and the next growth tells which. That may
        # never come, so the wait is here, where no reference keeps the holder alive.
        path, count = leak.stands_at
        yield from _grow(subject)
        if holders.census(subject.roots, is_thorough).get(path) == count:
            return None
    return leak


def _search(subject: Subject, is_thorough: bool) -> Look:
    allocated = subject.allocated
    for with_libraries in (False, True) if is_thorough else (False,):
        before = holders.census(subject.roots, with_libraries)
        yield  # Wait for a new sample, so that the census's own memory does not count as growth.
        in_use = allocated() if allocated else 0
        growth = yield from _grow(subject)
        # If no more is in use, the growth is the allocator's pool, or fills a reserved buffer.
        is_in_use = allocated and allocated() - in_use > growth / 2
        found = holders.grown(before, subject.roots, with_libraries, subject.device)
        is_the_pool = allocated is not None and not is_in_use
        if holder := _likeliest(found, growth) or (
            _rejoined(found, growth) if is_the_pool else None
        ):
            return (yield from _name(holder, subject))
    if is_thorough and allocated and is_in_use:
        return (yield from _by_allocations(subject, allocated))
    return None


def piled_up_hooks(subject: Subject) -> Look:
    """Functions that are added in each step and never removed. All of them run in each step."""
    before = holders.census(subject.roots, with_libraries=True)
    yield from _grow(subject)
    found = holders.grown(before, subject.roots, True, subject.device)
    hooks = [each for each in found if each.is_container and _is_a_hook(each.example)]
    if not hooks:
        return None
    return (yield from _name(max(hooks, key=lambda each: each.count), subject))


def _is_a_hook(item: Any) -> bool:
    is_a_function = callable(item) and not isinstance(item, torch.nn.Module | type)
    return is_a_function or isinstance(item, logging.Handler)


def _grow(
    subject: Subject, goes_on: Callable[[], bool] = lambda: True
) -> Generator[None, None, float]:
    """Let the program run until the memory has grown enough. Returns by how much."""
    start = subject.used()
    yield
    while subject.used() - start < subject.enough and goes_on():
        start = min(start, subject.used())
        yield
    return subject.used() - start


def _likeliest(found: list[Holder], growth: float) -> Holder | None:
    """The holder that best explains the growth.

    Autograd graphs and objects of native extensions have no measurable size, so they are blamed
    when no measurable holder explains enough. Of several growing graphs the smallest is chosen,
    because it is a part of the others.
    """
    heaviest = max(found, key=lambda each: each.weight, default=None)
    graphs = (each for each in found if each.has_graphs)
    graph = min(graphs, key=lambda each: (not each.is_container, each.count), default=None)
    opaque = (each for each in found if each.has_extensions)
    unweighed = graph or max(opaque, key=lambda each: each.weight, default=None)
    if heaviest and heaviest.weight >= growth * (1 / 2 if unweighed else EXPLAINS):
        return heaviest
    return unweighed


def _rejoined(found: list[Holder], growth: float) -> Holder | None:
    """Find a tensor or array that grows by repeated concatenation.

    Each concatenation copies it into a larger block, and the allocator keeps the old blocks. Memory
    therefore grows far more than the tensor does.
    """
    joined = (each for each in found if each.weight and not each.is_container)
    largest = max(joined, key=lambda each: each.count, default=None)
    return largest if largest and largest.count >= growth * EXPLAINS else None


def _name(holder: Holder, subject: Subject) -> Look:
    variable, name = holder.variable, bounds.name_in(holder.variable.path)
    if bounds.has_a_capacity(variable.value):
        return Leak(f"{_holds(holder)}. Lower its capacity.", bound=Bound.SURE)
    changes = _changes(holder)
    before = changes()
    with LineMeter(changes) as meter:
        growth = yield from _grow(subject, lambda: meter.is_on and not meter.highest())
    stands_still = changes() == before
    if stands_still and growth >= subject.enough:  # It is full, and something else grows.
        return None
    line = meter.highest() or bounds.only_line_that_adds(name, _users_files())
    bound = bounds.bound_in_the_code(line, variable.path) if line else Bound.UNSURE
    is_passing = variable.frame and variable.frame.f_code not in subject.lasting_frames
    is_keyed = isinstance(variable.value, dict | holders.LRU_CACHE)
    if bound == Bound.NONE and (is_passing or type(variable.value) is holders.LRU_CACHE):
        bound = Bound.UNSURE
    where = f", {'added' if holder.is_container else 'extended'} at {line}" if line else ""
    text = f"{_holds(holder)}{where}. {_advice(holder, line)}"
    leak = Leak(text, line and str(line), bound, holder.has_graphs and bound != Bound.SURE)
    if is_keyed and bound == Bound.UNSURE and holder.count <= (rows := _rows(subject.roots)):
        leak.when_full = rows * holder.weight / holder.added
    if stands_still:
        leak.stands_at = variable.path, holder.count
    return leak


def _changes(holder: Holder) -> Callable[[], float]:
    """A number that rises whenever the holder is added to."""
    if holder.is_container:
        return partial(holders.length, holder.variable.value)
    read, count, last = holder.variable.read or (lambda: None), 0, None

    def replacements() -> int:
        nonlocal count, last
        value: Any = read()
        now = value.grad_fn or id(value) if issubclass(type(value), torch.Tensor) else id(value)
        count += now != last
        last = now
        return count

    return replacements


def _holds(holder: Holder) -> str:
    name = f"`{holder.variable.path}`"
    if not holder.is_container:
        held = f"a graph of {holder.count:,} operations" if holder.has_graphs else None
        return f"{name} holds {held or in_words(holder.count)}"
    kinds = {torch.Tensor: "tensors", np.ndarray: "arrays"}
    kind = type(holder.example)
    items = kinds.get(kind, f"items of type {kind.__name__}")
    items = "hooks" if _is_a_hook(holder.example) else items
    graphs = " with their graphs" if kind is torch.Tensor else " with tensors' graphs"
    return f"{name} holds {holder.count:,} {items}{graphs * holder.has_graphs}"


def _advice(holder: Holder, line: Line | None) -> str:
    if _is_a_hook(holder.example):
        return "Add each once, or remove it after use."
    if not holder.has_graphs:
        return "Keep less in it, or empty it now and then."
    is_a_number = isinstance(holder.example, torch.Tensor) and holder.example.numel() == 1
    method = "item()" if is_a_number else "detach()"
    if appended := re.search(r"\.append\(([\w.]+)\)", line.source if line else ""):
        return f"Append `{appended[1]}.{method}`."
    return f"Call `.{method}` on what is kept."


def _by_allocations(subject: Subject, allocated: Callable[[], float]) -> Look:
    """Find the line whose allocations match the net growth, for a leak that no object holds.

    Other lines allocate too, but their memory is freed again.
    """
    with LineMeter(allocated) as meter:
        yield from _grow(subject, lambda: meter.is_on)
    growth = sum(meter.rises.values())
    rises = ((line, rise) for line, rise in meter.rises.items() if line)
    lines = [line for line, rise in rises if abs(rise - growth) < growth / 4]
    text = "No Python object was found that holds it, so native code may leak it"
    if len(lines) != 1:
        return Leak(f"{text}.")
    return Leak(f"{text}. It is allocated at {lines[0].quoted()}.", str(lines[0]))


def _users_files() -> list[str]:
    files = (holders.attributes_of(each).get("__file__") for each in list(sys.modules.values()))
    running = (frame.filename for frame in inspect.stack(0))
    return [file for file in (*files, *running) if file and owner_of(str(file)) == "user"]


def _rows(roots: list[Variable]) -> int:
    """The samples of all data sets, which is as far as a cache of samples can grow."""
    total = 0
    for each in holders.walk(roots):
        kind = type(each.value)
        is_a_set = issubclass(kind, Dataset | Samples) and not issubclass(kind, IterableDataset)
        with suppress(TypeError, NotImplementedError):
            total = max(total, len(each.value) if is_a_set else 0)
    return total
