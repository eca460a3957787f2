"""The three ways a run ends, complete, interrupted or failed, and the account of each."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from harness.engine.scoring import evaluating
from harness.engine.state import weights_sha256
from harness.engine.symptoms import error_symptom
from harness.errors import (
    InputError,
    ProcessLost,
    TrainingFailed,
    describe,
    is_dead_device,
    is_likely_bug,
)
from harness.healing.ledger import Cause, Unhealable, incident
from harness.healing.vitals import never_learned
from harness.postmortem.writer import write_postmortem
from harness.reporting.summary import Summary
from harness.storage import files
from harness.storage.run_folder import RunFolder
from harness.team import PeerFailed
from harness.trainer.loop import Loop
from harness.trainer.suspect_list import write_suspects

log = logging.getLogger(__name__)


class Ending:
    def __init__(self, loop: Loop, folder: RunFolder) -> None:
        self.loop = loop
        self.folder = folder
        self.settings, self.engine, self.snapshots = loop.settings, loop.engine, loop.snapshots
        self.validator, self.archive, self.reporter = loop.validator, loop.archive, loop.reporter
        self.ledger, self.provenance = loop.archive.ledger, loop.archive.provenance
        self.team = loop.engine.team

    def complete(self) -> Summary:
        engine, step, monitor = self.engine, self.engine.state.step, self.loop.monitor
        self.team.from_leader(self.archive.require_saved)
        if step < engine.total_steps:
            log.info(
                "Stopped early: no new best in %s validations.", self.settings.trainer.patience
            )
        with evaluating(engine.model):
            warning = never_learned(engine, monitor.loss, self.snapshots.at_or_before(step - 1))
        engine.state.average.apply()
        try:
            scorer = self.validator.scorer()
            write_suspects(self.folder.suspects, engine, monitor.sample_losses, scorer)
        except OSError as error:
            self.ledger.warnings["suspects"] = f"suspects.csv is missing: {describe(error)}"
        return self._close("healed" if self.ledger.incidents else "completed", warning=warning)

    def interrupt(self, error: str | None = None) -> Summary:
        self._save_last_good()  # For a stop within a step or a trial.
        self.archive.checkpoints.wait()
        return self._close("interrupted", error or self.archive.checkpoints.unsaved)

    def fail(self, error: Exception) -> Exception:
        """Write the post-mortem, and return what to raise. Nothing here may hide `error`."""
        failure = self._common_failure(error)
        cause = failure.symptom.error
        record = incident(
            failure.symptom, Cause.UNHEALABLE, "", failure.reason, {"tried": failure.tried}
        )
        failed = TrainingFailed(record["message"])
        failed.__cause__, failed.postmortem = cause, self.folder.postmortem
        verdict: list[str] = []
        _try(self._save_last_good)
        if self.team.rank == (failure.symptom.rank or 0):  # It has the batch and the traceback.
            _try(lambda: verdict.extend(self._write_postmortem(failure)))
        _try(lambda: self._say(self.team.first(verdict or None) or [], cause))
        self.ledger.record(record)
        _try(lambda: self._close("failed", record["message"]))
        return cause if cause and is_likely_bug(cause) else failed

    def _common_failure(self, error: Exception) -> Unhealable:
        """The failure as every process will know it."""
        if isinstance(error, PeerFailed):
            return error.notice
        if isinstance(error, Unhealable):
            failure = error
        else:
            symptom = error_symptom(error, self.engine.state.step).seen_in(self.team)
            reason = "It came from outside a training step."
            if is_dead_device(error):
                reason = "The device is lost to this process. Resume the run in a new one."
            failure = Unhealable(symptom, reason, in_step=False)
        if isinstance(failure.symptom.error, InputError):
            failure.reason = "A setting or an argument has to change."
        with suppress(ProcessLost):
            common = self.team.abort(failure)
            if common.symptom.rank != failure.symptom.rank:  # Else ours, which has the exception.
                return common
        return failure

    def _write_postmortem(self, failure: Unhealable) -> list[str]:
        return write_postmortem(
            self.folder.postmortem,
            failure,
            self.engine,
            list(self.reporter.history),
            self.snapshots.at_or_before(self.engine.state.step),
            asdict(self.provenance) | {"incidents": self.ledger.incidents[-100:]},
            self.settings.heal.max_bundle_mb,
        )

    def _say(self, verdict: list[str], cause: Exception | None) -> None:
        self.reporter.news()
        if not isinstance(cause, InputError):  # Its own message says it all.
            self.reporter.console.say("\n".join(verdict), "red")

    def _save_last_good(self) -> None:
        last_good = self.snapshots.last_good(self.engine.state.step) if self.team.leads else None
        if last_good and last_good["step"] > max(self.archive.checkpoints.steps(), default=-1):
            self.archive.save(last_good)

    def _close(self, status: str, error: str | None = None, warning: str | None = None) -> Summary:
        engine, ledger, step = self.engine, self.ledger, self.engine.state.step
        finished = status in ("completed", "healed")
        lr_scale = engine.plan.lr_scale(step - finished)
        self.archive.checkpoints.wait()
        summary = Summary(
            status=status,
            steps=step,
            extra_steps=engine.extra_steps,
            metrics=self.validator.results.get(step, {}) if finished else {},
            best=self.archive.best,
            lr_scale=lr_scale,
            lr=engine.base_lrs[0] * lr_scale,
            incidents=ledger.by_cause(),
            quarantined=len(engine.plan.quarantine),
            weights_sha256=None if status == "failed" else weights_sha256(engine.model),
            error=error,
            overflows=ledger.overflows,
            false_alarms=ledger.false_alarms,
            warnings=[
                *ledger.warnings.values(),
                *self.archive.checkpoints.troubles.values(),
                *filter(None, [self.validator.warning(), warning]),
            ],
            run_dir=str(self.folder.path),
        )
        self.reporter.end(summary, from_hydra=self.provenance.code is not None)
        if self.team.leads:
            files.write_text(self.folder.summary, files.to_json(asdict(summary), indent=2))
        return summary


def _try(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as second:
        log.warning("While recording the failure: %s", describe(second))
