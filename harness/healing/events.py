"""What the healer tells the world. Whoever listens only observes."""

from dataclasses import dataclass
from typing import Any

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
