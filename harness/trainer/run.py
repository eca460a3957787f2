"""One run from start to end: wire the parts together, run the loop, and account for the result."""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.config import Settings
from harness.data.samples import Samples
from harness.engine.state import weights_sha256
from harness.engine.step import Engine
from harness.engine.symptoms import error_symptom
from harness.errors import InputError, TrainingFailed, describe, is_dead_device, is_likely_bug
from harness.healing import quarantine
from harness.healing.arms import ArmRunner
from harness.healing.ledger import Cause, Ledger, Unhealable, incident
from harness.healing.monitor import Monitor
from harness.healing.policy import is_systematic
from harness.healing.run_healer import RunHealer
from harness.healing.snapshots import Snapshots
from harness.healing.step_healer import StepHealer
from harness.healing.vitals import never_learned
from harness.postmortem.writer import Failure, write_postmortem
from harness.recipe import Labels
from harness.reporting.reporter import Reporter
from harness.reporting.summary import Summary, closing_lines
from harness.storage import files
from harness.storage.checkpoints import Checkpoints
from harness.storage.run_folder import RunFolder
from harness.trainer.archive import Archive
from harness.trainer.interrupts import Interrupted, Interrupts
from harness.trainer.loop import Loop
from harness.trainer.validation import Validator, evaluating

log = logging.getLogger(__name__)


@dataclass
class Provenance:
    """What the trainer stores about a run, without looking inside."""

    config: dict[str, Any]
    labels: Labels = field(default_factory=dict)
    code: dict[str, Any] | None = None  # How to rebuild the task. None for `harness.fit`.
    description: str = ""


class Run:
    def __init__(
        self,
        engine: Engine,
        valid: Samples | None,
        settings: Settings,
        folder: RunFolder,
        provenance: Provenance,
        quiet: bool = False,
    ) -> None:
        self.engine = engine
        self.settings = settings
        self.folder = folder
        self.provenance = provenance
        self.ledger = ledger = Ledger()
        self.interrupts = Interrupts()
        checkpoints = Checkpoints(folder.checkpoints, settings.trainer.keep_checkpoints)
        self.snapshots = Snapshots(settings.heal, checkpoints)
        self.monitor = Monitor(engine, ledger)
        self.validator = Validator(engine, valid, settings.trainer)
        self.archive = Archive(
            checkpoints, engine, ledger, self.validator, provenance.config, provenance.labels
        )
        self.reporter = Reporter(folder, engine, ledger, settings.trainer.log_every_steps, quiet)
        step_healer = StepHealer(engine, self.snapshots, ledger, settings.heal)
        runner = ArmRunner(step_healer, self.monitor, self.interrupts.poll)
        self.loop = Loop(
            settings,
            engine,
            self.monitor,
            step_healer,
            RunHealer(runner, settings.heal),
            self.snapshots,
            self.validator,
            self.archive,
            self.reporter,
            self.interrupts,
        )

    def train(self, resume: bool, unfit: dict[int, str] | None = None) -> Summary:
        """Train without the `unfit` samples, which come with their reasons.

        Raises TrainingFailed, or a programming error as it is, after the post-mortem.
        """
        self._screen(unfit or {})
        with self.folder.claimed(resume), self.reporter.console.live():
            if resume:
                self.archive.resume()
            self.folder.write_config(self.provenance.config)
            self.folder.summary.unlink(missing_ok=True)  # It told of an earlier attempt.
            with self.reporter.writing(), self.interrupts.deferred(), self.engine.running():
                try:
                    self._begin()
                    self.loop.run()
                    return self._complete() if self.loop.finished() else self._close("interrupted")
                except (Interrupted, KeyboardInterrupt) as interrupt:  # Within a step or a trial.
                    self._save_last_good()
                    summary = self._close("interrupted")
                    if isinstance(interrupt, KeyboardInterrupt):
                        raise
                    return summary
                except Exception as error:
                    failure = self._fail(error)
            raise failure

    def _screen(self, unfit: dict[int, str]) -> None:
        """Settle which samples stay out from the start. This writes nothing."""
        engine, plan, samples = self.engine, self.engine.plan, self.engine.samples
        if self.settings.data.exclude:
            quarantine.exclude(plan, samples, Path(self.settings.data.exclude))
        unfit = {s: why for s, why in unfit.items() if plan.admits(s, 0)}
        if unfit and is_systematic(len(unfit), len(samples), len(samples), self.settings.heal):
            common = quarantine.in_common(samples, unfit)
            raise InputError(f"{len(unfit)} of {len(samples)} samples cannot be used. {common}")
        plan.quarantine |= {sample: (0, reason) for sample, reason in unfit.items()}
        plan.screened = set(plan.quarantine)
        if broken := engine.state.non_finite():
            raise InputError(
                f"{broken[0]} is not finite before training. Check its initialisation."
            )

    def _begin(self) -> None:
        engine = self.engine
        if self.provenance.description:
            log.info(self.provenance.description)
        size = sum(p.numel() for p in engine.model.parameters())
        log.info(
            f"Training {size:,} parameters for {engine.total_steps} steps on {engine.device} in "
            f"{engine.precision}. Run folder: {self.folder.path}"
        )
        if engine.plan.screened:
            left_out = quarantine.name_samples(engine.samples, sorted(engine.plan.screened))
            log.warning("Left out: %s. quarantine.jsonl says why.", left_out)
        start = engine.state.snapshot()
        self.snapshots.add(start)
        if engine.state.step == 0:
            self.archive.save(start)

    def _complete(self) -> Summary:
        engine, step = self.engine, self.engine.state.step
        if self.validator.samples is not None and step not in self.validator.results:
            self.loop.validate()
        if step < engine.total_steps:
            log.info(
                "Stopped early: no new best in %s validations.", self.settings.trainer.patience
            )
        with evaluating(engine.model):
            warning = never_learned(
                engine, self.monitor.loss, self.snapshots.at_or_before(step - 1)
            )
        engine.state.average.apply()
        return self._close("healed" if self.ledger.incidents else "completed", warning=warning)

    def _fail(self, error: Exception) -> Exception:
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
        record = incident(
            failure.symptom, Cause.UNHEALABLE, "", failure.reason, {"tried": failure.tried}
        )
        failed = TrainingFailed(record["message"])
        failed.__cause__ = cause
        for action in (
            self._save_last_good,
            lambda: self._write_postmortem(failure, failed),
            lambda: self.ledger.record(record),
            lambda: self._close("failed", record["message"]),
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
        self.reporter.console.say("\n".join(verdict), "red")

    def _save_last_good(self) -> None:
        last_good = self.snapshots.last_good(self.engine.state.step)
        if last_good and last_good["step"] > max(self.archive.checkpoints.steps(), default=-1):
            self.archive.save(last_good)

    def _close(self, status: str, error: str | None = None, warning: str | None = None) -> Summary:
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
