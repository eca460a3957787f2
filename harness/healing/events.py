"""What the healer tells the world. Whoever listens only observes."""

import itertools
from collections.abc import Iterable, Iterator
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
    samples: list[int]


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
            # From the end, so that the cost does not grow with the quarantine.
            newest = list(itertools.islice(reversed(quarantine), len(quarantine) - old[1]))
            self.add(*_of_the_logs(runner, slice(old[0], None), reversed(newest)))
            self.add(*map(Warned, list(log.warnings.values())[old[2] :]))

    def so_far(self, runner: StepRunner) -> list[Event]:
        """The incidents and the quarantine, as far as they have been told."""
        return list(
            _of_the_logs(
                runner,
                slice(self._emitted[0]),
                itertools.islice(runner.overrides.quarantine, self._emitted[1]),
            )
        )

    def take(self) -> list[Event]:
        taken, self._events = self._events, []
        return taken


def _of_the_logs(runner: StepRunner, incidents: slice, samples: Iterable[int]) -> Iterator[Event]:
    yield from map(IncidentRecorded, runner.log.incidents[incidents])
    samples = list(samples)
    entries = ((runner.source.id(s), *runner.overrides.quarantine[s]) for s in samples)
    if rows := [{"id": name, "reason": why, "step": at} for name, at, why in entries]:
        yield Quarantined(rows, samples)
