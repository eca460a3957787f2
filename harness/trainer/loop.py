"""The one training loop: check, validate, snapshot and save as they fall due, then take a step.

With several processes, all run this loop together and take each decision together.
"""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial, reduce

import torch

from harness.checks.inspector import Inspector
from harness.config import Settings
from harness.distributed import DistContext
from harness.errors import Interrupted
from harness.healing.events import Committed, Event, RolledBack
from harness.healing.healer import Healer
from harness.process.interrupts import Interrupts
from harness.reporting.reporter import Reporter
from harness.resources.memory import Need
from harness.resources.watch import ResourceWatch
from harness.state.crashes import CrashLog
from harness.state.generators import RandomState
from harness.state.structure import Structure
from harness.step.asserts import HostAsserts
from harness.trainer.checkpointer import Checkpointer
from harness.trainer.folder_keeper import FolderKeeper
from harness.trainer.relief import Relief
from harness.trainer.validation import Validator
from harness.watchdog.watchdog import Watchdog


class Due(Flag):
    CHECK = auto()  # Each of the others implies it.
    SNAPSHOT = auto()
    VALIDATE = auto()
    SAVE = auto()
    STOP = auto()
    MEND = auto()  # The run folder is gone.
    RELIEVE = auto()  # Memory is running short.
    FORGET = auto()  # A user's loop has edited the model, and no rollback may undo that.


