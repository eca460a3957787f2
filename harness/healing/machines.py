"""Is it one machine? Then the fault stays with its rank, and the samples are clean on another."""

from collections import deque
from statistics import median

from harness.distributed import DistContext
from harness.errors import is_likely_bug
from harness.healing.curves import FAR_BETTER
from harness.healing.diagnosis.case import Evidence
from harness.healing.incidents import Cause
from harness.healing.policy import Action, Remedy, remedy_for_a_machine
from harness.healing.remedies import Proposal
from harness.healing.replicas import ReplicaCheck
from harness.healing.runner import StepRunner
from harness.healing.scales import BRIEF_STEPS, REPEATS, TREND_STEPS
from harness.step.result import StepResult
from harness.step.symptoms import Kind

# Before one of these costs a sample, a cut or the run, another rank tries the same samples.
COSTLY = {
    *(Action.QUARANTINE, Action.LEAVE_OUT, Action.TRAIN_ON_A_PART, Action.PASS_OVER),
    *(Action.REPLAY, Action.STOP),
}

SLOW_SECONDS = 0.01  # A shorter delay may be the scheduler's.


def deserves_a_second_opinion(remedy: Remedy, evidence: Evidence) -> bool:
    """Whether another rank should try the same samples before this remedy is applied.

    Not for memory or storage faults: those are known to be local to a machine, and their remedies
    normally lose no data.
    """
    symptom = evidence.symptom
    is_settled = symptom.kind == Kind.MEMORY or remedy.cause == Cause.STORAGE
    return remedy.action in COSTLY and not (is_settled or is_likely_bug(symptom.error))


def try_on_other_ranks(
    proposals: list[Proposal], runner: StepRunner, replicas: ReplicaCheck
) -> list[Proposal]:
    """All ranks call this. The proposals, with others for faults that do not follow the samples."""
    dist, size, step = runner.dist, runner.dist.world_size, runner.state.step
    faulty = {each.evidence.symptom.rank for each in proposals}
    able = [r for r in range(size) if r not in runner.overrides.stand_ins.get(step, ())]
    witnesses = {}
    for rank in (each.evidence.symptom.rank or 0 for each in proposals if each.is_doubtful):
        # The furthest rank is the likeliest to be on another machine.
        order = {r: (r in faulty, abs((r - rank) % size - size / 2)) for r in able if r != rank}
        if order:
            witnesses[rank] = min(order, key=order.__getitem__)
    own = {r for r, witness in witnesses.items() if witness == dist.rank and _is_clean(runner, r)}
    cleared = set().union(*dist.all_gather(own))
    if not cleared:
        return proposals
    # If the ranks' weights differ, a clean result on the other rank (the witness) points to a
    # corrupt state and not to a bad machine.
    is_corrupt = any(dist.all_gather(bool(runner.state.non_finite()))) or replicas.mismatch()

    def reconsidered(proposal: Proposal) -> Proposal:
        symptom, tried = proposal.evidence.symptom, proposal.evidence.tried
        if symptom.rank is None or symptom.rank not in cleared:
            return proposal
        witness = witnesses[symptom.rank]
        tried = [*tried, f"Ran its samples {REPEATS} times on {dist.name(witness)}: clean."]
        if is_corrupt:
            tried.append("Compared the ranks' weights: they differ.")
            return Proposal(Remedy(Action.REPLAY), Evidence(symptom, tried), {})
        if witness in cleared:  # It fails on its own samples, so it can stand in for no one.
            return proposal
        evidence = Evidence(symptom, tried, passes=proposal.evidence.passes, stand_in=witness)
        remedy = remedy_for_a_machine(symptom, dist.name(symptom.rank), runner.log)
        facts = {"tried": tried, "passes": evidence.passes, "machine": dist.machines[symptom.rank]}
        return Proposal(remedy, evidence, facts)

    return list(map(reconsidered, proposals))


def _is_clean(runner: StepRunner, rank: int) -> bool:
    """Whether this rank can compute another rank's part, with the other's random numbers.

    It has to be clean several times, or a fault that comes by chance would convict.
    """
    layout = runner.layout(runner.state.step, rank)
    return not any(runner.probe(layout, rank=rank).symptom for _ in range(REPEATS))


class Pace:
    """How long each rank takes to load and compute its part, without its waits for the others."""

    def __init__(self, dist: DistContext) -> None:
        self.dist = dist
        self._steps: deque[list[float]] = deque(maxlen=TREND_STEPS)

    def observe(self, result: StepResult) -> str | None:
        """A warning, if one rank keeps holding up the others."""
        if len(result.seconds) < 2:
            return None
        self._steps.append(result.seconds)
        if len(self._steps) < TREND_STEPS:
            return None
        steps = self._steps
        self._steps = deque(maxlen=TREND_STEPS)
        slowest = [seconds.index(max(seconds)) for seconds in steps]
        rank = max(set(slowest), key=slowest.count)
        own = median(seconds[rank] for seconds in steps)
        others = median(median(seconds[:rank] + seconds[rank + 1 :]) for seconds in steps)
        is_slow = own - others > max(FAR_BETTER * own, SLOW_SECONDS)
        if not is_slow or len(steps) - slowest.count(rank) > BRIEF_STEPS:
            return None
        return (
            f"step {result.step}: {self.dist.name(rank)} was the slowest in {slowest.count(rank)} "
            f"of {TREND_STEPS} steps. It took {own:.2g} s for its part, and the others "
            f"{others:.2g} s. Look at its device, its disk and what else runs there."
        )
