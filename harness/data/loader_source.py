"""A user's own DataLoader, recorded together with the indices of each batch.

The loader makes the batches, with its own sampler, workers and generator. The indices name a bad
sample, and let a batch be loaded again without it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from harness.data.indexed_loader import IndexedLoader, loader_with
from harness.data.recorded_source import RecordedSource, batch_length
from harness.data.samples import DatasetSamples, Draw, checksums, load_sample
from harness.data.set_aside import DATA
from harness.seeding import derive_seed
from harness.state.generators import RandomState
from harness.state.stash import stash

SEEDING_ONLY = ("lightning", "transformers")


class LoaderSource(RecordedSource):
    samples: DatasetSamples

    def __init__(self, loader: DataLoader[Any], max_bytes: int) -> None:
        super().__init__("batch")
        self.loader = loader
        self.max_bytes = max_bytes
        self.samples = DatasetSamples(loader.dataset, loader.collate_fn)
        self.indexed = IndexedLoader(loader)
        # What the loop does to a batch before its step, if it does anything.
        self.transform: Callable[[Any], Any] | None = None

    @property
    def generators(self) -> list[torch.Generator]:
        """Those that the loader shuffles with, apart from the global one."""
        sampler = getattr(self.loader.batch_sampler, "sampler", None)
        found = self.loader.generator, getattr(sampler, "generator", None)
        return [each for each in found if isinstance(each, torch.Generator)]

    def add_indexed(self, indices: list[int], batch: Any) -> None:
        # Other code may sort or mix the samples, so that rows say nothing of indices.
        is_plain = self.loader.collate_fn is default_collate and not self.transform
        rows = is_plain and batch_length(batch) == len(indices)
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
        return {DATA: checksums(self.samples)}

    def close(self) -> None:
        self.indexed.close()

    @property
    def _needs_worker(self) -> bool:
        """A user's `worker_init_fn` may open files. Those of the trainers only set seeds."""
        start = getattr(self.loader.worker_init_fn, "func", self.loader.worker_init_fn)
        package = getattr(start, "__module__", "").partition(".")[0]
        return bool(self.loader.num_workers and start) and package not in SEEDING_ONLY

    def _origin(self, draw: Draw) -> int | None:
        record = None if draw.epoch is None else self.records.get(draw.epoch)
        return draw.epoch if record and draw.sample in record.samples else None

    def _rebuild(self, step: int, draws: list[Draw]) -> Any:
        own, mixes = self.records[step], super().can_replace
        if own.has_rows and own.batch and all(mixes(step, draw) for draw in draws):
            return super()._rebuild(step, draws)
        batch = self._reload(draws)
        with _keeping_generators():
            return self.transform(batch) if self.transform else batch

    def _reload(self, draws: list[Draw]) -> Any:
        """From the data set, with an augmentation that is the same each time."""
        with _keeping_generators():
            if not self._needs_worker:
                return self.loader.collate_fn([load_sample(self.samples, 0, d) for d in draws])
            (batch,) = loader_with(
                self.loader,
                batch_sampler=[[draw.sample for draw in draws]],
                generator=torch.Generator().manual_seed(derive_seed(*draws)),
                num_workers=1,
                persistent_workers=False,
            )
            return batch


def _keeping_generators() -> AbstractContextManager:
    return RandomState(torch.device("cpu")).preserved()
