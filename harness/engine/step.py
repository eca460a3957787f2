"""A step is a transaction: `compute`, a vote, then either `commit` or `reject`.

`compute` is local and repeatable. It changes only gradients and buffers, and `reject` undoes
both. Nothing here knows why a step might be rejected.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from harness.config import Settings
from harness.data.feed import Feed
from harness.data.order import Order
from harness.data.samples import Batch, Layout, Samples, flatten
from harness.engine import gauges
from harness.engine.outcome import Outcome
from harness.engine.passes import Conditions, Pass, run_passes
from harness.engine.plan import Plan
from harness.engine.state import TrainState
from harness.engine.symptoms import Kind, Symptom, error_symptom, non_finite_symptom
from harness.errors import InputError, describe, is_dead_device
from harness.numerics.compiling import compiled
from harness.numerics.ctc import KernelLog
from harness.numerics.precision import choose_device, choose_precision
from harness.numerics.schedule import Schedule, make_schedule
from harness.recipe import Task
from harness.team import Team

# A running variance that grows this much in one step spoils evaluation for dozens of steps.
STATISTICS_JUMP = 50.0
VARIANCE_FLOOR = 1e-3  # Growth from next to nothing is no jump.


class Engine:
    def __init__(
        self,
        task: Task,
        optimizer: torch.optim.Optimizer,
        samples: Samples,
        settings: Settings,
        schedule: Schedule | None = None,
        team: Team | None = None,
        order: Order | None = None,
    ) -> None:
        config = settings.trainer
        self.task = task
        self.samples = samples
        self.seed = settings.seed
        self.team = team or Team()
        self.compiles = config.compile
        self.device = choose_device(config.device)
        self.precision = choose_precision(config.precision, self.device)
        self.model = task.model.to(self.device)
        self.optimizer = optimizer
        self.base_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        self.order = order or Order(
            samples,
            settings.data.batch_size,
            config.accumulate,
            self.seed,
            settings.processes or self.team.size,
        )
        self.total_steps = config.max_steps or config.max_epochs * self.order.steps_per_epoch
        self.schedule = schedule or make_schedule(settings.schedule, self.total_steps)
        self.feed = Feed(samples, self.seed, settings.data)
        self.state = TrainState(self.model, optimizer, settings)
        self.plan = Plan()
        self.gauges = gauges.Gauges(self.model)
        self.kernels = KernelLog()
        self.steps_computed = 0  # Including all that were rejected or rolled back.
        self._restore_buffers = self.state.remember_buffers()
        # A loss may have parameters of its own, which only the optimizer knows.
        self.optimized = [p for group in optimizer.param_groups for p in group["params"]]
        self._params = list(dict.fromkeys([*self.optimized, *self.model.parameters()]))

    @property
    def extra_steps(self) -> int:
        return self.steps_computed - self.state.step

    @contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards the workers are gone, and the optimizer has its own LRs again."""
        if not self.model.training:  # Otherwise layers that the user has frozen stay so.
            self.model.train()
        try:
            with self.kernels.active(), compiled(self.model) if self.compiles else nullcontext():
                yield
        finally:
            self.feed.close()
            self.restore_lrs()

    def layout(self, step: int) -> Layout:
        """This process's micro-batches."""
        return self.plan.apply(step, self.dealt(step), self.samples.sizes)

    def dealt(self, step: int) -> Layout:
        """The same before healing has taken any sample out."""
        return self.order.deal(self.order.layout(step), self.team.rank, self.team.size)

    def conditions(self) -> Conditions:
        step = self.state.step
        precision = "fp32" if self.plan.in_fp32(step) else self.precision
        scale = self.state.loss_scale.value if precision == "fp16" else 1.0
        return Conditions(self.seed, step, precision, scale, self.team.rank)

    def compute(
        self, layout: Layout | None = None, conditions: Conditions | None = None
    ) -> Outcome:
        """Gradients for the next step, or for an experiment with other samples or conditions."""
        conditions = conditions or self.conditions()
        step = conditions.step
        self.steps_computed += 1
        self._restore_buffers = self.state.remember_buffers()
        try:
            if layout is None:
                upcoming = map(self.layout, itertools.count(step + 1))
                batch = self.feed.batch(self.layout(step), upcoming)
            else:
                batch = self.feed.load(layout)
        except Exception as error:
            return Outcome(step, Symptom(Kind.LOAD, step, describe(error), error))
        self.zero_grad()
        if not batch.parts:
            return Outcome(step)
        self.kernels.avoid_cudnn = self.plan.avoids_cudnn(step)
        passes: list[Pass] = []
        try:
            variances = self.gauges.variance_norms()
            with self.gauges.output_spread(gauges.is_due(step)) as spread:
                for done in run_passes(self.task, batch, self.device, conditions):
                    passes.append(done)
            return self._measure(batch, conditions, passes, variances, spread)
        except Exception as error:
            if is_dead_device(error):
                raise
            return Outcome(step, error_symptom(error, step, min(len(passes), len(batch.parts) - 1)))

    def reject(self) -> None:
        self._restore_buffers()
        self.zero_grad()

    def commit(self, outcome: Outcome) -> Outcome:
        state = self.state
        clipped, backoff = False, self.plan.lr_scale(state.step)
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            raise InputError(
                "A parameter group was added during the run, which a rollback could not undo. "
                "Give the optimizer every parameter at the start, and unfreeze with requires_grad."
            )
        self.set_lrs(state.step, backoff)
        if outcome.num_samples:  # Quarantine can leave a step empty.
            largest = outcome.readings["largest_gradient"]
            clipped = state.clipper.clip(self.grads(), outcome.grad_norm, max(largest, default=0))
            with self.gauges.watching_update(state.step):
                self.optimizer.step()
            state.average.update(state.step)
            state.loss_scale.count_clean_step()
        state.step += 1
        lr = float(self.optimizer.param_groups[0]["lr"])
        return replace(outcome, lr=lr, lr_scale=backoff, clipped=clipped)

    def set_lrs(self, step: int, backoff: float) -> None:
        factor = self.schedule(step) * backoff
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = base * factor

    def restore_lrs(self) -> None:
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=False):
            group["lr"] = base

    def zero_grad(self) -> None:
        for param in self._params:
            param.grad = None

    def grads(self) -> list[Tensor]:
        return [param.grad for param in self.optimized if param.grad is not None]

    def gradient_gauges(self) -> dict[str, list[Tensor]]:
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad in self.grads()]
        by_value = self.state.clipper.config.mode == "value"
        return {
            "gradients": gauges.norms(values),
            "largest_gradient": [v.abs().max() for v in values] if by_value else [],
        }

    def _measure(
        self,
        batch: Batch,
        conditions: Conditions,
        passes: list[Pass],
        variances_before: list[Tensor],
        spread: list[Tensor],
    ) -> Outcome:
        if conditions.loss_scale != 1:
            torch._foreach_mul_(self.grads(), 1 / conditions.loss_scale)
        terms = dict.fromkeys(name for one in passes for name in one.terms)
        readings = gauges.read(
            {
                "loss": [one.share for one in passes],
                "each": [one.each for one in passes if one.each is not None],
                **{f"term {t}": [one.terms[t] for one in passes if t in one.terms] for t in terms},
                **self.gradient_gauges(),
                "layers": self.gauges.layer_sizes(conditions.step),
                "variances_before": variances_before,
                "variances": self.gauges.variance_norms(),
                "weights": self.gauges.weight_norms() if gauges.is_due(conditions.step) else [],
                "spread": spread,
            }
        )
        growths = {
            name: after / max(before, VARIANCE_FLOOR) if math.isfinite(after) else math.inf
            for name, before, after in zip(
                self.gauges.norm_layer_names,
                readings["variances_before"],
                readings["variances"],
                strict=True,
            )
        }
        outcome = Outcome(
            conditions.step,
            samples=[draw.sample for draw in flatten(batch.layout)],
            loss=sum(readings.pop("loss")),
            terms={name: sum(readings.pop(f"term {name}")) for name in terms},
            sample_losses=readings.pop("each"),
            without_gradient=[i for i, param in enumerate(self.optimized) if param.grad is None],
            grad_norm=math.hypot(*readings["gradients"]),
            loss_scale=conditions.loss_scale,
            variance_growth=max(growths.values(), default=1.0),
            readings=readings,
        )
        outcome.symptom = self._judge(outcome, max(growths, key=growths.__getitem__, default=""))
        return outcome

    def _judge(self, outcome: Outcome, layer: str) -> Symptom | None:
        step, growth = outcome.step, outcome.variance_growth
        if not math.isfinite(outcome.loss):
            return non_finite_symptom(Kind.LOSS, step, "loss", outcome.loss)
        if not math.isfinite(outcome.grad_norm):
            return non_finite_symptom(Kind.GRADIENT, step, "gradient", outcome.grad_norm)
        if not math.isfinite(growth):
            return Symptom(Kind.STATE, step, f"non-finite running variance in {layer}")
        if growth > STATISTICS_JUMP and step not in self.plan.tolerated_steps:
            text = f"{growth:.3g}-fold jump in the running variance of {layer}"
            return Symptom(Kind.STATISTICS, step, text)
        return None
