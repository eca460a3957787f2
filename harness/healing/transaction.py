"""Get one step committed: compute it, and while it fails, diagnose, decide and act."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from harness.config import HealConfig
from harness.data.storage import patient
from harness.errors import ProcessLost, is_dead_device, is_likely_bug
from harness.healing.diagnosis import diagnose, diagnose_numerics, diagnose_without_a_redo
from harness.healing.diagnosis.case import Case, Evidence
from harness.healing.incidents import NOT_LOOKED_INTO, Unhealable
from harness.healing.machines import deserves_a_second_opinion, try_on_other_ranks
from harness.healing.monitor import Monitor
from harness.healing.policy import Action, choose_remedy
from harness.healing.remedies import KEEPS_THE_REDO, Proposal, apply_remedy, propose
from harness.healing.replicas import ReplicaCheck
from harness.healing.runner import StepRunner
from harness.healing.scales import RECENT_STEPS
from harness.healing.vote import vote
from harness.state.found.ladder import Rung
from harness.state.registry import Snapshot
from harness.state.snapshots import Snapshots
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom, error_symptom


@dataclass
class Transaction:
    runner: StepRunner
    monitor: Monitor
    replicas: ReplicaCheck
    snapshots: Snapshots
    config: HealConfig
    base: Callable[[], Snapshot | None]  # An earlier state, from which a replay leads here.
    poll: Callable[[], None]  # Is called before each step of a trial, and raises to interrupt it.

    def run(self, heed_alarms: bool = True) -> StepResult | Symptom:
        """The committed step, or a symptom whose cause lies before this step."""
        runner = self.runner
        undone: Symptom | None = None  # Of the last attempt, if undoing it took a replay.
        attempts = itertools.count(1)
        # The loop ends: each remedy removes samples, lowers a bounded number, or is used once.
        while True:
            # Each rank computes and diagnoses by itself. Then all apply every rank's remedy.
            result, proposal = self._attempt(heed_alarms, undone)
            is_dirty = self.config.diagnoses and not runner.state.intact
            tally = vote(runner, result, proposal, is_dirty, next(attempts))
            proposals = tally.proposals
            if tally.failed_update:
                runner.module.reject()
                return tally.failed_update
            if not tally.stands:
                runner.module.reject()
                runner.module.sync.reconsider(tally.results)
            if any(each.is_doubtful for each in proposals) and not tally.is_dirty:
                proposals = try_on_other_ranks(proposals, runner, self.replicas)
            if symptom := self._apply(proposals):
                return symptom
            if tally.stands:
                return self._commit(tally.results)
            undone = result.symptom if is_dirty and not proposal else None
            if tally.is_dirty and (symptom := self._restore_by_replay(runner.dist.first(undone))):
                return symptom

    def replay(
        self, start: Snapshot, steps: Iterable[int], heed_alarms: bool = False
    ) -> Iterator[tuple[StepResult | None, list[Symptom]]]:
        """Take these steps from that state. Gives each one's result, if any, and its symptoms."""
        self.runner.state.restore(start)
        for step in steps:
            self.runner.state.step = step
            result = self.run(heed_alarms)
            if isinstance(result, Symptom):
                heed_alarms &= result.kind != Kind.STATISTICS
                yield None, [result]
            else:
                yield result, self.monitor.observe(result)

    def _attempt(
        self, heed_alarms: bool, undone: Symptom | None
    ) -> tuple[StepResult, Proposal | None]:
        runner, diagnoses = self.runner, self.config.diagnoses
        start = time.perf_counter() - runner.dist.waited_s
        result = runner.compute(conditions=runner.conditions(together=True))
        result.seconds = [time.perf_counter() - runner.dist.waited_s - start]
        symptom, computed = result.symptom, runner.log.steps_computed
        evidence: Evidence | None = None
        module = runner.module
        if symptom and (symptom.is_fault or (heed_alarms and diagnoses and module.can.replay)):
            module.reject()
            self._keep_a_late_edit()
            with patient(self.config.max_storage_wait_s if diagnoses else 0) as patience:
                case = Case(runner, self.snapshots, self.monitor, patience, result)
                if module.can.redo:
                    evidence = diagnose(case) if diagnoses else diagnose_numerics(case)
                if evidence is None and not module.can.replay:
                    evidence = diagnose_without_a_redo(case)
        elif undone and (result.has_loss or undone.kind != Kind.LOSS):
            # If the symptom was a NaN loss, a redo that reports no loss has not shown it to be
            # gone.
            evidence = Evidence(undone, ["Replayed from a snapshot, and redid the step: clean."])
            evidence.clean_redo = None if is_likely_bug(undone.error) else result
        if evidence is None:
            return result, None
        evidence.symptom = evidence.symptom.seen_in(runner.dist)
        evidence.left_a_trace = module.program.rung > module.program.ladder.rung
        left_out = runner.overrides.left_out_since(runner.state.step - RECENT_STEPS)
        lost_steps = left_out / runner.source.samples_per_step
        remedy = choose_remedy(evidence, runner.log, self.config, lost_steps)
        if remedy.action in (Action.FILTER, Action.LOWER_LOSS_SCALE):
            runner.log.steps_computed = computed - 1  # Routine, and no cost of healing.
        proposal = propose(remedy, evidence, runner)
        if diagnoses and runner.dist.world_size > 1 and runner.source.has_all_samples:
            proposal = proposal._replace(is_doubtful=deserves_a_second_opinion(remedy, evidence))
        return evidence.clean_redo or result, proposal

    def _keep_a_late_edit(self) -> None:
        """Protect an edit that the user's loop made to the model just before this failed step.

        No snapshot holds the edit yet, so a replay would undo it. Take a snapshot now, unless the
        edit has broken the model. If no snapshot can be taken here, give up replays for this run.
        """
        program, state = self.runner.module.program, self.runner.state
        if program.edited_before != state.step:
            return
        program.edited_before = None
        if self.runner.module.stats.is_broken():
            return
        if state.intact and self.runner.dist.world_size == 1:
            if not state.non_finite():
                self.snapshots.forget_up_to(state.step, is_another_model=False)
                self.snapshots.take(state)
        else:
            why = "Your loop has edited the model just before a step that failed."
            program.ladder.step_down(Rung.REDO, why, "")

    def _apply(self, proposals: list[Proposal]) -> Symptom | None:
        """A stop comes first. A replay costs most, so it waits until nothing else is left."""
        replays = [each for each in proposals if each.remedy.action == Action.REPLAY]
        others = [each for each in proposals if each.remedy.action != Action.REPLAY]
        # Of several loss scales, the lowest is applied last, and so stays.
        others.sort(
            key=lambda p: (p.remedy.action != Action.STOP, -(p.evidence.fitting_loss_scale or 0))
        )
        done = set()  # A remedy that several ranks propose alike is applied once.
        for proposal in others:
            evidence = proposal.evidence
            key = proposal.remedy.action, evidence.fitting_size, evidence.fitting_loss_scale
            own = evidence.culprits or evidence.surplus or evidence.infeasible
            if own or evidence.clean_redo or evidence.stand_in is not None or key not in done:
                apply_remedy(proposal, self.runner, self.config)
            done.add(key)
        rewinds = [each for each in others if each.remedy.action == Action.REWIND]
        if rewinds or (replays and all(each.remedy.action in KEEPS_THE_REDO for each in others)):
            replays += rewinds
            evidence = replays[0].evidence
            symptom = replace(evidence.symptom, tried=tuple(evidence.tried))
            # A fault in any shard shows on every rank.
            if self.runner.module.sync.is_sharded and len(replays) > 1:
                return replace(symptom, rank=self.monitor.broken_shard())
            return symptom
        return None

    def _restore_by_replay(self, failure: Symptom | None) -> Symptom | None:
        """Get back to the start of this step. Returns a symptom that needs a trial instead."""
        if not self.runner.module.can.replay:
            # Keep whatever the failed attempt changed: an unfaithful replay would do more harm.
            self.runner.state.intact = True
            return None
        # Check first: the replay would erase a corrupt state, and make the fault look transient.
        if failure and (found := self.monitor.check_state()):
            return replace(failure, tried=(f"Checked the state: {found.text}.",))
        step = self.runner.state.step
        if (base := self.base()) is None:
            symptom = Symptom(Kind.STATE, step, "a failed step has changed the state")
            raise Unhealable(symptom, "No intact state is left to roll back to.")
        for result, symptoms in self.replay(base, range(base["step"], step)):
            if result is None:
                return symptoms[0]
        return None

    def _commit(self, results: list[StepResult]) -> StepResult | Symptom:
        runner, module, step = self.runner, self.runner.module, self.runner.state.step
        for alarm in (result.symptom for result in results):
            if alarm and alarm.step and not (self.config.diagnoses and module.can.replay):
                runner.log.warn(alarm, f"{NOT_LOOKED_INTO}.")
        merged = module.sync.merge(results)
        if isinstance(merged, Symptom):
            module.reject()
            return merged
        failure = None
        try:
            module.commit(merged, runner.conditions())
        except Exception as error:  # The update may be half done, so only a replay can help.
            if is_dead_device(error) or is_likely_bug(error) or isinstance(error, ProcessLost):
                raise
            failure = error_symptom(error, step).seen_in(runner.dist)
        if module.sync.votes_once and runner.dist.world_size > 1:
            runner.state.step, runner.state.failed_update = step + 1, failure
            return merged
        if failure := runner.dist.first(failure):
            runner.state.step = step
        return failure or merged
