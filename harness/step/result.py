"""What one step measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.step.symptoms import Symptom


@dataclass
class StepResult:
    step: int
    symptom: Symptom | None = None
    num_samples: int = 0  # 0: the step was passed over, or has failed.
    batch_bytes: int = 0  # Of this rank's tensors.
    loss: float = math.nan  # NaN without a symptom: the step reports no loss.
    terms: dict[str, float] = field(default_factory=dict)  # The loss's named parts.
    # The next two are set if the loss is per sample. The monitor reads and then empties them,
    # because results are kept for many steps.
    samples: list[int] = field(default_factory=list)
    sample_losses: list[float] = field(default_factory=list)
    grad_norm: float = math.nan
    without_gradient: list[int] = field(default_factory=list)  # Indices in the optimizer.
    loss_scale: float | None = None  # None if the step keeps its own.
    variance_growth: float = 1.0  # Of the normalisation layer whose statistics grew most.
    readings: dict[str, list[float]] = field(default_factory=dict)
    has_finite_weights: bool = False  # After its update. False if that has not been read.
    output: Any = None  # What a user's step function returned.
    held_output: list[Callable[[], Any]] | None = None  # None: it has printed and logged as usual.
    abandoned: bool = False  # Because another rank's attempt failed.
    # With several ranks, these have an entry for each.
    fingerprints: list[tuple[float, ...]] = field(default_factory=list)  # Of its own gradient.
    seconds: list[float] = field(default_factory=list)  # Spent loading and computing.
    # `commit` fills these in.
    lr: float = 0.0
    lr_scale: float = 1.0
    clipped: bool | None = None  # None if the step may clip by itself.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"output": None, "held_output": None}  # Other ranks have their own.

    @property
    def has_loss(self) -> bool:
        return not math.isnan(self.loss)
