"""The replicas' checksums differ. A replay shows whether one was corrupt, and which."""

from collections.abc import Iterable
from dataclasses import dataclass

from harness.healing.replicas import Checksums, Mismatch, first_to_differ
from harness.healing.transaction import Transaction
from harness.healing.trials.branches import Branch
from harness.step.result import StepResult
from harness.step.symptoms import FAULTS, Kind

DIFFER_ON_REPLAY = (
    "They differ in a replay too. That happens with devices of different kinds, an optimizer "
    "that draws random numbers, or a faulty device. From now on only their norms are compared."
)


@dataclass
class Corruption:
    branch: Branch  # In which the replicas stay equal.
    rank: int | None  # None: the evidence does not decide.
    tried: list[str]


def replay_mismatch(
    main: Transaction, found: Mismatch, history: Iterable[StepResult]
) -> Corruption | str:
    """The corruption that a replay shows, or why it shows none. The state stays as it is."""
    runner, replicas, step = main.runner, main.replicas, main.runner.state.step
    base = main.snapshots.on_all_ranks(replicas.equal_at)
    if base is None or base["step"] > step:
        return "No earlier state is left, from which a replay could show why."

    def replay() -> tuple[Branch, Checksums | None]:
        branch = Branch(main, base)
        with runner.state.preserved():
            fails = branch.advance(step).fault or replicas.mismatch()
            return branch, None if fails else replicas.checksums()

    branch, clean = replay()
    if clean is None:
        other = branch.symptoms.keys() & FAULTS - {Kind.REPLICAS}
        return "Another fault ended the replay that would show why." if other else DIFFER_ON_REPLAY
    tried = [f"Replayed steps {base['step']} to {step}: the replicas stay equal."]
    if (rank := found.outvoted) is not None:
        return Corruption(branch, rank, [*tried, "Compared the checksums: all others agree."])
    if replay()[1] != clean:  # Then a difference from the replay convicts no one.
        return Corruption(branch, None, [*tried, "Replayed them again: replays are not exact."])
    ranks = [rank for rank, own in enumerate(found.checksums) if own != clean[rank]]
    why = "its state alone differs from the replay's"
    if len(ranks) > 1:
        ranks = first_to_differ(history, branch.results)
        why = "its gradient was the first to differ"
    if len(ranks) != 1:
        return Corruption(branch, None, tried)
    return Corruption(branch, ranks[0], [*tried, f"Compared rank {ranks[0]} with it: {why}."])
