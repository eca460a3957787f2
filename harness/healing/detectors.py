"""Alarms for runs that die without a NaN.

Every threshold is a ratio: to the loss's own noise, to what the run has learned so far, or to a
tensor's earlier size. An alarm only starts a trial, so a false one costs nothing but time.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor

from harness.engine import gauges
from harness.engine.outcome import Outcome
from harness.engine.step import VARIANCE_FLOOR
from harness.engine.symptoms import Kind, Symptom

LEVEL_STEPS = 20  # The loss's level is its median over this many steps.
NOISE_STEPS = 100  # Its noise is the 90th percentile of its jumps, over this many.
SPIKE_STEPS = 5  # One or two hard batches are no spike.
SPIKE_SHARE = 0.5  # Of all that the loss has fallen.
CLIMB_SHARE = 0.2
RUNAWAY_STEPS = 50
RUNAWAY_GAIN = 2.0  # Initial norms, gained within those steps.
SETTLED_STEP = 20  # From here on, no tensor should change abruptly.
WEIGHT_JOLT = 2.0
VARIANCE_JOLT = 100.0
COLLAPSE_SHARE = 0.01  # Of the widest spread that the outputs have had.


class LossDetector:
    def __init__(self) -> None:
        self.losses: list[float] = []
        self.start = math.nan
        self.best = math.inf  # The lowest level so far.
        self.last_near_best = 0

    def observe(self, step: int, loss: float, tolerance: Mapping[str, float]) -> Iterator[Symptom]:
        if not self.losses:
            self.start = loss
        self.losses = [*self.losses, loss][-(NOISE_STEPS + SPIKE_STEPS) :]
        earlier, latest = self.losses[:-SPIKE_STEPS], median(self.losses[-SPIKE_STEPS:])
        if len(earlier) < LEVEL_STEPS:
            # No level and no noise to go by yet, so only an explosion counts.
            rise = latest - self.start
            if earlier and rise > 3 * abs(self.start) * tolerance.get(Kind.SPIKE, 1) > 0:
                text = f"loss spike from {self.start:.3g} to {latest:.3g}"
                yield Symptom(Kind.SPIKE, step, text, onset=0)
            return
        level = median(earlier[-LEVEL_STEPS:])
        jumps = sorted(abs(b - a) for a, b in pairwise(earlier))
        noise = jumps[len(jumps) * 9 // 10]
        self.best = min(self.best, level)
        # A loss that has not moved yet still has a size to compare with.
        learned = max(self.start - self.best, 0.25 * abs(self.best))
        if latest - level > max(SPIKE_SHARE * learned, 4 * noise) * tolerance.get(Kind.SPIKE, 1):
            text = f"loss spike from {level:.3g} to {latest:.3g}"
            yield Symptom(Kind.SPIKE, step, text, onset=step - SPIKE_STEPS)
        allowed = max(CLIMB_SHARE * learned, 1.25 * noise) * tolerance.get(Kind.CLIMB, 1)
        if level - self.best <= allowed / 4:
            self.last_near_best = step
        elif level - self.best > allowed:
            text = f"loss climb from {self.best:.3g} to {level:.3g}"
            yield Symptom(Kind.CLIMB, step, text, onset=max(0, self.last_near_best - LEVEL_STEPS))

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({key: state[key] for key in vars(self)})


def natural_norm(weight: Tensor) -> float:
    """The norm that a default initialisation gives. Growth counts from at least this size,
    so that a zero-initialised layer or a bias does not alarm merely by starting to learn."""
    return math.sqrt(len(weight) / 3 if weight.ndim > 1 else weight.numel()) or 1.0


class SizeDetector:
    """Watches the norms of the weights and of the running variances, and the outputs' spread."""

    def __init__(self, model_gauges: gauges.Gauges) -> None:
        weights, layers = model_gauges.weights, model_gauges.norm_layer_names
        self.names = [*weights, *(f"{layer}.running_var" for layer in layers)]
        self.num_weights = len(weights)
        floors = [*map(natural_norm, weights.values()), *[VARIANCE_FLOOR] * len(layers)]
        self.floors = torch.tensor(floors)
        self.jolts = torch.tensor([WEIGHT_JOLT] * len(weights) + [VARIANCE_JOLT] * len(layers))
        self.history: dict[int, Tensor] = {}  # step: norms
        self.initial = torch.empty(0)
        self.spreads: list[float] = []
        self.widest = 0.0

    def observe(self, outcome: Outcome, tolerance: Mapping[str, float]) -> Iterator[Symptom]:
        step, readings = outcome.step, outcome.readings
        if not readings["weights"]:
            return
        norms = readings["weights"] + readings["variances_before"]
        yield from self.jolt(step, norms, tolerance)
        sizes = torch.tensor(norms).maximum(self.floors)
        self.history = {s: n for s, n in self.history.items() if s >= step - RUNAWAY_STEPS}
        self.history[step] = sizes
        since = min(self.history)
        if not len(self.initial):
            self.initial = sizes
        # Against the initial size, or a warm-up would inflate the weights and the yardstick alike.
        gain, index = ((sizes - self.history[since]) / self.initial)[: self.num_weights].max(0)
        if gain > RUNAWAY_GAIN * tolerance.get(Kind.RUNAWAY, 1):
            growth = sizes[index] / self.initial[index]
            text = f"runaway weights ({self.names[index]} has grown {growth:.3g}-fold)"
            yield Symptom(Kind.RUNAWAY, step, text, onset=since)
        for spread in filter(math.isfinite, readings["spread"]):
            self.spreads = [*self.spreads, spread][-3:]
            self.widest = max(self.widest, min(self.spreads))
            if max(self.spreads) * tolerance.get(Kind.COLLAPSE, 1) < COLLAPSE_SHARE * self.widest:
                onset = max(0, step - RUNAWAY_STEPS)
                yield Symptom(Kind.COLLAPSE, step, "collapse to a constant output", onset=onset)

    def growth(self) -> float:
        if not self.history:
            return 1.0
        return float((self.history[max(self.history)] / self.initial)[: self.num_weights].max())

    def jolt(
        self, step: int, norms: list[float], tolerance: Mapping[str, float]
    ) -> Iterator[Symptom]:
        """An abrupt change since the last reading, in either direction. This records nothing."""
        if step < SETTLED_STEP or not self.history:
            return
        last = max(self.history)
        change = torch.tensor(norms).maximum(self.floors) / self.history[last]
        excess, index = (change.maximum(1 / change) / self.jolts).max(0)
        if excess > tolerance.get(Kind.JOLT, 1):
            text = f"abrupt {change[index]:.3g}-fold change in {self.names[index]}"
            yield Symptom(Kind.JOLT, step, text, onset=last)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("history", "initial", "spreads", "widest")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({key: state[key] for key in self.state_dict()})
