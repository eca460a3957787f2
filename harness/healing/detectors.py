"""Alarms for runs that die without a NaN.

Every threshold is a ratio: to the loss's own noise, to what the run has learned so far, or to a
tensor's earlier size. An alarm only starts a trial, so a false one costs nothing but time.
"""

import math
import operator
from collections.abc import Iterator, Mapping
from statistics import median

import numpy as np
import torch
from torch import Tensor

from harness.healing.curves import MARGIN
from harness.healing.scales import BRIEF_STEPS, FAR, LEVEL_STEPS, RECENT_STEPS, TREND_STEPS
from harness.state import schemas
from harness.step.result import StepResult
from harness.step.stats import VARIANCE_FLOOR, ModelStats
from harness.step.symptoms import Kind, Symptom
from harness.tensors import nest

SPIKE_SHARE = 0.5  # A spike gives back this share of all that the loss has fallen.
CLIMB_SHARE = 0.2  # And a climb this share.
RUNAWAY_GAIN = 2.0  # A norm runs away if it gains this many initial norms in `TREND_STEPS`.
FAR_GROWTH = 5.0  # Weights seldom have to grow this much to reach their optimum.
ABRUPT_FACTOR = 2.0  # For the change of a weight's norm between two readings.


def has_exploded(first_loss: float, loss: float, tolerance: float = 1.0) -> bool:
    return loss - first_loss > 3 * abs(first_loss) * tolerance > 0


