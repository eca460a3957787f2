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
    is_whole: bool = False  # Whether these replace all earlier rows.


@dataclass
class Warned:
    text: str


Event = Committed | RolledBack | IncidentRecorded | Quarantined | Warned


class EventQueue:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._emitted = 0, 0  # How many incidents and quarantined samples.
        self._warned: set[str] = set()  # By kind.

    def add(self, *events: Event) -> None:
        self._events += events

    def add_news(self, runner: StepRunner) -> None:
        """Make events of what the log and the quarantine have gained since the last call."""
        log, quarantine, old = runner.log, runner.overrides.quarantine, self._emitted
        self._emitted = len(log.incidents), len(quarantine)
        if old != self._emitted:
            # From the end, so that the cost does not grow with the quarantine.
            newest = list(itertools.islice(reversed(quarantine), len(quarantine) - old[1]))
            self.add(*_of_the_logs(runner, slice(old[0], None), reversed(newest)))
        self.add(*(Warned(text) for kind, text in log.warnings.items() if kind not in self._warned))
        self._warned.update(log.warnings)

    def list_the_quarantine_anew(self, runner: StepRunner) -> None:
        """Emit the whole quarantine again, because samples have been readmitted from it."""
        samples = list(runner.overrides.quarantine)
        self._emitted = self._emitted[0], len(samples)
        self.add(Quarantined(_rows(runner, samples), samples, is_whole=True))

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
        taken = self._events
        self._events = []
        return taken


def _of_the_logs(runner: StepRunner, incidents: slice, samples: Iterable[int]) -> Iterator[Event]:
    yield from map(IncidentRecorded, runner.log.incidents[incidents])
    if listed := list(samples):
        yield Quarantined(_rows(runner, listed), listed)


def _rows(runner: StepRunner, samples: list[int]) -> list[dict[str, Any]]:
    source, rows = runner.source, []
    for sample in source.distinct(samples):
        (step, reason), name = runner.overrides.quarantine[sample], source.id(sample)
        file = source.file(sample) if isinstance(name, int) else None
        rows.append({"id": name, "reason": reason, "step": step})
        rows[-1] |= {"path": str(file)} if file else {}
    return rows
