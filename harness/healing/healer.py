"""The healer: takes a run's steps, heals what goes wrong, and returns what it did as events.

A fault that lies in the step itself is healed in transaction.py. Here are those whose cause lies
in earlier steps: roll back, back off, go on, or stop.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from harness.config import HealConfig
from harness.data.source import BatchSource
from harness.distributed import DistContext
from harness.healing import events
from harness.healing.branches import Branch
from harness.healing.curves import TAIL_STEPS
from harness.healing.detectors import RUNAWAY_STEPS
from harness.healing.drift import describe_drift, is_blown_up
from harness.healing.incidents import Cause, IncidentLog, Unhealable, incident
from harness.healing.lr_decision import Conclusion, scale_for_the_peak, step_to_climb_back
from harness.healing.monitor import Monitor
from harness.healing.overrides import Overrides
from harness.healing.policy import obstacle_to_cut
from harness.healing.remedies import traced
from harness.healing.runner import StepRunner
from harness.healing.transaction import Transaction
from harness.healing.trial import Trial, TrialResult
from harness.state import schemas
from harness.state.checkpoints import CheckpointStore
from harness.state.registry import Snapshot
from harness.state.snapshots import Snapshots
from harness.step.module import TrainModule
from harness.step.symptoms import FAULTS, NON_FINITE, Kind, Symptom

BUDGET_STEPS = 1000  # `heal.max_rollbacks` counts within this many.
MIN_TRIAL_BUDGET = 300  # Trials may cost as many steps as the run has, and at least this many.
MIN_OPEN_TRIAL_BUDGET = 1000  # The same for a user's loop, whose length is not known.
# A trial looks beyond its alarm. In a user's loop those steps have yet to come, so it waits.
ALARM_WAIT_STEPS = 40
FIRST_TRIAL_STEP = 120
WAITS = set(Kind) - FAULTS - {Kind.STATISTICS}  # That one holds up its step, so it cannot wait.
OUTSIDE_CHANGE = (
    "A replay does not show it, so something outside the step caused it. Your loop may do that on "
    "purpose, so nothing was undone."
)


def _trial_step(alarm: Symptom) -> int:
    """The step up to which an alarm waits in a user's loop."""
    return max(alarm.step + ALARM_WAIT_STEPS, FIRST_TRIAL_STEP)


