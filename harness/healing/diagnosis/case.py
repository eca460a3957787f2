"""A failing step, the means to experiment on it, and the evidence so far."""

from dataclasses import dataclass, field, replace
from typing import Any

from harness.data.samples import Layout
from harness.engine.outcome import Outcome
from harness.engine.step import Engine
from harness.engine.symptoms import Symptom
from harness.healing.snapshots import Snapshots


@dataclass
class Evidence:
    symptom: Symptom
    tried: list[str] = field(default_factory=list)  # Each experiment and its result, in words.
    infeasible: dict[int, str] = field(default_factory=dict)  # sample: reason
    guilty: dict[int, str] = field(default_factory=dict)  # They fail whatever the weights.
    fragile: list[int] = field(default_factory=list)  # They fail only here and now.
    lone: bool = False  # The fragile sample is all that quarantine left of its batch.
    clean_redo: Outcome | None = None
    ran_cudnn_ctc: bool = False
    fitting_loss_scale: float | None = None
    fitting_size: int | None = None
    fitting_parts: int = 1
    clean_in_fp32: bool = False
    state_at_fault: bool = False

    @property
    def culprits(self) -> list[int]:
        return list(self.guilty) or self.fragile


class Case:
    def __init__(self, engine: Engine, snapshots: Snapshots, symptom: Symptom) -> None:
        self.engine = engine
        self.snapshots = snapshots
        self.layout = engine.layout(symptom.step)
        self.conditions = engine.conditions()
        self.evidence = Evidence(symptom, ran_cudnn_ctc=engine.kernels.last == "cuDNN")

    @property
    def symptom(self) -> Symptom:
        return self.evidence.symptom

    def probe(self, layout: Layout, **changes: Any) -> Outcome:
        """Compute the step with these samples and changed conditions, and undo it."""
        outcome = self.engine.compute(layout, replace(self.conditions, **changes))
        self.engine.reject()
        return outcome

    def note(self, experiment: str, result: Symptom | str | None) -> None:
        text = result.text if isinstance(result, Symptom) else result or "clean"
        self.evidence.tried.append(f"{experiment}: {text}.")

    def use_last_good_weights(self) -> bool:
        snapshot = self.snapshots.last_good(self.symptom.step)
        if snapshot:
            self.engine.state.parts["model"].load_state_dict(snapshot["model"])
        return snapshot is not None
