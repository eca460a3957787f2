"""The three ways a run ends, complete, interrupted or failed, and the account of each."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.engine.state import weights_sha256
from harness.engine.symptoms import error_symptom
from harness.errors import InputError, TrainingFailed, describe, is_dead_device, is_likely_bug
from harness.healing.ledger import Cause, Unhealable, incident
from harness.healing.vitals import never_learned
from harness.postmortem.writer import Failure, write_postmortem
from harness.recipe import Labels
from harness.reporting.summary import Summary, closing_lines
from harness.storage import files
from harness.storage.run_folder import RunFolder
from harness.trainer.loop import Loop
from harness.trainer.validation import evaluating

log = logging.getLogger(__name__)


@dataclass
class Provenance:
    """What the trainer stores about a run, without looking inside."""

    config: dict[str, Any]
    labels: Labels = field(default_factory=dict)
    code: dict[str, Any] | None = None  # How to rebuild the task. None for `harness.fit`.
    description: str = ""


class Ending:
    def __init__(self, loop: Loop, folder: RunFolder, provenance: Provenance) -> None:
        self.loop = loop
        self.folder = folder
        self.provenance = provenance
        self.settings, self.engine, self.snapshots = loop.settings, loop.engine, loop.snapshots
        self.validator, self.archive, self.reporter = loop.validator, loop.archive, loop.reporter
        self.ledger = loop.archive.ledger

    def complete(self) -> Summary:
        engine, step = self.engine, self.engine.state.step
        if self.validator.samples is not None and step not in self.validator.results:
            self.loop.validate()
        if step < engine.total_steps:
            log.info(
                "Stopped early: no new best in %s validations.", self.settings.trainer.patience
            )
        with evaluating(engine.model):
            warning = never_learned(
                engine, self.loop.monitor.loss, self.snapshots.at_or_before(step - 1)
            )
        engine.state.average.apply()
        return self.close("healed" if self.ledger.incidents else "completed", warning=warning)

    def fail(self, error: Exception) -> Exception:
        """Write the post-mortem, and return what to raise. Nothing here may hide `error`."""
        if isinstance(error, Unhealable):
            failure = Failure(error.symptom, error.reason, error.tried, error.samples)
        else:
            symptom = error_symptom(error, self.engine.state.step)
            reason = "It came from outside a training step."
            if is_dead_device(error):
                reason = "The device is lost to this process. Resume the run in a new one."
            failure = Failure(symptom, reason, in_step=False)
        cause = failure.symptom.error
        if isinstance(cause, InputError):
            failure.reason = "A setting or an argument has to change."
        record = incident(
            failure.symptom, Cause.UNHEALABLE, "", failure.reason, {"tried": failure.tried}
        )
        failed = TrainingFailed(record["message"])
        failed.__cause__ = cause
        for action in (
            self.save_last_good,
            lambda: self._write_postmortem(failure, failed),
            lambda: self.ledger.record(record),
            lambda: self.close("failed", record["message"]),
        ):
            try:
                action()
            except Exception as second:
                log.warning("While recording the failure: %s", describe(second))
        return cause if cause and is_likely_bug(cause) else failed

    def _write_postmortem(self, failure: Failure, failed: TrainingFailed) -> None:
        context = asdict(self.provenance) | {"incidents": self.ledger.incidents[-100:]}
        verdict = write_postmortem(
            self.folder.postmortem,
            failure,
            self.engine,
            list(self.reporter.history),
            self.snapshots.at_or_before(self.engine.state.step),
            context,
            self.settings.heal.max_bundle_mb,
        )
        failed.postmortem = self.folder.postmortem
        self.reporter.news()
        if not isinstance(failure.symptom.error, InputError):  # Its own message says it all.
            self.reporter.console.say("\n".join(verdict), "red")

    def save_last_good(self) -> None:
        last_good = self.snapshots.last_good(self.engine.state.step)
        if last_good and last_good["step"] > max(self.archive.checkpoints.steps(), default=-1):
            self.archive.save(last_good)

    def close(self, status: str, error: str | None = None, warning: str | None = None) -> Summary:
        engine, ledger, step = self.engine, self.ledger, self.engine.state.step
        finished = status in ("completed", "healed")
        lr_scale = engine.plan.lr_scale(step - finished)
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
                *filter(None, [self.validator.warning(), warning]),
            ],
            run_dir=str(self.folder.path),
        )
        files.write_text(self.folder.summary, files.to_json(asdict(summary), indent=2))
        self.reporter.flush()
        self.reporter.news()
        from_hydra = self.provenance.code is not None
        self.reporter.console.say("\n".join(closing_lines(summary, from_hydra)))
        return summary
