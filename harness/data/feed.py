"""Batches by step number, loaded ahead in worker processes when there are any."""

import itertools
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from harness.data.samples import Batch, Layout, Samples, load_batch
from harness.errors import describe


@dataclass
class _Failed:
    layout: Layout
    message: str


class _Jobs(Dataset[Batch | _Failed]):
    def __init__(self, samples: Samples, seed: int) -> None:
        self.samples = samples
        self.seed = seed

    def __getitem__(self, layout: Layout) -> Batch | _Failed:
        try:
            return load_batch(self.samples, self.seed, layout)
        except Exception as error:  # Raising here would end the loader.
            return _Failed(layout, describe(error))


def _as_it_is(item: Any) -> Any:
    return item


def _leave_ctrl_c_to_the_trainer(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class Feed:
    def __init__(
        self, samples: Samples, seed: int, workers: int, layout_at: Callable[[int], Layout]
    ) -> None:
        self.samples = samples
        self.seed = seed
        self.workers = workers
        self.layout_at = layout_at
        self._ahead: Iterator[Batch | _Failed] | None = None
        self._next_step = -1

    def load(self, layout: Layout) -> Batch:
        """Load any samples afresh, in this process."""
        return load_batch(self.samples, self.seed, layout)

    def batch(self, step: int) -> Batch:
        layout = self.layout_at(step)
        if not self.workers or step == self._next_step - 1:
            return self.load(layout)
        if self._ahead is None or step != self._next_step:
            self._ahead = self._start(step)
        self._next_step = step + 1
        try:
            batch = next(self._ahead)
        except RuntimeError:  # A worker died. The next call starts new ones.
            self._ahead = None
            raise
        if isinstance(batch, Batch) and batch.layout == layout:
            return batch
        # Either the layout changed after it was queued, or a worker failed on it. Loading it
        # here raises a lasting error with its own traceback.
        reloaded = self.load(layout)
        if isinstance(batch, _Failed) and batch.layout == layout:
            raise OSError(f"in a loader worker, {batch.message}")
        return reloaded

    def close(self) -> None:
        self._ahead = None

    def _start(self, step: int) -> Iterator[Batch | _Failed]:
        loader = DataLoader(
            _Jobs(self.samples, self.seed),
            batch_size=None,
            sampler=map(self.layout_at, itertools.count(step)),
            num_workers=self.workers,
            collate_fn=_as_it_is,
            worker_init_fn=_leave_ctrl_c_to_the_trainer,
            generator=torch.Generator(),  # Or it would draw from the global one.
        )
        return iter(loader)
