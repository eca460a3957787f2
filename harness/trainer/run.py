"""One run from start to end: wire the parts together, claim the folder, and run the loop."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from harness.checks.inspector import Inspector
from harness.config import Settings
from harness.data.samples import Samples
from harness.data.set_aside import readable
from harness.data.source import BatchSource
from harness.devices.budget import budget
from harness.devices.limits import collect_if_tight
from harness.devices.transfers import never_free_tensors
from harness.distributed import DistContext
from harness.errors import (
    CannotRejoin,
    InputError,
    Interrupted,
    NeedsNewProcess,
    Outgrown,
    ProcessLost,
    is_dead_device,
)
from harness.healing import endings, quarantine
from harness.healing.healer import Healer
from harness.healing.incidents import Cause, Unhealable
from harness.healing.policy import is_systematic
from harness.process.interrupts import Interrupts, handling
from harness.process.output import forgiving_output
from harness.process.restart import continues_a_launch, restart_if_uncaught
from harness.reporting.console import Console
from harness.reporting.record import describe_attempt
from harness.reporting.reporter import Callback, Reporter
from harness.reporting.summary import Summary
from harness.resources.watch import ResourceWatch
from harness.state import departures
from harness.state.checkpoints import CheckpointStore
from harness.state.crashes import CrashLog
from harness.state.joint_checkpoints import JointStore
from harness.state.run_folder import RunFolder, RunInfo
from harness.step.module import TrainModule
from harness.step.symptoms import Kind, Symptom, error_symptom
from harness.tasks.metric_names import require_mode
from harness.tensors.sharding import is_sharded
from harness.trainer.checkpointer import Checkpointer
from harness.trainer.finalizer import Finalizer
from harness.trainer.folder_keeper import FolderKeeper
from harness.trainer.loop import Loop
from harness.trainer.validation import Validator
from harness.watchdog import kills
from harness.watchdog.reports import fatal_hangs
from harness.watchdog.watchdog import Watchdog

log = logging.getLogger(__name__)


class Run:
    def __init__(
        self,
        module: TrainModule,
        source: BatchSource,
        settings: Settings,
        folder: RunFolder,
        info: RunInfo,
        dist: DistContext,
        valid: Mapping[str, Samples] | None = None,
        quiet: bool = False,
        callback: Callback | None = None,
        is_saved_elsewhere: bool = False,
    ) -> None:
        self.module = module
        self.source = source
        self.settings = settings
        self.folder = folder
        self.info = info
        self.dist = dist
        config, digest = settings.trainer, hashlib.sha256(ascii(settings).encode()).hexdigest()
        self.interrupts = Interrupts(config)
        self.crashes = CrashLog(digest)
        saves_a_loop = not (source.knows_its_length or is_saved_elsewhere)
        store = _open_store(folder, config.keep_checkpoints, module, saves_a_loop, dist)
        self.healer = healer = Healer(module, source, settings.heal, store, dist, self._poll)
        console = Console(source.num_steps, quiet or not dist.is_main)
        self._callback = callback
        callback = self._call_back if callback else None
        reporter = Reporter(folder, settings, console, module.stats.layers, callback, dist.is_main)
        # The checks for mistakes follow whole weights through the graph.
        skipped = ["all"] if module.sync.is_sharded else settings.heal.skip_checks
        inspector = Inspector(module, source, dist, skipped, info.entry)
        timeout_s = config.step_timeout_s
        self.watchdog = Watchdog(folder, module.state, dist, timeout_s, info.entry, quiet)
        module.on_attempt = self.watchdog.beat
        validator = Validator(healer, valid or {}, settings, self._between_batches)
        self.checkpointer = Checkpointer(
            folder, store, healer, validator, reporter, inspector.log, info
        )
        self.checkpointer.is_saved_elsewhere = is_saved_elsewhere
        self.keeper = FolderKeeper(folder, self.checkpointer, self.crashes, dist)
        resources = ResourceWatch(healer, inspector.log, reporter, self.watchdog)
        self.loop = Loop(
            *(settings, healer, inspector, self.watchdog, validator, self.checkpointer),
            *(self.keeper, reporter, self.interrupts, self.crashes, resources, dist),
        )
        self.loop.observers += self.keeper.observe, inspector.observe
        self.finalizer = Finalizer(self.loop, folder)
        # Whether the script may be rerun from its top. Passing resume="auto" declares that safe.
        self.may_rerun_script = False

    def train(
        self, resume: bool | str, unfit: dict[int, str] | None = None, readmit: bool = False
    ) -> Summary:
        """Train without the `unfit` samples, which come with their reasons.

        `resume` is "auto" if no person has asked for this attempt. With `readmit`, repaired
        samples come back. Raises TrainingFailed, or a programming error after its post-mortem.
        """
        if self.loop.validator.sets and not resume:  # A stored run goes on as it began.
            require_mode(self.settings.trainer.best_metric, self.settings.trainer.best_mode)
        excluded = self._screen(unfit or {})
        with (
            forgiving_output(),
            handling(self.settings.trainer.stop_signals, self.interrupts.receive),
            self.attempt(resume, excluded, readmit),
        ):
            self.loop.run()
        return self.finalizer.summary

    @contextmanager
    def attempt(
        self, resume: bool | str, excluded: dict[int, tuple[int, str]], readmit: bool = False
    ) -> Iterator[dict[str, Any] | None]:
        """Open the run, and record how the block ends it. Gives the checkpoint that it resumes."""
        healer, reporter = self.healer, self.loop.reporter
        collect_if_tight()
        if broken := healer.state.non_finite():
            raise InputError(
                f"{broken[0]} is not finite before training. Check its initialisation."
            )
        with ExitStack() as stack:
            self.dist.from_main(lambda: stack.enter_context(self.keeper.claimed(bool(resume))))
            stack.enter_context(budget.in_force(lambda: self.folder.path))
            stack.enter_context(reporter.console.live())
            stack.callback(self.checkpointer.store.wait)
            is_ours = resume and not self.checkpointer.is_saved_elsewhere
            # In a list, so that this frame does not hold a whole state for the rest of the run.
            resumed = [self.checkpointer.resume() if is_ours else None]
            if resumed[0] and readmit:
                self._readmit(excluded)
            healer.exclude(excluded)
            crashed = self.dist.from_main(lambda: self._open_folder(resume))
            stack.callback(self.crashes.close, forget=True)
            self._take_up_the_clock()
            earlier, computed = healer.take_events(), healer.log.steps_computed
            attempt = partial(describe_attempt, self.info, self.module, self.dist.world_size)
            stack.enter_context(reporter.writing(self.info, attempt, earlier, computed))
            stack.enter_context(self.module.running())
            stack.callback(self.source.close)
            stack.callback(self.loop.validator.loaders.close)
            stack.enter_context(self.loop.inspector.running())
            stack.enter_context(self.watchdog.running())
            stack.callback(self.loop.resources.stop)
            try:
                self._begin(sorted(excluded))
                self._after_earlier_attempts(*crashed)
                if self.source.samples:
                    valid = (each.samples for each in self.loop.validator.sets.values())
                    self.loop.inspector.compare(self.source.samples, valid)
                yield resumed.pop()
                with self.watchdog.watching(is_slow=True):
                    self.finalizer.complete()
                return
            except (Interrupted, KeyboardInterrupt, SystemExit) as interrupt:
                # Only this rank saw the interrupt, so it must not wait for the others in a
                # collective.
                if not isinstance(interrupt, Interrupted):
                    self.dist.leave()
                why = str(interrupt) if isinstance(interrupt, Interrupted) else ""
                self.finalizer.interrupt(why or None)
                if isinstance(interrupt, Interrupted):
                    return
                raise
            except ProcessLost as lost:
                self.crashes.close(forget=False)
                self._note_departure()
                self.finalizer.interrupt(str(lost))
                raise
            except (Exception, Outgrown) as error:
                failure = self._end_after(error)
            if isinstance(failure, NeedsNewProcess) and self.may_rerun_script:
                restart_if_uncaught(failure)
            raise failure

    def _end_after(self, error: Exception | Outgrown) -> BaseException:
        """Returns what to raise."""
        if is_dead_device(error):
            never_free_tensors()
        restart = error if isinstance(error, Outgrown) else self.loop.relief.restart_after(error)
        self.loop.resources.stop()
        if restart:
            with suppress(Exception):  # An earlier checkpoint will do.
                self.finalizer.interrupt(str(restart))
            return restart
        assert isinstance(error, Exception)
        failure = self.finalizer.fail(error)
        self._note_departure()
        return failure

    def _readmit(self, excluded: Collection[int]) -> None:
        candidates = [sample for sample in self.healer.quarantine if sample not in excluded]
        total, step = len(self.healer.quarantine), self.module.state.step
        sound = self.dist.from_main(lambda: readable(self.source, step, candidates))
        self.healer.readmit(sound)
        names = quarantine.name_samples(self.source, sound) if sound else "none"
        log.info("Of %d set aside, %s came back.", total, names)
        if sound:  # Save now, or a kill would undo the readmission.
            self.checkpointer.save(self.module.state.snapshot())

    def _note_departure(self) -> None:
        if isinstance(self.dist.lost, CannotRejoin):
            error, step = self.dist.lost.__cause__, self.module.state.step
            assert isinstance(error, Exception)
            kind = error_symptom(error, step).kind
            cause = Cause.DEVICE_LOST if is_dead_device(error) else Cause.PROCESS_LOST
            note = step, self.dist.rank, kind.value, cause.value, str(self.dist.lost)
            departures.write(self.folder.departures, *note)

    def _call_back(self, event: str, record: dict[str, Any]) -> None:
        """If the user's callback changes what their loss reads, a replay has to do so too."""
        assert self._callback is not None
        program, step = self.module.program, self.module.state.step
        with nullcontext() if event == "end" else program.own_gap(step):
            self._callback(event, record)

    def _poll(self) -> None:
        """Before each step of a trial."""
        self.crashes.mark(self.module.state.step)
        if any(self.dist.all_gather(self.interrupts.requested())):
            raise Interrupted

    def _between_batches(self) -> bool:
        """Of a validation. Returns whether to stop."""
        self.watchdog.beat()
        return self.interrupts.requested()

    def _open_folder(self, resume: bool | str) -> tuple[int, int]:
        """Returns the step at which earlier attempts died, and how many did in a row."""
        folder = self.folder
        try:
            if resume is True and folder.summary.exists():  # Resumed by hand, so count anew.
                folder.crashes.unlink(missing_ok=True)
            self.keeper.fill()
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder.path}: {error.strerror}. Make room, and start again."
            ) from None
        return self.crashes.step, self.crashes.count

    def _take_up_the_clock(self) -> None:
        """`trainer.max_time` is for the whole launch, however often its processes restart."""
        continues = any(self.dist.all_gather(continues_a_launch(self.folder.path)))
        if self.settings.trainer.max_time:
            self.interrupts.deadline -= self.dist.from_main(
                lambda: self.folder.time_used(continues)
            )

    def _screen(self, unfit: dict[int, str]) -> dict[int, tuple[int, str]]:
        """The samples that stay out, each with its first step and reason. This writes nothing."""
        source, state, data = self.source, self.module.state, self.settings.data
        samples, total = source.samples, len(source.samples or ())
        excluded: dict[int, tuple[int, str]] = {}
        if data.exclude and samples:
            excluded = quarantine.read_exclusions(Path(data.exclude), samples, data.encoding)
        unfit = {s: why for s, why in unfit.items() if s not in excluded or excluded[s][0] > 0}
        if unfit and is_systematic(len(unfit), total, total, self.settings.heal):
            common = quarantine.in_common(source, unfit, self.healer.log)
            raise InputError(f"{len(unfit)} of {total} samples cannot be used. {common}")
        excluded |= {sample: (0, reason) for sample, reason in unfit.items()}
        if self.dist.world_size > 1:
            views = self.dist.all_gather((total, source.num_steps, sorted(excluded)))
            if any(view != views[0] for view in views):
                raise InputError("The processes see different data or settings. Give all the same.")
            if not self.module.sync.is_sharded:
                # Start all ranks from rank 0's state. The user's Python state (`found`) cannot be
                # sent, so each rank keeps its own.
                own = state.snapshot()
                state.restore(
                    self.dist.from_main(lambda: own | {"found": None}) | {"found": own["found"]}
                )
        return excluded

    def _begin(self, excluded: list[int]) -> None:
        module, source, ranks = self.module, self.source, self.dist.world_size
        if self.info.description:
            log.info(self.info.description)
        size = sum(p.numel() for p in module.model.parameters() if p.requires_grad)
        length = f" for {source.num_steps} steps" if source.knows_its_length else ""
        precision = f" in {module.precision}" if module.task else ""
        processes = f", in {ranks} processes" if ranks > 1 else ""
        log.info(
            f"Training {size:,} parameters{length} on {module.device}{precision}{processes}. "
            f"Run folder: {self.folder.path}"
        )
        if excluded:
            left_out = quarantine.name_samples(source, excluded)
            log.warning("Left out: %s. quarantine.jsonl says why.", left_out)

    def _after_earlier_attempts(self, crashed_at: int, crashes: int) -> None:
        hangs = self.dist.from_main(lambda: fatal_hangs(self.folder.hangs))
        symptoms = [Symptom(Kind.HANG, h["step"], h["text"], rank=h["rank"]) for h in hangs]
        for symptom, hang in zip(symptoms, hangs, strict=True):
            evidence = {key: hang[key] for key in ("where", "line", "file")}
            endings.record_exit(self.healer.runner, symptom, Cause.HANG, evidence)
        left = self.dist.from_main(lambda: departures.read(self.folder.departures))
        for each in left:
            with suppress(ValueError):  # A damaged name.
                symptom = Symptom(Kind(each["kind"]), each["step"], each["text"], rank=each["rank"])
                endings.record_exit(
                    self.healer.runner, symptom, Cause(each["cause"]), {"file": each["file"]}
                )
                symptoms.append(symptom)
        lost = (i for i in self.healer.log.incidents if i["cause"] == Cause.DEVICE_LOST)
        self.loop.asserts.until_step = max((incident["step"] for incident in lost), default=-1)
        killed = self.loop.relief.record_earlier_attempts(has_died=bool(crashes))
        killed = [note for note in killed if abs(note["step"] - crashed_at) <= 1]
        here = [symptom for symptom in symptoms if symptom.step == crashed_at]
        if crashes >= self.settings.heal.max_crashes:
            self.crashes.close(forget=False)
            again = "To try again, change a setting or give resume=RUN_DIR."
            if killed:
                symptom = Symptom(Kind.CRASH, crashed_at, kills.KILLED, rank=killed[-1]["rank"])
                reason = f"It died here in {crashes} attempts in a row. {again}"
                failure = Unhealable(symptom, reason, cause=Cause.HOST_MEMORY, memory=killed[-1])
                failure.advice = kills.explanation(killed[-1])
                raise failure
            if len(here) >= crashes:
                reason = f"It did so in {crashes} attempts in a row. {again}"
                cause = Cause.HANG if here[-1].kind == Kind.HANG else Cause.PROCESS_LOST
                raise Unhealable(here[-1], reason, in_step=False, cause=cause)
            text = f"the process died here in {crashes} attempts in a row"
            reason = (
                "Nothing was raised, so look for a crash in native code or the system's "
                "out-of-memory killer. With data.workers=1 a sample that crashes its decoder is "
                f"set aside. {again}"
            )
            raise Unhealable(Symptom(Kind.CRASH, crashed_at, text), reason)
        if crashes and not (here or killed):
            log.warning("The last attempt died at step %d, without a word.", crashed_at)


def _open_store(
    folder: RunFolder, keep: int, module: TrainModule, saves_a_loop: bool, dist: DistContext
) -> CheckpointStore:
    """Each rank has its own shards, and its own record of a user's loop."""
    shard: Any = next(filter(is_sharded, module.model.parameters()), None)
    if shard is not None or (saves_a_loop and dist.world_size > 1):
        return JointStore(folder.checkpoints, keep, dist, getattr(shard, "device_mesh", None))
    return CheckpointStore(folder.checkpoints, keep, dist.is_main, dist)
