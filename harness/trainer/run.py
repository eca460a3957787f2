"""One run from start to end: wire the parts together, claim the folder, and run the loop."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from harness.config import Settings
from harness.data.samples import Samples
from harness.engine.agreement import Agreement
from harness.engine.step import Engine
from harness.engine.symptoms import Kind, Symptom
from harness.errors import InputError, Interrupted, ProcessLost
from harness.healing import quarantine
from harness.healing.arms import ArmRunner
from harness.healing.ledger import Ledger, Unhealable
from harness.healing.monitor import Monitor
from harness.healing.policy import is_systematic
from harness.healing.run_healer import RunHealer
from harness.healing.snapshots import Snapshots
from harness.healing.step_healer import StepHealer
from harness.interrupts import Interrupts, handling
from harness.reporting.reporter import Callback, Reporter
from harness.reporting.summary import Summary
from harness.storage import files
from harness.storage.checkpoints import Checkpoints
from harness.storage.crashes import CrashLog
from harness.storage.run_folder import RunFolder
from harness.trainer.archive import Archive, Provenance
from harness.trainer.ending import Ending
from harness.trainer.loop import Loop
from harness.trainer.validation import Validator

log = logging.getLogger(__name__)


class Run:
    summary: Summary  # Once it has ended.

    def __init__(
        self,
        engine: Engine,
        valid: Samples | None,
        settings: Settings,
        folder: RunFolder,
        provenance: Provenance,
        quiet: bool = False,
        callback: Callback | None = None,
        loop: type[Loop] = Loop,
    ) -> None:
        self.engine, self.team = engine, engine.team
        self.settings = settings
        self.folder = folder
        self.provenance = provenance
        ledger, agreement, config = Ledger(), Agreement(engine), settings.trainer
        self.interrupts = Interrupts(config)
        self.crashes = CrashLog(
            folder.crashes, hashlib.sha256(ascii(settings).encode()).hexdigest()
        )
        checkpoints = Checkpoints(folder.checkpoints, config.keep_checkpoints, self.team.leads)
        self.snapshots = Snapshots(settings.heal, checkpoints, self.team)
        monitor = Monitor(agreement, ledger)
        validator = Validator(engine, valid, settings, self.interrupts.requested)
        self.reporter = Reporter(folder, engine, ledger, config, quiet, callback)
        self.archive = Archive(checkpoints, engine, ledger, validator, self.reporter, provenance)
        step_healer = StepHealer(agreement, self.snapshots, ledger, settings.heal)
        run_healer = RunHealer(ArmRunner(step_healer, monitor, self._poll), settings.heal)
        self.loop = loop(
            settings,
            engine,
            monitor,
            step_healer,
            run_healer,
            self.snapshots,
            validator,
            self.archive,
            self.reporter,
            self.interrupts,
            self.crashes,
        )

    def train(self, resume: bool | str, unfit: dict[int, str] | None = None) -> Summary:
        """Train without the `unfit` samples, which come with their reasons.

        `resume` is "auto" if no person has asked for this attempt. Raises TrainingFailed, or a
        programming error as it is, after the post-mortem.
        """
        self._screen(unfit or {})
        with handling(self.settings.trainer, self.interrupts.receive), self.attempt(resume):
            self.loop.run()
        return self.summary

    @contextmanager
    def attempt(self, resume: bool | str = False) -> Iterator[None]:
        """Open the run, and record how the block ends it."""
        ending = Ending(self.loop, self.folder)
        with ExitStack() as stack:
            self.team.from_leader(lambda: stack.enter_context(self.folder.claimed(bool(resume))))
            stack.enter_context(self.reporter.console.live())
            stack.callback(self.archive.checkpoints.wait)
            if resume:
                self.archive.resume()
            crashed = self.team.from_leader(lambda: self._open_folder(resume))
            stack.callback(self.crashes.close, forget=True)
            stack.enter_context(self.reporter.writing(self.provenance.parameters))
            stack.enter_context(self.engine.running())
            try:
                self._begin(*crashed)
                yield
                self.summary = ending.complete()
                return
            except (Interrupted, KeyboardInterrupt) as interrupt:
                self.summary = ending.interrupt()
                if isinstance(interrupt, KeyboardInterrupt):
                    raise
                return
            except ProcessLost as lost:
                self.crashes.close(forget=False)
                ending.interrupt(str(lost))
                raise
            except Exception as error:
                failure = ending.fail(error)
            raise failure

    def _poll(self) -> None:
        """Before each step of a trial."""
        self.crashes.mark(self.engine.state.step)
        if any(self.team.gather(self.interrupts.requested())):
            raise Interrupted

    def _open_folder(self, resume: bool | str) -> tuple[int, int]:
        """Returns the step at which earlier attempts died, and how many did in a row."""
        folder = self.folder
        try:
            if resume is True and folder.summary.exists():  # A person has seen the post-mortem.
                folder.crashes.unlink(missing_ok=True)
            if (sizes := self.engine.samples.sizes) is not None:
                with files.replacing(folder.sizes) as file:
                    np.save(file, sizes)
            folder.write_config(self.provenance.config)
            folder.summary.unlink(missing_ok=True)  # It told of an earlier attempt.
            self.crashes.open()
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder.path}: {error.strerror}. Make room, and start again."
            ) from None
        return self.crashes.step, self.crashes.count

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
        if self.team.size > 1:
            views = self.team.gather((len(samples), engine.total_steps, sorted(plan.screened)))
            if any(view != views[0] for view in views):
                raise InputError("The processes see different data or settings. Give all the same.")
            engine.state.restore(self.team.from_leader(engine.state.snapshot))
        if broken := engine.state.non_finite():
            raise InputError(
                f"{broken[0]} is not finite before training. Check its initialisation."
            )

    def _begin(self, crashed_at: int, crashes: int) -> None:
        engine = self.engine
        if self.provenance.description:
            log.info(self.provenance.description)
        size = sum(p.numel() for p in engine.model.parameters() if p.requires_grad)
        length = f" for {engine.total_steps} steps" if engine.total_steps else ""
        team = f", in {self.team.size} processes" if self.team.size > 1 else ""
        log.info(
            f"Training {size:,} parameters{length} on {engine.device} in {engine.precision}{team}. "
            f"Run folder: {self.folder.path}"
        )
        if engine.plan.screened:
            left_out = quarantine.name_samples(engine.samples, sorted(engine.plan.screened))
            log.warning("Left out: %s. quarantine.jsonl says why.", left_out)
        start = self.snapshots.take(engine.state)
        self.loop.seen_to = engine.state.step
        if engine.state.step == 0:
            self.archive.save(start)
        if crashes >= self.settings.heal.max_crashes:
            self.crashes.close(forget=False)
            text = f"the process died here in {crashes} attempts in a row"
            reason = (
                "Nothing was raised, so look for a crash in native code or the system's "
                "out-of-memory killer. With data.workers=1 a sample that crashes its decoder is "
                "set aside. To try again, change a setting or give resume=RUN_DIR."
            )
            raise Unhealable(Symptom(Kind.CRASH, crashed_at, text), reason)
        if crashes:
            log.warning("The last attempt died at step %d, without a word.", crashed_at)
