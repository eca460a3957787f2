"""The step in which we make the update: the passes, a check of their gradients, one optimizer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from harness.data.samples import Batch
from harness.state.found.program import Program
from harness.state.parts import optimized_parameters
from harness.step import stats
from harness.step.module import THE_END, Conditions, OnPart, TrainModule
from harness.step.passes import Pass, Passes
from harness.step.result import StepResult
from harness.step.settings import StepSettings
from harness.step.symptoms import check_gradients


class LossModule(TrainModule):
    def __init__(self, passes: Passes, program: Program, settings: StepSettings) -> None:
        super().__init__(program, settings, passes.sync, passes.device)
        self.passes = passes
        (self.optimizer,) = self.optimizers
        self.task = passes.task
        self.seed = passes.seed
        self.precision = passes.precision
        self.loss_scale = passes.loss_scale
        self.average = passes.average or self.average
        self.state.register(loss_scale=self.loss_scale, average=self.average, **passes.state)

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self.passes.running():
            yield

    def read_parameters(self) -> None:
        super().read_parameters()
        self.passes.read_parameters()

    @property
    def has_a_loss_per_sample(self) -> bool:
        return self.passes.has_a_loss_per_sample

    def warnings(self) -> list[str | None]:
        return [*super().warnings(), self.passes.warning()]

    def run_passes(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> list[Pass]:
        return self.passes.run(batch, conditions, on_part)

    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        step, sync = conditions.step, self.sync
        samples = sum(map(len, batch.layout))
        is_joint = conditions.together and sync.overlaps
        if not (samples or is_joint):  # Quarantine can leave a step empty.
            self._zero_grad()
            return StepResult(step)
        attempt = sync.attempt(conditions.together, samples, conditions.loss_scale)
        with self._observing(step) as measured, attempt:
            passes = self.run_passes(batch, conditions, on_part)
            if is_joint:  # This block ends with a wait for the device.
                self.passes.while_busy()
        self.program.reaches(step, THE_END)
        params = optimized_parameters(self.optimizer)
        measured |= sync.measure(params)
        if not is_joint:
            self.passes.while_busy()
        terms = dict.fromkeys(name for one in passes for name in one.terms)
        readings = stats.read(
            {
                "loss": [one.loss for one in passes],
                "per sample": [one.per_sample for one in passes if one.per_sample is not None],
                **{f"term {t}": [one.terms[t] for one in passes if t in one.terms] for t in terms},
                **measured,
            }
        )
        scale = self.passes.scale(conditions)
        losses, norm = readings.pop("loss"), sync.own_norm(readings, scale)
        result = StepResult(
            step,
            self._check_loss(sum(losses), norm, batch, conditions, has_updated=False),
            loss=sum(losses) if passes else math.nan,
            terms={name: sum(readings.pop(f"term {name}")) for name in terms},
            sample_losses=readings.pop("per sample"),
            without_gradient=sync.without_gradient(),
            grad_norm=norm,
            loss_scale=scale,
            readings=readings,
        )
        if not (result.symptom or math.isfinite(result.loss)):
            finite = list(filter(math.isfinite, losses))
            result.loss = sum(finite) * len(losses) / len(finite) if finite else math.nan
            result.sample_losses = []
        # Once a lower scale is known to fit, another trainer's scaler skips the update by itself.
        if not (conditions.precision == "fp16" and conditions.loss_scale < scale):
            result.symptom = result.symptom or check_gradients(step, norm, params)
        return result

    def _undo(self) -> None:
        self.program.savepoint.restore()
        self._zero_grad()

    def _update(self, result: StepResult, conditions: Conditions) -> None:
        self.passes.update(result, conditions)
