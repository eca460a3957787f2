"""A user's whole step, as they wrote it: any number of backward passes and optimizers.

The function updates the weights itself, so `compute` does the update and `commit` only counts it.
"""

import itertools
import math
from abc import ABC, abstractmethod
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.data.samples import Batch
from harness.state.found.ladder import Rung
from harness.state.found.program import Program
from harness.state.objects import ExtraState, Gradients, finish_scaler_step, tensors_of_a_scaler
from harness.state.parts import all_parameters, device_of, optimized_parameters
from harness.state.registry import Snapshot
from harness.state.stash import arrays_in
from harness.step import stats
from harness.step.module import THE_END, Conditions, OnPart, TrainModule
from harness.step.parallel.users_ddp import UsersDdpSync
from harness.step.part_gradients import PartGradients
from harness.step.result import StepResult
from harness.step.returned_losses import is_single_loss, losses_in, total_of
from harness.step.settings import StepSettings
from harness.step.symptoms import STUCK_STEPS, Symptom, check_gradients
from harness.step.update_hooks import AbandonCall, UpdateHooks
from harness.tensors import nest


class StepFunction(ABC):
    """How the user's function is called: by `protect`, or by another trainer."""

    sync: UsersDdpSync
    objects: ExtraState  # What it steps besides the optimizers, as far as that was given.
    scalers: list[torch.amp.GradScaler]
    precision = "fp32"  # Also if the function chooses its own.
    needs_result = False  # Whether the caller expects a value from a call that is passed over.
    updates_by_hand = False  # Then the optimizer never steps, and only says which weights train.

    @abstractmethod
    def __call__(self, batch: Any, conditions: Conditions) -> Any: ...

    @abstractmethod
    def committed(self, output: Any) -> Any:
        """The latest call counts. Returns what its caller is to get."""


