"""A branch of a trial: the run replayed from a snapshot, under overrides of its own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from harness.healing.incidents import Cause, Unhealable
from harness.healing.lr_decision import Measurement
from harness.healing.overrides import Overrides
from harness.healing.transaction import Transaction
from harness.state.registry import Snapshot
from harness.state.schemas import Incident
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom

# Their remedies hold for all branches, so their incidents stay even if the branch is dropped.
SHARED_CAUSES = (Cause.BAD_SAMPLE, Cause.OUT_OF_MEMORY)


@dataclass
class Branch:
    overrides: Overrides
    state: Snapshot  # Where it stands now.
    results: list[StepResult] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    symptoms: dict[Kind, Symptom] = field(default_factory=dict)  # The first of each kind.

    def __post_init__(self) -> None:
        self.start: int = self.state["step"]

    def advance(
        self,
        main: Transaction,
        poll: Callable[[], None],
        until: int,
        stop_on: Collection[Kind] = (),
    ) -> Measurement:
        """Run on to step `until`, or to a fault, or to an alarm in `stop_on`.

        `main` is the run's own transaction. `poll` raises when the run has been asked to stop.
        """
        runner = replace(main.runner, overrides=self.overrides)
        transaction = replace(main, runner=runner, base=lambda: self.state)
        state, log, known = runner.state, runner.log, len(runner.log.incidents)

        def shows(kinds: Collection[Kind] = ()) -> bool:
            return any(s.is_fault or s.kind in kinds for s in self.symptoms.values())

        state.restore(self.state)
        try:
            while state.step < until and not shows(stop_on):
                poll()
                log.trial_steps += 1
                for symptom in self._step(transaction):
                    self.symptoms.setdefault(symptom.kind, symptom)
            if not shows() and (found := main.monitor.check_state()):
                self.symptoms.setdefault(found.kind, found)
            self.state = state.snapshot()
        finally:
            new = log.incidents[known:]
            log.incidents[known:] = [i for i in new if i["cause"] in SHARED_CAUSES]
            self.incidents += [i for i in new if i["cause"] not in SHARED_CAUSES]
        compared = self.results if runner.module.has_objective else []
        return Measurement(
            self.start,
            state.step,
            self.overrides.lr_scale(state.step - bool(self.results)),
            {result.step: result.loss for result in compared if result.has_loss},
            tuple(self.symptoms.values()),
            main.monitor.sizes.growth(),
            log.trial_steps,
        )

    def _step(self, transaction: Transaction) -> list[Symptom]:
        try:
            result = transaction.run(heed_alarms=Kind.STATISTICS not in self.symptoms)
        except Unhealable as failure:
            symptom = failure.symptom
            return [
                symptom if symptom.is_fault else Symptom(Kind.STATE, symptom.step, str(failure))
            ]
        if isinstance(result, Symptom):
            return [result]
        # Only the last output can still be returned to the user, and each may be large.
        if result.samples and (last := next((r for r in self.results[::-1] if r.samples), None)):
            last.output = None
        self.results.append(result)
        return transaction.monitor.observe(result)
