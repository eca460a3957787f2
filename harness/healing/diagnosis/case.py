"""A failing step, the means to experiment on it, and the evidence so far."""

from dataclasses import dataclass, field, replace
from typing import Any

from harness.data.samples import Layout
from harness.healing.runner import StepRunner
from harness.state.snapshots import Snapshots
from harness.step.result import StepResult
from harness.step.symptoms import Symptom


@dataclass
class Evidence:
    symptom: Symptom
    tried: list[str] = field(default_factory=list)  # Each experiment and its result, in words.
    infeasible: dict[int, str] = field(default_factory=dict)  # sample: reason
    guilty: dict[int, str] = field(default_factory=dict)  # They fail whatever the weights.
    fragile: list[int] = field(default_factory=list)  # They fail only with these weights.
    lone: bool = False  # The fragile sample is all that quarantine left of its batch.
    bad_batch: str = ""  # Why the batch as a whole seems to be at fault, if it does.
    clean_when_refilled: bool = False  # It fails only because samples were taken out.
    clean_redo: StepResult | None = None
    kernel_fallback: str | None = None  # If a fast kernel ran: `KernelLog.fallback`.
    fitting_loss_scale: float | None = None
    fitting_size: int | None = None
    fitting_parts: int = 1
    cannot_split: bool = False
    clean_in_fp32: bool = False
    state_at_fault: bool = False

    @property
    def culprits(self) -> list[int]:
        return list(self.guilty) or self.fragile


class Case:
    def __init__(self, runner: StepRunner, snapshots: Snapshots, symptom: Symptom) -> None:
        self.runner = runner
        self.module, self.source, self.state = runner.module, runner.source, runner.state
        self.snapshots = snapshots
        self.layout = runner.layout(symptom.step)
        self.conditions = runner.conditions()
        self.evidence = Evidence(symptom, kernel_fallback=self.module.kernels.fallback)

    @property
    def symptom(self) -> Symptom:
        return self.evidence.symptom

    def probe(self, layout: Layout, batch_of: int | None = None, **changes: Any) -> StepResult:
        """Compute the step with these samples and changed conditions, and undo it."""
        result = self.runner.compute(layout, replace(self.conditions, **changes), batch_of)
        self.module.reject()
        return result

    def note(self, experiment: str, result: Symptom | str | None) -> None:
        text = result.text if isinstance(result, Symptom) else result or "clean"
        self.evidence.tried.append(f"{experiment}: {text}.")

    def use_last_good_weights(self) -> bool:
        snapshot = self.snapshots.last_good(self.symptom.step)
        if snapshot:
            self.state.parts["model"].load_state_dict(snapshot["model"])
        return snapshot is not None
