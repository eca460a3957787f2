"""A branch of a trial: the run replayed from a snapshot, under overrides of its own."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from harness.healing.incidents import Cause, Unhealable
from harness.healing.overrides import Overrides
from harness.healing.transaction import Transaction
from harness.healing.trials.replays import Measurement
from harness.state.registry import Snapshot
from harness.state.schemas import Incident
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom

# Their remedies hold for all branches, so their incidents stay even if the branch is dropped.
SHARED_CAUSES = (Cause.BAD_SAMPLE, Cause.OUT_OF_MEMORY, Cause.STORAGE, Cause.BAD_MACHINE)


@dataclass
class Branch:
    overrides: Overrides
    state: Snapshot  # Where it stands now.
    results: list[StepResult] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    symptoms: dict[Kind, Symptom] = field(default_factory=dict)  # The first of each kind.

    def __post_init__(self) -> None:
        self.start: int = self.state["step"]
        self._reached: Measurement | None = None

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

        if self._reached and (self.state["step"] >= until or shows(stop_on)):
            return replace(self._reached, trial_steps=log.trial_steps)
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
            new = log.withdraw_after(known)
            log.incidents += [i for i in new if i["cause"] in SHARED_CAUSES]
            self.incidents += [i for i in new if i["cause"] not in SHARED_CAUSES]
        symptoms = self.symptoms.values()
        self._reached = measure(main, self.overrides, self.start, self.results, symptoms)
        return self._reached

    def rehearse(
        self, main: Transaction, poll: Callable[[], None], steps: Iterable[int]
    ) -> Measurement:
        """Train on batches out of their order, for their losses. The branch itself stays put."""
        runner = replace(main.runner, overrides=self.overrides.fork(self.start))
        transaction = replace(main, runner=runner, config=replace(main.config, enabled=False))
        results = []
        runner.state.restore(self.state)
        with suppress(Unhealable):  # A fault ends it. No replay could lead back to this state.
            for step in steps:
                runner.state.step = step
                poll()
                runner.log.trial_steps += 1
                if isinstance(result := transaction.run(heed_alarms=False), Symptom):
                    break
                results.append(replace(result, output=None))
        runner.module.reject()
        return measure(main, self.overrides, self.start, results, ())

    def _step(self, transaction: Transaction) -> list[Symptom]:
        try:
            result = transaction.run(heed_alarms=Kind.STATISTICS not in self.symptoms)
        except Unhealable as failure:
            if failure.cause in (Cause.STORAGE, Cause.BAD_MACHINE):  # No fault of this branch.
                raise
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


def measure(
    main: Transaction,
    overrides: Overrides,
    start: int,
    results: Iterable[StepResult],
    symptoms: Iterable[Symptom],
) -> Measurement:
    """Of the present state, which `results` have led to from step `start`."""
    runner, step = main.runner, main.runner.state.step
    trained = [result for result in results if result.samples]
    compared = trained if runner.module.has_objective else []
    return Measurement(
        start,
        step,
        overrides.lr_scale(max(start, step - 1)),
        {result.step: result.loss for result in compared if result.has_loss},
        tuple(symptoms),
        main.monitor.sizes.growth(),
        runner.log.trial_steps,
        {result.step: result.grad_norm for result in trained},
        main.monitor.state_norms(),
    )
