"""After each attempt at a step, every rank tells the others what it has found."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from harness.healing.incidents import Unhealable
from harness.healing.remedies import KEEPS_THE_REDO, Proposal
from harness.healing.runner import StepRunner
from harness.healing.scales import MANY
from harness.state.found.ladder import Ladder
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom


class Ballot(NamedTuple):
    result: StepResult
    proposal: Proposal | None
    is_dirty: bool
    steps_computed: int
    failed_update: Symptom | None
    ladder: Ladder


class Tally(NamedTuple):
    """The same on all ranks."""

    results: list[StepResult]  # By rank.
    proposals: list[Proposal]
    stands: bool  # Whether the attempt can be committed as it is.
    is_dirty: bool  # Whether only a replay can undo it, on some rank.
    failed_update: Symptom | None  # Of the step before.


def vote(
    runner: StepRunner, result: StepResult, proposal: Proposal | None, is_dirty: bool, attempt: int
) -> Tally:
    state, log, sync = runner.state, runner.log, runner.module.sync
    ladder = runner.module.program.ladder
    own = Ballot(result, proposal, is_dirty, log.steps_computed, state.failed_update, ladder)
    ballots = runner.dist.all_gather(own)
    state.failed_update = None
    log.steps_computed = max(each.steps_computed for each in ballots)
    ladder.join(each.ladder for each in ballots)
    results = [each.result for each in ballots]
    proposals = [each.proposal for each in ballots if each.proposal]
    stands = all(each.keeps_the_step and not each.is_doubtful for each in proposals)
    if sync.overlaps:  # A redo was one rank's alone, so all compute again.
        stands = not (proposals or any(each.abandoned for each in results))
        proposals = _without_bystanders(proposals, attempt, sync.contagious)
    is_dirty = any(each.is_dirty for each in ballots)
    failed_update = next(filter(None, (each.failed_update for each in ballots)), None)
    return Tally(results, proposals, stands and not is_dirty, is_dirty, failed_update)


def _without_bystanders(
    proposals: list[Proposal], attempt: int, contagious: Collection[Kind]
) -> list[Proposal]:
    """Drop the proposals of ranks that only caught another rank's fault.

    A collective inside the passes can spread one rank's NaN to all the others. Those ranks are
    clean when they redo the step alone.
    """

    def is_clean_alone(proposal: Proposal) -> bool:
        return proposal.remedy.action in KEEPS_THE_REDO

    if proposals and attempt > 2 * MANY and all(map(is_clean_alone, proposals)):
        evidence = proposals[0].evidence
        reason = "Each process is clean by itself. It fails whenever they exchange gradients."
        raise Unhealable(evidence.symptom, reason, evidence.tried)
    given = [p for p in proposals if is_clean_alone(p) and p.evidence.symptom.kind in contagious]
    if len(given) < len(proposals) or not given:
        return [each for each in proposals if not any(each is other for other in given)]
    evidence = given[0].evidence  # It is gone on every rank, so nothing shows whose it was.
    evidence.symptom = replace(evidence.symptom, rank=None)
    return given[:1]
