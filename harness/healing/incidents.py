"""What healing did. This survives rollback and resume, and budgets are counted from it."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from harness.data.samples import Batch
from harness.state.schemas import Incident
from harness.step.symptoms import Kind, Symptom
from harness.tracing.finding import Finding

PASSED_OVER = "Passed over"  # The action of an incident whose whole step was left out.
NOT_LOOKED_INTO = "It was not looked into"


class Cause(StrEnum):
    BAD_SAMPLE = "bad_sample"
    BAD_BATCH = "bad_batch"
    FRAGILE_OP = "fragile_op"
    TRANSIENT = "transient"
    PRECISION = "precision"
    CORRUPT_STATE = "corrupt_state"
    DIVERGENCE = "divergence"
    BAD_UPDATE = "bad_update"
    BAD_STRETCH = "bad_stretch"
    STORAGE = "storage"
    OUT_OF_MEMORY = "out_of_memory"
    HOST_MEMORY = "host_memory"
    HANG = "hang"
    DEVICE_LOST = "device_lost"
    PROCESS_LOST = "process_lost"
    BAD_MACHINE = "bad_machine"
    OUTSIDE_STATE = "outside_state"
    UNKNOWN = "unknown"  # The step cannot be run again, so no experiment could tell.
    UNHEALABLE = "unhealable"
    # These have no remedy. They stand only in the evidence of an `unhealable` incident.
    BUG = "bug"
    EVALUATION = "evaluation"
    WEIGHT_WRITES = "weight_writes"


def incident(
    symptom: Symptom, cause: Cause, blame: str, action: str, evidence: dict[str, Any]
) -> Incident:
    """`blame` completes the sentence that the symptom begins."""
    return {
        "step": symptom.step,
        "rank": symptom.rank,
        "symptom": symptom.text,
        "kind": symptom.kind.value,
        "cause": cause.value,
        "evidence": evidence,
        "action": action,
        "message": f"{symptom.place}: {symptom.text.rstrip('.')}{blame}. {action}",
    }


def _is_the_same(old: Incident, new: Incident) -> bool:
    """Compares by prefix, since the older message may end with a traced operation's name."""
    return old["step"] == new["step"] and old["message"].startswith(new["message"])


@dataclass
class IncidentLog:
    incidents: list[Incident] = field(default_factory=list)
    false_alarms: list[dict[str, Any]] = field(default_factory=list)  # Their trial changed nothing.
    warnings: dict[str, str] = field(default_factory=dict)  # The first of each kind.
    overflows: int = 0
    steps_computed: int = 0  # Including all that were rejected or rolled back.
    trial_steps: int = 0  # Spent on replays. The search for bad samples has its own budget.
    failed_lr_scales: list[float] = field(default_factory=list)
    # By kind of alarm. After a false one it is muted, and for a while its threshold is higher.
    muted_until: dict[str, int] = field(default_factory=dict)
    tolerance: dict[str, float] = field(default_factory=dict)
    # Whether the rows of a recorded batch are independent samples. None until tested. Not stored.
    rows_are_samples: bool | None = None
    # The next two describe a memory leak in this process, and are not stored either.
    is_outgrown: bool = False  # Whether the growth has taken a large share of the memory.
    steps_of_room: float = math.inf  # How many more steps the memory would last for.

    def __post_init__(self) -> None:
        # An index of `incidents`, so that no question costs more as they pile up.
        # For each incident, the highest step so far. A rollback makes the incidents' own steps go
        # backwards, but this list stays sorted and can be bisected.
        self._latest: list[int] = []
        self._counts: Counter[tuple[str, str]] = Counter()  # By cause and kind.

    def record(self, new: Incident) -> None:
        """A fault that a replay meets again is recorded only once."""
        for_one_step = Cause.FRAGILE_OP, Cause.BAD_BATCH, Cause.PRECISION
        recurs = new["cause"] in for_one_step or PASSED_OVER in new["action"]
        if not (recurs and any(_is_the_same(old, new) for old in self.since(new["step"]))):
            self.incidents.append(new)

    def withdraw_after(self, count: int) -> list[Incident]:
        self._index()
        withdrawn = self.incidents[count:]
        del self.incidents[count:], self._latest[count:]
        self._counts -= Counter((i["cause"], i["kind"]) for i in withdrawn)
        return withdrawn

    def since(self, step: int) -> list[Incident]:
        self._index()
        return [i for i in self.incidents[bisect_left(self._latest, step) :] if i["step"] >= step]

    def count(self, cause: Cause, since: int | None = None) -> int:
        if since is None:
            return self.by_cause().get(cause, 0)
        return sum(i["cause"] == cause for i in self.since(since))

    def has(self, cause: Cause, kind: Kind) -> bool:
        self._index()
        return (cause, kind) in self._counts

    def passes(self, cause: Cause, since: int) -> int:
        """What it cost to diagnose these incidents."""
        found = (i for i in self.since(since) if i["cause"] == cause)
        return sum(i.get("evidence", {}).get("passes", 0) for i in found)

    def rollbacks(self, since: int) -> int:
        return sum("rolled_back_to" in i["evidence"] for i in self.since(since))

    def by_cause(self) -> dict[str, int]:
        self._index()
        totals: Counter[str] = Counter()
        for (cause, _), count in self._counts.items():
            totals[cause] += count
        return dict(totals)

    def _index(self) -> None:
        for new in self.incidents[len(self._latest) :]:
            self._latest.append(max([new["step"], *self._latest[-1:]]))
            self._counts[new["cause"], new["kind"]] += 1

    def warn(self, symptom: Symptom, note: str) -> None:
        self.warnings.setdefault(symptom.kind.value, f"step {symptom.step}: {symptom.text}. {note}")

    def mute(self, kind: Kind, until: int, factor: float = 1.0) -> None:
        """Ignore this alarm until a step, and multiply its threshold by `factor`."""
        self.tolerance[kind.value] = factor * self.tolerance_at(until).get(kind, 1.0)
        self.muted_until[kind.value] = max(until, self.muted_until.get(kind, 0))

    def tolerance_at(self, step: int) -> dict[str, float]:
        """A higher threshold lapses once the run is twice as long. So false alarms get rarer."""
        return {
            kind: factor
            for kind, factor in self.tolerance.items()
            if step < 2 * self.muted_until.get(kind, 0) or factor == math.inf
        }

    def is_muted(self, symptom: Symptom) -> bool:
        return symptom.step < self.muted_until.get(symptom.kind, 0)


@dataclass(eq=False)
class Unhealable(Exception):
    """Why a run stops. Healing raises this, and the trainer turns it into a post-mortem."""

    symptom: Symptom
    reason: str
    tried: list[str] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    in_step: bool = True  # False if it came from validation, saving or the like.
    cause: Cause | None = None  # None: the evidence does not decide.
    finding: Finding | None = None
    batch: Batch | None = None  # The validation batch that fails, labelled by `batch_ids`.
    batch_ids: list[int | str] = field(default_factory=list)
    advice: str = ""  # If the lead-up says more than the first bad operation does.
    memory: Any = None  # The note on how the memory grew, if that is the cause.
    lr_ruled_out: bool = False  # Whether lower rates were tried, and failed as well.

    def __reduce__(self) -> tuple[Any, ...]:
        """For the other ranks, which need no batch."""
        return Unhealable, (self.symptom, self.reason), vars(self) | {"batch": None}

    def __str__(self) -> str:
        text = f"{self.symptom.place}: {self.symptom.text.rstrip('.')}. {self.reason}"
        return f"{text} {self.advice}".rstrip()
