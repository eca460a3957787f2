"""A running variance has jumped. Do single samples cause that, and is the model worse for it?"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from harness.data.samples import Batch, Layout, flatten
from harness.healing.classes import classes_of, is_rare
from harness.healing.curves import MARGIN, has_fallen
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.gradients import has_running_statistics, steady
from harness.healing.diagnosis.search import SampleSearch, recent_layouts
from harness.healing.scales import FAR
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom


def judge_outliers(
    case: Case, search: SampleSearch, baseline: StepResult, places: list[int]
) -> None:
    """`baseline` is the step with good samples alone, and the jump follows these places."""

    def stands_out(place: int, good: StepResult) -> Symptom | None:
        alone = search.with_only([place], augment=False)
        far = alone.variance_growth > FAR * good.variance_growth
        fails = alone.symptom and alone.symptom.is_fault and alone.symptom.kind != Kind.MEMORY
        return (alone.symptom or case.symptom) if far or fails else None

    outliers = {place: symptom for place in places if (symptom := stands_out(place, baseline))}
    if outliers:
        with case.first_weights():
            first = search.with_only([])
            outliers = {place: s for place, s in outliers.items() if stands_out(place, first)}
    case.note("Ran each among good ones, also with the first weights", f"{len(outliers)} stand out")
    is_finite = outliers and not any(symptom.is_fault for symptom in outliers.values())
    if is_finite and (_is_a_rare_class(case, search, [*outliers]) or _is_harmless(case, search)):
        case.evidence.is_tolerable = True
    else:
        case.evidence.guilty = {case.draws[place].sample: s.text for place, s in outliers.items()}


def _is_a_rare_class(case: Case, search: SampleSearch, places: list[int]) -> bool:
    """Whether an outlier is of a rare class. Its large values may be what identifies that class."""
    source, step = case.source, case.symptom.step
    earlier = (draw for layout in recent_layouts(case.runner).values() for draw in flatten(layout))
    others = classes_of(source, step, {*earlier, *search.good})
    own = classes_of(source, step, (case.draws[place] for place in places))
    return any(is_rare(each, others) for each in own)


def _is_harmless(case: Case, search: SampleSearch) -> bool:
    """Whether good samples keep their loss when they are normalised by the new statistics."""
    model = case.module.model
    good: Layout = [search.good[: len(case.layout[0])]]
    layers: list[Any] = list(filter(has_running_statistics, model.modules()))
    jumped: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def saving(batch: Batch) -> Iterator[None]:
        yield
        jumped.extend((layer.running_mean.clone(), layer.running_var.clone()) for layer in layers)

    @contextmanager
    def using(is_blind: bool, batch: Batch) -> Iterator[None]:
        for layer, (mean, variance) in zip(layers, jumped, strict=True):
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance + math.inf if is_blind else variance)
        with steady(model):
            yield

    case.runner.probe(case.layout, observer=saving)
    usual = case.probe(good).loss
    # Infinite variances erase the layers' inputs. If even that does not raise the loss, the loss
    # cannot show whether the new statistics do harm.
    loss, blind = (case.runner.probe(good, observer=partial(using, b)).loss for b in (False, True))
    case.note("Normalised good samples by the new statistics", f"loss {usual:.3g} to {loss:.3g}")
    return has_fallen(blind, usual) and loss - usual < MARGIN * (blind - usual)
