"""Test whether a split batch gives the whole batch's gradient, and how to weight its parts.

The batch that ran out of memory cannot be computed whole, so the test uses smaller batches that
fit. A loss that compares samples with each other, such as a contrastive one, fails it and is not
split.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from harness.data.samples import Draw, Layout, flatten
from harness.data.weighing import AS_A_SUM, BY_SAMPLES, describe
from harness.healing.curves import BETTER
from harness.healing.diagnosis.divisors import LossWatch, guesses, is_a_guess
from harness.healing.diagnosis.gradients import Outcome, Reference, has_running_statistics
from harness.healing.incidents import Cause, Unhealable
from harness.healing.runner import StepRunner
from harness.healing.scales import BRIEF_STEPS, REPEATS, ROUNDING
from harness.state.schemas import Weighing
from harness.step.symptoms import Kind, Symptom
from harness.tensors import nest

BATCH_NORM_SAMPLES = 8  # With fewer, its statistics are too noisy (Wu and He, 2018).
EXACT = 0.01  # A guess that is merely close may be right for one term of the loss alone.
ADVICE = "Lower the batch size, and accumulate gradients."
NO_PAIR_FITS = (
    "Only single samples fit, so no experiment could show how their gradients add up to a batch's. "
    + ADVICE
)
NO_SUM_OF_PARTS = (
    "The gradients of a batch's parts do not add up to its own, so a split would change what is "
    "learned. The loss may compare samples, no axis may hold them, or one update may feed another. "
    "Lower the batch size."
)


class Split(NamedTuple):
    obstacle: str = ""  # Why the parts may not stand for the batch.
    weighing: Weighing | None = None
    note: str = ""  # The experiment and its result.


def try_a_split(runner: StepRunner, layout: Layout) -> Split:
    """`layout` is the next step's, in parts that fit."""
    most, whole = max(map(len, layout)), min(map(len, runner.source.layout(runner.state.step)))
    if most < min(BATCH_NORM_SAMPLES, whole // 4) and _has_batch_norm(runner):
        few = f"Only {most} of its {whole} samples fit at once, which is too few for BatchNorm."
        return Split(f"{few} Use a smaller model, or another kind of normalisation.")
    return _try_the_parts(runner, layout)


def _has_batch_norm(runner: StepRunner) -> bool:
    layers = (layer for layer in runner.module.model.modules() if layer.training)
    return any(map(has_running_statistics, layers))


def _try_the_parts(runner: StepRunner, layout: Layout) -> Split:
    known = runner.overrides.weighing
    # A batch may be sorted by class, and each part's statistics have to be like those of all.
    is_shuffled = bool(known.get("is_shuffled")) if known else _has_batch_norm(runner)
    # In a single batch, two weighings may agree by chance.
    cuts = _cuts(runner, layout, 1 if known else REPEATS)
    split = _compare(runner, cuts, is_shuffled, known)
    if split.obstacle == NO_SUM_OF_PARTS and (padded := _with_equal_padding(runner, cuts)):
        split = _compare(runner, padded, is_shuffled, known)
    # Parts of fewer than four samples cannot be cut so that both halves keep their padding. A
    # mismatch may then come from the padding alone, and does not rule out a split.
    is_undecided = split.obstacle in (NO_PAIR_FITS, NO_SUM_OF_PARTS) and max(map(len, layout)) < 4
    return Split() if is_undecided and _takes_no_mean(runner, layout[0][0]) else split


def recheck_the_split(runner: StepRunner) -> None:
    """After a step. A loss may change with time, so the test comes again, ever more seldom."""
    state, overrides = runner.state, runner.overrides
    age = state.step - 1 - min(overrides.size_limits, default=0)
    # At first it comes in every step, since a program may take turns between its losses.
    is_due = 0 < age <= BRIEF_STEPS or (age > 0 and age.bit_count() == 1)
    if not (overrides.weighing and is_due and runner.module.can.replay):
        return
    with runner.experiment():
        state.step -= 1
        layout = runner.layout(state.step)
        is_split = len(layout) > len(runner.source.layout(state.step))
        obstacle = _try_the_parts(runner, layout).obstacle if is_split else ""
    if found := runner.dist.first(obstacle if obstacle not in ("", NO_PAIR_FITS) else None):
        symptom = Symptom(Kind.MEMORY, state.step - 1, "a batch that no longer fits whole")
        raise Unhealable(symptom, found, in_step=False, cause=Cause.OUT_OF_MEMORY)


def _cuts(runner: StepRunner, layout: Layout, count: int) -> list[Layout]:
    """A few batches that fit, each in two uneven parts."""
    batches = [part for part in layout if len(part) > 1][:count]
    if not batches and len(draws := flatten(layout)) > 1:
        batches = [sorted(draws, key=partial(_size, runner))[:2]]
    if runner.source.has_all_samples:  # A collator may augment a batch as a whole.
        batches = [[Draw(draw.sample, None) for draw in batch] for batch in batches]
    places = (max(min(2, len(batch) // 2), len(batch) // 3) for batch in batches)
    return [[batch[:at], batch[at:]] for batch, at in zip(batches, places, strict=True)]


def _with_equal_padding(runner: StepRunner, cuts: list[Layout]) -> list[Layout]:
    """Padding may reach the loss. It stays the same if both parts have the longest sample."""
    roomy = [cut for cut in cuts if min(map(len, cut)) > 1]
    longest = (max(flatten(cut), key=partial(_size, runner)) for cut in roomy)
    return [[[draw, *part[1:]] for part in cut] for cut, draw in zip(roomy, longest, strict=True)]


def _size(runner: StepRunner, draw: Draw) -> int:
    with suppress(Exception):
        return nest.bytes_in(nest.as_tensors(runner.source.sample(runner.state.step, draw)))
    return 0


def _takes_no_mean(runner: StepRunner, draw: Draw) -> bool:
    """Whether the loss is per sample or per token, and leaves the averaging to its caller."""
    if not runner.module.has_a_loss_per_sample:
        return False
    once = Reference(runner, [[draw]])
    return once.matches(once.distance_to([[draw], [draw]], runner.overrides.weighing))


def _compare(
    runner: StepRunner, cuts: list[Layout], is_shuffled: bool, known: Weighing | None
) -> Split:
    watch = LossWatch()
    orders = (_mixed(cut) if is_shuffled else flatten(cut) for cut in cuts)
    wholes = [Reference(runner, [order], observer=watch.of) for order in orders]
    pairs = [(whole, cut) for whole, cut in zip(wholes, cuts, strict=True) if whole.outcome]
    if not pairs:
        return Split(NO_PAIR_FITS)
    candidates = [*watch.weighings, BY_SAMPLES, AS_A_SUM, *guesses(watch.fields)]
    best, distances = _closest(pairs, [known] if known else candidates)
    note = f"Ran batches that fit whole, and in parts {describe(best)}: "
    note += f"the gradients differ by {max(distances):.1%}."
    furthest, _ = pairs[distances.index(max(distances))]
    side_effect = next(filter(None, (whole.side_effect for whole, _ in pairs)), None)
    if side_effect := side_effect or _sum_over_rows(runner, *pairs[0]):
        reason = f"The step runs once for each part of a batch, which would change {side_effect}."
        return Split(f"{reason} {ADVICE}", note=note)
    if not furthest.matches(max(distances)):
        return Split(NO_SUM_OF_PARTS, note=note)
    weighing = best.copy()
    weighing["is_shuffled"] = is_shuffled
    if runner.source.axis:
        weighing["axis"] = runner.source.axis
    return Split(weighing=weighing, note=note)


def _sum_over_rows(runner: StepRunner, whole: Reference, cut: Layout) -> str | None:
    """The name of a value that the step sums over its samples and a split would falsify, if any.

    A step function runs once per part, and only the last call's values are kept. A mean stays about
    right, but a sum would be too small.
    """
    if not (whole.outcome and any(map(math.isfinite, whole.outcome.amounts.values()))):
        return None
    once, twice = (Reference(runner, [[*cut[0]] * times]).outcome for times in (1, 2))
    split = Reference(runner, [cut[0], cut[0]]).outcome
    if not (once and twice and split):
        return None

    def has_doubled(outcome: Outcome, name: str) -> bool:
        return math.isclose(outcome.amounts.get(name, 0), 2 * once.amounts[name], rel_tol=EXACT)

    sums = (name for name, amount in once.amounts.items() if amount and has_doubled(twice, name))
    return next((f"`{name}`" for name in sums if not has_doubled(split, name)), None)


def _mixed(cut: Layout) -> list[Draw]:
    """The cut's samples, reordered to expose a loss that pairs up rows by their position."""
    draws = flatten(cut)
    return draws[1::2] + draws[::2]


def _closest(
    pairs: list[tuple[Reference, Layout]], candidates: Sequence[Weighing]
) -> tuple[Weighing, list[float]]:
    """The weighing whose worst distance from the wholes is least, with its distances."""
    best, least = candidates[0], [math.inf]
    for weighing in candidates:
        distances: list[float] = []
        to_beat = (1 - BETTER) * max(least)  # A less usual weighing has to come clearly closer.
        bound = min(to_beat, EXACT) if is_a_guess(weighing) else to_beat
        for whole, cut in pairs:
            distances.append(whole.distance_to(cut, weighing))
            if distances[-1] >= bound:
                break
        else:
            best, least = weighing, distances
        if max(least) < ROUNDING:
            break
    return best, least
