"""The one training loop: step, judge, heal, then snapshot, validate and save.

With several processes, all run this loop in step and take each decision together.
"""

import time
from dataclasses import dataclass, field
from enum import Flag, auto

from harness.config import Settings
from harness.engine.step import Engine
from harness.engine.symptoms import Symptom
from harness.errors import Interrupted
from harness.healing.monitor import Monitor
from harness.healing.run_healer import RunHealer
from harness.healing.snapshots import Snapshots
from harness.healing.step_healer import StepHealer
from harness.interrupts import Interrupts
from harness.reporting.reporter import Reporter
from harness.storage.crashes import CrashLog
from harness.trainer.archive import Archive
from harness.trainer.validation import Validator


class Duty(Flag):
    SNAPSHOT = auto()
    VALIDATE = auto()
    SAVE = auto()
    STOP = auto()


@dataclass
class Loop:
    settings: Settings
    engine: Engine
    monitor: Monitor
    step_healer: StepHealer
    run_healer: RunHealer
    snapshots: Snapshots
    validator: Validator
    archive: Archive
    reporter: Reporter
    interrupts: Interrupts
    crashes: CrashLog
    seen_to: int = 0  # The step up to which periodic work is done.
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        """Raises Interrupted, with the run saved, when it is asked to stop."""
        self.attend()  # A resumed run may still owe a validation.
        while not self.finished():
            self.step()
            self.attend()

    def step(self) -> None:
        self.crashes.mark(self.engine.state.step)
        # Faults that lie in the step itself, such as a bad sample, are healed in here.
        result = self.step_healer.step()
        if isinstance(result, Symptom):
            self.recover(result)
        else:
            self.reporter.step(result)
            if alarms := self.monitor.observe(result):
                self.recover(alarms[0])

    def recover(self, symptom: Symptom) -> None:
        rollback = self.run_healer.heal(symptom)
        if rollback is None:
            return
        self.reporter.flush()
        self.reporter.news()
        for outcome in rollback.outcomes:
            self.reporter.step(outcome)
        self.validator.forget_after(rollback.start)
        self.seen_to = rollback.start
        self.archive.save(self.engine.state.snapshot())

    def attend(self) -> None:
        """Do what is due. Nothing is snapshotted, scored or saved before it has been examined."""
        while due := self._due():
            symptom = self.monitor.examine()
            if symptom is None:
                break
            self.recover(symptom)  # That may move the step, and so change what is due.
        self.reporter.news()
        if Duty.VALIDATE in due and Duty.STOP not in due:
            try:
                self.validate()
            except Interrupted:
                due |= Duty.STOP
        finished = self.finished()  # The validation may have used up the patience.
        done = finished and not self.validator.is_due()
        stop = Duty.STOP in due and not done
        self.keep(snapshot=Duty.SNAPSHOT in due, save=Duty.SAVE in due or stop or finished)
        self.seen_to = self.engine.state.step
        if stop:
            raise Interrupted

    def keep(self, snapshot: bool, save: bool) -> None:
        """One copy of the state serves both."""
        state = self.engine.state
        taken = self.snapshots.take(state) if snapshot and self.settings.heal.enabled else None
        if save:
            self.archive.save(taken or state.snapshot())
            self._saved_at = time.monotonic()

    def validate(self) -> None:
        validator = self.validator
        self.reporter.flush()
        metrics = validator.run()
        self.reporter.validation(metrics, validator.samples, validator.rows, self.finished())
        if validator.beats(metrics, self.archive.best):
            self.archive.save_best(metrics)

    def finished(self) -> bool:
        return self.engine.state.step >= self.engine.total_steps or self.validator.out_of_patience()

    def _due(self) -> Duty:
        config, step = self.settings.trainer, self.engine.state.step

        def passed(every: int | None) -> bool:  # An adopted trial can pass several at once.
            return every is not None and step // every > self.seen_to // every

        late = time.monotonic() - self._saved_at >= 60 * config.checkpoint_every_minutes
        clocks = self.engine.team.gather((late, self.interrupts.requested()))
        overdue, asked_to_stop = map(any, zip(*clocks, strict=True))
        due = Duty(0)
        if passed(self.settings.heal.snapshot_every_steps):
            due |= Duty.SNAPSHOT
        if self.validator.is_due():
            due |= Duty.VALIDATE
        if overdue or passed(config.checkpoint_every_steps) or self.finished():
            due |= Duty.SAVE
        if asked_to_stop:
            due |= Duty.STOP
        return due
