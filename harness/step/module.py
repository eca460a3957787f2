"""How a step is run. The healer knows a model through this interface alone.

A step is a transaction: `compute`, a vote among the ranks, and then `commit` or `reject`.
Nothing here knows why a step might be rejected.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from harness.data.samples import Batch, samples_of
from harness.devices.choice import require_alive
from harness.distributed import PeerFailed
from harness.errors import InputError, ProcessLost, is_dead_device
from harness.numerics.averaging import WeightAverage
from harness.numerics.kernels import KernelLog
from harness.numerics.precision import LossScale
from harness.state.found.held_output import Calls
from harness.state.found.ladder import Rung
from harness.state.found.program import Program
from harness.state.parts import ModelState, OptimizerState, OutsideParameters, all_parameters
from harness.state.registry import Snapshot, StateRegistry
from harness.step.capabilities import Capabilities
from harness.step.parallel.replicas import Abandoned, ReplicaSync
from harness.step.result import StepResult
from harness.step.settings import StepSettings
from harness.step.symptoms import Kind, Symptom, check_loss, error_symptom
from harness.tasks.recipe import Task
from harness.tensors import nest

# A running variance that grows this much in one step spoils evaluation for dozens of steps.
STATISTICS_JUMP = 50.0

GOING_ON = ("loop", "objects", "outputs", "found")  # The parts that a rewind leaves as they are.
THE_END = sys.maxsize  # The stage of an attempt after all its updates.

OnPart = Callable[[int], None]  # Is told the index of each micro-batch, before it runs.
Observer = Callable[[Batch], AbstractContextManager]  # An attempt runs inside its block.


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
    is_tolerated: bool = False  # What was odd in this step has been found to be no fault.
    moves_on: bool = False  # With the changes that the step's failed attempt made to its program.
    together: bool = False  # All ranks make this attempt at once. A probe is one rank's alone.


class TrainModule(ABC):
    """Either we make the update (`LossModule`), or the user's function does (`FunctionModule`)."""

    task: Task | None = None  # The loss as a function of its own, to score samples with.
    seed: int | None = None
    precision = "fp32"  # Also for a step that chooses its own.

    def __init__(
        self, program: Program, settings: StepSettings, sync: ReplicaSync, device: torch.device
    ) -> None:
        self.program = program
        self.model = model = program.search.model
        self.optimizers = program.search.optimizers
        self.optimizer_types = [type(each).__name__ for each in self.optimizers]
        self.settings = settings
        self.sync = sync
        self.stats = sync.stats
        self.device = device
        self.kernels = KernelLog()
        self.loss_scale = LossScale(floor=1.0)
        self.average = WeightAverage(model, None)
        self.state = StateRegistry(
            model=ModelState(model, program.search.fixed),
            outside_parameters=OutsideParameters(model, self.optimizers),
        )
        for number, optimizer in enumerate(self.optimizers, 1):
            name = f"optimizer_{number}" if number > 1 else "optimizer"
            self.state.register(**{name: OptimizerState(name, optimizer, model)})
        self.state.register(loss_scale=self.loss_scale, average=self.average, found=program)
        self.part_of = 0  # The rank whose part of a step was computed last.
        self.attempts = 0  # Calls of `compute`.
        self.on_attempt: Callable[[], None] = lambda: None
        self.observer: Observer | None = None  # Of the next attempt alone.
        self._can = Capabilities(undo_any_change=not program.search.has_a_loop)
        self._rejections: Counter[int] = Counter()  # By step.
        self._undecided: int | None = None  # The step that awaits `commit` or `reject`.
        self._variances: list[Tensor] = []  # The norms of the running ones, before this attempt.
        self.keeps_harmless_steps = False  # Those in which only the loss is not finite.
        self._harmless_steps: set[int] = set()

    @property
    def can(self) -> Capabilities:
        """As far as the steps so far have shown."""
        rung = self.program.rung
        return self._can._replace(replay=rung >= Rung.REPLAY, redo=rung >= Rung.REDO)

    @property
    def has_a_loss_per_sample(self) -> bool:
        return False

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

    def read_parameters(self) -> None:
        """A user's loop has given an optimizer a further group, between two steps."""
        self.settings.read_parameters()
        self.state.parts["outside_parameters"] = OutsideParameters(self.model, self.optimizers)

    def prepare(self, batch: Batch, conditions: Conditions) -> None:
        """Bring the program to where it stood when this step began."""
        step = conditions.step
        if self.program.arrive(step):
            self.settings.apply(step)
        if self.can.redo or not self._rejections[step]:
            self.settings.prepare(step, batch)
        if conditions.moves_on or not batch.parts:
            self.program.move_on(step)

    def go_live(self, step: int) -> None:
        """Begin the step's first attempt now, for a caller that computes a part of it early."""
        self._begin(step)
        self.program.attempt(step, may_be_live=True)

    def compute(self, batch: Batch, conditions: Conditions) -> StepResult:
        """One attempt at this rank's part of a step. An exception comes back as a symptom."""
        step, started = conditions.step, [0]
        if sum(len(each.param_groups) for each in self.optimizers) != len(self.settings.base_lrs):
            raise InputError(
                "A parameter group was added inside a step, which a rollback could not undo. "
                "Give the optimizer every parameter at the start, and unfreeze with requires_grad."
            )
        if self.program.is_live:
            self.settings.prepare(step, batch)
        else:
            self.prepare(batch, conditions)
            self._begin(step, is_a_probe=not conditions.together)
        self.kernels.reference_only = conditions.reference_kernels
        self.part_of = conditions.rank
        self.attempts += 1
        self.on_attempt()
        observer = self.observer
        self.observer = None
        try:
            with (
                self._attempting(step, conditions.together) as held_output,
                observer(batch) if observer else nullcontext(),
            ):
                result = self._measure(batch, conditions, started.append)
                result.held_output = held_output
        except Abandoned:
            self.reject()
            return StepResult(step, abandoned=True)
        except Exception as error:
            if is_dead_device(error) or isinstance(error, PeerFailed | ProcessLost):
                raise
            require_alive(self.device)  # cuBLAS and cuDNN report a lost context in their own words.
            self.program.note_a_late_edit()
            self.program.risk_a_redo()
            return StepResult(step, error_symptom(error, step, part=started[-1]))
        finally:
            self._check_savepoint()
            self.state.intact &= not self.program.finds_a_repeated_change()
        result.num_samples = sum(map(len, batch.layout)) if result.readings else 0
        result.batch_bytes = nest.bytes_in(batch.parts)
        if result.sample_losses:
            result.samples = list(chain.from_iterable(map(samples_of, batch.layout)))
        if result.num_samples and not result.symptom:
            result.symptom = self._check_statistics(result, conditions)
        self.program.note_a_late_edit(result.readings.pop("doubts", None))
        return result

    def reject(self) -> None:
        if (step := self._undecided) is not None:
            self._undecided = None
            self._rejections[step] += 1
            self.settings.rejected(step)
            self._undo()
            self.state.intact &= self.program.reject(step)
            if self.can.redo:
                self.settings.apply(step)

    def commit(self, result: StepResult, conditions: Conditions) -> None:
        self._undecided = None
        result.lr_scale = conditions.lr_scale
        try:
            with self._attempting(result.step, self.program.is_live) as held_output:
                self._update(result, conditions)
        finally:
            self.program.commit(result.step)
        if held_output:
            result.held_output = [*(result.held_output or ()), *held_output]
        self.state.step += 1

    def rewind(self, earlier: Snapshot) -> None:
        """Go back to these weights, and stay at the present step."""
        state = self.state
        own = {name: state.parts[name].state_dict() for name in GOING_ON if name in state.parts}
        state.restore(earlier | nest.host_copy(own) | {"step": state.step})
        self.program.rewind(earlier["found"])
        self._zero_grad()

    def warnings(self) -> list[str | None]:
        if not (steps := self._harmless_steps):
            return []
        return [
            f"In {len(steps)} of {self.state.step} steps, first in step {min(steps)}, the loss was "
            "NaN or infinite, as a mean over no targets is. The gradients were finite, so those "
            "steps were kept."
        ]

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with this one, by name."""
        groups = [len(g["params"]) for each in self.optimizers for g in each.param_groups]
        kinds = ", ".join(self.optimizer_types)
        return {
            "the model": {name: str(list(p.shape)) for name, p in self.model.named_parameters()},
            "the optimizer": {"type": kinds, "groups": str(groups)},
            "weight averaging": self.average.decay is not None,
        }

    def _begin(self, step: int, is_a_probe: bool = False) -> None:
        # The first redo of a step shows whether its forward pass writes to any weights.
        self.program.take_savepoint(watches_weights=self._rejections[step] == 1)
        self._variances = self.stats.variance_norms()
        self._undecided = step

    @contextmanager
    def _attempting(self, step: int, may_be_live: bool) -> Iterator[Calls | None]:
        """Gives the calls for the attempt's output, unless that comes out at once."""
        if self.program.attempt(step, may_be_live):
            yield None
        else:
            with self.program.hidden() as calls, self.settings.repeating(step):
                yield calls

    def _observing(self, step: int) -> AbstractContextManager[dict[str, list[Tensor]]]:
        known = {"variances_before": self._variances, "doubts": self.program.tensors.doubts}
        return self.stats.observing(step, known)

    def _check_loss(
        self, loss: float, norm: float, batch: Batch, conditions: Conditions, has_updated: bool
    ) -> Symptom | None:
        """The symptom of a non-finite loss, unless that loss is harmless.

        Only gradients reach the weights, so a step with finite gradients is kept even if its loss
        is NaN. If the update has not happened yet, the loss is still a fault when it is infinite,
        when the batch holds NaN or infinity, or when all gradients are zero.
        """
        if math.isfinite(loss) or not math.isfinite(norm) or not self.keeps_harmless_steps:
            return check_loss(conditions.step, loss)
        if not has_updated and (math.isinf(loss) or not norm or nest.non_finite(batch.parts)):
            return check_loss(conditions.step, loss)
        if conditions.together:
            self._harmless_steps.add(conditions.step)
        return None

    def _zero_grad(self) -> None:
        for param in all_parameters(self.model, self.optimizers):
            param.grad = None

    def _check_savepoint(self) -> None:
        if self.program.savepoint.finds_new_writes():  # The first attempt wrote to them as well.
            self.state.intact = False

    def _check_statistics(self, result: StepResult, conditions: Conditions) -> Symptom | None:
        growth, layer = self.stats.variance_growth(result.readings)
        result.variance_growth = growth
        if not math.isfinite(growth):
            return Symptom(Kind.STATE, result.step, f"non-finite running variance in {layer}")
        if growth > STATISTICS_JUMP and not conditions.is_tolerated:
            text = f"{growth:.3g}-fold jump in the running variance of {layer}"
            return Symptom(Kind.STATISTICS, result.step, text)
        return None
