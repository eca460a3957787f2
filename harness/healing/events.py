"""What the healer tells the world. Whoever listens only observes."""

import itertools
from dataclasses import dataclass
from typing import Any

from harness.healing.runner import StepRunner
from harness.state.schemas import Incident
from harness.step.result import StepResult


@dataclass
class Committed:
    result: StepResult
    steps_computed: int  # So far, including all that were rejected or rolled back.


@dataclass
class RolledBack:
    """The steps from `step` on no longer count. Each will be committed again."""

    step: int


@dataclass
class IncidentRecorded:
    incident: Incident


@dataclass
class Quarantined:
    rows: list[dict[str, Any]]  # For quarantine.jsonl.


@dataclass
class Warned:
    text: str


Event = Committed | RolledBack | IncidentRecorded | Quarantined | Warned


class EventQueue:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._emitted = 0, 0, 0  # How many incidents, quarantined samples and warnings.

    def add(self, *events: Event) -> None:
        self._events += events

    def add_news(self, runner: StepRunner) -> None:
        """Make events of what the log and the quarantine have gained since the last call."""
        log, quarantine, old = runner.log, runner.overrides.quarantine, self._emitted
        self._emitted = len(log.incidents), len(quarantine), len(log.warnings)
        if old != self._emitted:
            new = itertools.islice(quarantine.items(), old[1], None)
            rows = [{"id": runner.source.id(s), "reason": why, "step": at} for s, (at, why) in new]
            self.add(*map(IncidentRecorded, log.incidents[old[0] :]))
            if rows:
                self.add(Quarantined(rows))
            self.add(*map(Warned, list(log.warnings.values())[old[2] :]))

    def take(self) -> list[Event]:
        taken, self._events = self._events, []
        return taken
