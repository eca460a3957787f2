"""Runs the detectors after each step, and checks the whole state before it is relied on."""

from harness.distributed import DistContext
from harness.healing.curves import EARLY_STEPS, has_fallen
from harness.healing.detectors import LossDetector, SizeDetector
from harness.healing.incidents import IncidentLog
from harness.healing.suspects import SampleLosses
from harness.step import stats
from harness.step.module import TrainModule
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom


class Monitor:
    def __init__(
        self, module: TrainModule, num_samples: int, dist: DistContext, log: IncidentLog
    ) -> None:
        self.module = module
        self.dist = dist
        self.log = log
        self.loss = LossDetector()
        self.sizes = SizeDetector(module.stats)
        self.sample_losses = SampleLosses(num_samples)
        module.state.register(
            loss_detector=self.loss, size_detector=self.sizes, sample_losses=self.sample_losses
        )

    def observe(self, result: StepResult) -> list[Symptom]:
        """Alarms after a committed step. A rejected one never gets here."""
        if not result.num_samples:
            return []
        self.sample_losses.observe(result)
        alarms = list(self.sizes.observe(result, self.log.tolerance))
        if self.module.has_objective and result.has_loss:
            alarms += self.loss.observe(result.step, result.loss, self.log.tolerance)
        # If the labels are noise, a constant output is the best one, and so no collapse.
        if result.step >= EARLY_STEPS and not has_fallen(self.loss.start, self.loss.best):
            alarms = [alarm for alarm in alarms if alarm.kind != Kind.COLLAPSE]
        return [alarm for alarm in alarms if not self.log.is_muted(alarm)]

    def check_state(self) -> Symptom | None:
        """Check weights, buffers and optimizer state before a snapshot, evaluation or save."""
        module, dist, step = self.module, self.dist, self.module.state.step
        symptom = None
        if broken := module.state.non_finite():
            more = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
            symptom = Symptom(Kind.STATE, step, f"non-finite values in {broken[0]}{more}")
        if symptom := dist.first(symptom and symptom.seen_in(dist)):
            return symptom
        own = {"weights": module.stats.weight_norms(), "variances": module.stats.variance_norms()}
        norms = dist.all_gather(stats.read(own))
        if split := module.sync.compare(step, dict(enumerate(n["weights"] for n in norms))):
            return split
        sizes = norms[0]["weights"] + norms[0]["variances"]
        jolts = self.sizes.jolt(step, sizes, self.log.tolerance)
        return next((jolt for jolt in jolts if not self.log.is_muted(jolt)), None)
