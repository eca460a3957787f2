"""What a program has changed between its steps, kept so that a replay can repeat it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.state.found import places
from harness.state.found.heap import Change
from harness.state.found.tensor_watch import Moves
from harness.state.found.walk import Found


@dataclass
class Gap:
    changes: list[Change]
    moves: Moves | None
    # The arguments of the call that ends this gap, as far as they may hold state.
    arguments: Sequence[Found] = ()


class Cursor(NamedTuple):
    """How many of a step's gaps have been applied to the present state.

    There are three counts, because each kind of change is taken back by a different mechanism.
    """

    step: int = -1
    changes: int = 0  # To Python objects. `Program._undo` takes these back.
    inner_moves: int = 0  # Of tensors that the step can reach. A savepoint takes these back.
    outer_moves: int = 0


class Gaps:
    """The recorded gaps, by step.

    A step may have several, since a trainer gets control between the batches that it accumulates.
    """

    def __init__(self) -> None:
        self._gaps: dict[int, list[Gap]] = {}
        self._starts: dict[int, int] = {}  # How many of a step's gaps come before it begins.

    def of(self, step: int) -> list[Gap]:
        return self._gaps.get(step, [])

    def add(self, step: int, gap: Gap) -> None:
        self._gaps.setdefault(step, []).append(gap)

    def begin(self, step: int) -> None:
        if step in self._gaps:
            self._starts[step] = len(self._gaps[step])

    def has_begun(self, step: int) -> bool:
        return step in self._starts

    def before_the_start(self, step: int) -> int:
        return self._starts.get(step, len(self.of(step)))

    def arguments(self) -> Iterator[Found]:
        return (found for gaps in self._gaps.values() for gap in gaps for found in gap.arguments)

    def bytes_in(self, step: int) -> int:
        """The size of the tensors that may be alive only because this step's gaps hold them."""
        changes = (change for gap in self.of(step) for change in gap.changes)
        added = (value for change in changes for _, value in change.added())
        return sum(map(places.bytes_inside, added))

    def keep_only(self, steps: range) -> None:
        self._gaps = {step: gaps for step, gaps in self._gaps.items() if step in steps}
        self._starts = {step: start for step, start in self._starts.items() if step in steps}
