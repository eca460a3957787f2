"""The three ways a run ends, complete, interrupted or failed, and the account of each."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from harness.data.names import by_set
from harness.data.storage import is_storage_error
from harness.distributed import PeerFailed
from harness.errors import (
    CannotRejoin,
    DeviceLost,
    InputError,
    ProcessLost,
    TrainingFailed,
    describe,
    is_a_signal,
    is_dead_device,
    is_likely_bug,
)
from harness.healing import endings, failures
from harness.healing.incidents import Cause, Unhealable
from harness.healing.learning import failed_backoff, learning_warning
from harness.healing.quarantine import describe_left_out
from harness.postmortem.writer import write_postmortem
from harness.reporting.summary import Summary, write_spreads
from harness.state.parts import weights_sha256
from harness.state.run_folder import RunFolder
from harness.step.symptoms import Kind, error_symptom
from harness.tasks.metric_names import gains
from harness.trainer.device_loss import prepare_restart
from harness.trainer.loop import Loop
from harness.trainer.showcase import Showcase
from harness.trainer.suspect_list import write_suspects
from harness.watchdog.reports import outlasted

log = logging.getLogger(__name__)


class Finalizer:
    summary: Summary  # Once the run has ended.

    def __init__(self, loop: Loop, folder: RunFolder) -> None:
        self.loop = loop
        self.folder = folder
        self.healer = loop.healer
        self.module = loop.healer.module
        self.dist = loop.dist
        self.validator = loop.validator
        self.checkpointer = loop.checkpointer
        self.reporter = loop.reporter
        self.store = loop.checkpointer.store
        self.showcase = Showcase(self.healer, self.validator)

    def complete(self) -> None:
        healer, source, step = self.healer, self.healer.source, self.healer.state.step
        self.loop.resources.stop()
        self.validator.tell(self.loop.inspector.course, self.store.best_path)
        self.loop.inspector.conclude()
        healer.withdraw_refuted_alarms()
        self.reporter.findings(self.loop.inspector.log.take_news())
        self.dist.from_main(self.checkpointer.require_saved)
        if step < source.num_steps:
            log.info(
                "Stopped early: no new best in %s validations.", self.validator.config.patience
            )
        self.reporter.flush()
        logged = self.reporter.last_loss, self.reporter.history
        evidence = healer.runner, healer.monitor, healer.snapshots
        with self.module.program.aside():
            # `learning_warning` runs experiments on copies of the state, so skip it if memory is
            # short.
            warnings = [] if healer.snapshots.is_short else [learning_warning(*evidence, *logged)]
            own_failure = failed_backoff(*evidence)
        # This also waits for the other ranks, which may still need this one's shards as they are.
        if failure := self.dist.first(own_failure):
            raise failure
        self.module.average.apply()
        try:
            if source.samples and self.module.task:
                with self.module.program.aside():
                    scorer = self.validator.scorer()
                    listed = write_suspects(self.folder.suspects, source.samples, healer, scorer)
                    self.showcase.suspects = listed
        except OSError as error:
            warnings.append(f"suspects.csv is missing: {describe(error)}")
        warnings.append(self.validator.no_gain())
        self._close("healed" if healer.log.incidents else "completed", warnings=warnings)

    def interrupt(self, error: str | None = None) -> None:
        self._save_last_good()  # For a stop within a step or a trial.
        self._close("interrupted", error or self.store.unsaved)

    def fail(self, error: Exception) -> Exception:
        """Write the post-mortem, and return what to raise. Nothing here may hide `error`."""
        failure = self._common_failure(error)
        _try(lambda: self.loop.relief.explain(failure))
        cause = failure.symptom.error
        if cause and (text := self.loop.inspector.explain(cause)):
            failure.reason = text
            cause.add_note(text)
        verdict: list[str] = []
        restarts = failure.cause == Cause.DEVICE_LOST and _try(
            lambda: prepare_restart(failure, self.healer, self.checkpointer)
        )
        _try(lambda: self.loop.dispatch(self.healer.take_events()))
        _try(self._save_last_good)
        if self.dist.rank == (failure.symptom.rank or 0):  # It has the batch and the traceback.
            with self.loop.asserts.at(failure.symptom.step):
                _try(lambda: failures.complete(failure, self.healer.runner, self.healer.monitor))
                _try(lambda: verdict.extend(self._write_postmortem(failure)))
        _try(lambda: self._say(self.dist.first(verdict or None) or [], cause))
        endings.record_failure(self.healer.log, failure)
        self.showcase.blamed = failure.samples if failure.symptom.kind != Kind.LOAD else []
        _try(lambda: self._close("failed", str(failure)))
        failed = TrainingFailed(str(failure))
        if restarts:
            failed = DeviceLost(str(failure))
            failed.folder = self.folder.path
        failed.__cause__, failed.postmortem = cause, self.folder.postmortem
        steers = failure.symptom.kind == Kind.EXCEPTION and is_a_signal(cause)
        return cause if cause and (steers or is_likely_bug(cause)) else failed

    def _save_last_good(self) -> None:
        """Save the last good state. Only a single process also repairs or moves the run folder.

        With several ranks that takes collectives, which may no longer work after a failure.
        """
        if self.dist.world_size == 1:
            self.loop.keeper.mend()
            self.loop.keeper.save_at_last(self.checkpointer.save_last_good)
        else:
            self.checkpointer.save_last_good()
            self.store.wait()

    def _common_failure(self, error: Exception) -> Unhealable:
        """The failure as every process will know it."""
        if isinstance(error, PeerFailed):
            with suppress(ProcessLost), self.module.sync.aborting(is_first=False):
                pass
            return error.notice
        if isinstance(error, Unhealable):
            failure = error
        else:
            symptom = error_symptom(error, self.healer.state.step).seen_in(self.dist)
            failure = Unhealable(symptom, "It came from outside a training step.", in_step=False)
            if is_dead_device(error):
                failure.cause, failure.in_step = Cause.DEVICE_LOST, self.loop.is_in_a_step
                failure.reason = "The device is lost to this process. Resume the run in a new one."
            elif is_storage_error(error):
                failure.cause = Cause.STORAGE
                failure.reason = "Check the disk or the network, and resume the run."
        if isinstance(failure.symptom.error, InputError):
            failure.reason = "A setting or an argument has to change."
        common = failure
        with suppress(ProcessLost), self.module.sync.aborting(is_first=True):
            common = self.dist.abort(failure)
        # Prefer this rank's own copy: pickling drops the exception.
        return failure if common.symptom.rank == failure.symptom.rank else common

    def _write_postmortem(self, failure: Unhealable) -> list[str]:
        return write_postmortem(
            self.folder.postmortem,
            failure,
            self.healer.runner,
            list(self.reporter.history),
            self.healer.snapshots.at_or_before(self.healer.state.step),
            self.checkpointer.info,
            self.healer.config.max_bundle_mb,
        )

    def _weights_sha256(self) -> str | None:
        lost = self.dist.lost
        if isinstance(lost, CannotRejoin) or (lost and self.module.sync.is_sharded):
            return None
        if self.module.sync.is_sharded:
            self.dist.barrier()
        return weights_sha256(self.module.model)

    def _say(self, verdict: list[str], cause: Exception | None) -> None:
        if not isinstance(cause, InputError):  # The command prints that error itself.
            self.reporter.console.say("\n".join(verdict), "red")

    def _close(
        self, status: str, error: str | None = None, warnings: Sequence[str | None] = ()
    ) -> None:
        healer, record, step = self.healer, self.healer.log, self.healer.state.step
        finished = status in ("completed", "healed")
        lr_scale, found = healer.lr_scale(step - finished), self.loop.inspector.log
        self.loop.dispatch(healer.take_events())
        self.store.wait()
        self.summary = Summary(
            status=status,
            steps=step,
            extra_steps=record.steps_computed - step,
            metrics=self.validator.results.get(step, {}) if finished else {},
            best=self.validator.best,
            lr_scale=lr_scale,
            lr=self.module.settings.peak_lr * lr_scale,
            incidents=record.by_cause(),
            quarantined=len(healer.source.distinct(healer.quarantine)),
            weights_sha256=None if status == "failed" else self._weights_sha256(),
            error=error,
            overflows=record.overflows,
            false_alarms=record.false_alarms,
            warnings=[
                *found.texts(mistakes=True),
                *outlasted(self.folder.hangs),
                *(record.warnings | self.store.problems).values(),
                *self.reporter.warnings(),
                *filter(None, [*self.module.warnings(), self.loop.asserts.warning()]),
                *dict.fromkeys(filter(None, [healer.source.warning(), *self.validator.warnings()])),
                *filter(None, warnings),
            ],
            run_dir=str(self.folder.path),
            notes=found.texts(mistakes=False),
            left_out=describe_left_out(healer.source, healer.runner.overrides, record),
        )
        if self.summary.metrics and self.validator.sets:
            self._describe_the_scores()
        if self.dist.is_main and healer.config.report_samples:
            try:
                self.showcase.write(self.folder)
            except Exception as problem:
                log.warning("The report will show no samples: %s", describe(problem))
        self.reporter.end(self.summary, self.checkpointer.info.entry)

    def _describe_the_scores(self) -> None:
        summary, task = self.summary, self.module.task
        summary.start = self.validator.results.get(0, {})
        summary.gain = gains(summary.start, summary.metrics)
        summary.scoring = task.rules() if task else {}
        try:
            with self.module.program.aside():  # The metrics may be a user's code.
                spreads = self.validator.spreads()
            summary.intervals = by_set({name: own.intervals() for name, own in spreads.items()})
            summary.intervals_by = next(iter(spreads.values())).units
            if self.dist.is_main:
                write_spreads(self.folder, spreads)
        except Exception as problem:
            log.warning("The scores have no intervals: %s", describe(problem))


def _try(action: Callable[[], object]) -> object:
    try:
        return action()
    except Exception as second:
        log.warning("While recording the failure: %s", describe(second))
        return None
