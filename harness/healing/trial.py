"""Run the replays that lr_decision.py asks for, from ever further back. This judges nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field

from harness.errors import Interrupted
from harness.healing.branches import Branch
from harness.healing.curves import Baseline
from harness.healing.drift import drifting_layers
from harness.healing.incidents import Unhealable
from harness.healing.lr_decision import (
    CONTROL,
    Conclusion,
    Measurement,
    ReplayRequest,
    TrialContext,
    decide,
)
from harness.healing.transaction import Transaction
from harness.state.registry import Snapshot
from harness.step.symptoms import Kind, Symptom

RECURRENCE_STEPS = 50  # A symptom this soon after a rollback means that it was too short.
MAX_DEPTH = 3  # Of `Snapshots.target`.


@dataclass
class TrialResult:
    conclusion: Conclusion
    branch: Branch  # The one to go on with; otherwise the control.
    tried: list[str]
    compared_to: int
    drifting: dict[str, float] = field(default_factory=dict)  # Layer: its growth at LR zero.


class Trial:
    def __init__(self, main: Transaction, poll: Callable[[], None], symptom: Symptom) -> None:
        self.main = main
        self.runner, self.snapshots = main.runner, main.snapshots
        self.poll = poll
        self.symptom = symptom
        self.tried = list(symptom.tried)
        recent = self.runner.log.rollbacks(since=symptom.step - RECURRENCE_STEPS)
        self.depth = min(recent // 2, MAX_DEPTH)

    def run(self, may_cut: bool, budget: int) -> TrialResult:
        """Leaves the state as it was found. `budget` is that of `TrialContext`."""
        log, losses, symptom = self.runner.log, self.main.monitor.loss, self.symptom
        spent, baseline = log.trial_steps, Baseline(losses.start, losses.best)
        memory = symptom.kind == Kind.MEMORY  # In the update, which no LR makes smaller.
        try:
            with self.runner.state.preserved():
                while True:
                    result = self._measure(baseline, may_cut and not memory, budget)
                    hopeless = result.conclusion == Conclusion.NOTHING_HELPS and symptom.is_fault
                    earliest = result.branch.start <= self.snapshots.earliest
                    if (
                        not hopeless
                        or earliest
                        or self.depth == MAX_DEPTH
                        or result.drifting
                        or memory
                    ):
                        return result
                    self.depth += 1
        except Interrupted:  # The resumed run repeats these trials, and needs the same budget.
            log.trial_steps = spent
            raise

    def state_before_onset(self) -> Snapshot:
        symptom = self.symptom
        target = self.snapshots.target(symptom.start, self.depth)
        held = self.snapshots.on_all_ranks(target)
        if held is None:
            raise Unhealable(symptom, "No intact state is left to roll back to.", self.tried)
        if held["step"] == target:
            return held
        branch = Branch(self.runner.overrides.fork(target), held)
        return held if branch.advance(self.main, self.poll, target).fault else branch.state

    def _measure(self, baseline: Baseline, may_cut: bool, budget: int) -> TrialResult:
        module, base = self.runner.module, self.state_before_onset()
        start, lr = base["step"], module.settings.relative_lr
        context = TrialContext(
            self.symptom,
            start,
            first_step=self.snapshots.earliest,
            last_step=self.runner.source.num_steps,
            baseline=baseline,
            lr_scale=self.runner.overrides.lr_scale(self.symptom.step),
            config=self.main.config,
            may_cut=may_cut,
            warming_up=all(lr(step) < lr(start) for step in range(0, start, start // 20 + 1)),
            budget=budget,
        )
        bases, drifting = {start: base}, {}
        branches: dict[str, Branch] = {}
        measurements: list[Measurement] = []
        while isinstance(answer := decide(context, measurements), ReplayRequest):
            # Each branch holds a copy of the state, so drop those that are out of the race.
            needed = CONTROL, answer.rival, answer.branch
            branches = {name: branch for name, branch in branches.items() if name in needed}
            if answer.start not in bases:
                bases[answer.start] = self.snapshots.on_all_ranks(answer.start) or base
            origin = bases[answer.start]
            if answer.branch not in branches:
                overrides = self.runner.overrides.fork(origin["step"], answer.lr_scale)
                branches[answer.branch] = Branch(overrides, origin)
            branch = branches[answer.branch]
            measurements.append(branch.advance(self.main, self.poll, answer.until, answer.stop_on))
            if answer.lr_scale == 0:
                drifting = drifting_layers(module.stats.weights, origin, branch.state)
        self.tried = self.tried + answer.tried
        winner = branches[answer.branch]
        return TrialResult(answer.conclusion, winner, self.tried, answer.compared_to, drifting)
