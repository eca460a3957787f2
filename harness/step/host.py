"""A host is another trainer, which owns the loop. This is what its adapter tells the core."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness.data.window_source import Window
from harness.step.journal import Attempt, Journal, SideEffects

Backward = Callable[[Tensor, Callable[[Tensor], Any]], Any]  # Is given a loss, and the host's own.
Agree = Callable[[Any], list[Any]]  # Gives the value of each rank that takes part.


class Arrival(NamedTuple):
    """How things stood when the host came with a batch."""

    position: Any  # From `Host.position`.
    random: dict[str, Any] | None  # None: the generators go on from the batch before.


class Piece(NamedTuple):
    """What a host needs to know about a batch that it is to compute."""

    share: float  # Below 1, if it is a piece of one of the host's batches.
    is_first: bool  # Of the pieces of that batch.
    backward: Backward


class Host(ABC):
    model: nn.Module
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler | None = None
    ddp: DistributedDataParallel | None = None
    precision = "fp32"  # Of its autocast.
    effects = SideEffects()
    is_manual = False  # Whether `passes` is the user's whole step, with its updates.
    interleaves = False  # Whether it loads a window's next batch only after computing this one.
    weighs_tokens = False  # Whether a mean over tokens stays exact when a batch is split.

    @abstractmethod
    def position(self) -> Any:
        """The counters that a step may read, such as the epoch."""

    @abstractmethod
    def move_to(self, position: Any) -> None: ...

    @abstractmethod
    def intercepting(self, journal: Journal, in_fp32: bool) -> AbstractContextManager:
        """In this block, the calls to the host's callbacks and logs go through the journal."""

    @abstractmethod
    def passes(self, batch: Any, piece: Piece) -> tuple[Tensor | None, Any]:
        """Forward and backward. Returns the batch's mean loss, and what the host expects."""

    @abstractmethod
    def update(self) -> Any:
        """Clip, and step the optimizer."""

    @abstractmethod
    def report(self, values: dict[str, float]) -> None:
        """To the host's loggers."""

    def network(self) -> nn.Module:
        """The module whose output shows whether the model has collapsed."""
        return self.model

    def stepped_objects(self) -> list[Any]:
        """What a manual step changes, besides the model and the optimizers."""
        return []

    def training(self) -> AbstractContextManager:
        """Steps may be taken in this block, whatever the host was doing."""
        return nullcontext()

    def prepare(self, window: Window, position: Any, agree: Agree) -> None:
        """Before the passes of a step's last batch, with all its batches."""
        return

    def count(self, attempt: Attempt | None) -> None:
        """Advance the counters as this attempt would have, had it been the live one."""
        return

    @contextmanager
    def at(self, position: Any) -> Iterator[None]:
        own = self.position()
        self.move_to(position)
        try:
            yield
        finally:
            self.move_to(own)

    def without_exchange(self) -> AbstractContextManager:
        return self.ddp.no_sync() if self.ddp else nullcontext()
