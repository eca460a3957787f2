"""Runs the detectors after each step, and examines the whole state before it is relied on."""

from harness.engine import gauges
from harness.engine.step import Engine, Outcome
from harness.engine.symptoms import Kind, Symptom
from harness.healing.detectors import LossDetector, SizeDetector
from harness.healing.ledger import Ledger


class Monitor:
    def __init__(self, engine: Engine, ledger: Ledger) -> None:
        self.engine = engine
        self.ledger = ledger
        self.loss = LossDetector()
        self.sizes = SizeDetector(engine.gauges)
        engine.state.register(loss_detector=self.loss, size_detector=self.sizes)

    def observe(self, outcome: Outcome) -> list[Symptom]:
        """Alarms after a committed step. A rejected one never gets here."""
        if not outcome.num_samples:
            return []
        tolerance = self.ledger.tolerance
        alarms = [
            *self.sizes.observe(outcome, tolerance),
            *self.loss.observe(outcome.step, outcome.loss, tolerance),
        ]
        return [alarm for alarm in alarms if not self.ledger.is_muted(alarm)]

    def examine(self) -> Symptom | None:
        """Check weights, buffers and optimizer state before a snapshot, evaluation or save."""
        state, meters = self.engine.state, self.engine.gauges
        if broken := state.non_finite():
            more = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
            return Symptom(Kind.STATE, state.step, f"non-finite values in {broken[0]}{more}")
        norms = gauges.read({"norms": meters.weight_norms() + meters.variance_norms()})["norms"]
        jolts = self.sizes.jolt(state.step, norms, self.ledger.tolerance)
        return next((jolt for jolt in jolts if not self.ledger.is_muted(jolt)), None)
