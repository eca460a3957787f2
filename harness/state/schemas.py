"""What the stored files hold. These keys are the format.

To change one, raise the format's version and add a step to migrations.py. docs/formats.md has
the files that people read: the logs, summary.json and config.yaml.
"""

import copy
from typing import Any, Literal, NotRequired, TypedDict

FORMATS = {
    "run folder": 1,
    "config": 2,
    "checkpoint": 3,
    "bundle": 3,
    "healing state": 2,
    "export": 1,
}


def to_stored(schema: Any, source: object) -> Any:
    """A copy of `source` with exactly the schema's keys."""
    return {key: copy.deepcopy(getattr(source, key)) for key in schema.__annotations__}


def from_stored(schema: Any, stored: Any, target: object) -> None:
    for key in schema.__annotations__:
        setattr(target, key, copy.copy(stored[key]))


class Incident(TypedDict):
    """A row of incidents.jsonl."""

    step: int
    rank: int | None
    symptom: str
    kind: str
    cause: str
    evidence: dict[str, Any]
    action: str
    message: str


class Weighing(TypedDict):
    """What each part of a split batch is weighted by."""

    by: Literal["samples", "sum", "targets", "total", "finite"]
    axis: NotRequired[int]  # Along which a recorded batch is cut, if not along the first.
    is_shuffled: NotRequired[bool]  # Whether the samples are dealt to the parts at random.
    field: NotRequired[str]  # The path of the tensor whose targets are counted, or that is summed.
    is_shifted: NotRequired[bool]  # Whether its first position is no target.
    ignored: NotRequired[int]  # The value that is no target.
    class_weights: NotRequired[list[float] | None]


class Overrides(TypedDict):
    quarantine: dict[int, tuple[int, str]]  # sample: (first step, reason)
    screened: set[int]
    absences: dict[int, list[tuple[int, int]]]  # sample: (first step, step of its return)
    size_limits: dict[int, int]  # first step: limit
    weighing: Weighing | None  # None: by samples, which no experiment has confirmed.
    lr_scales: dict[int, float]  # first step: factor
    left_out: dict[int, list[int]]  # step: samples
    skipped_steps: set[int]
    tolerated_steps: set[int]
    fp32_steps: set[int]
    fp32_from: int | None
    reference_kernels_from: int | None
    refill_from: int | None


class IncidentLog(TypedDict):
    incidents: list[Incident]
    false_alarms: list[dict[str, Any]]
    warnings: dict[str, str]
    overflows: int
    trial_steps: int
    failed_lr_scales: list[float]
    muted_until: dict[str, int]
    tolerance: dict[str, float]


class Healing(TypedDict):
    overrides: Overrides
    log: IncidentLog
    extra_steps: int


class LossDetector(TypedDict):
    losses: list[float]
    start: float
    best: float
    last_near_best: int


class SizeDetector(TypedDict):
    history: dict[int, Any]
    initial: Any
    spreads: list[float]
    widest: float
    fastest: tuple[float, int, int, float]


class State(TypedDict):
    """A snapshot. A second optimizer is `optimizer_2`, and so on."""

    step: int
    model: dict[str, Any]  # weights, other_buffers
    outside_parameters: list[Any]
    optimizer: dict[str, Any]
    loss_scale: dict[str, float]  # value, clean_steps
    average: dict[str, Any]
    loss_detector: LossDetector
    size_detector: SizeDetector
    sample_losses: dict[str, Any]  # level, spread, steps, table
    found: "FoundState"
    clipper: NotRequired[dict[str, Any]]  # recent_norms
    # From a user's own loop:
    loop: NotRequired[dict[str, Any]]  # random, groups, training, trainable
    objects: NotRequired[list[Any]]
    gradients: NotRequired[list[Any]]
    outputs: NotRequired[dict[str, Any]]


class FoundState(TypedDict):
    """What a user's program has changed besides the objects that it gave, by the names it uses."""

    roots: list[str]  # The loop's own objects that count too, such as a scheduler.
    places: dict[str, Any]  # Python values.
    tensors: dict[str, Any]  # Large ones, and weight averages.


class Description(TypedDict):
    """In every checkpoint, besides `format`."""

    config: dict[str, Any]
    labels: dict[str, Any]
    outputs: list[str]
    shards: NotRequired["Shards"]


