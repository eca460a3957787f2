"""How much of a user's loop may be run again. A run only ever steps down."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum


class Rung(IntEnum):
    REWIND = 1  # Each step runs once. After a fault the run goes on from an earlier state.
    REDO = 2  # The present step can run again without a trace.
    REPLAY = 3  # So can earlier ones, with all that the loop did between them.


CONSEQUENCES = {
    Rung.REDO: (
        "Earlier steps cannot be taken again, so alarms only warn, and broken weights cost the "
        "steps since a snapshot."
    ),
    Rung.REWIND: (
        "No step can be run again unless it raises, so alarms only warn, an update that is not "
        "finite is left out, and broken weights cost the steps since a snapshot."
    ),
}


@dataclass
class Ladder:
    rung: Rung = Rung.REPLAY
    reasons: dict[Rung, str] = field(default_factory=dict)  # For the user, one for each rung.

    def step_down(self, rung: Rung, why: str, remedy: str) -> None:
        if rung < self.rung:
            self.rung = rung
            self.reasons[rung] = f"{why} {CONSEQUENCES[rung]} {remedy}".strip()

    def join(self, others: Iterable["Ladder"]) -> None:
        """All ranks stand on the lowest rung of any."""
        lowest = min(others, key=lambda ladder: ladder.rung)
        if lowest.rung < self.rung:
            self.rung = lowest.rung
            self.reasons[self.rung] = lowest.reasons[self.rung]
