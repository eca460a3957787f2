"""Runs the detectors after each step, and examines the whole state before it is relied on."""

from harness.engine import gauges
from harness.engine.agreement import Agreement
from harness.engine.outcome import Outcome
from harness.engine.symptoms import Kind, Symptom
from harness.healing.detectors import LossDetector, SizeDetector
from harness.healing.ledger import Ledger
from harness.healing.suspects import SampleLosses
from harness.healing.verdict import EARLY_STEPS, has_fallen


class Monitor:
    def __init__(self, agreement: Agreement, ledger: Ledger) -> None:
        self.agreement = agreement
        self.engine = engine = agreement.engine
        self.ledger = ledger
        self.loss = LossDetector()
        self.sizes = SizeDetector(engine.gauges)
        self.sample_losses = SampleLosses(len(engine.samples))
        engine.state.register(
            loss_detector=self.loss, size_detector=self.sizes, sample_losses=self.sample_losses
        )

    def observe(self, outcome: Outcome) -> list[Symptom]:
        """Alarms after a committed step. A rejected one never gets here."""
        if not outcome.num_samples:
            return []
        self.sample_losses.observe(outcome)
        tolerance = self.ledger.tolerance
        alarms = [
            *self.sizes.observe(outcome, tolerance),
            *self.loss.observe(outcome.step, outcome.loss, tolerance),
        ]
        # Where there is nothing to learn, outputs that slowly become constant are the right ones.
        learned = has_fallen(self.loss.start, self.loss.best)
        if not learned and outcome.step >= EARLY_STEPS:
            alarms = [alarm for alarm in alarms if alarm.kind != Kind.COLLAPSE]
        return [alarm for alarm in alarms if not self.ledger.is_muted(alarm)]

    def examine(self) -> Symptom | None:
        """Check weights, buffers and optimizer state before a snapshot, evaluation or save."""
        state, meters, team = self.engine.state, self.engine.gauges, self.engine.team
        symptom = None
        if broken := state.non_finite():
            more = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
            symptom = Symptom(Kind.STATE, state.step, f"non-finite values in {broken[0]}{more}")
            symptom = symptom.seen_in(team)
        if symptom := team.first(symptom):
            return symptom
        own = gauges.read({"weights": meters.weight_norms(), "variances": meters.variance_norms()})
        norms = team.gather(own)
        if split := self.agreement.compare(
            state.step, dict(enumerate(n["weights"] for n in norms))
        ):
            return split
        sizes = norms[0]["weights"] + norms[0]["variances"]
        jolts = self.sizes.jolt(state.step, sizes, self.ledger.tolerance)
        return next((jolt for jolt in jolts if not self.ledger.is_muted(jolt)), None)
