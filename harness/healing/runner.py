"""Run the next step under a set of overrides: where a source and a module meet."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from harness.data.samples import Batch, Layout
from harness.data.source import BatchSource
from harness.data.weighing import weigh
from harness.distributed import DistContext
from harness.errors import ProcessLost, describe, is_dead_device
from harness.healing.incidents import IncidentLog
from harness.healing.overrides import Overrides
from harness.process.shadowing import shadowed
from harness.state.registry import Snapshot, StateRegistry
from harness.step.module import Conditions, Observer, OnPart, TrainModule
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom
from harness.tracing.explain import trace_passes
from harness.tracing.finding import Finding, conclude
from harness.tracing.tracer import Tracer


@dataclass(frozen=True)
class StepRunner:
    """Each branch of a trial has a runner of its own, which differs only in its overrides."""

    module: TrainModule
    source: BatchSource
    dist: DistContext
    log: IncidentLog
    overrides: Overrides

    @property
    def state(self) -> StateRegistry:
        return self.module.state

    def layout(self, step: int, rank: int | None = None) -> Layout:
        """This rank's micro-batches or, if the source has all ranks' samples, another's."""
        return self.overrides.apply(step, self._wholes(step, rank), self.source.sizes)

    def _wholes(self, step: int, rank: int | None = None) -> Layout:
        source, overrides = self.source, self.overrides
        if rank is None and step not in overrides.stand_ins:
            return source.layout(step)
        ranks = overrides.parts_for(self.dist.rank if rank is None else rank, step)
        return [part for each in ranks for part in source.layout_of(each, step)]

    def _load(self, step: int, layout: Layout, upcoming: Iterable[Layout] | None = None) -> Batch:
        batch, weighing = self.source.load(step, layout, upcoming), self.overrides.weighing
        return weigh(batch, self._wholes(step), weighing) if weighing else batch

    def conditions(self, together: bool = False) -> Conditions:
        module, overrides, step = self.module, self.overrides, self.state.step
        precision = "fp32" if overrides.in_fp32(step) else module.precision
        return Conditions(
            module.seed,
            step,
            precision,
            loss_scale=module.loss_scale.value if precision == "fp16" else 1.0,
            rank=self.dist.rank,
            lr_scale=overrides.lr_scale(step),
            reference_kernels=overrides.uses_reference_kernels(step),
            is_tolerated=step in overrides.tolerated_steps,
            together=together,
        )

    def compute(
        self,
        layout: Layout | None = None,
        conditions: Conditions | None = None,
        batch_of: int | None = None,
    ) -> StepResult:
        """The next step, or an experiment on it with other samples, conditions or another batch."""
        step, upcoming = self.state.step, None
        self.log.steps_computed += 1
        if layout is None:
            layout, upcoming = self.layout(step), map(self.layout, itertools.count(step + 1))
        try:
            with self.source.waiting():
                batch = self._load(step if batch_of is None else batch_of, layout, upcoming)
        except Exception as error:
            if conditions and conditions.together:
                self.module.sync.withdraw()
            return StepResult(step, Symptom(Kind.LOAD, step, describe(error), error))
        return self.module.compute(batch, conditions or self.conditions())

    def probe(
        self,
        layout: Layout | None = None,
        batch_of: int | None = None,
        observer: Observer | None = None,
        **changes: Any,
    ) -> StepResult:
        """Compute the next step by this rank alone, with changed conditions, and undo it."""
        with shadowed(self.module, observer=observer):
            result = self.compute(layout, replace(self.conditions(), **changes), batch_of)
        self.module.reject()
        return result

    @contextmanager
    def experiment(self) -> Iterator[Snapshot]:
        """Whatever runs in this block leaves no trace, in the state or in the output."""
        with self.state.preserved() as before, self.module.program.hidden():
            yield before

    def bare_passes(self, layout: Layout) -> Callable[[OnPart], Any]:
        """Load and prepare the next step, and return a function that runs its passes.

        That function checks nothing and undoes nothing, so call both inside `experiment`.
        """
        batch, conditions = self._load(self.state.step, layout), self.conditions()
        self.module.prepare(batch, conditions)
        return partial(self.module.run_passes, batch, conditions)

    def trace(self) -> Finding | None:
        """Find the next step's first bad operation, and leave the state as it was."""
        tracer = self.run_traced(self.layout(self.state.step))
        return conclude(tracer) if tracer else None

    def run_traced(self, layout: Layout) -> Tracer | None:
        """None if it could not be traced, which is better than a failure of the diagnosis."""

        def prepare() -> Callable[[OnPart], object]:
            self.state.restore(before)
            return self.bare_passes(layout)

        try:
            ids = [[self.source.id(draw.sample) for draw in part] for part in layout]
            with self.experiment() as before:
                return trace_passes(self.module.model, prepare, ids)
        except Exception as error:
            if is_dead_device(error) or isinstance(error, ProcessLost):
                raise
            return None
