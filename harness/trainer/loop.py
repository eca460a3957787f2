"""The one training loop: step, judge, heal, then snapshot, validate and save."""

import time
from dataclasses import dataclass, field
from enum import Flag, auto

from harness.config import Settings
from harness.engine.step import Engine
from harness.engine.symptoms import Symptom
from harness.healing.monitor import Monitor
from harness.healing.run_healer import RunHealer
from harness.healing.snapshots import Snapshots
from harness.healing.step_healer import StepHealer
from harness.reporting.reporter import Reporter
from harness.trainer.archive import Archive
from harness.trainer.interrupts import Interrupts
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
    _seen_to: int = 0  # The step up to which periodic work is done.
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        self._seen_to = self.engine.state.step
        while not self.finished():
            # Faults that lie in the step itself, such as a bad sample, are healed in here.
            result = self.step_healer.step()
            if isinstance(result, Symptom):
                self._recover(result)
            else:
                self.reporter.step(result)
                if alarms := self.monitor.observe(result):
                    self._recover(alarms[0])
            # Nothing is snapshotted, scored or saved before it has been examined.
            while (due := self._due()) and (symptom := self.monitor.examine()):
                self._recover(symptom)
            self.reporter.news()

            if Duty.SNAPSHOT in due and self.settings.heal.enabled:
                self.snapshots.add(self.engine.state.snapshot())
            if Duty.VALIDATE in due:
                self.validate()
            if Duty.SAVE in due or self.finished():
                self._save()
            if Duty.STOP in due:
                return
            self._seen_to = self.engine.state.step

    def _recover(self, symptom: Symptom) -> None:
        rollback = self.run_healer.heal(symptom)
        if rollback is None:
            return
        self.reporter.flush()
        self.reporter.news()
        for outcome in rollback.outcomes:
            self.reporter.step(outcome)
        self.validator.forget_after(rollback.start)
        self._seen_to = rollback.start
        self._save()  # This also removes the checkpoints of the steps that were abandoned.

    def validate(self) -> None:
        metrics = self.validator.run()
        self.reporter.validation(self.engine.state.step, metrics)
        if self.validator.beats(metrics, self.archive.best):
            self.archive.save_best(metrics)

    def _save(self) -> None:
        self.archive.save(self.engine.state.snapshot())
        self._saved_at = time.monotonic()

    def finished(self) -> bool:
        return self.engine.state.step >= self.engine.total_steps or self.validator.out_of_patience()

    def _due(self) -> Duty:
        config, step = self.settings.trainer, self.engine.state.step

        def passed(every: int | None) -> bool:  # An adopted trial can pass several at once.
            return every is not None and step // every > self._seen_to // every

        due = Duty(0)
        if passed(self.settings.heal.snapshot_every_steps):
            due |= Duty.SNAPSHOT
        if self.validator.samples is not None and passed(self.validator.every_steps):
            due |= Duty.VALIDATE
        overdue = time.monotonic() - self._saved_at >= 60 * config.checkpoint_every_minutes
        if overdue or passed(config.checkpoint_every_steps) or self.finished():
            due |= Duty.SAVE
        if self.interrupts.received:
            due |= Duty.SAVE | Duty.STOP
        return due
