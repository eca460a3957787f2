"""Stands in for a trainer's DataLoader, and tells the run which samples are in each batch."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader

from harness.errors import InputError
from harness.loops.indexed_loader import Indexed, IndexedLoader, has_indices

MAX_STAND_IN_TRIES = 100  # Other samples to try, when none of a batch's own will load.
Fetched = tuple[list[int], Exception | None]  # A batch's indices, and what loading it raised.


class Tracker:
    """Only the batches that the trainer fetches for training count. A callback may read others."""

    def __init__(self) -> None:
        self.is_left_out: Callable[[int], bool] = lambda sample: False
        self._is_fetching = False
        self._fetched: deque[Fetched] = deque()

    def track(self, loader: Any) -> Any:
        return _TrackedLoader(loader, self) if has_indices(loader) else loader

    def original(self, loader: Any) -> DataLoader[Any] | None:
        """What `track` was given, if it could track that."""
        is_ours = type(loader) is _TrackedLoader and loader._tracker is self
        return loader._indexed.loader if is_ours else None

    @contextmanager
    def fetching(self) -> Iterator[None]:
        self._is_fetching = True
        try:
            yield
        finally:
            self._is_fetching = False

    def take(self) -> Fetched:
        """What is known of the trainer's next batch. After an error, that batch is a stand-in."""
        if not self._fetched:
            raise InputError("The trainer has changed to another kind of loader during the run.")
        return self._fetched.popleft()

    def choose(self, indices: Any) -> Any:
        """Samples that are set aside are not even loaded, unless that would leave no batch."""
        kept = [index for index in indices if not self.is_left_out(int(index))]
        return kept if 0 < len(kept) < len(indices) else indices

    def batches(self, loader: DataLoader[Any], epoch: Iterator[Indexed]) -> Iterator[Any]:
        for number, (indices, batch) in enumerate(epoch):
            error = batch if isinstance(batch, Exception) else None
            if self._is_fetching:
                if number == 0:  # A trainer that reads ahead may have left the last epoch early.
                    self._fetched.clear()
                self._fetched.append((indices, error))
            elif error:
                raise error
            yield _stand_in(loader, indices, error) if error else batch


class _TrackedLoader:
    """To everyone who asks, it is the loader itself."""

    def __init__(self, loader: DataLoader[Any], tracker: Tracker) -> None:
        vars(self).update(_indexed=IndexedLoader(loader, tracker.choose), _tracker=tracker)

    def __iter__(self) -> Iterator[Any]:
        return self._tracker.batches(self._indexed.loader, self._indexed.epoch())

    def __len__(self) -> int:
        return len(self._indexed.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indexed.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._indexed.loader, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._indexed.loader.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._indexed.loader)


def _stand_in(loader: DataLoader[Any], indices: list[int], error: Exception) -> Any:
    """A batch for the trainer's hooks, from samples that do load. No step trains on it."""
    items: list[Any] = []
    dataset: Any = loader.dataset
    others = range(min(len(dataset), MAX_STAND_IN_TRIES))
    for index in itertools.chain(indices, itertools.takewhile(lambda _: not items, others)):
        with suppress(Exception):
            items.append(dataset[index])
    for some in (items, items[:1], items[-1:]) if items else ():  # One may not collate.
        with suppress(Exception):
            return loader.collate_fn(some)
    raise error
