"""Copy the next batch to the device while this one computes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from harness.data.loader import BatchLoader
from harness.data.samples import Batch, Layout
from harness.devices.transfers import CopyStream
from harness.tensors import nest


class Prefetcher:
    def __init__(
        self, loader: BatchLoader, device: torch.device, to_device: Callable[[Any], Any]
    ) -> None:
        self.loader = loader
        self._stream, self._to_device = CopyStream(device), to_device
        self._upcoming: list[Layout] = []
        # The prefetched batch for `_upcoming[0]`, or the error that loading it raised.
        self._ahead: Batch | Exception | None = None

    def batch(self, layout: Layout, upcoming: Iterable[Layout]) -> Batch:
        ahead = self._ahead if self._upcoming[:1] == [layout] else None
        self._ahead, self._upcoming = None, list(islice(upcoming, self.loader.workers.reach + 1))
        if isinstance(ahead, Exception):
            raise ahead
        if ahead is None:
            return self.loader.batch(layout, self._upcoming)
        self._stream.hand_over(nest.leaves(ahead.parts, torch.is_tensor))
        return ahead

    def fetch(self) -> None:
        """Start copying the next batch to the device. Call this while the device is computing.

        It takes only a batch that a worker has finished. Loading one in this process would advance
        the current step's random generators, and a crash would be blamed on the wrong step.
        """
        if self._ahead or not (self._upcoming and self.loader.workers.has_done(self._upcoming[0])):
            return
        try:
            self._ahead = batch = self.loader.workers.result(self._upcoming[0], self._upcoming[1:])
        except Exception as error:  # It belongs to the next step.
            self._ahead = error
            return
        with suppress(torch.OutOfMemoryError):  # Then the next step copies it itself.
            parts = self._stream.start(lambda: list(map(self._to_device, batch.parts)))
            self._ahead = replace(batch, parts=parts)

    def drop(self) -> None:
        """Discard the prefetched batch, which frees its device memory for healing."""
        self._ahead, self._upcoming = None, []
