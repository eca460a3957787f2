"""Load samples of a user's DataLoader again, to make a batch without a bad one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from harness.data.samples import DatasetSamples, Draw, load_sample
from harness.devices.seeding import derive_seed
from harness.loops.indexed_loader import loader_with, needs_a_worker
from harness.state.generators import RandomState


class Reloader:
    """A reloaded sample is augmented differently than in the loop, but alike on each reload."""

    def __init__(self, loader: DataLoader[Any], transform: Callable[[Any], Any] | None) -> None:
        """`transform` is what the loop does to a batch before its step."""
        self.loader = loader
        self.transform = transform
        self.samples = DatasetSamples(loader.dataset, loader.collate_fn)
        # Other code may sort or mix the samples, so that rows say nothing of indices.
        self.keeps_the_rows = loader.collate_fn is default_collate and not transform

    def sample(self, draw: Draw) -> Any:
        with _keeping_generators():
            if needs_a_worker(self.loader):
                return self._in_a_worker([draw])
            return load_sample(self.samples, 0, draw)

    def batch(self, draws: list[Draw]) -> Any:
        with _keeping_generators():
            if needs_a_worker(self.loader):
                batch = self._in_a_worker(draws)
            else:
                batch = self.samples.collate([load_sample(self.samples, 0, d) for d in draws])
            return self.transform(batch) if self.transform else batch

    def _in_a_worker(self, draws: list[Draw]) -> Any:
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
