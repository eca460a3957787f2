"""Run the replays that `decide` asks for, from ever further back. Test for harmful writes."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from harness.data.samples import flatten
from harness.errors import Interrupted
from harness.healing.classes import Classes, classes_of, is_rare
from harness.healing.curves import Baseline, is_hurt
from harness.healing.drift import drifting_layers, harmful_writes
from harness.healing.incidents import Unhealable
from harness.healing.scales import REPEATS, TREND_STEPS
from harness.healing.transaction import Transaction
from harness.healing.trials.branches import Branch, measure
from harness.healing.trials.decision import decide
from harness.healing.trials.replays import (
    Conclusion,
    Measurement,
    ReplayRequest,
    TrialContext,
    Verdict,
)
from harness.healing.trials.stretches import CALM_STEPS
from harness.state.registry import Snapshot
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom

# The most times that a trial may move its start further back. See `Snapshots.target`.
MAX_DEPTH = 3


@dataclass
class TrialResult:
    verdict: Verdict
    branch: Branch  # The one to go on with; otherwise the control.
    tried: list[str]
    drifting: dict[str, float] = field(default_factory=dict)  # Layer: its growth at LR zero.

    def grows_to_its_optimum(self, baseline: Baseline) -> bool:
        """Weights have to grow far to reach large targets. Then the loss falls as they do."""
        curve = {each.step: each.loss for each in self.branch.results if each.has_loss}
        return not self.drifting and bool(curve) and not is_hurt(curve, baseline)


class Trial:
    def __init__(self, main: Transaction, symptom: Symptom, history: Iterable[StepResult]) -> None:
        """`history` holds the steps that the run has committed lately."""
        self.main = main
        self.runner = main.runner
        self.snapshots = main.snapshots
        self.symptom = symptom
        self.tried = list(symptom.tried)
        self.has_own_targets = False  # As in `TrialContext`.
        self._history = history
        # A symptom soon after a rollback suggests that the rollback did not go back far enough.
        recent = self.runner.log.rollbacks(since=symptom.step - TREND_STEPS)
        self.depth = min(recent // 2, MAX_DEPTH)

    def run(
        self, may_cut: bool, budget: int, may_wait: bool, failed_scale: float | None = None
    ) -> TrialResult:
        """Leaves the state as it was found. The arguments are those of `TrialContext`."""
        runner, symptom = self.runner, self.symptom
        spent = runner.log.trial_steps
        memory = symptom.kind == Kind.MEMORY  # In the update, which no LR makes smaller.
        original = measure(self.main, runner.overrides, 0, self._history, [symptom])
        context = TrialContext(
            symptom,
            replace(original, lr_scale=runner.overrides.lr_scale(symptom.step)),
            start=0,
            first_step=self.snapshots.earliest,
            last_step=runner.source.num_steps,
            baseline=self.main.monitor.baseline,
            config=self.main.config,
            may_cut=may_cut and not memory,
            warming_up=False,
            budget=budget,
            may_wait=may_wait,
            has_own_targets=self.has_own_targets,
            failed_scale=failed_scale,
        )
        try:
            result = self._deepening(context)
        except Interrupted:  # The resumed run repeats these trials, and needs the same budget.
            runner.log.trial_steps = spent
            raise
        if result.verdict.conclusion == Conclusion.BAD_STRETCH and self._has_a_new_class(result):
            return replace(
                result, verdict=replace(result.verdict, conclusion=Conclusion.DATA_CHANGES)
            )
        is_cut = result.verdict.conclusion == Conclusion.LOWER_LR_HELPS
        grows = result.branch.symptoms.keys() & {Kind.RUNAWAY} and not result.drifting
        if (is_cut or grows) and (written := runner.dist.first(harmful_writes(runner) or None)):
            verdict = replace(result.verdict, conclusion=Conclusion.HARMFUL_WRITES)
            return replace(result, verdict=verdict, drifting=written)
        return result

    def state_before_onset(self) -> Snapshot:
        symptom = self.symptom
        target = self.snapshots.target(symptom.start, self.depth)
        held = self.snapshots.on_all_ranks(target)
        if held is None:
            raise Unhealable(symptom, "No intact state is left to roll back to.", self.tried)
        if held["step"] == target:
            return held
        branch = Branch(self.main, held, self.runner.overrides.fork(target))
        return held if branch.advance(target).fault else branch.state

    def last_finite_state(self) -> tuple[Snapshot, bool]:
        """The state before the symptom, or before an update that leaves NaN or infinity in it.

        Also says whether there was such an update, after a finite loss and finite gradients.
        """
        state = self.runner.state
        self.depth = 0
        if not any(self.runner.dist.all_gather(bool(state.non_finite()))):
            return state.snapshot(), False
        with state.preserved() as now:
            branch = Branch(self.main, self.state_before_onset())
            while (before := branch.state)["step"] < now["step"]:
                if fault := branch.advance(before["step"] + 1).fault:
                    return before, fault.kind == Kind.STATE and fault.step > before["step"]
            return branch.state, False

    def _has_a_new_class(self, result: TrialResult) -> bool:
        """Whether most of a stretch's samples are of a class that the steps before it lack."""
        runner, first = self.runner, result.verdict.steps.start

        def classes_in(steps: Iterable[int]) -> list[Classes]:
            each = (classes_of(runner.source, s, flatten(runner.layout(s))) for s in steps)
            return list(itertools.chain(*each))

        others = classes_in(range(max(result.branch.start, first - CALM_STEPS), first))
        own = classes_in(result.verdict.steps[:REPEATS])
        is_new = 2 * sum(is_rare(each, others) for each in own) > len(own)
        return any(runner.dist.all_gather(is_new))

    def _deepening(self, context: TrialContext) -> TrialResult:
        """A fault that nothing helps against may have begun earlier than it seemed to."""
        symptom = self.symptom
        with self.runner.state.preserved():
            while True:
                result = self._measure(context)
                hopeless = result.verdict.conclusion == Conclusion.NOTHING_HELPS
                can_go_back = result.branch.start > context.first_step and self.depth < MAX_DEPTH
                explained = result.drifting or symptom.kind == Kind.MEMORY or not symptom.is_fault
                if explained or not (hopeless and can_go_back):
                    return result
                self.depth += 1

    def _measure(self, context: TrialContext) -> TrialResult:
        module, base = self.runner.module, self.state_before_onset()
        start, lr = base["step"], module.settings.relative_lr
        warming_up = all(lr(step) < lr(start) for step in range(0, start, start // 20 + 1))
        context = replace(context, start=start, warming_up=warming_up)
        bases, drifting = {start: base}, {}
        branches: dict[str, Branch] = {}
        measurements: list[Measurement] = []
        while isinstance(answer := decide(context, measurements), ReplayRequest):
            # Each branch holds a copy of the state, so drop those that are out of the race.
            branches = {n: b for n, b in branches.items() if n in (answer.branch, *answer.keep)}
            if answer.start not in bases:
                bases[answer.start] = self.snapshots.on_all_ranks(answer.start) or base
            origin = bases[answer.start]
            if answer.branch not in branches:
                overrides = self.runner.overrides.fork(
                    origin["step"], answer.lr_scale, answer.lr_from, answer.skip
                )
                branches[answer.branch] = Branch(self.main, origin, overrides)
            branch = branches[answer.branch]
            measurements.append(branch.advance(answer.until, answer.stop_on))
            if answer.rehearse:
                measurements[-1] = branch.rehearse(answer.rehearse)
            if answer.lr_scale == 0 and answer.lr_from is None:
                own = drifting_layers(module.stats.weights, origin, branch.state)
                drifting = self.runner.dist.first(own or None) or {}
        self.tried = self.tried + answer.tried
        return TrialResult(answer, branches[answer.branch], self.tried, drifting)