class Shards(TypedDict):
    """Where the tensors are that stand in a checkpoint as `{"__shard__": name}`."""

    folder: str  # Beside the file, in the format of torch.distributed.checkpoint.
    checksums: dict[str, str]  # The SHA-256 of each of its files.


class Frozen(TypedDict):
    """The weights that a step checkpoint leaves out."""

    file: str  # Beside it. That holds `format` and `weights`.
    names: list[str]


class StepCheckpoint(Description):
    """step-N.pt. The store adds `kept`, the steps whose checkpoints this one leaves in place."""

    state: dict[str, Any]  # State
    healing: Healing
    tick: int
    base_lrs: list[float]
    identity: dict[str, Any]  # What a resumed run must share with this one.
    validations: dict[int, dict[str, float]]
    validation_identity: list[Any]
    user_loop: "UserLoop | None"
    mistakes: dict[str, str]  # By check.
    set_aside: NotRequired[list[str]]  # For each quarantined sample, data/set_aside.py's JSON.
    # Of the quarantined rows that came from a DataLoader: their index, and their file or "".
    names: NotRequired[dict[int, tuple[int, str]]]
    stream: NotRequired["Stream | None"]
    frozen: NotRequired[Frozen]
    # Of a user's loop in several processes: each one's `user_loop`, and its own parts of `state`.
    ranks: NotRequired[list[dict[str, Any]]]


class BestCheckpoint(Description):
    step: int
    weights: dict[str, Any]
    metrics: dict[str, float]


class UserLoop(TypedDict):
    losses: list[float]  # By step.
    lrs: list[float]
    settings: dict[str, Any]  # `State.loop`, and objects, zeroed, epoch, epoch_steps
    arrays: Any  # The tensors of the next step's batch. None if that step had not begun.
    refs: Any  # The next call's arguments that hold outputs of the last one, packed.


class StreamMark(TypedDict):
    epoch: int
    offset: int  # The items that this pass has given.
    count: int  # Those of all passes.
    state: Any  # The stream's own `state_dict`, or None.


class Stream(TypedDict):
    mark: StreamMark
    keys: dict[int, str]  # Of the items that the logs name.


class HealingState(TypedDict):
    """Inside a checkpoint of Lightning or Transformers, which has the weights itself."""

    format: int
    state: dict[str, Any]  # Of `State`: the step and the detectors.
    healing: Healing
    mistakes: dict[str, str]
    tick: int
    lrs: list[float]  # By step.
    batches: int  # That the steps have taken.
    identity: dict[str, Any]


class Conditions(TypedDict):
    seed: int | None  # None: state.pt holds the generators' states instead.
    step: int
    precision: str
    loss_scale: float
    rank: int


class Place(TypedDict):
    """Where a program was when a run began, so that a replay can wait until it is there again."""

    step: str  # Under `harness run`: the step's file, and its number in that. Otherwise empty.
    # Under `harness run`: the optimizers made, and the times that this step has come since the
    # last of them. Otherwise: the runs that the process had begun.
    after: list[int]


class Bundle(TypedDict):
    """bundle.json"""

    format: int
    entry: str  # As in `RunInfo`.
    place: NotRequired[Place | None]
    step: int
    rank: int | None
    symptom: str
    kind: str
    reason: str
    cause: str | None  # None: the evidence does not decide.
    advice: str  # If the lead-up says more than the first bad operation does.
    tried: list[str]
    error_type: str | None
    raised_at: str
    traceback: str
    finding: dict[str, Any] | None  # The public fields of `harness.explain`'s finding.
    loss: float | None  # After an alarm: what the step gives, for a replay to compare with.
    batch: list[list[int | str]]
    suspects: list[int | str]
    sample_files: list[str]
    conditions: Conditions | None  # None: the step chooses its own precision and seeds.
    device: str
    eval_modules: list[str]
    frozen: list[str]
    history: list[dict[str, float]]
    growth: list[str]
    memory: NotRequired[dict[str, Any] | None]  # As in the run's `memory` folder.
    sources: dict[str, str] | None
    versions: dict[str, Any]
    missing: list[str]
    config: dict[str, Any]
    labels: dict[str, Any]
    code: dict[str, Any] | None
    description: str
    parameters: dict[str, Any]
    incidents: list[Incident]
