"""Batches on demand, loaded ahead in worker processes when there are any."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from harness.config import DataConfig
from harness.data.fetching import Fetcher
from harness.data.samples import Batch, Draw, Layout, Samples, flatten, load_sample
from harness.data.workers import WorkerError, WorkerLost, Workers, default_count
from harness.errors import BadSample
from harness.tensors import nest

MAX_WORKER_CRASHES = 2  # A sample that crashes or hangs this many workers, alone, is bad.


class BatchLoader:
    def __init__(
        self, samples: Samples, seed: int, config: DataConfig, device: torch.device
    ) -> None:
        self.samples = samples
        self.seed = seed
        self._batches = Fetcher(samples, seed)
        count = default_count(device) if config.workers is None else config.workers
        self.workers = Workers(self._batches, count, config.worker_timeout_s)
        # The user did not ask for workers, so check with the first batch that the data works in
        # them.
        self._is_on_trial = config.workers is None
        self._crashes: Counter[int] = Counter()
        self._fatal: dict[Draw, str] = {}  # Loading these here would crash the run itself.

    def load(self, layout: Layout) -> Batch:
        """Load any samples afresh, in this process."""
        self._refuse_fatal(layout)
        return self._batches(layout)

    def batch(self, layout: Layout, upcoming: Iterable[Layout] = ()) -> Batch:
        if not self.workers.count:
            return self.load(layout)
        self._refuse_fatal(layout)
        if self._is_on_trial:
            return self._try_workers(layout, upcoming)
        try:
            return self.workers.result(layout, upcoming)
        except WorkerError as error:
            failure = error
        own = self.load(layout)  # This raises a lasting error with its own type and traceback.
        self.workers.close()  # A new worker may succeed where one has run out of memory or files.
        try:
            self.workers.result(layout, upcoming)
        except WorkerError:
            self.workers.give_up(f"the data loads here, but {failure}")
            return own
        # The error was transient. Raise it so that the caller can record it and ask again.
        raise failure

    def sample(self, draw: Draw) -> Any:
        """One sample. A worker tries it first, in case it crashes or hangs its decoder."""
        while self.workers.count and not self._why_fatal(draw):
            try:
                with suppress(WorkerError):
                    self.workers.result([[draw]])
                break
            except WorkerLost as error:
                self.workers.close()  # So that no other job can be the cause next time.
                self._crashes[draw.sample] += 1
                if self._crashes[draw.sample] >= MAX_WORKER_CRASHES:
                    self._fatal[draw] = f"each time it was loaded, {error}"
        self._refuse_fatal([[draw]])
        return load_sample(self.samples, self.seed, draw)

    def close(self) -> None:
        self.workers.close()

    def _try_workers(self, layout: Layout, upcoming: Iterable[Layout]) -> Batch:
        """Load the first batch both here and in a worker, and give up on workers if they disagree.

        A data set that holds an open file or GPU tensors can fail in a forked worker, or silently
        read the wrong data.
        """
        own = self.load(layout)
        self._is_on_trial = False
        try:
            theirs = self.workers.result(layout, upcoming)
            if not _are_alike(own, theirs):
                self.workers.give_up("one gave another batch than this process")
        except (WorkerError, WorkerLost) as error:
            self.workers.give_up(f"the data loads here, but {error}")
        return own

    def _refuse_fatal(self, layout: Layout) -> None:
        for draw in flatten(layout) if self._fatal else ():
            if why := self._why_fatal(draw):
                raise BadSample(why)

    def _why_fatal(self, draw: Draw) -> str | None:
        """Why loading this draw crashes workers, or None if it is not known to.

        A crash without augmentation rules out the sample in every epoch. A crash with augmentation
        rules out only that draw, since the cause may be the augmentation, such as a bad noise file.
        """
        return self._fatal.get(draw) or self._fatal.get(Draw(draw.sample, None))


def _are_alike(first: Batch, second: Batch) -> bool:
    """Within rounding, since a worker computes on one thread."""
    ours, theirs = (nest.leaves(nest.as_tensors(b.parts), torch.is_tensor) for b in (first, second))
    return [t.shape for t in ours] == [t.shape for t in theirs] and all(
        torch.allclose(a.to_dense(), b.to_dense(), rtol=1e-3, atol=1e-3, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )
