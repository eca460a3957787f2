"""A user's own DataLoader, with the indices of each batch that it makes."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, IterableDataset

# The arguments of DataLoader, apart from those that choose the indices.
LOADER_OPTIONS = (
    *("dataset", "collate_fn", "generator", "pin_memory", "timeout", "num_workers"),
    *("worker_init_fn", "multiprocessing_context", "prefetch_factor", "persistent_workers"),
)

Indexed = tuple[list[int], Any]  # A batch's indices, and the batch or what its loading raised.


def has_indices(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether each batch of this loader comes from one list of its batch sampler, in order."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and loader.in_order
    )


def loader_with(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    return DataLoader(**{name: getattr(loader, name) for name in LOADER_OPTIONS} | changes)


class _Tee:
    """A batch sampler that passes on another's lists, and queues them."""

    def __init__(self, sampler: Any, choose: Callable[[Any], Any]) -> None:
        self.sampler, self.choose = sampler, choose
        self.queue: deque[list[int]] = deque()

    def __iter__(self) -> Iterator[Any]:
        queue = self.queue = deque()

        def note(indices: Any) -> Any:
            queue.append(self.choose(indices))
            return queue[-1]

        return map(note, self.sampler)


class IndexedLoader:
    def __init__(self, loader: DataLoader[Any], choose: Callable[[Any], Any] = lambda i: i) -> None:
        """`choose` is given each batch's indices, and returns those to load."""
        self.loader = loader
        self._tee = _Tee(loader.batch_sampler, choose)
        self._twin: DataLoader[Any] | None = None  # The same loader, with the tee.

    def epoch(self) -> Iterator[Indexed]:
        """One pass. Like `iter(loader)`, the call itself draws a seed and starts the workers."""
        if self._twin is None or not self.loader.persistent_workers:
            self._twin = loader_with(self.loader, batch_sampler=self._tee)
        return self._with_indices(iter(self._twin), self._tee.queue)

    def close(self) -> None:
        self._twin = None  # This ends persistent workers.

    def _with_indices(self, batches: Iterator[Any], queue: deque[list[int]]) -> Iterator[Indexed]:
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception as error:
                # After a worker has died or timed out, later batches no longer match the queue.
                from_sample = not self.loader.num_workers or "worker process" in str(error)
                if not (from_sample and queue):
                    raise
                batch = error
            yield list(map(int, queue.popleft())), batch
