"""A user's own DataLoader, recorded together with the indices of each batch.

The loader makes the batches, with its own sampler, workers and generator. The indices name a bad
sample, and let a batch be loaded again without it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from harness.data.recorded_source import RecordedSource, batch_length
from harness.data.samples import DatasetSamples, Draw, checksums, load_sample
from harness.seeding import derive_seed
from harness.state.generators import RandomState
from harness.state.stash import stash

# The arguments of DataLoader, apart from those that choose the indices.
LOADER_OPTIONS = (
    *("dataset", "collate_fn", "generator", "pin_memory", "timeout", "num_workers"),
    *("worker_init_fn", "multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


def has_indices(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether each batch of this loader comes from one list of its batch sampler, in order."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and loader.in_order
    )


class _Tee:
    """A batch sampler that passes on another's lists, and queues them."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.queue: deque[list[int]] = deque()

    def __iter__(self) -> Iterator[Any]:
        queue = self.queue = deque()

        def note(indices: Any) -> Any:
            queue.append(indices)
            return indices

        return map(note, self.sampler)


class LoaderSource(RecordedSource):
    samples: DatasetSamples

    def __init__(self, loader: DataLoader[Any], max_bytes: int) -> None:
        super().__init__("batch")
        self.loader = loader
        self.max_bytes = max_bytes
        self.samples = DatasetSamples(loader.dataset, loader.collate_fn)
        self._tee = _Tee(loader.batch_sampler)
        self._indexed_loader: DataLoader[Any] | None = None  # The same loader, with the tee.

    @property
    def generators(self) -> list[torch.Generator]:
        """Those that the loader shuffles with, apart from the global one."""
        sampler = getattr(self.loader.batch_sampler, "sampler", None)
        found = self.loader.generator, getattr(sampler, "generator", None)
        return [each for each in found if isinstance(each, torch.Generator)]

    def epoch(self) -> Iterator[tuple[list[int], Any]]:
        """One pass over the loader: each batch's indices, and the batch or what it raised."""
        if self._indexed_loader is None or not self.loader.persistent_workers:
            self._indexed_loader = self._loader_with(batch_sampler=self._tee)
        batches = iter(self._indexed_loader)
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception as error:
                # After a worker has died or timed out, later batches no longer match the queue.
                from_sample = not self.loader.num_workers or "worker process" in str(error)
                if not (from_sample and self._tee.queue):
                    raise
                batch = error
            yield list(map(int, self._tee.queue.popleft())), batch

    def add_indexed(self, indices: list[int], batch: Any) -> None:
        # Another collate function may sort the samples, so that rows say nothing of indices.
        rows = self.loader.collate_fn is default_collate and batch_length(batch) == len(indices)
        self._add(indices, None if isinstance(batch, Exception) else stash(batch), rows, batch)
        for step, record in self.records.items():  # Old batches can be loaded again instead.
            if super().bytes_since(step) <= self.max_bytes or step == self.num_steps - 1:
                break
            record.batch = None

    def bytes_since(self, step: int) -> int:
        return 0

    def sample(self, step: int, draw: Draw) -> Any:
        if self._needs_worker:
            return self._reload([draw])
        with _keeping_generators():
            return load_sample(self.samples, 0, draw)

    def can_replace(self, step: int, draw: Draw) -> bool:
        return True

    def candidates(self, step: int) -> Sequence[int]:
        return range(len(self.samples))

    def id(self, sample: int) -> int:
        return sample

    def identity(self) -> dict[str, Any]:
        return {"the training data": checksums(self.samples)}

    def close(self) -> None:
        self._indexed_loader = None  # This ends persistent workers.

    @property
    def _needs_worker(self) -> bool:
        return bool(self.loader.num_workers and self.loader.worker_init_fn)

    def _origin(self, draw: Draw) -> int | None:
        record = None if draw.epoch is None else self.records.get(draw.epoch)
        return draw.epoch if record and draw.sample in record.samples else None

    def _rebuild(self, step: int, draws: list[Draw]) -> Any:
        own, mixes = self.records[step], super().can_replace
        if own.has_rows and own.batch and all(mixes(step, draw) for draw in draws):
            return super()._rebuild(step, draws)
        return self._reload(draws)

    def _reload(self, draws: list[Draw]) -> Any:
        """From the data set, with an augmentation that is the same each time."""
        with _keeping_generators():
            if not self._needs_worker:
                return self.loader.collate_fn([load_sample(self.samples, 0, d) for d in draws])
            (batch,) = self._loader_with(
                batch_sampler=[[draw.sample for draw in draws]],
                generator=torch.Generator().manual_seed(derive_seed(*draws)),
                num_workers=1,
                persistent_workers=False,
            )
            return batch

    def _loader_with(self, **changes: Any) -> DataLoader[Any]:
        options = {name: getattr(self.loader, name) for name in LOADER_OPTIONS}
        return DataLoader(**options | changes)


@contextmanager
def _keeping_generators() -> Iterator[None]:
    random = RandomState(torch.device("cpu"))
    before = random.state_dict()
    try:
        yield
    finally:
        random.load_state_dict(before)
