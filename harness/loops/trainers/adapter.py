"""What healing has to know of another trainer, which owns the loop.

The adapters use private names of their trainers, so their tests also run on the oldest versions
that the extras allow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness.checks.course import Course
from harness.loops.recorded_source import Window
from harness.loops.trainers.journal import Attempt, Journal
from harness.state.found.walk import Found

# Gets a loss, and the trainer's own function for the backward pass.
Backward = Callable[[Tensor, Callable[[Tensor], Any]], Any]
Agree = Callable[[Any], list[Any]]  # Gives the value of each rank that takes part.


class Arrival(NamedTuple):
    """How things stood when the trainer came with a batch."""

    position: Any  # From `Adapter.position`.
    random: dict[str, Any] | None  # None: the generators go on from the batch before.
    gaps: int  # The count of this step's gaps up to here. See `Program`.


class Piece(NamedTuple):
    """What a trainer needs to know about a batch that it is to compute."""

    share: float  # Below 1, if it is a piece of one of the trainer's batches.
    is_first: bool  # Of the pieces of that batch.
    backward: Backward
    # Whether an experiment has determined `share`, which then multiplies the piece's loss.
    is_weighed: bool = False


class Adapter(ABC):
    entry: str  # Its public name.
    model: nn.Module
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler | None = None
    ddp: DistributedDataParallel | None = None
    precision = "fp32"  # Of its autocast.
    quiet = False
    is_manual = False  # Whether `passes` is the user's whole step, with its updates.
    interleaves = False  # Whether it loads a window's next batch only after computing this one.
    changes_batches = False  # Whether `rebuild` may do anything.
    weighs_tokens = False  # Whether a mean over tokens stays exact when a batch is split.

    @abstractmethod
    def position(self) -> Any:
        """The counters that a step may read, such as the epoch."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write a checkpoint of the trainer's there, and leave its other ones alone."""

    @abstractmethod
    def move_to(self, position: Any) -> None: ...

    @abstractmethod
    def intercepting(self, journal: Journal, in_fp32: bool) -> AbstractContextManager:
        """In this block, the calls to the trainer's callbacks and logs go through the journal."""

    @abstractmethod
    def passes(self, batch: Any, piece: Piece) -> tuple[Tensor | None, Any]:
        """Forward and backward. Returns the batch's mean loss, and what the trainer expects."""

    @abstractmethod
    def update(self) -> Any:
        """Clip, and step the optimizer."""

    @abstractmethod
    def report(self, values: dict[str, float]) -> None:
        """To the trainer's loggers."""

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Those that the trainer works with, for the run's record."""

    @abstractmethod
    def roots(self) -> list[Found]:
        """The objects whose methods compute a step."""

    @abstractmethod
    def callbacks(self) -> list[Any]: ...

    @abstractmethod
    def step_hooks(self) -> list[tuple[Any, str]]:
        """The callbacks' hooks that run inside a step, each as its callback and its name."""

    def named_callbacks(self) -> Iterator[Found]:
        callbacks = enumerate(self.callbacks(), 1)
        return (Found(f"{type(each).__name__} {number}", each) for number, each in callbacks)

    def network(self) -> nn.Module:
        """The module whose output shows whether the model has collapsed."""
        return self.model

    def rebuild(self, batch: Any) -> Any:
        """What the trainer does to a batch between its loader and its step."""
        return batch

    def stepped_objects(self) -> list[Any]:
        """What a manual step changes, besides the model and the optimizers."""
        return []

    def schedulers(self) -> list[Any]:
        return []

    def data_sets(self) -> tuple[Any, Any] | None:
        """For training and for validation, if there is one of each and both are read whole."""
        return None

    def tell(self, course: Course) -> None:
        """At the end: what the checks have yet to learn of the validations and checkpoints."""
        return

    def training(self) -> AbstractContextManager:
        """Steps may be taken in this block, whatever the trainer was doing."""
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


def overrides(owner: Any, base: type, method: str) -> bool:
    return getattr(getattr(owner, method), "__func__", None) is not getattr(base, method)
