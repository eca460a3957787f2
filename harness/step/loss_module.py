"""The usual step: a loss function, one optimizer, and our precision, clipping and averaging."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from harness.config import Settings
from harness.data.samples import Batch
from harness.devices.choice import choose_device
from harness.devices.determinism import COST, Determinism
from harness.distributed import DistContext
from harness.numerics.clipping import Clipper
from harness.numerics.compiling import compiled
from harness.numerics.precision import INITIAL_SCALE, choose_precision
from harness.numerics.recurrent import recurrent_layers_in_fp32
from harness.recipe import Task
from harness.sharding import local
from harness.state.parts import all_parameters, optimized_parameters
from harness.step import stats
from harness.step.module import Conditions, OnPart, TrainModule
from harness.step.parallel.engines import choose_engine, distribute
from harness.step.parallel.gradients import GradientSync
from harness.step.parallel.replicas import Abandoned
from harness.step.passes import Pass, run_passes
from harness.step.result import StepResult
from harness.step.settings import StepSettings
from harness.step.symptoms import check_gradients, check_loss

log = logging.getLogger(__name__)


class LossModule(TrainModule):
    task: Task
    sync: GradientSync

    def __init__(
        self,
        task: Task,
        optimizer: torch.optim.Optimizer,
        settings: StepSettings,
        config: Settings,
        dist: DistContext,
    ) -> None:
        trainer = config.trainer
        self.task, self.optimizer, self.seed = task, optimizer, config.seed
        self.device = choose_device(trainer.device)
        self.precision = choose_precision(trainer.precision, self.device)
        distribute(task.model, optimizer, self.device, trainer, dist)
        super().__init__(task.model, [optimizer], settings, trainer.average_decay)
        self.loss_scale.floor = trainer.min_loss_scale
        self.loss_scale.lower_to(INITIAL_SCALE)
        self.clipper = Clipper(config.clip)
        self.state.register(clipper=self.clipper)
        self.while_busy: Callable[[], None] = lambda: None  # Called as the device computes.
        # False for a user's loop, whose arithmetic has to stay as it is without us.
        self.guards_recurrent_layers = self.precision == "bf16" and self.device.type != "cpu"
        self._determinism = Determinism(trainer.deterministic)
        self._has_sample_losses = False
        self._compiles = trainer.compile
        self._optimized = optimized_parameters(optimizer)
        self._params = all_parameters(self.model, [optimizer])
        self.sync = choose_engine(self.stats, optimizer, config, dist)

    def split_notes(self) -> list[str]:
        notes = self._notes_on_statistics()
        return notes if self._has_sample_losses else notes + super().split_notes()

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self.model.training:  # If it is, layers that the user put in eval mode stay so.
            self.model.train()
        if self._determinism.is_on:
            log.info(COST)
        with (
            super().running(),
            self._determinism.running(),
            recurrent_layers_in_fp32(self.model) if self.guards_recurrent_layers else nullcontext(),
            compiled(self.model) if self._compiles else nullcontext(),
        ):
            yield

    def warnings(self) -> list[str | None]:
        return [self._determinism.warning()]

    def run_passes(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> list[Pass]:
        self._zero_grad()
        try:
            with self._determinism.passes():
                options = self.task, batch, self.device, conditions, on_part
                return run_passes(*options, backward=self.sync.backward)
        except RuntimeError as error:
            if not self._determinism.gives_way_to(error):
                raise
        log.warning(self._determinism.warning())
        if self.sync.together:  # Some gradients have been sent.
            raise Abandoned
        self.savepoint.restore()
        return self.run_passes(batch, conditions, on_part)

    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        step, sync, samples = conditions.step, self.sync, sum(map(len, batch.layout))
        is_joint = conditions.together and sync.overlaps
        if not (samples or is_joint):  # Quarantine can leave a step empty.
            self._zero_grad()
            return StepResult(step)
        attempt = sync.attempt(conditions.together, samples, conditions.loss_scale)
        with self.stats.observing(step) as measured, attempt:
            passes = self.run_passes(batch, conditions, on_part)
            if is_joint:  # This block ends with a wait for the device.
                self.while_busy()
        if passes:
            self._has_sample_losses = passes[0].per_sample is not None
        terms = dict.fromkeys(name for one in passes for name in one.terms)
        measured |= sync.measure()
        if not is_joint:
            self.while_busy()
        readings = stats.read(
            {
                "loss": [one.loss for one in passes],
                "per sample": [one.per_sample for one in passes if one.per_sample is not None],
                **{f"term {t}": [one.terms[t] for one in passes if t in one.terms] for t in terms},
                **measured,
            }
        )
        loss, norm = sum(readings.pop("loss")), sync.own_norm(readings, conditions.loss_scale)
        return StepResult(
            step,
            check_loss(step, loss) or check_gradients(step, norm, self._optimized),
            loss=loss if passes else math.nan,
            terms={name: sum(readings.pop(f"term {name}")) for name in terms},
            sample_losses=readings.pop("per sample"),
            without_gradient=sync.without_gradient(),
            grad_norm=norm,
            loss_scale=conditions.loss_scale,
            readings=readings,
        )

    def _undo(self) -> None:
        self.savepoint.restore()
        self._zero_grad()

    def _update(self, result: StepResult, conditions: Conditions) -> None:
        step = conditions.step
        with self.settings.updating(self.optimizer, step, conditions.lr_scale):
            result.lr = float(self.optimizer.param_groups[0]["lr"])
            if result.samples:
                largest = max(result.readings["largest_gradient"], default=0)
                result.clipped = self.clipper.clip(self._grads(), result.grad_norm, largest)
                with self.stats.watching_update(step), self.sync.updating():
                    self.optimizer.step()
                self.average.update(step)
                self.loss_scale.count_clean_step()

    def _zero_grad(self) -> None:
        for param in self._params:
            param.grad = None

    def _grads(self) -> list[Tensor]:
        return [local(param.grad) for param in self._optimized if param.grad is not None]
