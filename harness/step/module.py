"""How a step is run. The healer knows a model through this interface alone.

A step is a transaction: `compute`, a vote among the ranks, and then `commit` or `reject`.
Nothing here knows why a step might be rejected.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.data.samples import Batch, flatten
from harness.devices.choice import require_alive
from harness.distributed import DistContext, PeerFailed
from harness.errors import InputError, ProcessLost, is_dead_device
from harness.numerics.averaging import WeightAverage
from harness.numerics.kernels import KernelLog
from harness.numerics.precision import LossScale
from harness.recipe import Task
from harness.state.parts import ModelState, OptimizerState, OutsideParameters
from harness.state.registry import StateRegistry
from harness.state.savepoint import Savepoint
from harness.step.parallel.replicas import Abandoned, ReplicaSync
from harness.step.result import StepResult
from harness.step.settings import StepSettings
from harness.step.stats import ModelStats
from harness.step.symptoms import Kind, Symptom, error_symptom

# A running variance that grows this much in one step spoils evaluation for dozens of steps.
STATISTICS_JUMP = 50.0

OnPart = Callable[[int], None]  # Is told the index of each micro-batch, before it runs.


@dataclass(frozen=True)
class Conditions:
    """What the run and the healer have settled for one step."""

    seed: int | None  # None leaves the random generators alone.
    step: int
    precision: str
    loss_scale: float
    rank: int = 0
    lr_scale: float = 1.0
    reference_kernels: bool = False
    ignores_statistics: bool = False  # A jump in a running variance was a false alarm here.
    together: bool = False  # All ranks make this attempt at once. A probe is one rank's alone.


class TrainModule(ABC):
    # The healer passes over the experiments and remedies that these rule out.
    can_split = True  # A batch, into micro-batches.
    can_replay = True  # False if steps change something that `state` does not hold.
    has_objective = True  # False if a lower loss is no better model: a GAN's, or none at all.
    needs_full_batches = False  # A sample that is left out must be replaced by another.
    needs_result = False  # The caller expects a value even from a step that is passed over.

    task: Task | None = None  # The loss as a function of its own, to score samples with.
    seed: int | None = None
    precision = "fp32"  # Also for a step that chooses its own.
    device: torch.device

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        settings: StepSettings,
        average_decay: float | None = None,
        fixed: Collection[Tensor] = (),
    ) -> None:
        """No step changes the `fixed` weights."""
        self.model = model
        self.optimizers = optimizers
        self.settings = settings
        self.stats = ModelStats(model, fixed)
        self.kernels = KernelLog()
        self.sync = ReplicaSync(self.stats, DistContext())  # For a single rank.
        self.loss_scale = LossScale(floor=1.0)
        self.average = WeightAverage(model, average_decay)
        self.state = StateRegistry(
            model=ModelState(model, fixed), outside_parameters=OutsideParameters(model, optimizers)
        )
        for number, optimizer in enumerate(optimizers, 1):
            name = f"optimizer_{number}" if number > 1 else "optimizer"
            self.state.register(**{name: OptimizerState(name, optimizer, model)})
        self.state.register(loss_scale=self.loss_scale, average=self.average)
        self.savepoint = Savepoint(model, fixed)
        self.part_of = 0  # The rank whose part of a step was computed last.
        self.attempts = 0  # Calls of `compute`.
        self.on_attempt: Callable[[], None] = lambda: None
        # If set, the next attempt runs inside its block. It must change nothing.
        self.observer: Callable[[Batch], AbstractContextManager] | None = None
        self._rejections: Counter[int] = Counter()  # By step.
        self._undecided: int | None = None  # The step that awaits `commit` or `reject`.

    @abstractmethod
    def run_passes(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> Any:
        """The bare computation, which the tracer watches. It may raise, and undoes nothing."""

    @abstractmethod
    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        """Call `run_passes`, and read the loss, the gradient norm and `stats.observing`."""

    @abstractmethod
    def _undo(self) -> None:
        """Undo `_measure`, or else set `state.intact` to False."""

    @abstractmethod
    def _update(self, result: StepResult, conditions: Conditions) -> None:
        """Finish the step, and fill in `result.lr`."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the whole run."""
        try:
            with self.kernels.active(), self.sync.running():
                yield
        finally:
            self.settings.close()

    def compute(self, batch: Batch, conditions: Conditions) -> StepResult:
        """One attempt at this rank's part of a step. An exception comes back as a symptom."""
        step, started = conditions.step, [0]
        if sum(len(each.param_groups) for each in self.optimizers) != len(self.settings.base_lrs):
            raise InputError(
                "A parameter group was added during the run, which a rollback could not undo. "
                "Give the optimizer every parameter at the start, and unfreeze with requires_grad."
            )
        self.settings.prepare(step, batch)
        self.kernels.reference_only = conditions.reference_kernels
        self._begin(step)
        self.part_of = conditions.rank
        self.attempts += 1
        self.on_attempt()
        observer, self.observer = self.observer, None
        try:
            with observer(batch) if observer else nullcontext():
                result = self._measure(batch, conditions, started.append)
        except Abandoned:
            self.reject()
            return StepResult(step, abandoned=True)
        except Exception as error:
            if is_dead_device(error) or isinstance(error, PeerFailed | ProcessLost):
                raise
            require_alive(self.device)  # cuBLAS and cuDNN report a lost context in their own words.
            return StepResult(step, error_symptom(error, step, part=started[-1]))
        finally:
            self._check_savepoint()
        result.samples = [draw.sample for draw in flatten(batch.layout)] if result.readings else []
        if result.samples and not result.symptom:
            result.symptom = self._check_statistics(result, conditions)
        return result

    def reject(self) -> None:
        if (step := self._undecided) is not None:
            self._undecided = None
            self._rejections[step] += 1
            self._undo()
            self.settings.rejected(step)

    def commit(self, result: StepResult, conditions: Conditions) -> None:
        self._undecided, result.lr_scale = None, conditions.lr_scale
        self._update(result, conditions)
        self.state.step += 1

    def split_notes(self) -> list[str]:
        """What else changes when a batch is split."""
        return [
            "each part is weighted by its samples, which changes a loss that is a mean over "
            "tokens or that compares samples"
        ]

    def warnings(self) -> list[str | None]:
        return []

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with this one, by name."""
        groups = [len(g["params"]) for each in self.optimizers for g in each.param_groups]
        kinds = ", ".join(type(each).__name__ for each in self.optimizers)
        return {
            "the model": {name: str(list(p.shape)) for name, p in self.model.named_parameters()},
            "the optimizer": {"type": kinds, "groups": str(groups)},
            "weight averaging": self.average.decay is not None,
        }

    def _notes_on_statistics(self) -> list[str]:
        return ["BatchNorm statistics now come from each part"] * bool(self.stats.norm_layer_names)

    def _begin(self, step: int) -> None:
        # The first redo of a step shows whether its forward pass writes to any weights.
        self.savepoint.take(watch=self._rejections[step] == 1)
        self._undecided = step

    def _check_savepoint(self) -> None:
        if self.savepoint.finds_new_writes():  # The first attempt wrote to them as well.
            self.state.intact = False

    def _check_statistics(self, result: StepResult, conditions: Conditions) -> Symptom | None:
        growth, layer = self.stats.variance_growth(result.readings)
        result.variance_growth = growth
        if not math.isfinite(growth):
            return Symptom(Kind.STATE, result.step, f"non-finite running variance in {layer}")
        if growth > STATISTICS_JUMP and not conditions.ignores_statistics:
            text = f"{growth:.3g}-fold jump in the running variance of {layer}"
            return Symptom(Kind.STATISTICS, result.step, text)
        return None
