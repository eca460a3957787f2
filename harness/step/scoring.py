"""Run a model over samples without training it: for validation, suspects and predictions."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.config import DataConfig, HealConfig
from harness.data.loader import BatchLoader
from harness.data.sampler import cut
from harness.data.samples import Draw, Layout, Samples
from harness.data.storage import is_storage_error, patient
from harness.data.workers import WorkerLost
from harness.distributed import DistContext
from harness.errors import (
    BadSample,
    Interrupted,
    describe,
    is_certain_bug,
    is_dead_device,
    release_frames,
)
from harness.numerics.precision import autocast
from harness.process.shadowing import shadowed
from harness.state.savepoint import Savepoint
from harness.tasks.recipe import Row, Task

Method = Callable[[Any, int], list[Row]]

BATCHES_AT_ONCE = 16
NAN_LOSS = "its loss is NaN"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own mode: some may be frozen on purpose."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


class Loaders(dict[int, BatchLoader]):
    """By the id of their samples."""

    def close(self) -> None:
        while self:
            self.popitem()[1].close()


@dataclass
class Scorer:
    task: Task
    device: torch.device
    precision: str
    data: DataConfig
    dist: DistContext = field(default_factory=DistContext)
    should_stop: Callable[[], bool] = lambda: False
    storage_wait_s: float = HealConfig.max_storage_wait_s
    fatal: dict[int, str] = field(default_factory=dict)  # Samples that crash a worker.
    errors: list[Exception] = field(default_factory=list)  # Those other than BadSample.
    warning: str | None = None  # If it has had to go on without workers.
    loaders: Loaders | None = None  # With these, workers outlive a call.

    def __post_init__(self) -> None:
        self._buffers = Savepoint(self.task.model)

    def score(self, samples: Samples, indices: Sequence[int] | None = None) -> list[Row]:
        """A row for each sample, exactly once. An unusable one's row has a `problem`."""
        chosen = range(len(samples)) if indices is None else indices
        rows = self.rows(samples, chosen, self.task.score)
        return [
            self.task.score_unusable(samples, index) | row if "problem" in row else row
            for index, row in zip(chosen, rows, strict=True)
        ]

    def predict(self, samples: Samples) -> Iterator[Row]:
        """A row for each sample, with only a few batches' rows in memory at a time."""
        everything, count = range(len(samples)), BATCHES_AT_ONCE * self.data.batch_size
        with closing(Loaders()) as loaders, shadowed(self, loaders=loaders):
            for start in everything[::count]:
                yield from self.rows(samples, everything[start : start + count], self.task.predict)

    def rows(self, samples: Samples, indices: Sequence[int], method: Method) -> list[Row]:
        everyone = self._layouts(samples, np.array(indices, int))
        layouts = everyone[self.dist.rank :: self.dist.world_size]
        found: dict[int, Row] = {}
        with (
            self._loader_of(samples) as loader,
            evaluating(self.task.model),
            patient(self.storage_wait_s),
            ExitStack() as undo,
        ):
            # A buffer may move in eval mode too. Scoring must leave no trace in the training.
            self._buffers.take(watch=False)
            undo.callback(self._buffers.restore)
            for number, layout in enumerate(layouts, 1):
                if self.should_stop():
                    break
                upcoming = map(layouts.__getitem__, range(number, len(layouts)))
                found |= self._try(loader, layout[0], method, upcoming)
        if loader.workers.warning:  # Later batches would only find the same.
            self.warning, self.data = loader.workers.warning, replace(self.data, workers=0)
        rows = {index: row for part in self.dist.all_gather(found) for index, row in part.items()}
        if len(rows) < len(indices):
            raise Interrupted
        return [rows[index] for index in indices]

    def _loader_of(self, samples: Samples) -> AbstractContextManager[BatchLoader]:
        loader = BatchLoader(samples, 0, self.data, self.device)  # It has no workers yet.
        if self.loaders is None:
            return closing(loader)
        return nullcontext(self.loaders.setdefault(id(samples), loader))

    def _layouts(self, samples: Samples, indices: np.ndarray) -> list[Layout]:
        sizes = np.ones(len(indices)) if samples.sizes is None else samples.sizes[indices]
        window = len(indices) if samples.blocks is None else samples.window
        layouts: list[Layout] = []
        for start in range(0, len(indices), window or 1):  # Shards are read in sequence.
            order = start + np.argsort(sizes[start : start + window], kind="stable")
            cuts = pairwise(cut(sizes[order], self.data.batch_size, samples.size_limit))
            layouts += [[[Draw(i, None) for i in indices[order[a:b]].tolist()]] for a, b in cuts]
        return layouts

    def _try(
        self,
        loader: BatchLoader,
        draws: Sequence[Draw],
        method: Method,
        upcoming: Iterator[Layout] | None = None,
        has_failed: bool = False,
    ) -> dict[int, Row]:
        """A batch that fails is halved, so that one bad sample spoils no other's score.

        A sample counts as an error only once it has failed twice by itself.
        """
        if len(draws) > 1 and any(draw.sample in self.fatal for draw in draws):
            return self._singly(loader, draws, method)
        try:
            if draws[0].sample in self.fatal:
                raise BadSample(self.fatal[draws[0].sample])
            (batch,) = loader.batch([draws], upcoming or ()).parts
            with autocast(self.device, self.precision):
                rows = method(self.task.to_device(batch, self.device), len(draws))
            if any(math.isnan(row.get("loss", 0)) for row in rows):
                raise BadSample(NAN_LOSS)
            return {draw.sample: row for draw, row in zip(draws, rows, strict=True)}
        except Exception as error:
            if is_certain_bug(error) or is_dead_device(error) or is_storage_error(error):
                raise
            self._buffers.restore()  # Or a NaN in one would spoil every later score.
            if isinstance(error, WorkerLost):  # Bisecting could cost a timeout at each level.
                loader.close()
                if len(draws) > 1:
                    return self._singly(loader, draws, method)
                if has_failed:
                    self.fatal[draws[0].sample] = describe(error)
            if len(draws) == 1 and has_failed:
                if not isinstance(error, BadSample):
                    release_frames(error)
                    self.errors.append(error)
                return {draws[0].sample: {"problem": describe(error)}}
        if len(draws) == 1:
            return self._try(loader, draws, method, has_failed=True)
        half = len(draws) // 2
        return self._try(loader, draws[:half], method) | self._try(loader, draws[half:], method)

    def _singly(self, loader: BatchLoader, draws: Sequence[Draw], method: Method) -> dict[int, Row]:
        return {draw.sample: self._try(loader, [draw], method)[draw.sample] for draw in draws}