class Healer:
    """Every method that takes steps raises Unhealable when the run has to stop."""

    def __init__(
        self,
        module: TrainModule,
        source: BatchSource,
        config: HealConfig,
        checkpoints: CheckpointStore,
        dist: DistContext,
        poll: Callable[[], None],
    ) -> None:
        """`poll` is called before each step of a trial, and raises to interrupt it."""
        self.module, self.source, self.state = module, source, module.state
        self.config = config
        self.log = IncidentLog()
        self.runner = StepRunner(module, source, dist, self.log, Overrides())
        self.monitor = Monitor(module, len(source.samples or ()), dist, self.log)
        self.snapshots = Snapshots(config, checkpoints, dist)
        self.waiting: Symptom | None = None  # An alarm whose trial has yet to run.
        self._natural_jolts_to = -1  # Up to this step, jolts are known to return on replay.
        self._poll = poll
        self._in_user_loop = source.is_open
        self._events = events.EventQueue()

    @property
    def quarantine(self) -> Mapping[int, tuple[int, str]]:
        return MappingProxyType(self.runner.overrides.quarantine)

    def lr_scale(self, step: int) -> float:
        return self.runner.overrides.lr_scale(step)

    def last_good(self) -> Snapshot | None:
        """The latest state that is trusted, for when the run has to end in mid-step."""
        return self.snapshots.last_good(self.waiting.start if self.waiting else self.state.step)

    def step(self) -> list[events.Event]:
        """Take the next step. A rollback may leave the run at an earlier one."""
        result = self._transaction().run()
        if isinstance(result, Symptom):
            self._heal(result)
        else:
            self._events.add(events.Committed(result, self.log.steps_computed))
            if alarms := self.monitor.observe(result):
                self._heal(alarms[0])
        waiting = self.waiting
        if waiting and self.state.step >= _trial_step(waiting):
            self._heal(waiting)
        if not self.config.enabled:
            self._forget_before(self.state.step - 1)
        return self.take_events()

    def check(self) -> list[events.Event]:
        """Afterwards the state is sound, or else the events tell of a rollback."""
        waiting, rolled_back = self.waiting, False
        if waiting and not (self.source.is_open and self.snapshots.keeps(waiting.start)):
            rolled_back = self._heal(waiting)
        while not rolled_back and (symptom := self.monitor.check_state()):
            rolled_back = self._heal(symptom)
            if self.waiting and not symptom.is_fault:
                break
        return self.take_events()

    def snapshot(self) -> Snapshot:
        """Keep the state, which has just been checked, as one to go back to."""
        taken = self.snapshots.take(self.state)
        self._forget_before(min(self.snapshots.held))
        return taken

    def needs_snapshot(self) -> bool:
        """Records go back to the oldest snapshot. Large ones need early snapshots, to drop some."""
        newest = max(self.snapshots.held, default=0)
        recorded = self.source.bytes_since(newest) + self.module.settings.bytes_since(newest)
        return recorded * self.config.keep_snapshots > self.config.max_recorded_mb * 2**20

    def take_events(self) -> list[events.Event]:
        self._events.add_news(self.runner)
        return self._events.take()

    def exclude(self, samples: dict[int, tuple[int, str]]) -> None:
        """Leave out samples that are known to be bad, each from a step and for a reason."""
        overrides = self.runner.overrides
        for sample, (start, reason) in samples.items():
            if sample not in overrides.quarantine:
                overrides.quarantine[sample] = max(start, self.state.step), reason
                overrides.screened.add(sample)

    def drop_backoff(self) -> None:
        """The user has chosen a new LR."""
        overrides = self.runner.overrides.fork(self.state.step, 1.0)
        self.runner = replace(self.runner, overrides=overrides)
        self.log.failed_lr_scales.clear()

    def warn(self, kind: str, text: str) -> None:
        """Once for each kind: on the console, and in the summary."""
        self.log.warnings.setdefault(kind, text)

    def give_up(self, failure: Unhealable) -> None:
        evidence = {"tried": failure.tried}
        self.log.record(incident(failure.symptom, Cause.UNHEALABLE, "", failure.reason, evidence))

    def state_dict(self) -> schemas.Healing:
        return {
            "overrides": schemas.to_stored(schemas.Overrides, self.runner.overrides),
            "log": schemas.to_stored(schemas.IncidentLog, self.log),
            "extra_steps": self.log.steps_computed - self.state.step,
        }

    def load_state_dict(self, stored: schemas.Healing) -> None:
        schemas.from_stored(schemas.Overrides, stored["overrides"], self.runner.overrides)
        schemas.from_stored(schemas.IncidentLog, stored["log"], self.log)
        self.log.steps_computed = self.state.step + stored["extra_steps"]

    def _transaction(self) -> Transaction:
        def base() -> Snapshot | None:
            return self.snapshots.on_all_ranks(self.state.step)

        return Transaction(self.runner, self.monitor, self.snapshots, self.config, base)

    def _forget_before(self, step: int) -> None:
        if self.source.is_open:  # Other sources can load any step again.
            self.snapshots.earliest = step
            self.source.forget_before(step)
            self.module.settings.forget_before(step)

    def _wait(self, alarm: Symptom) -> bool:
        """A jolt may be corruption, which a short replay shows at once. Returns whether it was."""
        new_jolt = alarm.kind == Kind.JOLT and alarm.step > self._natural_jolts_to
        if new_jolt and self._may_roll_back(alarm):
            result = Trial(self._transaction(), self._poll, alarm).run(may_cut=False, budget=0)
            if result.conclusion == Conclusion.CLEAN_REPLAY:
                return self._roll_back(alarm, result)
            self._natural_jolts_to = _trial_step(alarm)
        self.waiting = self.waiting or alarm
        return False

    def _may_roll_back(self, symptom: Symptom) -> bool:
        return self.log.rollbacks(since=symptom.step - BUDGET_STEPS) < self.config.max_rollbacks

    def _may_try(self) -> bool:
        affordable = self.log.trial_steps < self._trial_budget()
        return self.config.diagnoses and self.module.can_replay and affordable

    def _trial_budget(self) -> int:
        least = MIN_OPEN_TRIAL_BUDGET if self._in_user_loop else MIN_TRIAL_BUDGET
        return max(self.source.num_steps, least)

    def _heal(self, symptom: Symptom) -> bool:
        """Returns whether it rolled back."""
        config, tried = self.config, list(symptom.tried)
        too_short = False
        if symptom is self.waiting:
            self.waiting, too_short = None, self.source.num_steps < TAIL_STEPS
            if self.log.is_muted(symptom):  # Another trial has met it meanwhile, and dismissed it.
                return False
        elif self.source.is_open and self._may_try() and symptom.kind in WAITS:
            return self._wait(symptom)
        if too_short or not (symptom.is_fault or self._may_try()):
            self._go_on(symptom, "It was not looked into.")
            return False
        if not config.enabled:
            raise Unhealable(symptom, "Healing is off.", tried)
        if not self._may_roll_back(symptom):
            limit = f"heal.max_rollbacks={config.max_rollbacks}"
            reason = f"Trouble keeps coming back: {limit} within {BUDGET_STEPS} steps is spent."
            raise Unhealable(symptom, reason, tried)
        lowest = min(self.runner.overrides.lr_scales.values(), default=1.0)
        obstacle = obstacle_to_cut(symptom, self.module.has_objective, lowest, self.log, config)
        trial = Trial(self._transaction(), self._poll, symptom)
        if not config.diagnoses:  # The classic policy.
            if symptom.kind not in NON_FINITE:
                raise Unhealable(symptom, "The classic policy heals only NaN.", tried)
            if obstacle:
                raise Unhealable(symptom, f"It keeps coming back, and {obstacle}.", tried)
            self._back_off_blindly(symptom, trial.state_before_onset(), lowest * config.lr_factor)
            return True

        result = trial.run(may_cut=not obstacle, budget=self._trial_budget())
        why = f"It returns on replay, and {obstacle or 'at every lower LR'}."
        why = describe_drift(result.drifting) if result.drifting else why
        if result.conclusion == Conclusion.CLEAN_REPLAY:
            return self._roll_back(symptom, result)
        if result.conclusion == Conclusion.LOWER_LR_HELPS:
            self._back_off(symptom, result)
        elif symptom.kind == Kind.MEMORY:
            reason = "The optimizer's update does not fit. Use a smaller model, or more memory."
            raise Unhealable(symptom, reason, result.tried)
        elif symptom.is_fault:
            raise Unhealable(symptom, why, result.tried)
        else:
            self._dismiss(symptom, result, why)
            return False
        return True

    def _roll_back(self, symptom: Symptom, result: TrialResult) -> bool:
        """The symptom is gone on replay. Returns whether that shows the state to be corrupt."""
        # A replay also lacks whatever a user's loop did on purpose, such as pruning a layer.
        doubtful = self._in_user_loop and not symptom.is_fault
        if doubtful and not is_blown_up(self.module.stats.weights, result.branch.state):
            self._dismiss(symptom, result, OUTSIDE_CHANGE)
            return False
        cause, blame = Cause.CORRUPT_STATE, ", gone on replay, so the state was corrupt"
        if symptom.kind == Kind.MEMORY:
            cause, blame = Cause.OUT_OF_MEMORY, " in the update, gone on replay"
        evidence = {"tried": result.tried} | self._trace(cause, symptom)
        self._adopt(result.branch, symptom, cause, blame, "LR unchanged", evidence)
        return True

    def _back_off(self, symptom: Symptom, result: TrialResult) -> None:
        branch, overrides, last = result.branch, self.runner.overrides, self.source.num_steps
        start, lr, tried = branch.start, self.module.settings.relative_lr, result.tried
        failed, scale = overrides.lr_scale(symptom.step), branch.overrides.lr_scale(start)
        if (safe := scale_for_the_peak(scale, lr, start, result.compared_to, last)) != scale:
            scale, base = max(safe, self.config.min_lr_scale), self.snapshots.on_all_ranks(start)
            assert base is not None  # The trial came from it.
            branch = Branch(overrides.fork(start, scale), base)
        action = f"LR x{scale:.3g}"
        failed_before = any(s <= failed * 1.001 for s in self.log.failed_lr_scales)
        if back_at := step_to_climb_back(start, branch.state["step"], last, failed_before):
            branch.overrides.lr_scales[back_at] = failed
            action += f" until step {back_at}"
        self.log.failed_lr_scales.append(failed)
        evidence = {"tried": tried, "lr_scale": scale} | self._trace(Cause.DIVERGENCE, symptom)
        blame = ", which returns on replay and goes away at a lower LR"
        self._adopt(branch, symptom, Cause.DIVERGENCE, blame, action, evidence)

    def _back_off_blindly(self, symptom: Symptom, base: Snapshot, scale: float) -> None:
        branch = Branch(self.runner.overrides.fork(base["step"], scale), base)
        action, evidence = f"LR x{scale:.3g}", {"tried": list(symptom.tried), "lr_scale": scale}
        self._adopt(branch, symptom, Cause.DIVERGENCE, ", not diagnosed", action, evidence)

    def _trace(self, cause: Cause, symptom: Symptom) -> dict[str, Any]:
        dist = self.runner.dist
        mine = dist.rank == (symptom.rank or 0)
        return dist.first(traced(self.runner, cause, symptom, always=False) if mine else None) or {}

    def _adopt(
        self, branch: Branch, symptom: Symptom, cause: Cause, blame: str, lr: str, evidence: Any
    ) -> None:
        """Make a branch the run itself, so that its steps need not be taken again."""
        action = f"Rolled back to step {branch.start}; {lr}."
        evidence = evidence | {"rolled_back_to": branch.start}
        for each in (incident(symptom, cause, blame, action, evidence), *branch.incidents):
            self.log.record(each)
        self.log.trial_steps += self.state.step - branch.state["step"]
        self.runner, self.waiting = replace(self.runner, overrides=branch.overrides), None
        self._natural_jolts_to = -1
        self.state.restore(branch.state)
        self.snapshots.forget_after(branch.start)
        self._events.add(events.RolledBack(branch.start))
        self._events.add_news(self.runner)
        self._events.add(*(events.Committed(r, self.log.steps_computed) for r in branch.results))

    def _dismiss(self, symptom: Symptom, result: TrialResult, why: str) -> None:
        """The trial changed nothing. Mute the alarms for as far as its control has been."""
        control = result.branch
        for kind in {symptom.kind, *control.symptoms} - {Kind.STATISTICS}:
            self.log.mute(kind, control.state["step"] + RUNAWAY_STEPS, factor=2)
        if result.conclusion != Conclusion.RECOVERS:
            self._go_on(symptom, why)
        self.runner.overrides.tolerated_steps.add(symptom.step)
        self.log.false_alarms.append(
            {"step": symptom.step, "symptom": symptom.text, "tried": result.tried}
        )

    def _go_on(self, symptom: Symptom, note: str) -> None:
        self.log.warn(symptom, note)
        self.runner.overrides.tolerated_steps.add(symptom.step)
        self.log.mute(symptom.kind, symptom.step + 1)
