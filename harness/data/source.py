"""Where a run's batches come from. The healer knows data through this interface alone."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.samples import Batch, Draw, Layout, Samples
from harness.state import schemas


class BatchSource(ABC):
    """Says what each step's batch is, and builds it with samples left out or replaced."""

    num_steps: int  # The number of steps whose batches are known so far.
    steps_per_epoch = 1
    samples_per_step: float
    samples: Samples | None = None  # The data set, if the source has one and can index it.
    knows_its_length = True  # If not, steps are added as they come, and cannot be read ahead.
    forgets = False  # Whether it can load only the steps that it has kept.
    knows_its_samples = False  # Whether a batch of one is a sample, even without `samples`.
    has_all_samples = False  # Whether this rank can load the other ranks' parts too.
    # The axis that indexes the samples, in a batch that came without a list of its samples.
    axis = 0
    waited_s = 0.0  # For batches, in this attempt.

    @abstractmethod
    def layout(self, step: int) -> Layout:
        """This rank's micro-batches, before healing has taken any sample out."""

    @abstractmethod
    def load(self, step: int, layout: Layout, upcoming: Iterable[Layout] | None = None) -> Batch:
        """The step's batch, built from these samples. Only training gives `upcoming`."""

    @abstractmethod
    def sample(self, step: int, draw: Draw) -> Any:
        """One sample by itself. Raises if it cannot be loaded."""

    def may_be_non_finite(self, step: int, part: Sequence[Draw]) -> Sequence[Draw]:
        """The micro-batch without those samples that a quick look shows to be finite."""
        return part

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with this one, by name."""

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Training waits for a batch in this block."""
        start = time.monotonic()
        yield
        self.waited_s += time.monotonic() - start

    def global_layout(self, step: int) -> Layout:
        """The micro-batches of all ranks together."""
        return self.layout(step)

    def layout_of(self, rank: int, step: int) -> Layout:
        """Any rank's `layout`, if `has_all_samples`."""
        raise NotImplementedError

    def repeats_of(self, steps: range) -> list[int]:
        """Later steps that are known to have the same batches as these."""
        return []

    def can_replace(self, step: int, draw: Draw) -> bool:
        """Whether a sample of an earlier step can take a place in this step's batch."""
        return True

    def candidates(self, step: int) -> Sequence[int]:
        """The samples to try in this step's batch when none is known to be good."""
        return range(len(self.samples or ()))

    def use_axis(self, axis: int, step: int) -> bool:
        """Split batches along `axis` from this step on. Returns whether the source can do so.

        A source with a data set returns False: it builds batches from samples, and needs no axis.
        """
        return False

    def id(self, sample: int) -> str | int:
        return self.samples.id(sample) if self.samples else sample

    def file(self, sample: int) -> Path | None:
        return self.samples.file(sample) if self.samples else None

    def is_a_batch(self, sample: int) -> bool:
        """Whether this stands for a whole batch, which could not be taken apart."""
        return False

    def distinct(self, samples: Iterable[int]) -> list[int]:
        """Drop repeats from quarantined samples: one sample may recur under a new number."""
        return list(samples)

    def names_of(self, samples: Iterable[int]) -> dict[int, tuple[int, str]]:
        """For a checkpoint: each sample's index and file, if its number does not give them."""
        return {}

    def recall(self, names: dict[int, tuple[int, str]]) -> None:
        return

    @property
    def sizes(self) -> np.ndarray | None:
        return self.samples.sizes if self.samples else None

    def bytes_since(self, step: int) -> int:
        """The memory that it takes to be able to go back to `step`."""
        return 0

    def forget_before(self, step: int) -> None:
        """No rollback will go further back than `step`."""
        return

    def position(self, step: int) -> schemas.Stream | None:
        """For a checkpoint, if the step's number does not say where its batch is."""
        return None

    def seek(self, step: int, position: schemas.Stream) -> str:
        """Continue from a saved `position`. Returns a sentence that tells the user how."""
        raise NotImplementedError

    @property
    def has_workers(self) -> bool:
        """Whether the source has loader workers that `replace_workers` can restart."""
        return False

    def replace_workers(self) -> None:
        """The batches stay the same."""
        return

    def warning(self) -> str | None:
        """For the summary."""
        return None

    def close(self) -> None:
        return
