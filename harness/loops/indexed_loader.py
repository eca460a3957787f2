"""A user's own DataLoader, with the indices of each batch that it makes."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch.utils.data import DataLoader, IterableDataset

from harness.errors import MORE_SHARED_MEMORY, is_out_of_shared_memory

log = logging.getLogger(__name__)

# The arguments of DataLoader, apart from those that choose the indices.
LOADER_OPTIONS = (
    *("dataset", "collate_fn", "generator", "pin_memory", "timeout", "num_workers"),
    *("worker_init_fn", "multiprocessing_context", "prefetch_factor", "persistent_workers"),
)
WITHOUT_WORKERS: dict[str, Any] = {"num_workers": 0, "timeout": 0, "persistent_workers": False}
WITHOUT_WORKERS |= {"prefetch_factor": None, "multiprocessing_context": None}
SEEDING_ONLY = ("lightning", "transformers")

Indexed = tuple[list[int], Any]  # A batch's indices, and the batch or what its loading raised.


def has_indices(loader: Any, also_a_subclass: bool = False) -> TypeGuard[DataLoader[Any]]:
    """Whether each batch of this loader comes from one list of its batch sampler, in order."""
    return (
        isinstance(loader, DataLoader)
        and (also_a_subclass or type(loader).__iter__ is DataLoader.__iter__)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and loader.in_order
    )


def generators_of(loader: DataLoader[Any]) -> list[torch.Generator]:
    """The generators that this loader shuffles with, apart from the global one."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    found = loader.generator, getattr(sampler, "generator", None)
    return [each for each in found if isinstance(each, torch.Generator)]


def loader_with(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    return DataLoader(**{name: getattr(loader, name) for name in LOADER_OPTIONS} | changes)


def needs_a_worker(loader: DataLoader[Any]) -> bool:
    """A user's `worker_init_fn` may open files. Those of the trainers only set seeds."""
    start = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    package = getattr(start, "__module__", "").partition(".")[0]
    return bool(loader.num_workers and start) and package not in SEEDING_ONLY


class Tee:
    """A batch sampler that passes on another's lists, and queues them."""

    def __init__(self, sampler: Any, choose: Callable[[Any], Any] = lambda i: i) -> None:
        self.sampler = sampler
        self.choose = choose
        self.queue: deque[list[int]] = deque()
        self.rest: Iterator[Any] = iter(())  # Of the latest pass.

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        queue = self.queue = deque()

        def note(indices: Any) -> Any:
            queue.append(self.choose(indices))
            return queue[-1]

        self.rest = map(note, self.sampler)
        return self.rest


class IndexedLoader:
    def __init__(self, loader: DataLoader[Any], choose: Callable[[Any], Any] = lambda i: i) -> None:
        """`choose` is given each batch's indices, and returns those to load."""
        self.loader = loader
        self._tee = Tee(loader.batch_sampler, choose)
        self._twin: DataLoader[Any] | None = None  # The same loader, with the tee.
        self._changes: dict[str, Any] = {}  # To its options.

    def epoch(self) -> Iterator[Indexed]:
        """One pass. Like `iter(loader)`, the call itself draws a seed and starts the workers."""
        if self._twin is None or not self.loader.persistent_workers:
            self._twin = loader_with(self.loader, batch_sampler=self._tee, **self._changes)
        return self._with_indices(iter(self._twin), self._tee.queue, self._tee.rest)

    def close(self) -> None:
        self._twin = None  # This ends persistent workers.

    def _with_indices(
        self, batches: Iterator[Any], queue: deque[list[int]], rest: Iterator[Any]
    ) -> Iterator[Indexed]:
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception as error:
                has_workers = self.loader.num_workers and not self._changes
                if has_workers and is_out_of_shared_memory(error):
                    batches = self._without_workers(error, itertools.chain(list(queue), rest))
                    continue
                # After a worker has died or timed out, later batches no longer match the queue.
                from_sample = not has_workers or "worker process" in str(error)
                if not (from_sample and queue):
                    raise
                batch = error
            yield list(map(int, queue.popleft())), batch

    def _without_workers(self, error: Exception, indices: Iterator[Any]) -> Iterator[Any]:
        """The rest of this pass. No sample is to blame if its batch finds no shared memory."""
        if needs_a_worker(self.loader):
            error.add_note(f"The loader's workers cannot go on: {MORE_SHARED_MEMORY}.")
            raise error
        log.warning("Loading without workers, because %s.", MORE_SHARED_MEMORY)
        self._twin = None
        self._changes = WITHOUT_WORKERS
        own = {"batch_sampler": indices, "generator": torch.Generator()}
        return iter(loader_with(self.loader, **own, **WITHOUT_WORKERS))
