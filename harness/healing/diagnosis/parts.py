"""Do the parts of a batch add up to the whole, and with which weights? Tried on one that fits."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.data.samples import Batch, Draw, Layout, flatten
from harness.data.weighing import AS_A_SUM, BY_SAMPLES, describe
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.gradients import Reference, has_running_statistics
from harness.state.schemas import Weighing
from harness.tensors import nest

BATCH_NORM_SAMPLES = 8  # With fewer, its statistics are too noisy (Wu and He, 2018).
BATCHES = 3  # In a single one, two weighings may agree by chance.
CLEARLY_CLOSER = 0.95  # A less usual weighing has to come this much closer to the whole.
ROUNDING = 1e-4
NO_PAIR_FITS = (
    "Only single samples fit, so no experiment could show how their gradients add up to a batch's. "
    "Lower the batch size, and accumulate gradients."
)
NO_SUM_OF_PARTS = (
    "The gradients of a batch's parts do not add up to its own, so a split would change what is "
    "learned. The loss may compare samples, the first axis may be time, or one update may feed "
    "another. Lower the batch size."
)


def obstacle_to_split(case: Case, layout: Layout) -> str:
    """Why the parts of this layout, which fit, may not stand for the batch. Else finds out how."""
    smallest, whole = min(map(len, layout)), min(map(len, case.source.layout(case.symptom.step)))
    layers = (layer for layer in case.module.model.modules() if layer.training)
    if smallest < min(BATCH_NORM_SAMPLES, whole // 4) and any(map(has_running_statistics, layers)):
        return (
            f"Only {smallest} of its {whole} samples fit at once, which is too few for BatchNorm. "
            "Use a smaller model, or another kind of normalisation."
        )
    if case.runner.overrides.weighing:
        return ""
    cuts = _cuts(case, layout)
    could_try = _find_weighing(case, cuts)
    if not case.evidence.weighing and (padded := _with_equal_padding(case, cuts)):
        _find_weighing(case, padded)
    if case.evidence.weighing:
        return ""
    if case.module.has_a_loss_per_sample and max(map(len, layout)) < 4:
        return ""  # No cut of so few samples keeps their padding, so a mismatch proves nothing.
    return NO_SUM_OF_PARTS if could_try else NO_PAIR_FITS


def _cuts(case: Case, layout: Layout) -> list[Layout]:
    """A few batches that fit, each in two uneven parts."""
    batches = [part for part in layout if len(part) > 1][:BATCHES]
    if not batches and len(draws := flatten(layout)) > 1:
        batches = [sorted(draws, key=partial(_size, case))[:2]]
    if case.source.has_all_samples:  # A collator may augment a batch as a whole.
        batches = [[Draw(draw.sample, None) for draw in batch] for batch in batches]
    places = (max(min(2, len(batch) // 2), len(batch) // 3) for batch in batches)
    return [[batch[:at], batch[at:]] for batch, at in zip(batches, places, strict=True)]


def _with_equal_padding(case: Case, cuts: list[Layout]) -> list[Layout]:
    """Padding may reach the loss. It stays the same if both parts have the longest sample."""
    roomy = [cut for cut in cuts if min(map(len, cut)) > 1]
    longest = (max(flatten(cut), key=partial(_size, case)) for cut in roomy)
    return [[[draw, *part[1:]] for part in cut] for cut, draw in zip(roomy, longest, strict=True)]


def _size(case: Case, draw: Draw) -> int:
    with suppress(Exception):
        return nest.bytes_in(nest.as_tensors(case.source.sample(case.symptom.step, draw)))
    return 0


def _find_weighing(case: Case, cuts: list[Layout]) -> bool:
    """Returns whether the parts of any cut could be computed as one."""
    watch = _LossWatch()
    wholes = [Reference(case.runner, [flatten(cut)], observer=watch.of) for cut in cuts]
    pairs = [(whole, cut) for whole, cut in zip(wholes, cuts, strict=True) if whole.gradient]
    if not pairs:
        return False
    best, least = BY_SAMPLES, [math.inf]
    for weighing in (*watch.weighings, BY_SAMPLES, AS_A_SUM, *_guesses(watch.fields)):
        distances: list[float] = []
        for whole, cut in pairs:
            distances.append(whole.distance_to(cut, weighing))
            if distances[-1] >= CLEARLY_CLOSER * max(least):
                break
        else:
            best, least = weighing, distances
        if max(least) < ROUNDING:
            break
    experiment = f"Ran batches that fit whole, and in parts {describe(best)}"
    case.note(experiment, f"the gradients differ by {max(least):.1%}")
    furthest, _ = pairs[least.index(max(least))]
    case.evidence.weighing = best if furthest.matches(max(least)) else None
    return True


def _guesses(fields: dict[str, Tensor]) -> Iterator[Weighing]:
    """A loss may be divided by a mask's sum, by lengths, or by the targets that are no padding."""
    for field, values in fields.items():
        for is_shifted in (False, True)[: values.ndim]:
            if values.min() >= 0:
                yield {"by": "total", "field": field, "is_shifted": is_shifted}
            for ignored in () if values.is_floating_point() else {0, int(values.flatten()[-1])}:
                yield _by_targets(field, is_shifted, ignored)
            if values.min() < 0 and not values.is_floating_point():
                yield _by_targets(field, is_shifted, int(values.min()))


def _by_targets(field: str, is_shifted: bool, ignored: int) -> Weighing:
    return {"by": "targets", "field": field, "is_shifted": is_shifted, "ignored": ignored}


class _LossWatch(TorchFunctionMode):
    """Reads from a call of torch's classification losses what they divide by."""

    def __init__(self) -> None:
        super().__init__()
        self.fields: dict[str, Tensor] = {}
        self.weighings: list[Weighing] = []

    def of(self, batch: Batch) -> "_LossWatch":
        tensors = nest.tensors(batch.parts[0])
        real = ((name, t) for name, t in tensors if t.layout == torch.strided and t.numel())
        self.fields = {name: t.detach().cpu().clone() for name, t in real if not t.is_complex()}
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean":
            self._note(args[1].detach().cpu(), kwargs["ignore_index"], kwargs["weight"])
        return func(*args, **kwargs)

    def _note(self, targets: Tensor, ignored: int, class_weights: Tensor | None) -> None:
        counted = targets[targets != ignored].tolist()
        for field, values in self.fields.items():
            for is_shifted in (False, True)[: 0 if values.is_floating_point() else values.ndim]:
                own = values[..., 1:] if is_shifted else values
                if sorted(own[own != ignored].tolist()) == sorted(counted):
                    table = None if class_weights is None else class_weights.tolist()
                    weighing = _by_targets(field, is_shifted, ignored)
                    weighing["class_weights"] = table
                    self.weighings += [weighing] * (weighing not in self.weighings)