class FunctionModule(TrainModule):
    """In several processes, all calls have to make the same backward passes and updates."""

    sync: UsersDdpSync

    def __init__(self, function: StepFunction, program: Program, settings: StepSettings) -> None:
        optimized = optimized_parameters(*program.search.optimizers)
        super().__init__(program, settings, function.sync, device_of(optimized))
        self.function = function
        self.precision = function.precision
        self.only_output: Any = None  # Of a failed call that ran to its end.
        self.checks_weights = False  # After each call, in the wait that reads its loss.
        self.runs_to_the_end = False  # Whether even a call with bad gradients is to do so.
        self._can = self._can._replace(
            split=not self.sync.wrappers,
            lower_lr=not function.updates_by_hand,
            return_nothing=not function.needs_result,
        )
        if function.updates_by_hand:
            program.savepoint.hold(optimized)
        # Optimizers that were seen to step, but that the search for the program's state did not
        # find.
        self._strangers: WeakSet[Optimizer] = WeakSet()
        # The weights of each known optimizer that has stepped.
        self._updated: set[frozenset[Tensor]] = set()
        self._has_updated: set[Optimizer] = set()
        self._gradients = Gradients(all_parameters(self.model, self.optimizers))
        self.state.register(objects=function.objects, gradients=self._gradients)
        self._calls: list[UpdateHooks] = []  # Of the running attempt: one for each micro-batch.
        self._before: Snapshot | None = None
        self._has_loss = self._adversarial = False
        self._own_skips: set[int] = set()  # The steps that the function has passed over by itself.
        self._has_skipped = False  # Whether it has done so in the running attempt.

    def declare(self, **capabilities: Any) -> None:
        """Before the first step: what the caller knows about its function."""
        self._can = self._can._replace(**capabilities)

    def read_parameters(self) -> None:
        super().read_parameters()
        self._gradients.params = all_parameters(self.model, self.optimizers)

    def warnings(self) -> list[str | None]:
        if not (steps := self._own_skips):
            return super().warnings()
        return [
            *super().warnings(),
            f"In {len(steps)} of {self.state.step} steps, first in step {min(steps)}, the loss was "
            "NaN or infinite, and your step made no update. That was left to it.",
        ]

    def identity(self) -> dict[str, Any]:
        kinds = [type(each).__name__ for each in self.function.objects.objects]
        own: dict[str, Any] = {"the other objects": ", ".join(kinds) or "none"}
        if self.sync.wrappers:
            own["the number of processes"] = self.sync.dist.world_size
        return super().identity() | own

    def run_passes(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> Any:
        """Call the function, and return what it returns, or None if it had to be abandoned.

        For a split batch, every call but the last is abandoned at its first update, and leaves
        only its gradients. They join those of the last call, before that clips them.
        """
        step = conditions.step
        updating = partial(self.settings.updating, step=step, scale=conditions.lr_scale)
        self._calls = []
        output = None

        def before_first_update(is_last: bool, optimizer: Optimizer) -> None:
            self._check_savepoint()
            if not is_last:
                raise AbandonCall
            charted.enter_context(self.stats.watching_update(step))

        with ExitStack() as charted:
            gradients = PartGradients(self._gradients.params)
            for index, part in enumerate(batch.parts):
                on_part(index)
                if index:
                    self.finish_scaler_steps()
                is_last = index == len(batch.parts) - 1
                before = partial(before_first_update, is_last)
                reaches = partial(self.program.reaches, step)
                hooks = UpdateHooks(self.optimizers, updating, before, reaches, self._may_abandon)
                self._calls.append(hooks)
                weight = batch.weight(index)
                with (
                    nullcontext() if is_last else self.program.aside(),
                    gradients.of_a_part(weight, is_last) if batch.parts[1:] else nullcontext(),
                    suppress(AbandonCall),
                    hooks.active(),
                ):
                    output = self.function(part, conditions)
                    reaches(THE_END)
        return output

    def _may_abandon(self) -> bool:
        return self.can.redo and not self.runs_to_the_end

    def _begin(self, step: int, is_a_probe: bool = False) -> None:
        super()._begin(step)
        self._has_skipped = False
        self._calls = []
        # A step that has failed before is likely to be experimented on, so it pays for a copy.
        self._before = self.state.snapshot() if is_a_probe or self._rejections[step] else None
        self._gradients.mark()

    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        step, samples = conditions.step, sum(map(len, batch.layout))
        with self.sync.attempt(conditions.together, samples, conditions.loss_scale):
            # A rank without samples could not follow the others' updates, so none makes any.
            if not all(self.sync.agree(bool(samples))):
                return StepResult(step)
            with self._observing(step) as measured:
                measured["weights"] = self.stats.weight_norms() if stats.is_due(step) else []
                output = self.run_passes(batch, conditions, on_part)
        hooks, losses = self._calls[-1], losses_in(output)
        # A call without an update may be accumulating gradients for a later one. With a scaler
        # it may also have overflowed, which is routine.
        accumulates = not (hooks.norms or self.function.scalers)
        grads = stats.gradient_values(self._gradients.params) if accumulates else []
        on_device = {name: v.to(self.device) for name, v in losses.items() if torch.is_tensor(v)}
        measured["trained"] = stats.norms(self.stats.trained()) if self.checks_weights else []
        readings = stats.read(
            measured | {"losses": list(on_device.values()), "gradients": stats.norms(grads)}
        )
        is_finite = self.checks_weights and math.isfinite(sum(readings.pop("trained")))
        values = dict(zip(on_device, readings.pop("losses"), strict=True))
        terms = {name: values[name] if name in values else float(v) for name, v in losses.items()}
        norm, loss = math.hypot(hooks.grad_norm, *readings["gradients"]), total_of(terms)
        symptom = self._check_loss(loss, norm, batch, conditions, has_updated=bool(hooks.norms))
        if symptom and accumulates and math.isfinite(norm) and self.keeps_harmless_steps:
            symptom = self._check_own_skip(symptom, conditions)
        symptom = symptom or check_gradients(step, norm, self._gradients.params)
        if math.isfinite(norm):
            self._learn_from(output, list(losses), hooks, accumulates, len(batch.layout[-1]))
        if symptom and not self.can.redo:
            self.only_output = output
        return StepResult(
            step,
            symptom,
            loss=loss if terms and math.isfinite(loss) else math.nan,
            terms={name: value for name, value in terms.items() if name != "loss"},
            grad_norm=norm,
            readings=readings,
            output=output,
            has_finite_weights=is_finite,
        )

    def _check_own_skip(self, symptom: Symptom, conditions: Conditions) -> Symptom | None:
        """Handle a call that met a NaN loss and skipped its own update.

        That is normally no fault. After several skips in a row the weights may be to blame, so the
        symptom is reported, at doubling intervals, to have the state checked.
        """
        step = conditions.step
        self._has_skipped = True
        in_a_row = next(n for n in itertools.count(1) if step - n not in self._own_skips)
        is_due = in_a_row >= STUCK_STEPS and in_a_row.bit_count() == 1 and self.can.redo
        return replace(symptom, is_handled=True) if is_due and not conditions.is_tolerated else None

    def _learn_from(
        self, output: Any, names: list[str], hooks: UpdateHooks, accumulates: bool, rows: int
    ) -> None:
        """What a call that ran to its end shows about the function."""
        updated = set(hooks.updated)
        # Several numbers without "loss" in a name may be metrics.
        self._has_loss |= len(names) == 1 or any("loss" in name.lower() for name in names)
        for each in updated - self._has_updated:
            self._meet(each)
        if len(self._updated) > 1 and updated:
            # Optimizers that follow different gradients may be adversaries.
            together = hooks.one_backward and (len(updated) > 1 or bool(self.function.scalers))
            self._adversarial |= not (together and is_single_loss(output))
        # The user's loop may match a returned tensor to its own batch row by row. Such a batch must
        # not be split or shrunk.
        returns_rows = any(math.prod(array.shape) > 1 for array in arrays_in(output))
        returns_rows |= bool(nest.leaves(output, lambda v: type(v) is list and len(v) == rows > 2))
        self._can = self._can._replace(
            shrink_batches=self._can.shrink_batches and not returns_rows,
            split=self._can.split and not (returns_rows or accumulates),
            compare_losses=self._has_loss and not self._adversarial,
        )

    def _meet(self, optimizer: Optimizer) -> None:
        """Note an optimizer that has stepped. Give up redos if an unknown one steps in two calls.

        An optimizer that lives for one call only, as in an inner loop, has no state to restore.
        """
        if optimizer in self.optimizers:
            self._has_updated.add(optimizer)
            self._updated.add(frozenset(optimized_parameters(optimizer)))
        elif optimizer in self._strangers:
            self.program.ladder.step_down(
                Rung.REWIND,
                f"The step uses an optimizer ({type(optimizer).__name__}) that it did not have at "
                "the start.",
                "For full healing, make it first, or give each optimizer a `protect` of its own.",
            )
        else:
            self._strangers.add(optimizer)

    def _undo(self) -> None:
        intact = self.state.intact
        if self._before:
            self.state.restore(self._before)
        else:
            self.program.savepoint.restore()
            has_updated = any(hooks.updated for hooks in self._calls)
            is_exact = self._gradients.undo()
            if not (is_exact or self.can.replay):
                self._gradients.load_state_dict([None] * len(self._gradients.params))
            intact &= is_exact and not (has_updated or any(self.function.objects.changes()))
        self.state.intact = intact
        self._before = None
        self.finish_scaler_steps()

    def _update(self, result: StepResult, conditions: Conditions) -> None:
        self._before = None
        (self._own_skips.add if self._has_skipped else self._own_skips.discard)(result.step)
        result.lr = self.settings.relative_lr(result.step) * conditions.lr_scale
        if result.num_samples:
            result.output = self.function.committed(result.output)
        for scaler in self.function.scalers:
            # `scaler.update` raises the version counter of only one of the scaler's two tensors.
            # Raise both, so that a change shows without comparing their values.
            torch.autograd.graph.increment_version(tensors_of_a_scaler(scaler))

    def finish_scaler_steps(self) -> None:
        for scaler in self.function.scalers:
            finish_scaler_step(scaler)
        for optimizer in self.optimizers if self.function.scalers else ():
            for name in ("grad_scale", "found_inf"):  # `scaler.step` removes them only on success.
                vars(optimizer).pop(name, None)