@dataclass
class Loop:
    settings: Settings
    healer: Healer
    inspector: Inspector
    watchdog: Watchdog
    validator: Validator
    checkpointer: Checkpointer
    keeper: FolderKeeper
    reporter: Reporter
    interrupts: Interrupts
    crashes: CrashLog
    resources: ResourceWatch
    dist: DistContext
    observers: list[Callable[[Event], object]] = field(default_factory=list)  # And the reporter.

    def __post_init__(self) -> None:
        self.state = self.healer.state
        self.source = self.healer.source
        self._begun = False  # Whether this attempt has taken its first snapshot.
        self._validated: list[int] = []  # The steps of this attempt's validations.
        self._done_to = 0  # The step up to which periodic work is done.
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._rolled_back = False  # Since the last save.
        self.program = self.healer.module.program
        self._structure = Structure(self.healer.module.model)
        self._is_final = False  # Whether the source has all the steps that it will ever have.
        self.relief = Relief(self.healer, self.resources, self.checkpointer)
        self._need = Need(0)  # Of any rank.
        self.asserts = HostAsserts()
        self.is_in_a_step = False  # It stays set if the step raises.
        self.dist.tell(self._status)

    def run(self) -> None:
        """To the run's end. Raises Interrupted, with the run saved, when it is asked to stop."""
        self._is_final = True
        self.catch_up()

    def catch_up(self) -> None:
        """Take the steps that the source has so far."""
        while self.state.step < self.source.num_steps or self._is_final:
            if not self.prepare():
                continue
            if self.finished():
                return
            self.step()

    def prepare(self) -> bool:
        """Do what is due before the next step. False if a rollback has moved that step instead."""
        with self.watchdog.watching(is_slow=True), self.asserts.at(self.state.step):
            self.follow_the_model()
            due = self._due()
            if due and self._must_step_first():
                return True
            # No state is scored, snapshotted or saved before it has been checked.
            if due and self.dispatch(self.healer.check(may_wait=not self._is_final)):
                return False
            if due:
                self.program.arrive(self.state.step)
            if Due.SNAPSHOT in due:
                self._retry_unreadable()
                self.reporter.look_around()
            if Due.FORGET in due:
                self.program.obstacles.is_edited = False
                self.healer.forget_the_past(is_another_model=False)
            self._periodic_work(due)
        return True

    def follow_the_model(self) -> None:
        """Between steps, a user's loop or callback may prune the model, or add a module to it."""
        if self.program.search.has_a_loop and self._structure.has_changed():
            self.forget_the_past()

    def forget_the_past(self) -> None:
        """No earlier state fits the model any longer. The next step gets a snapshot."""
        self.healer.forget_the_past(is_another_model=True)
        self._begun = False

    def step(self) -> None:
        self.crashes.mark(self.state.step)
        self.is_in_a_step = True
        started_s = time.perf_counter() - self.source.waited_s
        with self.watchdog.watching(), self.inspector.stepping(), self.asserts.at(self.state.step):
            with self.program.own_step(self.state.step):
                events = self.healer.step(may_wait=not self._is_final)
            self.dispatch(events)
        self.is_in_a_step = False
        self.resources.after_a_step(time.perf_counter() - self.source.waited_s - started_s)
        self.reporter.findings(self.inspector.log.take_news())

    def dispatch(self, events: list[Event]) -> bool:
        """Pass on what the healer did. Returns whether it rolled back."""
        for event in events:
            if isinstance(event, Committed):
                self.program.tell(event.result.step, event.result.held_output)
                event.result.held_output = None
            for observe in (self.reporter.observe, *self.observers):
                observe(event)
            if isinstance(event, RolledBack):
                self.validator.forget_after(event.step)
                self._done_to = event.step
                self._rolled_back = True
        while self._validated and self._validated[-1] > self.state.step:
            self._validated.pop()
        return any(isinstance(event, RolledBack) for event in events)

    def _retry_unreadable(self) -> None:
        # Loading seeds the generators, which a user's loop must not notice.
        with RandomState(torch.device("cpu")).preserved():
            self.dispatch(self.healer.retry_unreadable())

    def _must_step_first(self) -> bool:
        """Whether due work has to wait until after the next step.

        A user's loop may already have built that step's autograd graph. With a non-finite state the
        check would roll back the weights under that graph, which spoils a step that cannot be
        redone.
        """
        if self._is_final:
            return False
        is_at_risk = not self.healer.module.can.redo and bool(self.state.non_finite())
        return any(self.dist.all_gather(is_at_risk)) and self._begun

    def _periodic_work(self, due: Due) -> None:
        writes = due & (Due.MEND | Due.VALIDATE | Due.SAVE | Due.STOP) or self.finished()
        can_save = not (self.checkpointer.is_saved_elsewhere or self.healer.waiting)
        if writes and self.keeper.mend():
            self.watchdog.follow_the_folder()
            if can_save:
                due |= Due.SAVE
        if Due.VALIDATE in due and Due.STOP not in due:
            try:
                self._validate()
            except Interrupted:
                due |= Due.STOP
        finished = self.finished()  # The validation may have used up the patience.
        stop = Due.STOP in due and not (finished and not self.validator.is_due())
        # With healing off, the first snapshot alone is kept, for a post-mortem.
        keeps = Due.SNAPSHOT in due and (self.settings.heal.enabled or not self._begun)
        snapshot = self.healer.snapshot() if keeps else None
        if Due.SAVE in due or ((stop or finished) and not self.checkpointer.is_saved_elsewhere):
            # Without a copy, the next step has to wait until the checkpoint is written.
            is_copied = not self.healer.snapshots.is_short
            state = snapshot or (self.state.snapshot() if is_copied else self.state.view())
            save = partial(self.checkpointer.save, state)
            if stop or finished:
                self.keeper.save_at_last(save)
            else:
                save()
                if not (snapshot or is_copied):
                    self.checkpointer.store.wait()
            self._saved_step = self.state.step
            self._saved_at = time.monotonic()
            self._rolled_back = False
        self._begun = True
        self._done_to = self.state.step
        if Due.RELIEVE in due and not (stop or finished):
            self.validator.loaders.close()  # Its workers hold memory too.
            self.relief.meet(self._need)
        self.dist.tell(self._status)  # What the ranks have told so far is out of date.
        if stop:
            raise Interrupted

    def finished(self) -> bool:
        at_the_end = self.state.step >= self.source.num_steps and self._is_final
        return at_the_end or self.validator.out_of_patience()

    def _validate(self) -> None:
        self.reporter.flush()
        step, program = self.state.step, self.program
        # If a rollback discarded the last validation's result, its replay has already reapplied
        # that validation's side effects on the user's Python state. Do not apply them a second
        # time.
        is_repeated = bool(self._validated) and self._validated[-1] not in self.validator.results
        with program.aside() if is_repeated else program.own_gap(step):
            metrics = self.validator.run()
        self._validated.append(step)
        self.reporter.validation(self.state.step, metrics, self.validator.show, self.finished())
        if self.validator.is_best(metrics):
            self.checkpointer.save_best(metrics)

    def _status(self) -> tuple[int, ...]:
        """What one rank may know alone: that a checkpoint, a stop or other such work is due."""
        every_s = 60 * self.settings.trainer.checkpoint_every_minutes
        overdue = time.monotonic() - self._saved_at >= every_s
        records_are_full, is_lost = self.healer.needs_snapshot(), self.keeper.seems_lost()
        is_edited, need = self.program.obstacles.is_edited, self.resources.memory.need.value
        return overdue, self.interrupts.requested(), records_are_full, is_lost, is_edited, need

    def _due(self) -> Due:
        config, heal, step = self.settings.trainer, self.settings.heal, self.state.step
        if first := not self._begun:
            self._done_to = self._saved_step = step

        # Adopting a trial's result can jump over several steps, so `step % every` would miss some.
        def passed(every: int | None) -> bool:
            return every is not None and step // every > self._done_to // every

        *statuses, needs = zip(*self.dist.statuses(), strict=True)
        overdue, asked_to_stop, records_are_full, folder_is_lost, is_edited = map(any, statuses)
        periodic = passed(heal.snapshot_every_steps)
        # `Guard` and `protect` have no checkpoint interval, so save when the steps have doubled.
        doubled = not self.source.knows_its_length and periodic and step >= 2 * self._saved_step
        save = overdue or doubled or self._rolled_back or passed(config.checkpoint_every_steps)
        due = Due(0)
        if first or periodic or records_are_full:
            due |= Due.SNAPSHOT
        if is_edited:
            due |= Due.FORGET | Due.SNAPSHOT
        if self.finished():
            due |= Due.CHECK
        if self.validator.is_due():
            due |= Due.VALIDATE
        wanted = (save and not self.healer.waiting) or self.finished()
        if (wanted and not self.checkpointer.is_saved_elsewhere) or (first and step == 0):
            due |= Due.SAVE
        if any(needs) and not self.healer.waiting:
            self._need = Need(reduce(operator.or_, needs))
            is_ours = self._need != Need.NEW_WORKERS and not self.checkpointer.is_saved_elsewhere
            due |= Due.RELIEVE | Due.SAVE if is_ours else Due.RELIEVE
        if asked_to_stop:
            due |= Due.STOP
        if folder_is_lost:
            due |= Due.MEND
        return due