class LossDetector:
    def __init__(self) -> None:
        self.losses: list[float] = []
        self.start = math.nan
        self.best = math.inf  # The lowest level so far.
        self.last_near_best = 0

    def observe(self, step: int, loss: float, tolerance: Mapping[str, float]) -> Iterator[Symptom]:
        if not self.losses:
            self.start = loss
        self.losses = [*self.losses, loss][-(RECENT_STEPS + BRIEF_STEPS) :]
        earlier, latest = self.losses[:-BRIEF_STEPS], median(self.losses[-BRIEF_STEPS:])
        if len(earlier) < LEVEL_STEPS:
            # Too few steps to know the level and the noise, so only an explosion counts.
            if earlier and has_exploded(self.start, latest, tolerance.get(Kind.SPIKE, 1)):
                text = f"loss spike from {self.start:.3g} to {latest:.3g}"
                yield Symptom(Kind.SPIKE, step, text, onset=0)
            return
        level = median(earlier[-LEVEL_STEPS:])
        self.best = min(self.best, level)
        # If the loss has hardly fallen yet, a quarter of its size stands in for its progress.
        learned = max(self.start - self.best, 0.25 * abs(self.best))
        is_near_best = level - self.best <= CLIMB_SHARE * learned / 4
        if is_near_best and latest - level <= SPIKE_SHARE * learned and self.best <= self.start:
            self.last_near_best = step  # Whatever the noise is, so most steps need not measure it.
            return
        jumps = sorted(map(abs, map(operator.sub, earlier[1:], earlier)))
        noise = jumps[len(jumps) * 9 // 10]  # The 90th percentile.
        if latest - level > max(SPIKE_SHARE * learned, 4 * noise) * tolerance.get(Kind.SPIKE, 1):
            text = f"loss spike from {level:.3g} to {latest:.3g}"
            yield Symptom(Kind.SPIKE, step, text, onset=step - BRIEF_STEPS)
        allowed = max(CLIMB_SHARE * learned, 1.25 * noise) * tolerance.get(Kind.CLIMB, 1)
        if level - self.best <= allowed / 4:
            self.last_near_best = step
        elif level - self.best > allowed:
            text = f"loss climb from {self.best:.3g} to {level:.3g}"
            yield Symptom(Kind.CLIMB, step, text, onset=max(0, self.last_near_best - LEVEL_STEPS))
        # The first loss is that of a single batch, so allow for the noise between batches.
        margin = max(MARGIN * abs(self.start), median(jumps) / 2)
        if self.best - self.start > margin * tolerance.get(Kind.UNTRAINED, 1):
            text = f"loss of {level:.3g}, which stays above the first step's {self.start:.3g}"
            yield Symptom(Kind.UNTRAINED, step, text, onset=0)

    def state_dict(self) -> schemas.LossDetector:
        return schemas.to_stored(schemas.LossDetector, self)

    def load_state_dict(self, state: schemas.LossDetector) -> None:
        schemas.from_stored(schemas.LossDetector, state, self)


def natural_norm(weight: Tensor) -> float:
    """The norm that a default initialisation gives. Growth counts from at least this size,
    so that a zero-initialised layer or a bias does not alarm merely by starting to learn."""
    return math.sqrt(len(weight) / 3 if weight.ndim > 1 else weight.numel()) or 1.0


class SizeDetector:
    """Watches the norms of the weights and of the running variances, and the outputs' spread."""

    def __init__(self, stats: ModelStats) -> None:
        weights, layers = stats.weights, stats.norm_layer_names
        self.names = [*weights, *(f"{layer}.running_var" for layer in layers)]
        self.num_weights = len(weights)
        floors = [*map(natural_norm, weights.values()), *[VARIANCE_FLOOR] * len(layers)]
        self._floors = np.array(floors, np.float32)
        # A variance is a square.
        self._factors = np.array(
            [ABRUPT_FACTOR] * len(weights) + [FAR**2] * len(layers), np.float32
        )
        self.history: dict[int, np.ndarray] = {}  # step: norms
        self.initial = np.empty(0, np.float32)
        self.spreads: list[float] = []
        self.widest = 0.0
        # The largest gain so far, with its step, its weight's index and that weight's norm then.
        self.fastest = 0.0, 0, 0, 0.0

    @np.errstate(all="ignore")
    def floored(self, norms: list[float]) -> np.ndarray:
        return np.maximum(np.array(norms, np.float32), self._floors)

    def begin(self, norms: list[float]) -> None:
        """The norms before step 0. Those in its result are read after the forward pass."""
        self.history = {-1: self.floored(norms)}

    def observe(self, result: StepResult, tolerance: Mapping[str, float]) -> Iterator[Symptom]:
        step, readings = result.step, result.readings
        if not readings["weights"]:
            return
        norms = readings["weights"] + readings["variances_before"]
        yield from self.abrupt_change(step, norms, tolerance)
        sizes = self.floored(norms)
        self.history = {s: n for s, n in self.history.items() if s >= max(0, step - TREND_STEPS)}
        self.history[step] = sizes
        since = min(self.history)
        if not len(self.initial):
            self.initial = sizes
        gain, index = self.latest_gain()
        if gain > self.fastest[0]:
            self.fastest = gain, step, index, float(sizes[index])
        if gain > RUNAWAY_GAIN * tolerance.get(Kind.RUNAWAY, 1):
            growth = float(sizes[index]) / float(self.initial[index])
            text = f"runaway weights ({self.names[index]} has grown {growth:.3g}-fold)"
            yield Symptom(Kind.RUNAWAY, step, text, onset=since)
        for spread in filter(math.isfinite, readings["spread"]):
            self.spreads = [*self.spreads, spread][-3:]
            self.widest = max(self.widest, min(self.spreads))
            if self.has_collapsed(tolerance.get(Kind.COLLAPSE, 1)):
                onset = max(0, step - TREND_STEPS)
                yield Symptom(Kind.COLLAPSE, step, "collapse to a constant output", onset=onset)

    def has_collapsed(self, tolerance: float = 1.0) -> bool:
        """Whether the output has become the same for all samples."""
        return max(self.spreads, default=math.inf) * tolerance < self.widest / FAR**2

    @np.errstate(all="ignore")
    def latest_gain(self) -> tuple[float, int]:
        """The most initial norms that a weight has gained in the last steps, and its index."""
        if not len(self.initial):
            return 0.0, 0
        gains = self.history[max(self.history)] - self.history[min(self.history)]
        # Divide by the initial norm: in a slow warm-up, a recent norm would hide the growth.
        return self._largest(gains / self.initial)

    @np.errstate(all="ignore")
    def growth(self) -> float:
        if not len(self.initial):
            return 1.0
        return self._largest(self.history[max(self.history)] / self.initial)[0]

    @np.errstate(all="ignore")
    def recent_growth(self, norms: list[float]) -> tuple[float, str, int]:
        """The most that a weight has grown since the oldest reading: ratio, name and that step."""
        if not (self.history and self.num_weights):
            return 1.0, "", 0
        since = min(self.history)
        sizes = np.nan_to_num([*self.history.values(), self.floored(norms)], posinf=0)
        ratio, index = self._largest(sizes.max(0) / self.history[since])
        return ratio, self.names[index], max(0, since)

    def _largest(self, values: np.ndarray) -> tuple[float, int]:
        """Among those of the weights, with its index."""
        index = int(values[: self.num_weights].argmax())
        return float(values[index]), index

    def abrupt_change(
        self, step: int, norms: list[float], tolerance: Mapping[str, float]
    ) -> Iterator[Symptom]:
        """An abrupt change since the last reading, in either direction. This records nothing."""
        last = max(self.history, default=0)
        # In the first steps a tensor may still be finding its size.
        if not (self.history and norms) or (step < LEVEL_STEPS and last >= 0):
            return
        # Within step 0, a layer may initialise itself from the data. That is no blow-up.
        limits = self._factors if last >= 0 else self._factors.clip(FAR)
        with np.errstate(all="ignore"):
            change = self.floored(norms) / self.history[last]
            excess = np.maximum(change, 1 / change) / limits
        index = excess.argmax()
        if excess[index] > tolerance.get(Kind.ABRUPT_CHANGE, 1):
            text = f"abrupt {change[index]:.3g}-fold change in {self.names[index]}"
            yield Symptom(Kind.ABRUPT_CHANGE, step, text, onset=max(0, last))

    def state_dict(self) -> schemas.SizeDetector:
        state = schemas.to_stored(schemas.SizeDetector, self)
        return nest.map_leaves(torch.from_numpy, state, lambda leaf: isinstance(leaf, np.ndarray))

    def load_state_dict(self, state: schemas.SizeDetector) -> None:
        arrays = nest.map_leaves(lambda tensor: tensor.numpy().copy(), state, torch.is_tensor)
        schemas.from_stored(schemas.SizeDetector, arrays, self)
