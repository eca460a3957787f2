"""Get one step committed: compute it, and while it fails, diagnose, decide and act."""

import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from harness.config import HealConfig
from harness.data.storage import patient
from harness.errors import ProcessLost, is_dead_device, is_likely_bug
from harness.healing.diagnosis import diagnose, diagnose_numerics
from harness.healing.diagnosis.case import Case, Evidence
from harness.healing.incidents import NOT_LOOKED_INTO, Unhealable
from harness.healing.machines import cross_examine, deserves_a_second_opinion
from harness.healing.monitor import Monitor
from harness.healing.policy import RECENT_STEPS, Action, choose_remedy
from harness.healing.remedies import KEEPS_THE_REDO, Proposal, apply_remedy, propose
from harness.healing.replicas import ReplicaCheck
from harness.healing.runner import StepRunner
from harness.state.registry import Snapshot
from harness.state.snapshots import Snapshots
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom, error_symptom

MAX_JOINT_REDOS = 20  # Of one step, while each rank's own redo is clean.


@dataclass
class Transaction:
    runner: StepRunner
    monitor: Monitor
    replicas: ReplicaCheck
    snapshots: Snapshots
    config: HealConfig
    base: Callable[[], Snapshot | None]  # An earlier state, from which a replay leads here.

    def run(self, heed_alarms: bool = True) -> StepResult | Symptom:
        """The committed step, or a symptom whose cause lies before this step."""
        runner, log, sync = self.runner, self.runner.log, self.runner.module.sync
        undone: Symptom | None = None  # Of the last attempt, if undoing it took a replay.
        attempts = itertools.count(1)
        # The loop ends: each remedy removes samples, lowers a bounded number, or is used once.
        while True:
            # Each rank computes and diagnoses by itself. Then all apply every rank's remedy.
            result, proposal = self._attempt(heed_alarms, undone)
            dirty = self.config.diagnoses and not runner.state.intact
            vote = result, proposal, dirty, log.steps_computed, runner.state.failed_update
            results, offered, dirty_ranks, counts, failures = zip(
                *runner.dist.all_gather(vote), strict=True
            )
            log.steps_computed, runner.state.failed_update = max(counts), None
            if failure := next(filter(None, failures), None):
                runner.module.reject()
                return failure
            proposals = list(filter(None, offered))
            is_doubtful = any(each.is_doubtful for each in proposals)
            stands = all(each.keeps_the_step for each in proposals) and not is_doubtful
            if sync.overlaps:  # A redo was one rank's alone, so all compute again.
                stands = not (proposals or any(each.abandoned for each in results))
                proposals = _without_bystanders(proposals, next(attempts), sync.contagious)
            if any(dirty_ranks) or not stands:
                runner.module.reject()
                sync.reconsider(list(results))
            if is_doubtful and not any(dirty_ranks):
                proposals = cross_examine(proposals, runner, self.replicas)
            if symptom := self._apply(proposals):
                return symptom
            undone = result.symptom if dirty and not proposal else None
            if any(dirty_ranks):
                if symptom := self._restore_by_replay(runner.dist.first(undone)):
                    return symptom
            elif stands:
                return self._commit(list(results))

    def _attempt(
        self, heed_alarms: bool, undone: Symptom | None
    ) -> tuple[StepResult, Proposal | None]:
        runner, diagnoses = self.runner, self.config.diagnoses
        start = time.perf_counter() - runner.dist.waited_s
        result = runner.compute(conditions=runner.conditions(together=True))
        result.seconds = [time.perf_counter() - runner.dist.waited_s - start]
        symptom, computed = result.symptom, runner.log.steps_computed
        evidence: Evidence | None = None
        if symptom and (symptom.is_fault or (heed_alarms and diagnoses)):
            runner.module.reject()
            with patient(self.config.max_storage_wait_s if diagnoses else 0) as patience:
                case = Case(runner, self.snapshots, self.monitor, patience, result)
                evidence = diagnose(case) if diagnoses else diagnose_numerics(case)
        elif undone and (result.has_loss or undone.kind != Kind.LOSS):  # Else it is not gone.
            evidence = Evidence(undone, ["Replayed from a snapshot, and redid the step: clean."])
            evidence.clean_redo = None if is_likely_bug(undone.error) else result
        if evidence is None:
            return result, None
        evidence.symptom = evidence.symptom.seen_in(runner.dist)
        left_out = runner.overrides.left_out_since(runner.state.step - RECENT_STEPS)
        lost_steps = left_out / runner.source.samples_per_step
        remedy = choose_remedy(evidence, runner.log, self.config, lost_steps)
        if remedy.action in (Action.FILTER, Action.LOWER_LOSS_SCALE):
            runner.log.steps_computed = computed - 1  # Routine, and no cost of healing.
        proposal = propose(remedy, evidence, runner)
        if diagnoses and runner.dist.world_size > 1 and runner.source.has_all_samples:
            proposal = proposal._replace(is_doubtful=deserves_a_second_opinion(remedy, evidence))
        return evidence.clean_redo or result, proposal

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
        if replays and all(each.remedy.action in KEEPS_THE_REDO for each in others):
            evidence = replays[0].evidence
            symptom = replace(evidence.symptom, tried=tuple(evidence.tried))
            # A fault in any shard shows on every rank.
            if self.runner.module.sync.is_sharded and len(replays) > 1:
                return replace(symptom, rank=self.monitor.broken_shard())
            return symptom
        return None

    def _restore_by_replay(self, failure: Symptom | None) -> Symptom | None:
        """Get back to the start of this step. Returns a symptom that needs a trial instead."""
        # Check first: the replay would erase a corrupt state, and make the fault look transient.
        if failure and (found := self.monitor.check_state()):
            return replace(failure, tried=(f"Checked the state: {found.text}.",))
        state, step = self.runner.state, self.runner.state.step
        if (base := self.base()) is None:
            symptom = Symptom(Kind.STATE, step, "a failed step has changed the state")
            raise Unhealable(symptom, "No intact state is left to roll back to.")
        state.restore(base)
        while state.step < step:
            result = self.run(heed_alarms=False)
            if isinstance(result, Symptom):
                return result
            self.monitor.observe(result)
        return None

    def _commit(self, results: list[StepResult]) -> StepResult | Symptom:
        runner, module, step = self.runner, self.runner.module, self.runner.state.step
        for alarm in (result.symptom for result in results):
            if alarm and alarm.step and not self.config.diagnoses:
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


def _without_bystanders(
    proposals: list[Proposal], attempt: int, contagious: Collection[Kind]
) -> list[Proposal]:
    """An exchange inside the passes can give one rank's bad values to all the others."""

    def is_clean_alone(proposal: Proposal) -> bool:
        return proposal.remedy.action in KEEPS_THE_REDO

    if proposals and attempt > MAX_JOINT_REDOS and all(map(is_clean_alone, proposals)):
        evidence = proposals[0].evidence
        reason = "Each process is clean by itself. It fails whenever they exchange gradients."
        raise Unhealable(evidence.symptom, reason, evidence.tried)
    given = [p for p in proposals if is_clean_alone(p) and p.evidence.symptom.kind in contagious]
    if len(given) < len(proposals) or not given:
        return [each for each in proposals if not any(each is other for other in given)]
    evidence = given[0].evidence  # It is gone on every rank, so nothing shows whose it was.
    evidence.symptom = replace(evidence.symptom, rank=None)
    return given[:1]
