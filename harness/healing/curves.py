"""Compare the loss curves of a trial. Pure: curves in, judgements out.

Branches see the same batches, so comparing them step by step cancels the batches' noise.
"""

import math
from dataclasses import dataclass
from statistics import fmean, median, stdev

from harness.healing.scales import LEVEL_STEPS

Curve = dict[int, float]  # step: loss

STANDARD_ERRORS = 3.0  # A smaller gap between two curves is noise.
MARGIN = 0.1  # Two levels that lie within this share of each other count as the same.
# The next three are leads of one curve over another, as a share of the loss. A short trial favours
# a lower LR: a third of a well-tuned rate can show 8% less loss. A lead of that size therefore does
# not justify a cut while the control (the replay at the unchanged LR) still learns.
BETTER = 0.05
LASTING_LEAD = 0.12  # Enough against an unstable control, once the trial has been doubled.
FAR_BETTER = 0.2  # Enough against any control.


@dataclass(frozen=True)
class Baseline:
    """What the run knew before the symptom."""

    first_loss: float
    best_level: float  # Infinite when the symptom came too early for one.


def level(curve: Curve) -> float:
    tail = list(curve.values())[-LEVEL_STEPS:]
    return median(tail) if tail else math.inf


def gap_between(loss: float, other: float, fallen: float) -> float:
    """How far `loss` lies below `other`, as a share of the larger.

    Near zero any gap would look huge, so it is also measured against how far the loss has `fallen`.
    """
    return (other - loss) / max(abs(other), abs(loss), MARGIN * abs(fallen), 1e-30)


def lead(curve: Curve, other: Curve, baseline: Baseline) -> float:
    """How far `curve` ends below `other`, as a share of the loss. Zero if within the noise."""
    steps = sorted(curve.keys() & other.keys())[-LEVEL_STEPS:]
    if len(steps) < 3:
        return 0.0
    lowest = min(level(curve), level(other))
    gaps = [gap_between(curve[s], other[s], baseline.first_loss - lowest) for s in steps]
    gap = fmean(gaps)
    return gap if abs(gap) > STANDARD_ERRORS * stdev(gaps) / math.sqrt(len(gaps)) else 0.0


def rough_lead(curve: Curve, other: Curve, baseline: Baseline) -> float:
    """Like `lead`, but from the two levels alone, whatever the noise."""
    own, theirs = level(curve), level(other)
    return gap_between(own, theirs, baseline.first_loss - min(own, theirs))


def has_fallen(first_loss: float, loss: float) -> bool:
    return loss < first_loss - BETTER * abs(first_loss)


def has_learned(curve: Curve, baseline: Baseline) -> bool:
    return has_fallen(baseline.first_loss, level(curve))


def is_hurt(curve: Curve, baseline: Baseline) -> bool:
    """Whether a curve has learned nothing, or stays worse than before the symptom."""
    if not has_learned(curve, baseline):
        return True
    fallen = abs(baseline.first_loss - baseline.best_level)
    return level(curve) - baseline.best_level > MARGIN * fallen


def is_stalled(curve: Curve) -> bool:
    """Whether the second half of a curve gained next to nothing."""
    if len(curve) < 2 * LEVEL_STEPS:
        return False
    halfway = level(dict(list(curve.items())[: (len(curve) + LEVEL_STEPS) // 2]))
    return halfway - level(curve) < BETTER * abs(halfway)


def justifies_cut(control: Curve, lower: Curve, baseline: Baseline) -> bool:
    return lead(lower, control, baseline) > (BETTER if is_hurt(control, baseline) else FAR_BETTER)
