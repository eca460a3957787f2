"""The healer: takes a run's steps, heals what goes wrong, and returns what it did as events.

A fault that lies in the step itself is healed in transaction.py. Here are those whose cause lies
in earlier steps: roll back, back off, go on, or stop.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from harness.config import HealConfig
from harness.data.set_aside import readable
from harness.data.source import BatchSource
from harness.devices.budget import budget
from harness.distributed import DistContext
from harness.healing import events, failures, rollbacks
from harness.healing.diagnosis.parts import recheck_the_split
from harness.healing.drift import (
    GrowthBetweenSteps,
    describe_drift,
    is_blown_up,
    makes_its_own_targets,
)
from harness.healing.false_alarms import (
    OWN_TARGETS,
    dismiss,
    dismiss_untried,
    go_on,
    withdraw_untried,
)
from harness.healing.first_weights import offer_first_weights
from harness.healing.incidents import NOT_LOOKED_INTO, Cause, IncidentLog, Unhealable, incident
from harness.healing.machines import Pace
from harness.healing.monitor import Monitor
from harness.healing.overrides import Overrides
from harness.healing.policy import HEALING_IS_OFF, ONLY_NAN, obstacle_to_cut
from harness.healing.quarantine import name_samples
from harness.healing.replicas import Mismatch, ReplicaCheck
from harness.healing.runner import StepRunner
from harness.healing.scales import LEVEL_STEPS, TREND_STEPS
from harness.healing.transaction import Transaction
from harness.healing.trials.mismatches import DIFFER_ON_REPLAY, replay_mismatch
from harness.healing.trials.replays import MIN_BRANCH_STEPS, Conclusion
from harness.healing.trials.run import Trial, TrialResult
from harness.healing.waiting import WAITS, PendingTrial, due_step
from harness.state import schemas
from harness.state.checkpoints import CheckpointStore
from harness.state.registry import Snapshot
from harness.state.snapshots import Snapshots
from harness.step.module import TrainModule
from harness.step.result import StepResult
from harness.step.symptoms import NON_FINITE, Kind, Symptom

# `heal.max_rollbacks` counts within this many steps. It also stands in for an unknown length.
BUDGET_STEPS = 1000
MIN_TRIAL_BUDGET = 300  # Trials may cost as many steps as the run has, and at least this many.
HISTORY_STEPS = 300  # The run's own steps that are kept, to compare a replay with.
UNCHANGED = "Nothing was changed."
OUTSIDE_CHANGE = (
    "A replay does not show it, so something outside the step caused it. Your loop may do that on "
    "purpose, so nothing was undone."
)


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
        self.module = module
        self.source = source
        self.state = module.state
        self.config = config
        self.log = IncidentLog()
        self.runner = StepRunner(module, source, dist, self.log, Overrides())
        self.monitor = Monitor(module, len(source.samples or ()), dist, self.log)
        self.snapshots = Snapshots(config, checkpoints, uses_disk=source.knows_its_length)
        self.replicas = ReplicaCheck(module, dist)
        self._pace = Pace(dist)
        module.keeps_harmless_steps = config.enabled
        offer_first_weights(module, self.snapshots)
        self.waiting: PendingTrial | None = None
        self._history: deque[StepResult] = deque(maxlen=HISTORY_STEPS)
        # Up to this step, an abrupt change gets no immediate replay: a recent one came back on
        # replay, so such changes belong to the training and are not corruption.
        self._natural_changes_to = -1
        self._growth: GrowthBetweenSteps | None = None  # Since the last rewind.
        # Whether a memory leak leaves any rank too little room for a trial. Set at each symptom.
        self._leaks_too_fast = False
        self._poll = poll
        self._may_wait = False  # For the running call.
        self._events = events.EventQueue()

    @property
    def quarantine(self) -> Mapping[int, tuple[int, str]]:
        return MappingProxyType(self.runner.overrides.quarantine)

    def lr_scale(self, step: int) -> float:
        return self.runner.overrides.lr_scale(step)

    def last_good(self) -> Snapshot | None:
        """The latest state that is trusted, for when the run has to end in mid-step."""
        waiting = self.waiting
        return self.snapshots.last_good(waiting.symptom.start if waiting else self.state.step)

    def step(self, may_wait: bool = False) -> list[events.Event]:
        """Take the next step. A rollback may leave the run at an earlier one.

        With `may_wait`, the source will get more steps, and an alarm may wait for those.
        """
        self._may_wait = may_wait
        if self._growth:
            self._growth.before_a_step()
        result = self._transaction().run()
        if isinstance(result, Symptom):
            self._heal(result)
        else:
            self._commit([result])
            if slow := self._pace.observe(result):
                self.log.warnings.setdefault("slow rank", slow)
            if alarms := self.monitor.observe(result):
                self._heal(alarms[0])
            elif self.runner.overrides.size_limits:
                recheck_the_split(self.runner)
        if self.waiting and self.state.step >= self.waiting.due:
            self._end_wait(self.waiting)
        if not self.config.enabled:
            self._forget_before(self.state.step - 1)
        if self._growth:
            self._growth.after_a_step()
        return self.take_events()

    def check(self, may_wait: bool = False) -> list[events.Event]:
        """Afterwards the state is sound, or else the events tell of a rollback."""
        self._may_wait = may_wait
        rolled_back = False
        if self.waiting and not self._can_wait(self.waiting.symptom):
            rolled_back = self._end_wait(self.waiting)
        while not rolled_back and (symptom := self.monitor.check_state()):
            rolled_back = self._heal(symptom)
            if self.waiting and not symptom.is_fault:
                break
        if not rolled_back:
            self._compare_replicas()
        return self.take_events()

    def snapshot(self) -> Snapshot | None:
        """Keep the state, which has just been checked, as one to go back to, if there is room."""
        taken = self.snapshots.take(self.state)
        self._forget_before(min(self.snapshots.held, default=self.state.step))
        if shortage := self.snapshots.shortage():
            self.log.warnings.setdefault(
                "fewer snapshots" if self.snapshots.is_short else "memory", shortage
            )
        return taken

    def forget_the_past(self, is_another_model: bool) -> None:
        """The model was changed on purpose, so no rollback may go back before this step."""
        self.snapshots.forget_up_to(self.state.step, is_another_model)
        pending = self.waiting
        self.waiting = None
        if pending and not pending.is_review and pending.symptom.kind != Kind.ABRUPT_CHANGE:
            go_on(self.runner, pending.symptom, f"{NOT_LOOKED_INTO}: the model has changed since.")
        for kind in () if is_another_model else (Kind.SPIKE, Kind.CLIMB, Kind.ABRUPT_CHANGE):
            self.log.mute(kind, self.state.step + TREND_STEPS)  # Pruning causes these.

    def needs_snapshot(self) -> bool:
        """Whether to take a snapshot early, to free the memory of recorded batches and settings.

        Records are kept back to the oldest snapshot, and can be dropped only when a newer one
        replaces it.
        """
        newest = max(self.snapshots.held, default=self.snapshots.earliest)
        recorded = self.source.bytes_since(newest) + self.module.settings.bytes_since(newest)
        room = budget.for_records(self.config.max_recorded_mb * 2**20)
        return recorded * self.config.keep_snapshots > room

    def take_events(self) -> list[events.Event]:
        for rung, reason in self.module.program.ladder.reasons.items():
            self.log.warnings.setdefault(rung.name.lower(), reason)
        self._events.add_news(self.runner)
        return self._events.take()

    def history(self) -> list[events.Event]:
        """For logs that have to be written anew."""
        return self._events.so_far(self.runner)

    def readmit(self, samples: list[int]) -> None:
        self.runner.overrides.readmit(samples, self.state.step)

    def retry_unreadable(self) -> list[events.Event]:
        """A sample that did not load may have met an outage. If it loads now, it comes back."""
        runner, step = self.runner, self.state.step
        if not (due := runner.overrides.take_retries(step)):
            return []
        self._events.add_news(runner)
        readable_on = runner.dist.all_gather(set(readable(self.source, step, due)))
        sound = set.intersection(*readable_on)
        runner.overrides.retry_later((sample for sample in due if sample not in sound), step)
        if sound:
            self.readmit(sorted(sound))
            self._events.list_the_quarantine_anew(runner)
            symptom = Symptom(Kind.LOAD, step, "the end of an outage")
            blame = f" for {name_samples(self.source, sorted(sound))}"
            self.log.record(incident(symptom, Cause.STORAGE, blame, "Back in training.", {}))
        return self.take_events()

    def exclude(self, samples: dict[int, tuple[int, str]]) -> None:
        self.runner.overrides.exclude(samples, self.state.step)

    def drop_backoff(self) -> None:
        """The user has chosen a new LR."""
        overrides = self.runner.overrides.fork(self.state.step, 1.0)
        self.runner = replace(self.runner, overrides=overrides)
        self.log.failed_lr_scales.clear()

    def withdraw_refuted_alarms(self) -> None:
        """At the end. Some alarms could get no trial, and the loss has fallen since."""
        if self.config.diagnoses and self.monitor.is_learning():
            withdraw_untried(self.log)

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
        if weighing := self.runner.overrides.weighing:
            self.source.use_axis(weighing.get("axis", 0), self.state.step)

    def _transaction(self) -> Transaction:
        def base() -> Snapshot | None:
            return self.snapshots.on_all_ranks(self.state.step)

        return Transaction(
            self.runner, self.monitor, self.replicas, self.snapshots, self.config, base, self._poll
        )

    def _trial(self, symptom: Symptom) -> Trial:
        return Trial(self._transaction(), symptom, self._history)

    def _commit(self, results: list[StepResult]) -> None:
        self._history += results
        self._events.add(*(events.Committed(r, self.log.steps_computed) for r in results))

    def _forget_before(self, step: int) -> None:
        if self.source.forgets or not self.snapshots.uses_disk:
            self.snapshots.earliest = step
            self.source.forget_before(step)
            self.module.settings.forget_before(step)
            self.module.program.forget_before(step)

    def _compare_replicas(self) -> None:
        if not (found := self.replicas.mismatch()):
            self.replicas.equal_at = self.state.step
        elif note := self._heal_replica(found):
            self.log.warn(self.replicas.symptom(found, found.outvoted), note)
            self.replicas.is_on = note != DIFFER_ON_REPLAY

    def _heal_replica(self, found: Mismatch) -> str | None:
        """Go on from a replay in which the replicas stay equal. Returns why not, if it does not."""
        if obstacle := self._obstacle_to_trial():
            return f"{NOT_LOOKED_INTO}: {obstacle}."
        corruption = replay_mismatch(self._transaction(), found, self._history)
        if isinstance(corruption, str):
            return corruption
        symptom = self.replicas.symptom(found, corruption.rank)
        self._require_a_rollback_left(symptom, corruption.tried)
        self._adopt(symptom, rollbacks.to_equal_replicas(corruption))
        return None

    def _wait(self, alarm: Symptom) -> bool:
        """Postpone an alarm's trial until more steps have come. Returns whether it rolled back.

        An abrupt change first gets a short replay, which shows at once whether the state is
        corrupt.
        """
        is_new_change = alarm.kind == Kind.ABRUPT_CHANGE and alarm.step > self._natural_changes_to
        if is_new_change and self._may_roll_back(alarm):
            trial = self._trial(alarm)
            result = trial.run(may_cut=False, budget=0, may_wait=True)
            if result.verdict.conclusion == Conclusion.CLEAN_REPLAY:
                return self._roll_back(trial, result)
            self._natural_changes_to = due_step(alarm.step)
        if not self.waiting or self.waiting.is_review:
            self.waiting = PendingTrial(alarm, due_step(alarm.step))
        return False

    def _can_wait(self, alarm: Symptom) -> bool:
        return self._may_wait and self.snapshots.keeps(alarm.start)

    def _end_wait(self, pending: PendingTrial) -> bool:
        """Returns whether it rolled back."""
        self.waiting = None
        symptom = pending.symptom
        if pending.is_review:
            return self._review(symptom)
        if self.log.is_muted(symptom):  # Another trial has met it meanwhile, and dismissed it.
            return False
        if pending.verdict and 2 * self.monitor.level > pending.level + self.monitor.loss.best:
            # The loss is not halfway down again, so a second trial would find what the first has.
            if self._can_wait(symptom):
                level = max(pending.level, self.monitor.level)
                self.waiting = replace(pending, due=due_step(self.state.step), level=level)
            else:
                dismiss(
                    self.runner, symptom, pending.verdict, f"{pending.verdict.note} {UNCHANGED}"
                )
            return False
        if self.source.num_steps < LEVEL_STEPS:
            go_on(self.runner, symptom, f"{NOT_LOOKED_INTO}: a trial needs {LEVEL_STEPS} steps.")
            return False
        return self._heal(symptom, has_waited=True)

    def _may_roll_back(self, symptom: Symptom) -> bool:
        return self.log.rollbacks(since=symptom.step - BUDGET_STEPS) < self.config.max_rollbacks

    def _require_a_rollback_left(self, symptom: Symptom, tried: list[str]) -> None:
        if not self._may_roll_back(symptom):
            limit = f"heal.max_rollbacks={self.config.max_rollbacks}"
            reason = f"Trouble keeps coming back: {limit} within {BUDGET_STEPS} steps is spent."
            raise Unhealable(symptom, reason, tried)

    def _may_try(self) -> bool:
        return self._obstacle_to_trial() is None

    def _obstacle_to_trial(self) -> str | None:
        if not self.config.diagnoses:
            return "healing is off, or classic"
        if not self.module.can.replay:
            return "this step cannot be replayed"
        if self.snapshots.is_short:
            return "there is no room for a trial's copies of the state"
        if self._leaks_too_fast:
            return "each step of a trial would leak memory too, and there is no room for that"
        if self.log.trial_steps >= self._trial_budget():
            return f"trials have already taken {self.log.trial_steps} steps"
        return None

    def _trial_budget(self) -> int:
        least = MIN_TRIAL_BUDGET if self.source.knows_its_length else BUDGET_STEPS
        return max(self.source.num_steps, least)

    def _heal(self, symptom: Symptom, has_waited: bool = False) -> bool:
        """Returns whether it rolled back."""
        runner, config, tried = self.runner, self.config, list(symptom.tried)
        ladder = self.module.program.ladder
        ladders, rooms = zip(*runner.dist.all_gather((ladder, self.log.steps_of_room)), strict=True)
        ladder.join(ladders)
        self._leaks_too_fast = min(rooms) < MIN_TRIAL_BUDGET
        if self._may_wait and symptom.kind in WAITS and self._may_try() and not has_waited:
            return self._wait(symptom)
        mismatch = self.replicas.mismatch() if symptom.kind == Kind.REPLICAS else None
        if mismatch and not self._heal_replica(mismatch):
            return True
        if not (symptom.is_fault or self._may_try()):
            go_on(self.runner, symptom, f"{NOT_LOOKED_INTO}: {self._obstacle_to_trial()}.")
            return False
        if not config.enabled:
            raise Unhealable(symptom, HEALING_IS_OFF, tried)
        self._require_a_rollback_left(symptom, tried)
        lowest = min(self.runner.overrides.lr_scales.values(), default=1.0)
        obstacle = obstacle_to_cut(symptom, self.module, lowest, self.log, config)
        if not self.module.can.replay:
            self._rewind(symptom, None if obstacle else lowest * config.lr_factor)
            return False
        if not symptom.is_fault and any(runner.dist.all_gather(makes_its_own_targets(runner))):
            obstacle = OWN_TARGETS
        if obstacle and dismiss_untried(runner, self.monitor, symptom, obstacle):
            return False
        trial = self._trial(symptom)
        trial.has_own_targets = obstacle == OWN_TARGETS
        if not config.diagnoses:  # The classic policy.
            if symptom.kind not in NON_FINITE:
                raise Unhealable(symptom, ONLY_NAN, tried)
            if obstacle:
                raise Unhealable(symptom, f"It keeps coming back, and {obstacle}.", tried)
            self._adopt(symptom, rollbacks.without_a_trial(trial, lowest * config.lr_factor))
            return True
        result = trial.run(not obstacle, self._trial_budget(), self._may_wait)
        return self._act(trial, result, obstacle)

    def _rewind(self, symptom: Symptom, lower_scale: float | None) -> None:
        if self._growth and (layers := self._growth.layers()):
            reason = describe_drift(layers, "between the steps")
            raise Unhealable(symptom, reason, list(symptom.tried), cause=Cause.WEIGHT_WRITES)
        rollbacks.rewind(self._transaction(), symptom, lower_scale)
        self.waiting = None
        self._growth = GrowthBetweenSteps(self.module.stats)

    def _act(self, trial: Trial, result: TrialResult, obstacle: str | None) -> bool:
        symptom, verdict, control = trial.symptom, result.verdict, result.branch
        match verdict.conclusion:
            case Conclusion.CLEAN_REPLAY | Conclusion.CHANCE:
                return self._roll_back(trial, result)
            case Conclusion.LOWER_LR_HELPS:
                self._back_off(trial, result)
                return True
            case Conclusion.BAD_STRETCH:
                self._adopt(symptom, rollbacks.past_the_stretch(trial, result))
                return True
            case _ if symptom.is_fault or verdict.conclusion == Conclusion.HARMFUL_WRITES:
                raise failures.failure_after(trial, result, obstacle)
            case Conclusion.DATA_CHANGES if not verdict.steps and self._can_wait(symptom):
                due, level = due_step(self.state.step), self.monitor.level  # It may yet end.
                self.waiting = PendingTrial(symptom, due, verdict=verdict, level=level)
                self.runner.overrides.tolerated_steps.add(symptom.step)
            case Conclusion.DATA_CHANGES:
                dismiss(self.runner, symptom, verdict, f"{verdict.note} {UNCHANGED}", control)
            case Conclusion.RECOVERS:
                dismiss(self.runner, symptom, verdict, None, control)
            case _ if symptom.kind == Kind.RUNAWAY and self._is_harmless_growth(result):
                dismiss(self.runner, symptom, verdict, None, control)
            case _:
                dismiss(
                    self.runner,
                    symptom,
                    verdict,
                    failures.why_nothing_helps(result, obstacle),
                    control,
                )
        return False

    def _is_harmless_growth(self, result: TrialResult) -> bool:
        return self.module.can.compare_losses and result.grows_to_its_optimum(self.monitor.baseline)

    def _roll_back(self, trial: Trial, result: TrialResult) -> bool:
        """Adopt a replay in which the symptom is gone. Returns whether it rolled back.

        A user's loop may change the weights on purpose, so after a mere alarm such a change is
        undone only if it has blown the weights up.
        """
        doubtful = not (self.module.can.undo_any_change or trial.symptom.is_fault)
        if doubtful and not is_blown_up(self.module.stats.weights, result.branch.state):
            dismiss(self.runner, trial.symptom, result.verdict, OUTSIDE_CHANGE, result.branch)
            return False
        self._adopt(trial.symptom, rollbacks.to_the_replay(trial, result))
        return True

    def _back_off(self, trial: Trial, result: TrialResult) -> None:
        self._adopt(trial.symptom, rollbacks.to_a_lower_rate(trial, result))
        known = self.source.num_steps
        if self._may_wait and known < MIN_BRANCH_STEPS and self.module.can.compare_losses:
            from_the_start = replace(trial.symptom, onset=0)
            self.waiting = PendingTrial(from_the_start, due_step(known), is_review=True)

    def _review(self, symptom: Symptom) -> bool:
        """Compare the rate that this symptom led to with its neighbours, over more steps."""
        if self.state.step < MIN_BRANCH_STEPS or self.snapshots.earliest or not self._may_try():
            return False
        trial = self._trial(symptom)
        failed = min(self.log.failed_lr_scales)
        result = trial.run(True, self._trial_budget(), self._may_wait, failed)
        if changes := result.verdict.conclusion == Conclusion.LOWER_LR_HELPS:
            self._adopt(symptom, rollbacks.to_a_better_rate(trial, result))
        return changes

    def _adopt(self, symptom: Symptom, rollback: rollbacks.Rollback) -> None:
        """Make a branch the run itself, so that its steps need not be taken again."""
        branch, cause, blame = rollback.branch, rollback.cause, rollback.blame
        evidence: dict[str, Any] = rollback.evidence | {"rolled_back_to": branch.start}
        action = f"Rolled back to step {branch.start}; {rollback.remedy}."
        lost = self.module.program.obstacles.edit_lost_after(branch.start)
        action = " ".join([action, *evidence.get("mechanisms", ()), *lost])
        for each in (incident(symptom, cause, blame, action, evidence), *branch.incidents):
            self.log.record(each)
        self.log.trial_steps += self.state.step - branch.state["step"]
        self.runner = replace(self.runner, overrides=branch.overrides)
        self.waiting = None
        self._natural_changes_to = -1
        self.replicas.equal_at = min(self.replicas.equal_at, branch.start)
        self.state.restore(branch.state)
        self.snapshots.forget_after(branch.start)
        self._events.add(events.RolledBack(branch.start))
        self._events.add_news(self.runner)
        while self._history and self._history[-1].step >= branch.start:
            self._history.pop()
        self._commit(branch.results)
