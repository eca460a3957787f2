"""One run from start to end: wire the parts together, claim the folder, and run the loop."""

import logging
from pathlib import Path

from harness.config import Settings
from harness.data.samples import Samples
from harness.engine.step import Engine
from harness.errors import InputError
from harness.healing import quarantine
from harness.healing.arms import ArmRunner
from harness.healing.ledger import Ledger
from harness.healing.monitor import Monitor
from harness.healing.policy import is_systematic
from harness.healing.run_healer import RunHealer
from harness.healing.snapshots import Snapshots
from harness.healing.step_healer import StepHealer
from harness.reporting.reporter import Reporter
from harness.reporting.summary import Summary
from harness.storage.checkpoints import Checkpoints
from harness.storage.run_folder import RunFolder
from harness.trainer.archive import Archive
from harness.trainer.ending import Ending, Provenance
from harness.trainer.interrupts import Interrupted, Interrupts
from harness.trainer.loop import Loop
from harness.trainer.validation import Validator

log = logging.getLogger(__name__)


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
        ledger = Ledger()
        self.interrupts = Interrupts()
        checkpoints = Checkpoints(folder.checkpoints, settings.trainer.keep_checkpoints)
        self.snapshots = Snapshots(settings.heal, checkpoints)
        monitor = Monitor(engine, ledger)
        validator = Validator(engine, valid, settings.trainer)
        self.archive = Archive(
            checkpoints, engine, ledger, validator, provenance.config, provenance.labels
        )
        self.reporter = Reporter(folder, engine, ledger, settings.trainer.log_every_steps, quiet)
        step_healer = StepHealer(engine, self.snapshots, ledger, settings.heal)
        runner = ArmRunner(step_healer, monitor, self.interrupts.poll)
        self.loop = Loop(
            settings,
            engine,
            monitor,
            step_healer,
            RunHealer(runner, settings.heal),
            self.snapshots,
            validator,
            self.archive,
            self.reporter,
            self.interrupts,
        )

    def train(self, resume: bool, unfit: dict[int, str] | None = None) -> Summary:
        """Train without the `unfit` samples, which come with their reasons.

        Raises TrainingFailed, or a programming error as it is, after the post-mortem.
        """
        self._screen(unfit or {})
        ending = Ending(self.loop, self.folder, self.provenance)
        with self.folder.claimed(resume), self.reporter.console.live():
            if resume:
                self.archive.resume()
            self.folder.write_config(self.provenance.config)
            self.folder.summary.unlink(missing_ok=True)  # It told of an earlier attempt.
            with self.reporter.writing(), self.interrupts.deferred(), self.engine.running():
                try:
                    self._begin()
                    self.loop.run()
                    return (
                        ending.complete() if self.loop.finished() else ending.close("interrupted")
                    )
                except (Interrupted, KeyboardInterrupt) as interrupt:  # Within a step or a trial.
                    ending.save_last_good()
                    summary = ending.close("interrupted")
                    if isinstance(interrupt, KeyboardInterrupt):
                        raise
                    return summary
                except Exception as error:
                    failure = ending.fail(error)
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
