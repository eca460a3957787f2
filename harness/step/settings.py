"""What a step runs with besides the weights and the batch: above all, its learning rates."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch.optim import Optimizer

from harness.data.samples import Batch
from harness.numerics.schedule import Schedule


class StepSettings(ABC):
    base_lrs: list[float]  # Of each parameter group, as the run was given them.

    @property
    def peak_lr(self) -> float:
        return self.base_lrs[0]

    @abstractmethod
    def relative_lr(self, step: int) -> float:
        """The step's LR without backoff, in any unit that is the same for all steps."""

    @abstractmethod
    def updating(self, optimizer: Optimizer, step: int, scale: float) -> AbstractContextManager:
        """Inside the block the optimizer has the step's LRs, multiplied by `scale`."""

    def read_parameters(self) -> None:
        """An optimizer has got a further group."""
        raise NotImplementedError

    def apply(self, step: int) -> None:
        """Set what this step began with, after a restore or another attempt."""
        return

    def prepare(self, step: int, batch: Batch) -> None:
        """Called before each attempt at a step."""
        return

    def repeating(self, step: int) -> AbstractContextManager:
        """Surrounds each attempt but the first."""
        return nullcontext()

    def rejected(self, step: int) -> None:
        return

    def bytes_since(self, step: int) -> int:
        """The memory that it takes to be able to go back to `step`."""
        return 0

    def forget_before(self, step: int) -> None:
        return

    def close(self) -> None:
        return


class ScheduledSettings(StepSettings):
    """Each LR is its group's base LR x schedule(step) x backoff."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        self.optimizer = optimizer
        self.schedule = schedule
        self.base_lrs = [float(group["lr"]) for group in optimizer.param_groups]

    def relative_lr(self, step: int) -> float:
        return self.schedule(step)

    @contextmanager
    def updating(self, optimizer: Optimizer, step: int, scale: float) -> Iterator[None]:
        self._multiply(self.schedule(step) * scale)
        yield

    def close(self) -> None:
        self._multiply(1.0)

    def _multiply(self, factor: float) -> None:
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=False):
            group["lr"] = base * factor
