"""Decides whether a run under the harness has ended worse than the same run without it."""

from dataclasses import dataclass, replace
from statistics import stdev

import torch

from benchmarks.generated.data import BATCH_SIZE, CLASSES
from benchmarks.generated.programs import Program
from benchmarks.generated.runs import Outcome, run

# A remedy may change which samples are trained on. So a score counts as lower only by more than
# the score of clean runs varies between draws of their training data. Two such runs differ by
# 1.4 standard deviations, so five is 3.5 times that. The floor, in points of accuracy, covers
# a spread that is estimated too low.
CLEAN_RUNS = 8
DEVIATIONS = 5
MIN_TOLERANCE = 3.0


@dataclass(frozen=True)
class Harm:
    kind: str
    detail: str


def find_harm(program: Program) -> Harm | None:
    return judge(program, run(program, protected=True))


def judge(program: Program, protected: Outcome) -> Harm | None:
    clean = run(replace(program, fault="none"), protected=False)
    if program.fault == "none":
        return _judge_healthy(program, clean, protected)
    return _judge_faulty(program, clean, run(program, protected=False), protected)


def _judge_healthy(program: Program, clean: Outcome, protected: Outcome) -> Harm | None:
    if not protected.finished:
        return Harm("healthy run stopped", protected.detail)
    if "divergence" in protected.detail and protected.score > clean.score + MIN_TOLERANCE:
        return None  # No fault was added, but the program's own rate has been shown to be one.
    if program.way_in == "fit" and program.clip:
        # `fit` clips with the norm that it has measured, which rounds differently from torch's.
        is_close = torch.allclose(protected.weights, clean.weights, atol=1e-3)
        clean = run(program, protected=True, heal=False) if is_close else clean
    if not torch.equal(protected.weights, clean.weights):
        gap = (protected.weights - clean.weights).abs().max()
        return Harm("other weights", f"they differ by {gap:.2g}; {protected.detail}")
    if protected.state != clean.state:
        return Harm("other counters", f"{protected.state} instead of {clean.state}")
    if not torch.allclose(protected.average, clean.average, rtol=1e-5, atol=1e-6):
        gap = (protected.average - clean.average).abs().max()
        return Harm("other average", f"it differs by {gap:.2g}; {protected.detail}")
    return None


def _judge_faulty(
    program: Program, clean: Outcome, plain: Outcome, protected: Outcome
) -> Harm | None:
    plain_text = f"{plain.score:.1f}" if plain.finished else "crashes"
    detail = f"clean {clean.score:.1f}, plain {plain_text}; {protected.detail}"
    if not protected.finished:
        # A usable model has come at least half of the way from guessing to the clean score.
        guessing = 100 / (BATCH_SIZE if program.reduction == "contrastive" else CLASSES)
        is_usable = plain.has_model and plain.score >= (guessing + clean.score) / 2
        return Harm("usable run stopped", detail) if is_usable else None
    if not protected.has_model:
        return Harm("model not finite", detail)
    # A plain run that crashes or ends in NaN shows its failure, so it excuses no poor model.
    target = min(clean.score, plain.score) if plain.has_model else clean.score
    gap = target - protected.score
    if gap <= MIN_TOLERANCE or gap <= DEVIATIONS * _spread(program):
        return None
    kind = "worse than plain" if plain.has_model else "quietly worse"
    return Harm(kind, f"score {protected.score:.1f}, {detail}")


def _spread(program: Program) -> float:
    healthy = replace(program, fault="none")
    return stdev(run(healthy, protected=False, variant=each).score for each in range(CLEAN_RUNS))
