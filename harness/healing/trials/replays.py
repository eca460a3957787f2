"""What a trial's decision knows, asks for and concludes. It sees no model and no data."""

from collections.abc import Collection, Generator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeVar

from harness.config import HealConfig
from harness.healing import curves
from harness.healing.curves import Baseline, Curve
from harness.healing.scales import BRIEF_STEPS, LEVEL_STEPS
from harness.step.symptoms import Kind, Symptom

RECOVERY_STEPS = BRIEF_STEPS + LEVEL_STEPS  # For the control to get over the symptom by itself.
MIN_BRANCH_STEPS = 3 * LEVEL_STEPS  # Fewer do not show whether a rate learns.
UNSTABLE = (Kind.RUNAWAY, Kind.COLLAPSE)  # Signs of a high LR, which no hard batch can cause.


@dataclass(frozen=True)
class Measurement:
    """All of one branch so far."""

    start: int
    step: int  # How far it has come.
    lr_scale: float
    losses: Curve  # Empty if the loss says nothing about the model's quality.
    symptoms: tuple[Symptom, ...] = ()  # The first of each kind.
    growth: float = 1.0  # Of the weight that has grown most since step 0.
    trial_steps: int = 0  # That the run has spent, this replay included.
    grad_norms: Curve = field(default_factory=dict)  # Equal only if two replays are exact.
    norms: tuple[float, ...] = ()  # Of the weights and running variances now. NaN: not finite.

    @property
    def fault(self) -> Symptom | None:
        return next((symptom for symptom in self.symptoms if symptom.is_fault), None)

    def shows(self, kinds: Collection[Kind]) -> bool:
        return any(symptom.is_fault or symptom.kind in kinds for symptom in self.symptoms)


@dataclass(frozen=True)
class TrialContext:
    """What is known before the trial."""

    symptom: Symptom
    original: Measurement  # The run itself.
    start: int  # A step before the symptom's onset.
    first_step: int  # The earliest that can be restored.
    last_step: int  # The run's length, as far as it is known.
    baseline: Baseline
    config: HealConfig
    may_cut: bool
    warming_up: bool  # Whether the LR has only risen before `start`.
    budget: int  # The count of trial steps that optional replays must not exceed.
    may_wait: bool = False  # Whether steps beyond `last_step` may still come.
    has_own_targets: bool = False  # Then the loss says nothing about the model, or about its data.
    failed_scale: float | None = None  # Set to review a cut: the lowest backoff that has failed.

    @property
    def end(self) -> int:
        """The step up to which branches are first compared."""
        enough = max(self.symptom.step + RECOVERY_STEPS, self.start + MIN_BRANCH_STEPS)
        return min(enough, self.last_step)

    def past(self, *steps: int) -> int:
        """How far a replay has to go to count as clean at these steps."""
        return min(max(steps) + BRIEF_STEPS, self.last_step)


@dataclass(frozen=True)
class ReplayRequest:
    """A request: begin this branch at `start`, or go on with it, up to step `until`."""

    branch: str
    start: int
    until: int
    lr_scale: float | None = None  # None: unchanged.
    stop_on: tuple[Kind, ...] = ()
    lr_from: int | None = None  # The step from which `lr_scale` holds, if later than `start`.
    skip: range = range(0)  # Steps to pass over.
    rehearse: tuple[int, ...] = ()  # After `until`, train on these steps' batches, in this order.
    keep: tuple[str, ...] = ()  # The other branches that are still in the race.


class Conclusion(Enum):
    CLEAN_REPLAY = auto()  # And the run differs from its replay by more than chance.
    CHANCE = auto()  # The fault does not return, but replays differ too much to say why.
    NOT_REPEATABLE = auto()  # A step that was clean now fails from the same state.
    BAD_STRETCH = auto()
    DATA_CHANGES = auto()
    LOWER_LR_HELPS = auto()
    RECOVERS = auto()  # By itself, or as well as at any lower LR.
    HARMFUL_WRITES = auto()  # The step spoils weights by itself, and a lower LR only slows that.
    NOTHING_HELPS = auto()


@dataclass(frozen=True)
class Verdict:
    conclusion: Conclusion
    branch: str  # The one to go on with; otherwise the control.
    tried: list[str] = field(default_factory=list)  # Each replay and its result, in words.
    compared_to: int = 0  # The step up to which the lower rates were compared with each other.
    steps: range = range(0)  # Those whose batches are unlike the rest.
    note: str = ""  # Evidence for a warning.
    rate_is_cleared: bool = False  # The lower rates did worse, or had the same alarm.


T = TypeVar("T")
Requests = Generator[ReplayRequest, Measurement, T]  # Asks for replays on its way to a T.


class Replays:
    """The branches of one trial, by name."""

    def __init__(self, context: TrialContext) -> None:
        self.context = context
        self.branches: dict[str, Measurement] = {}
        self.control_name = "control"  # A later replay at the same LR may take over.
        self.best: str | None = None  # Of the lower rates.
        self.tried: list[str] = []
        self._trial_steps = 0

    @property
    def control(self) -> Measurement:
        return self.branches[self.control_name]

    def ask(self, request: ReplayRequest, note: bool = True) -> Requests[Measurement]:
        keep = tuple(filter(None, (self.control_name, self.best)))
        branch = self.branches[request.branch] = yield replace(request, keep=keep)
        self._trial_steps = branch.trial_steps
        if note and (line := _describe(branch, request)) not in self.tried[-1:]:
            self.tried.append(line)
        return branch

    def run_control(self, until: int, note: bool = True) -> Requests[Measurement]:
        return self.ask(ReplayRequest(self.control_name, self.context.start, until), note)

    def verdict(self, conclusion: Conclusion, branch: str | None = None) -> Verdict:
        return Verdict(conclusion, branch or self.control_name, self.tried)

    def lead(self, branch: Measurement, other: Measurement) -> float:
        return curves.lead(branch.losses, other.losses, self.context.baseline)

    def has_learned(self, branch: Measurement) -> bool:
        return curves.has_learned(branch.losses, self.context.baseline)

    def affords(self, steps: int) -> bool:
        return self._trial_steps + steps <= self.context.budget


def _describe(branch: Measurement, request: ReplayRequest) -> str:
    scale = request.lr_scale
    rate = "the same LR" if scale is None else f"LR x{scale:.3g}" if scale else "LR zero"
    rate += f" from step {request.lr_from}" if request.lr_from is not None else ""
    rate += f" without steps {request.skip[0]} to {request.skip[-1]}" if request.skip else ""
    seen = branch.fault or next(iter(branch.symptoms), None)
    result = f"{seen.text} at step {seen.step}" if seen else "no symptom"
    loss = "" if branch.fault or not branch.losses else f", loss {curves.level(branch.losses):.3g}"
    return f"Replayed steps {branch.start} to {branch.step} at {rate}: {result}{loss}."
