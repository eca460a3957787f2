"""A failing step, the means to experiment on it, and the evidence so far."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from harness.data.samples import Draw, Layout, flatten
from harness.data.storage import Patience
from harness.healing.first_weights import first_weights
from harness.healing.monitor import Monitor
from harness.healing.runner import StepRunner
from harness.state.schemas import Weighing
from harness.state.snapshots import Snapshots
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom
from harness.tracing.finding import Finding


@dataclass
class Evidence:
    symptom: Symptom
    tried: list[str] = field(default_factory=list)  # Each experiment and its result, in words.
    finding: Finding | None = None  # If an experiment has traced the fault.
    passes: int = 0  # What the experiments cost.
    infeasible: dict[int, str] = field(default_factory=dict)  # sample: reason
    holds_non_finite: bool = False  # Whether any of the samples does.
    guilty: dict[int, str] = field(default_factory=dict)  # They fail whatever the weights.
    may_load_later: list[int] = field(default_factory=list)  # Those of them that did not load.
    bug: str = ""  # Set if the program, and not the failing samples, is at fault: what is wrong.
    fragile: list[int] = field(default_factory=list)  # They fail only with these weights.
    fragile_step: bool = False  # So many samples are fragile that the whole step should be skipped.
    bad_batch: str = ""  # Why the batch as a whole seems to be at fault, if it does.
    of_the_variables: bool = False  # It is not the samples, but the program's variables.
    surplus: list[int] = field(default_factory=list)  # The bad batch is clean without these.
    clean_when_refilled: bool = False  # It fails only because samples were taken out.
    clean_redo: StepResult | None = None  # Without the guilty samples, if there are any.
    kernel_fallback: str | None = None  # If a fast kernel ran: `KernelLog.fallback`.
    storage_wait_s: float | None = None  # If the storage failed: for how long.
    storage_is_down: bool = False
    # The samples that stay unreadable while the rest of the batch loads.
    unreadable: list[int] = field(default_factory=list)
    fitting_loss_scale: float | None = None
    fitting_size: int | None = None
    fitting_parts: int = 1
    weighing: Weighing | None = None  # With which the parts give the whole batch's gradient.
    cannot_split: str = ""  # Why not.
    clean_in_fp32: bool = False
    state_at_fault: bool = False
    is_tolerable: bool = False  # The step is odd, and the model is no worse for it.
    has_run_once: bool = False  # The step may not run again, so there were no experiments.
    # The step raised, so it was run again although its side effects cannot all be undone.
    left_a_trace: bool = False
    stand_in: int | None = None  # A rank on which the same samples are clean.

    @property
    def culprits(self) -> list[int]:
        return list(self.guilty) or self.fragile


class Case:
    def __init__(
        self,
        runner: StepRunner,
        snapshots: Snapshots,
        monitor: Monitor,
        patience: Patience,
        failed: StepResult,
    ) -> None:
        assert failed.symptom is not None
        self.runner = runner
        self.module = runner.module
        self.source = runner.source
        self.state = runner.state
        self.snapshots = snapshots
        self.monitor = monitor
        self.patience = patience
        self.sample_losses = failed.sample_losses
        self.layout = runner.layout(failed.step)
        self.draws: list[Draw] = flatten(self.layout)
        self.conditions = runner.conditions()
        self.evidence = Evidence(failed.symptom, kernel_fallback=self.module.kernels.fallback)

    @property
    def symptom(self) -> Symptom:
        return self.evidence.symptom

    def use_axis(self, axis: int) -> bool:
        """Take the batch's samples from this axis, if its source can."""
        can = self.source.use_axis(axis, self.symptom.step)
        self.layout = self.runner.layout(self.symptom.step)
        self.draws = flatten(self.layout)
        return can

    def probe(self, layout: Layout, batch_of: int | None = None, **changes: Any) -> StepResult:
        """Compute the step with these samples and changed conditions, and undo it."""
        result = self.runner.probe(layout, batch_of, **changes)
        # A probe with other samples, or in fp32, may need more memory than the original step.
        # Running out of memory then says nothing about the fault, so retry in smaller parts.
        lacks_room = result.symptom and result.symptom.kind == Kind.MEMORY != self.symptom.kind
        if lacks_room and self.module.can.split and (halves := _halved(layout)) != layout:
            return self.probe(halves, batch_of, **changes)
        return result

    def note(self, experiment: str, result: Symptom | str | None) -> None:
        text = result.text if isinstance(result, Symptom) else result or "clean"
        self.evidence.tried.append(f"{experiment}: {text}.")

    def trace(self) -> Finding | None:
        self.evidence.finding = self.evidence.finding or self.runner.trace()
        return self.evidence.finding

    def without(self, samples: Collection[int]) -> Layout:
        """The layout that this step would have with these samples left out."""
        overrides, step = self.runner.overrides, self.symptom.step
        overrides = replace(
            overrides,
            left_out={step: [*overrides.left_out.get(step, ()), *samples]},
            refill_from=overrides.refill_from if self.module.can.shrink_batches else step,
        )
        return replace(self.runner, overrides=overrides).layout(step)

    def depends_on_the_weights(self) -> bool:
        """Whether the whole batch is clean with the first weights, or with random ones."""
        for shuffled in (False, True) if self.symptom.step else (True,):
            with self.first_weights(shuffled):
                symptom = self.probe(self.layout).symptom
            fault = symptom if symptom and symptom.is_fault else None
            self.note(f"Ran it with {'random' if shuffled else 'the first'} weights", fault)
            if not fault:
                return True
        return False

    def first_weights(self, shuffled: bool = False) -> AbstractContextManager[None]:
        return first_weights(self.module, self.snapshots, shuffled)


def _halved(layout: Layout) -> Layout:
    """Down to parts of two samples, which BatchNorm needs."""
    cuts = ((part, len(part) // 2 if len(part) >= 4 else 0) for part in layout)
    return [half for part, cut in cuts for half in (part[:cut], part[cut:]) if half]
