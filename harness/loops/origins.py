"""Which samples of a data set are in a batch that a user's loop has taken from a `DataLoader`.

While it is on, each loader notes its latest batches. They are looked at only when a sample has to
be named, so a healthy step pays nothing more.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from harness.loops.indexed_loader import Tee, has_indices
from harness.process.shadowing import shadowed
from harness.state.generators import RandomState
from harness.tensors import nest

LATEST_BATCHES = 3  # A loop may read ahead, or read from two loaders.


class Origin(NamedTuple):
    dataset: Any
    indices: list[Any]
    collate: Callable[[list[Any]], Any]

    def keeps_the_order(self) -> bool:
        """Whether the batch's rows are in the order of `indices`, since a collator may sort them.

        The test is that collating the samples in reverse gives the rows in reverse.
        """
        if self.collate is default_collate:
            return True
        with suppress(Exception), RandomState(torch.device("cpu")).preserved():
            items = [self.dataset[index] for index in self.indices]
            forward, backward = (_tensors(self.collate(each)) for each in (items[:], items[::-1]))
            pairs = zip(forward, backward, strict=True)
            telling = ((a, b) for a, b in pairs if not _are_equal(a, a.flip(0)))
            return len(items) == 1 or any(_are_equal(a, b.flip(0)) for a, b in telling)
        return False


class Origins:
    def __init__(self) -> None:
        self.latest: deque[tuple[Origin, Any]] = deque(maxlen=LATEST_BATCHES)
        self._users = 0
        self._own_iter = DataLoader.__iter__
        self._tees: WeakKeyDictionary[DataLoader[Any], Tee] = WeakKeyDictionary()

    def start(self) -> None:
        self._users += 1
        if self._users > 1:
            return
        own = self._own_iter = DataLoader.__iter__

        @functools.wraps(own)
        def noting(loader: DataLoader[Any]) -> Any:
            if not has_indices(loader, also_a_subclass=True):
                return own(loader)
            # Persistent workers keep the sampler of their first pass.
            tee = self._tees.setdefault(loader, Tee(loader.batch_sampler))
            tee.sampler = loader.batch_sampler
            with shadowed(loader, batch_sampler=tee):
                return _NotingIterator(own(loader), loader, tee.queue, self.latest)

        DataLoader.__iter__ = noting  # type: ignore[method-assign]

    def stop(self) -> None:
        self._users -= 1
        if not self._users:
            DataLoader.__iter__ = self._own_iter  # type: ignore[method-assign]
            self.latest.clear()

    def of(self, values: Any) -> Origin | None:
        """Each of these tensors has to be one of the batch's. Mixed ones have no single origin."""
        wanted = _tensors(values)
        for origin, batch in reversed(self.latest):
            own = _tensors(batch)
            if wanted and all(any(_are_equal(a, b) for b in own) for a in wanted):
                return origin if origin.keeps_the_order() else None
        return None


class _NotingIterator:
    def __init__(
        self, inner: Any, loader: DataLoader[Any], queue: deque[Any], latest: deque[Any]
    ) -> None:
        self._inner = inner
        self._source = loader.dataset, loader.collate_fn
        self._queue = queue
        self._latest = latest

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._inner)
        except Exception:
            self._latest = deque(maxlen=0)  # The batches may no longer match the queue.
            raise
        if self._queue:
            dataset, collate = self._source
            self._latest.append((Origin(dataset, self._queue.popleft(), collate), batch))
        return batch


def _tensors(values: Any) -> list[Tensor]:
    return [each for _, each in nest.tensors(values) if each.ndim and each.layout == torch.strided]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Also after a reshape that keeps the rows, or a move to another device or type."""
    if (len(one), one.numel()) != (len(other), other.numel()):
        return False
    pair = one.detach().cpu().flatten(), other.detach().cpu().flatten().to(one.dtype)
    return bool(((pair[0] == pair[1]) | (pair[0].isnan() & pair[1].isnan())).all())


origins = Origins()
