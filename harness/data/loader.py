"""Batches on demand, loaded ahead in worker processes when there are any."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from harness.config import DataConfig
from harness.data.samples import Batch, Draw, Layout, Samples, flatten, load_batch, load_sample
from harness.data.workers import WorkerError, WorkerLost, Workers
from harness.errors import BadSample

MAX_WORKER_CRASHES = 2  # A sample that crashes or hangs this many workers, alone, is bad.


class BatchLoader:
    def __init__(self, samples: Samples, seed: int, config: DataConfig) -> None:
        self.samples = samples
        self.seed = seed
        load = partial(load_batch, samples, seed)
        self.workers = Workers(load, config.workers, config.worker_timeout_s)
        self._crashes: Counter[int] = Counter()
        self._fatal: dict[int, str] = {}  # Loading these here would crash the run itself.

    def load(self, layout: Layout) -> Batch:
        """Load any samples afresh, in this process."""
        self._refuse_fatal(layout)
        return load_batch(self.samples, self.seed, layout)

    def batch(self, layout: Layout, upcoming: Iterable[Layout] = ()) -> Batch:
        if not self.workers.count:
            return self.load(layout)
        self._refuse_fatal(layout)
        try:
            return self.workers.result(layout, upcoming)
        except WorkerError as error:
            failure = error
        self.load(layout)  # This raises a lasting error with its own type and traceback.
        raise failure

    def sample(self, draw: Draw) -> Any:
        """One sample. A worker tries it first, in case it crashes or hangs its decoder."""
        while self.workers.count and draw.sample not in self._fatal:
            try:
                with suppress(WorkerError):
                    self.workers.result([[draw]])
                break
            except WorkerLost as error:
                self.workers.close()  # So that no other job can be the cause next time.
                self._crashes[draw.sample] += 1
                if self._crashes[draw.sample] >= MAX_WORKER_CRASHES:
                    self._fatal[draw.sample] = f"each time it was loaded, {error}"
        self._refuse_fatal([[draw]])
        return load_sample(self.samples, self.seed, draw)

    def close(self) -> None:
        self.workers.close()

    def _refuse_fatal(self, layout: Layout) -> None:
        for draw in flatten(layout) if self._fatal else ():
            if draw.sample in self._fatal:
                raise BadSample(self._fatal[draw.sample])
