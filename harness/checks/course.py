"""What only a whole run shows: how its loss went, and how its validation went beside it."""

import math
import re
from array import array
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from statistics import fmean, median

from harness.checks.finding import Finding
from harness.checks.relation import Guess
from harness.healing import curves
from harness.state.found.places import as_number
from harness.step.result import StepResult
from harness.tasks.metric_names import known_mode

MIN_STEPS = 100
AS_GOOD = 0.95  # A loss above this share of a guess's is no better.
FAR_WORSE = 2.0
STILL_FALLING = 0.98  # The last quarter's loss, over that of the quarter before.
LASTING = 3  # Validations.
WORSE = {"min": 0.1, "max": 0.05}  # Of the best value.
NEGLIGIBLE = 0.02  # A rise of the validation loss, over the loss of a model that knows nothing.
FALLEN, LEARNED = 0.9, 0.7  # A training loss, over an earlier one and over a guess's.
ACCURACY = re.compile(r"(?i)^(?!recall/).*(acc(uracy|uracies|s)?|top_?1|acc_?1)(_epoch)?$")
POOR = 0.7  # A better score may stay the same because the model has got all that it can.
WHY_AT_CHANCE = {  # By whether a probe has found a signal in the training data.
    True: "The training labels do follow the inputs. Check that validation numbers its classes as "
    "training does, holds the same ones, and is prepared and scored alike.",
    False: "A linear probe finds no relation between the training inputs and their labels, as if "
    "those were shuffled. Check that each input keeps its own label.",
    None: "Check that each input keeps its label, and that both splits number their classes and "
    "tokens alike.",
}

Series = dict[str, dict[int, float]]  # The values of each metric, by step.


