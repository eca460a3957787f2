"""Memory keeps growing. Replace the workers, save in time, or go on in a new process."""

from dataclasses import dataclass

from harness.errors import Outgrown
from harness.healing import endings
from harness.healing.healer import Healer
from harness.healing.incidents import Cause, Unhealable, incident
from harness.process.restart import restarted_run
from harness.resources.memory import Need
from harness.resources.watch import ResourceWatch
from harness.step.symptoms import Kind, Symptom, is_out_of_memory
from harness.trainer.checkpointer import Checkpointer
from harness.watchdog import kills

CONDITIONS = {"fit": "", "Guard": " and `guard.epoch`"}
TO_GO_ON = ' A script with resume="auto"{} would go on by itself, in a new process.'


@dataclass
class Relief:
    healer: Healer
    watch: ResourceWatch
    checkpointer: Checkpointer

    def __post_init__(self) -> None:
        self.memory = self.watch.memory
        self.dist = self.healer.runner.dist
        # Asks a third-party trainer to save, once it has finished its current step.
        self.trainer_is_to_save = False
        self.first_step = 0  # Of this attempt.
        self._is_exhausted = False

    def allow_restarts(self) -> None:
        """Declare that rerunning the program resumes this run, so it may restart to free memory."""
        can_rejoin = self.dist.world_size == 1 or self.dist.has_made_the_group
        # If this process was restarted for another run folder, the script either trains several
        # runs or picks new folders each time. Another restart might then not resume this run.
        is_astray = restarted_run() not in (None, str(self.checkpointer.folder.path))
        self.memory.may_restart = self.healer.config.enabled and can_rejoin and not is_astray

    def meet(self, need: Need) -> None:
        """All ranks call this, once the run is saved if that was needed. Raises Outgrown."""
        own, self.memory.need = self.memory.need, Need(0)
        if Need.NEW_WORKERS in need:
            self._replace_the_workers(own)
        if Need.NEW_PROCESS in need and self._has_saved_progress():
            raise self._restart(has_grown=Need.NEW_PROCESS in own)
        if need & (Need.SAVE | Need.NEW_PROCESS):
            self._say_it_is_saved(own)

    def restart_after(self, error: Exception) -> Outgrown | None:
        """If this error comes from the memory's growth, and a new process would get further."""
        is_possible = self.memory.may_restart and self.dist.world_size == 1
        if self.is_the_cause(error) and is_possible and self._has_saved_progress():
            return self._restart(has_grown=True)
        return None

    def is_the_cause(self, error: Exception) -> bool:
        """Whether memory growth caused `error`, judged by a fresh measurement."""
        self._is_exhausted = self.memory.is_exhausted()
        return self._comes_from_growth(error)

    def explain(self, failure: Unhealable) -> None:
        """For the post-mortem of a run that has outgrown its memory."""
        if self._comes_from_growth(failure):
            note = failure.memory = self.watch.write_note()
            failure.cause = _cause_in(note)
            failure.reason = f"Since the process began, {note['text']}."
            failure.advice = note["leak"] or "Look for what is kept from step to step."
            failure.samples = []

    def record_earlier_attempts(self, has_died: bool) -> list[kills.Note]:
        """Returns the notes of those that the system has killed."""
        folder, runner = self.checkpointer.folder.memory, self.healer.runner
        self.first_step = self.healer.state.step
        notes = self.dist.from_main(lambda: kills.settle(folder, has_died))
        for note in notes:
            is_killed = note["ending"] == "killed"
            text = f"{kills.KILLED}. {kills.explanation(note)}" if is_killed else _gist(note)
            symptom = Symptom(Kind.MEMORY, note["step"], text, rank=note["rank"])
            evidence = {"file": note["file"], "line": note["line"], "killed": is_killed}
            endings.record_exit(runner, symptom, _cause_in(note), evidence)
        return [note for note in notes if note["ending"] == "killed"]

    def _comes_from_growth(self, error: Exception) -> bool:
        raised = error.symptom.error if isinstance(error, Unhealable) else error
        if raised is None or not self.healer.log.is_outgrown:
            return False
        # Without memory, the interpreter and the system fail in ways of their own.
        is_odd = isinstance(raised, OSError | SystemError)
        return is_out_of_memory(raised) or (is_odd and self._is_exhausted)

    def _has_saved_progress(self) -> bool:
        """Whether this attempt has saved a later step. If not, a restart would only repeat it."""
        store = self.checkpointer.store
        newest = max(store.steps(), default=0)
        return self.dist.from_main(lambda: newest > self.first_step and not store.unsaved)

    def _restart(self, has_grown: bool) -> Outgrown:
        text = "another process is running out of memory."
        if has_grown:
            text = _gist(self.watch.write_note(ends_in_a_restart=True))
        step = self.healer.state.step
        error = Outgrown(f"step {step}: {text} The run is saved for a new process.")
        error.folder = self.checkpointer.folder.path
        return error

    def _replace_the_workers(self, own: Need) -> None:
        growth, step = self.memory.workers, self.healer.state.step
        leak = growth.leak
        facts = growth.describe(), leak.text if leak else "", leak and leak.line
        text, holder, line = self.dist.first(facts if Need.NEW_WORKERS in own else None) or facts
        self.healer.source.replace_workers()
        growth.start_afresh()
        action = f"{holder} Replaced the workers; the batches stay the same.".strip()
        symptom = Symptom(Kind.MEMORY, step, text)
        self.healer.log.record(incident(symptom, Cause.HOST_MEMORY, "", action, {"line": line}))

    def _say_it_is_saved(self, own: Need) -> None:
        text = self.dist.first(self.memory.worst.describe() if own else None)
        where = self.checkpointer.folder.checkpoints
        saved = f"The run is saved in {where}, and again as the limit comes nearer."
        self.trainer_is_to_save = self.checkpointer.is_saved_elsewhere
        if not self.memory.may_restart:
            if (entry := self.checkpointer.info.entry) in CONDITIONS:
                saved += TO_GO_ON.format(CONDITIONS[entry])
            step = self.healer.state.step
            self.healer.log.warnings.setdefault("saved in time", f"step {step}: {text}. {saved}")


def _gist(note: kills.Note) -> str:
    return f"{note['text']}. {note['leak']}".strip()


def _cause_in(note: kills.Note) -> Cause:
    return Cause.HOST_MEMORY if note["is_on_the_host"] else Cause.OUT_OF_MEMORY
