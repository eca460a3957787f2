"""What one step measured."""

import math
from dataclasses import dataclass, field

from harness.engine.symptoms import Symptom


@dataclass
class Outcome:
    step: int
    symptom: Symptom | None = None
    samples: list[int] = field(default_factory=list)
    loss: float = math.nan
    terms: dict[str, float] = field(default_factory=dict)  # The loss's named parts.
    sample_losses: list[float] = field(default_factory=list)  # If the loss gives one for each.
    grad_norm: float = math.nan
    without_gradient: list[int] = field(default_factory=list)  # Places in the optimizer.
    loss_scale: float = 1.0
    variance_growth: float = 1.0  # Of the normalisation layer whose statistics grew most.
    readings: dict[str, list[float]] = field(default_factory=dict)
    # `commit` fills these in.
    lr: float = 0.0
    lr_scale: float = 1.0
    clipped: bool = False

    @property
    def num_samples(self) -> int:
        return len(self.samples)