class Course:
    def __init__(self) -> None:
        self.guess: Guess | None = None  # If the step's loss is a single one that we know.
        self.first_step: int | None = None  # Of this attempt.
        self.losses = array("d")
        self.lrs = array("d")  # Without healing's backoff.
        self._validations: dict[int, dict[str, float]] = {}  # By step.
        # The metric that the user goes by, with "min" or "max".
        self.chosen: dict[str, str] = {}
        # The path of the checkpoint of a step that was the best by a metric, if there is one.
        self.checkpoint_of: Callable[[int, str], object] = lambda step, metric: None

    def add_step(self, result: StepResult) -> None:
        """After a rollback, it replaces the later steps."""
        step = result.step
        if self.first_step is None or step < self.first_step:
            self.first_step = step
        del self.losses[step - self.first_step :]
        del self.lrs[step - self.first_step :]
        self.losses.append(result.loss)
        self.lrs.append(result.lr / result.lr_scale)
        while self._validations and next(reversed(self._validations)) > step:
            self._validations.popitem()

    def add_validation(self, step: int, metrics: Mapping[str, object]) -> None:
        numbers = {name: as_number(value) for name, value in metrics.items()}
        own = self._validations.setdefault(step, {})
        own |= {name: value for name, value in numbers.items() if math.isfinite(value)}

    def findings(self) -> Iterator[Finding]:
        yield from self._no_better_than_a_guess()
        series = self._series()
        if not series or not self._has_fallen_since(self.first_step or 0):
            return
        yield from self._never_followed(series)
        name = min(series, key=lambda name: (name not in self.chosen, _is_a_loss(name)))
        yield from self._got_worse(name, series)

    def _no_better_than_a_guess(self) -> Iterator[Finding]:
        guess, count = self.guess, len(self.losses)
        if guess is None or count < MIN_STEPS:
            return
        before, level = (self._mean(n * count // 4, (n + 1) * count // 4) for n in (2, 3))
        # A loss that has risen far above the guess's belongs to targets that have moved on.
        start = self._level(0)
        is_far = FAR_WORSE * guess.loss < level < 1.1 * start and guess.accuracy is None
        is_stalled = AS_GOOD < level / guess.loss <= FAR_WORSE and level > STILL_FALLING * before
        if not (is_far or is_stalled):
            return
        text = (
            f"The model does no better than a guess that ignores the input: {guess.target} ends at "
            f"{level:.3g}, and the best constant prediction gives {guess.loss:.3g}."
        )
        if guess.accuracy and guess.accuracy > 0.8:
            text += f" {guess.accuracy:.0%} of the labels are of one class, so weigh the classes."
        if is_far:
            advice = "The output has not reached their scale. Standardise the targets."
            yield Finding("no_signal", f"{text} {advice}")
        elif guess.has_a_signal is False:
            yield Finding(
                "no_signal",
                f"{text} A linear probe finds no relation either, as if the labels were shuffled. "
                "Check that each input keeps its own label through sorting, shuffling and "
                "augmentation, and that the inputs are read rightly.",
            )
        # If the loss has not even fallen, the summary says that the model has learned little.
        elif curves.has_fallen(self._mean(0, 1), level):
            probe = "A linear probe does better, so the data are sound. " * bool(guess.has_a_signal)
            advice = (
                "Check that the input reaches the output, the scale of the targets, and the LR."
            )
            yield Finding("no_signal", f"{text} {probe}{advice}")

    def _never_followed(self, series: Series) -> Iterator[Finding]:
        guess, level = self.guess, self._level(len(self.losses))
        fell = f"while the training loss fell from {self._level(0):.3g} to {level:.3g}"
        for name, by_step in series.items():
            values = list(by_step.values())
            # A single class's recall may well stay at zero.
            is_a_score = ACCURACY.search(name) or re.search("(?i)bleu|dice|m_?iou", name)
            is_poor = is_a_score and _as_a_share(values[0]) < POOR
            if min(values) == max(values) and (is_poor or (_is_a_loss(name) and values[0])):
                yield Finding(
                    "validation_course",
                    f"{name} was exactly {values[0]:.4g} in all {len(values)} validations, {fell}. "
                    "Check whether the validation labels are all the same, whether it runs this "
                    "model, and the metric's code, as for an argmax over a single output.",
                )
        if not (guess and guess.accuracy and level < LEARNED * guess.loss):
            return
        if metric := _at_chance(series, guess.accuracy, guess.loss):
            first, *_, last = series[metric].values()
            yield Finding(
                "validation_course",
                f"Validation never did better than a guess: {metric} went from {first:.3g} to "
                f"{last:.3g}, {fell}. {WHY_AT_CHANCE[guess.has_a_signal]}",
            )

    def _got_worse(self, name: str, series: Series) -> Iterator[Finding]:
        by_step, mode = series[name], self._mode(name) or "min"
        steps, ranks = list(by_step), [self._rank(name, value) for value in by_step.values()]
        best = ranks.index(min(ranks))
        latest = ranks[-max(LASTING, len(ranks) // 4) :]
        # Estimate the noise from second differences, so that a steady trend does not count as
        # noise.
        changes = [later - earlier for earlier, later in pairwise(ranks)]
        noise = median(abs(later - earlier) for earlier, later in pairwise(changes))
        if min(latest) - ranks[best] <= max(WORSE[mode] * abs(ranks[best]), 2 * noise):
            return
        if not self._has_fallen_since(steps[best]):
            return
        if _is_a_loss(name):
            untrained = min(self._level(0), self.guess.loss if self.guess else math.inf)
            # A loss often rises with the model's confidence, while its accuracy still improves.
            has_gained = any(
                self._rank(other, own[max(own)]) < self._rank(other, own[steps[best]])
                for other, own in series.items()
                if steps[best] in own and not _is_a_loss(other)
            )
            if has_gained or min(latest) - ranks[best] < NEGLIGIBLE * untrained:
                return
        then, now = self._level(steps[best] - (self.first_step or 0)), self._level(len(self.losses))
        checkpoint = self.checkpoint_of(steps[best], name)
        advice = f"Use the best checkpoint, {checkpoint}" if checkpoint else "Keep the best weights"
        yield Finding(
            "validation_course",
            f"Validation got lastingly worse while the training loss fell, so the model overfits: "
            f"{name} was best at step {steps[best]} with {by_step[steps[best]]:.3g}, and ends at "
            f"{by_step[steps[-1]]:.3g}. The loss went from {then:.3g} to {now:.3g} meanwhile. "
            f"{advice}, and stop earlier or regularise more.",
        )

    def _series(self) -> Series:
        """The metrics with a known direction, each by step."""
        series: Series = {}
        for step, metrics in self._validations.items():
            for name in filter(self._mode, metrics):
                series.setdefault(name, {})[step] = metrics[name]
        return {name: by_step for name, by_step in series.items() if len(by_step) >= LASTING}

    def _mode(self, name: str) -> str | None:
        return self.chosen.get(name) or known_mode(name)

    def _rank(self, name: str, value: float) -> float:
        """Lower is better."""
        return -value if self._mode(name) == "max" else value

    def _has_fallen_since(self, step: int) -> bool:
        then = self._level(step - (self.first_step or 0))
        return self._level(len(self.losses)) < then - (1 - FALLEN) * abs(then)

    def _level(self, index: int) -> float:
        """The loss around this step of the attempt."""
        reach = max(5, len(self.losses) // 40)
        return self._mean(max(0, index - reach), max(0, index) + reach)

    def _mean(self, start: int, end: int) -> float:
        finite = list(filter(math.isfinite, self.losses[start:end]))
        return fmean(finite) if finite else math.nan


def _as_a_share(score: float) -> float:
    return score / 100 if score > 1 else score


def _at_chance(series: Series, accuracy: float, loss: float) -> str | None:
    """The metric that shows validation to be no better than a guess with these scores."""
    if best := {name: max(series[name].values()) for name in series if ACCURACY.search(name)}:
        name = max(best, key=best.__getitem__)
        # With one large class, a useful model may be no more accurate than a guess.
        return name if _as_a_share(best[name]) - 0.05 < accuracy < 0.6 else None
    for name in filter(_is_a_loss, series):
        first, *later = series[name].values()
        # A loop may report the sum of its batches' losses instead of their mean. Such a sum either
        # starts far above the guess's loss or falls as the model learns, so it fails this test.
        if first < 4 * loss and min(first, *later) > AS_GOOD * max(loss, first):
            return name
    return None


def _is_a_loss(metric: str) -> bool:
    return "loss" in metric.lower()
