"""An arm of a trial: the run replayed from a snapshot under a plan of its own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from harness.engine.outcome import Outcome
from harness.engine.plan import Plan
from harness.engine.state import Snapshot
from harness.engine.symptoms import Kind, Symptom
from harness.healing.ledger import Cause, Incident, Unhealable
from harness.healing.monitor import Monitor
from harness.healing.step_healer import StepHealer

# These change the facts that all arms share, so they stand even if their arm is dropped.
SHARED_CAUSES = (Cause.BAD_SAMPLE, Cause.OUT_OF_MEMORY)


@dataclass
class Arm:
    plan: Plan
    state: Snapshot  # Where it stands now.
    outcomes: list[Outcome] = field(default_factory=list)
    symptoms: dict[Kind, Symptom] = field(default_factory=dict)  # The first of each kind.
    incidents: list[Incident] = field(default_factory=list)
    growth: float = 1.0  # Of the weight that has grown most since step 0.

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def lr_scale(self) -> float:
        return self.plan.lr_scale(self.step - 1 if self.outcomes else self.step)

    @property
    def fault(self) -> Symptom | None:
        return next((s for s in self.symptoms.values() if s.is_fault), None)

    @property
    def losses(self) -> dict[int, float]:
        return {o.step: o.loss for o in self.outcomes if o.num_samples}

    def shows(self, kinds: Collection[Kind]) -> bool:
        return self.fault is not None or any(kind in kinds for kind in self.symptoms)


class ArmRunner:
    def __init__(self, steps: StepHealer, monitor: Monitor, poll: Callable[[], None]) -> None:
        self.steps = steps
        self.engine = steps.engine
        self.monitor = monitor
        self.poll = poll  # Raises when the run has been asked to stop.

    def run(self, arm: Arm, until: int, stop_on: Collection[Kind] = ()) -> Arm:
        """Take an arm on to step `until`, or to a fault, or to an alarm in `stop_on`."""
        engine, ledger = self.engine, self.steps.ledger
        own_plan, known = engine.plan, len(ledger.incidents)
        engine.plan = arm.plan
        engine.state.restore(arm.state)
        try:
            while engine.state.step < until and not arm.shows(stop_on):
                self.poll()
                ledger.trial_steps += 1
                for symptom in self._step(arm):
                    arm.symptoms.setdefault(symptom.kind, symptom)
            if not arm.fault and (found := self.monitor.examine()):
                arm.symptoms.setdefault(found.kind, found)
            arm.state, arm.growth = engine.state.snapshot(), self.monitor.sizes.growth()
        finally:
            engine.plan = own_plan
            new = ledger.incidents[known:]
            ledger.incidents[known:] = [i for i in new if i["cause"] in SHARED_CAUSES]
            arm.incidents += [i for i in new if i["cause"] not in SHARED_CAUSES]
        return arm

    def adopt(self, arm: Arm) -> None:
        """Make an arm the run itself, so that its steps need not be taken again."""
        self.steps.ledger.trial_steps += self.engine.state.step - arm.step
        self.engine.plan = arm.plan
        self.engine.state.restore(arm.state)
        for found in arm.incidents:
            self.steps.ledger.record(found)

    def _step(self, arm: Arm) -> list[Symptom]:
        try:
            result = self.steps.step(heed_alarms=Kind.STATISTICS not in arm.symptoms)
        except Unhealable as failure:
            symptom = failure.symptom
            return [
                symptom if symptom.is_fault else Symptom(Kind.STATE, symptom.step, str(failure))
            ]
        if isinstance(result, Symptom):
            return [result]
        arm.outcomes.append(result)
        return self.monitor.observe(result)
