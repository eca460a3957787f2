"""Compare the loss curves of a trial. Pure: curves in, judgements out.

Branches see the same batches, so comparing them step by step cancels the batches' noise.
"""

import math
from dataclasses import dataclass
from statistics import fmean, median, stdev

Curve = dict[int, float]  # step: loss

EARLY_STEPS = 100  # Trouble that begins before this has a rate that was wrong from the start.
TAIL_STEPS = 20  # A curve's level is its median over this many last steps.
STANDARD_ERRORS = 3.0  # A smaller gap between two curves is noise.
# Leads, as a share of the loss. A short trial flatters a lower LR: a third of a well-tuned rate
# can show 8% less loss. So that much is no proof against a control that still learns.
BETTER = 0.05
LASTING_LEAD = 0.12  # Enough against an unstable control, once the trial has been doubled.
FAR_BETTER = 0.2  # Enough against any control.
RELAPSE = 0.1  # Of all that the loss had fallen. A curve that gives back more is hurt.


@dataclass(frozen=True)
class Baseline:
    """What the run knew before the symptom."""

    first_loss: float
    best_level: float  # Infinite when the symptom came too early for one.


def level(curve: Curve) -> float:
    tail = list(curve.values())[-TAIL_STEPS:]
    return median(tail) if tail else math.inf


def lead(curve: Curve, other: Curve, baseline: Baseline) -> float:
    """How far `curve` ends below `other`, as a share of the loss. Zero if within the noise."""
    steps = sorted(curve.keys() & other.keys())[-TAIL_STEPS:]
    if len(steps) < 3:
        return 0.0
    # A loss near zero would make any gap look huge, so divide by a share of its fall at least.
    learned = abs(baseline.first_loss - min(level(curve), level(other)))
    gaps = [
        (other[s] - curve[s]) / max(abs(other[s]), abs(curve[s]), 0.1 * learned, 1e-30)
        for s in steps
    ]
    gap = fmean(gaps)
    return gap if abs(gap) > STANDARD_ERRORS * stdev(gaps) / math.sqrt(len(gaps)) else 0.0


def rough_lead(curve: Curve, other: Curve, baseline: Baseline) -> float:
    """Like `lead`, but from the two levels alone, whatever the noise."""
    own, theirs = level(curve), level(other)
    learned = abs(baseline.first_loss - min(own, theirs))
    return (theirs - own) / max(abs(theirs), abs(own), 0.1 * learned, 1e-30)


def has_fallen(first_loss: float, loss: float) -> bool:
    return loss < first_loss - BETTER * abs(first_loss)


def has_learned(curve: Curve, baseline: Baseline) -> bool:
    return has_fallen(baseline.first_loss, level(curve))


def is_hurt(curve: Curve, baseline: Baseline) -> bool:
    """Whether a curve has learned nothing, or stays worse than before the symptom."""
    if not has_learned(curve, baseline):
        return True
    fallen = abs(baseline.first_loss - baseline.best_level)
    return level(curve) - baseline.best_level > RELAPSE * fallen


def is_stalled(curve: Curve) -> bool:
    """Whether the second half of a curve gained next to nothing."""
    if len(curve) < 2 * TAIL_STEPS:
        return False
    halfway = level(dict(list(curve.items())[: (len(curve) + TAIL_STEPS) // 2]))
    return halfway - level(curve) < BETTER * abs(halfway)


def justifies_cut(control: Curve, lower: Curve, baseline: Baseline) -> bool:
    return lead(lower, control, baseline) > (BETTER if is_hurt(control, baseline) else FAR_BETTER)
