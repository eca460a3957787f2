"""For `harness check`: a run's first steps under the checks, and then one batch over and over."""

import math
import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from statistics import median
from typing import cast

import numpy as np
import torch

from harness.checks.finding import Finding
from harness.checks.inspector import WINDOW_STEPS, Inspector
from harness.data.map_source import MapSource
from harness.data.samples import Batch, Draw, Layout
from harness.distributed import DistContext
from harness.numerics.precision import autocast
from harness.step.loss_module import LossModule
from harness.step.module import Conditions
from harness.step.result import StepResult
from harness.step.scoring import evaluating
from harness.step.settings import ScheduledSettings
from harness.step.symptoms import Kind
from harness.tensors import nest
from harness.tracing.sites import raised_at

CHECKS_S, OVERFIT_S = 15.0, 30.0  # The time that each part may take.
OVERFIT_SAMPLES, OVERFIT_STEPS = 4, 500
JUDGED_EVERY_STEPS = 10
MEMORISED = 0.002  # Of the first loss.
LEARNED = 0.2  # Of the loss with mismatched inputs.
STILL_FALLING = 0.95  # The loss at the end, over that after half of the steps.


class DryRun:
    """It trains the model, and writes nothing."""

    def __init__(
        self, module: LossModule, source: MapSource, skipped: list[str], unfit: set[int]
    ) -> None:
        self.module, self.source, self.unfit = module, source, unfit
        self.inspector = Inspector(module, source, DistContext(), [*skipped, "data_wait"], "train")
        self.log = self.inspector.log

    def run(self) -> list[str]:
        """Returns what it has done, in sentences. The findings are in `log`."""
        module = self.module
        with module.running(), closing(self.source):
            start = module.state.snapshot()
            said = [self._first_steps()]
            if module.state.step and "overfit" not in self.log.skipped:
                module.state.restore(start)
                said.append(self._overfit())
        return said

    def _first_steps(self) -> str:
        state, deadline, failure = self.module.state, time.monotonic() + CHECKS_S, None
        with self.inspector.running():
            for step in range(min(WINDOW_STEPS, self.source.num_steps)):
                if layout := self._usable(self.source.layout(step)):
                    with self.inspector.stepping():
                        failure = self._train(self.source.load(step, layout)).symptom or failure
                if time.monotonic() > deadline and step >= JUDGED_EVERY_STEPS:
                    break
            self.inspector.conclude()
        if failure and not state.step:
            line = raised_at(failure.error)
            text = f"No step could be taken: {failure.text}" + f", at {line}" * bool(line)
            self.log.add([Finding("overfit", f"{text}. A training run would diagnose that.")])
        return f"Checked {state.step} steps."

    def _overfit(self) -> str:
        module, samples = self.module, self.source.samples
        # Far apart, since a data set is often sorted by class.
        spread = np.linspace(0, len(samples) - 1, 2 * OVERFIT_SAMPLES).astype(int).tolist()
        found = self._usable([[Draw(index, None) for index in dict.fromkeys(spread)]])
        if not found or len(found[0]) < 2:
            return "There are too few samples to overfit a batch."
        draws = found[0][:: max(1, len(found[0]) // OVERFIT_SAMPLES)]
        # A warm-up of thousands of steps would leave the rate near zero.
        cast(ScheduledSettings, module.settings).schedule = lambda step: min(1, (step + 1) / 10)
        losses: list[float] = []
        deadline, batch = time.monotonic() + OVERFIT_S, f"one batch of {len(draws)}"
        while len(losses) < OVERFIT_STEPS and time.monotonic() < deadline:
            result = self._train(self.source.load(0, [draws]))
            if result.symptom and result.symptom.is_fault:
                return f"Overfitting {batch} ended at step {len(losses)}: {result.symptom.text}."
            losses.append(result.loss)
            if len(losses) % JUDGED_EVERY_STEPS == 0 and self._has_fitted(losses, draws):
                return f"It overfits {batch}: {_course(losses)}."
        half = losses[: len(losses) // 2 + 1]
        if len(losses) < OVERFIT_STEPS or not 0 < STILL_FALLING * _level(half) < _level(losses):
            return f"Whether it can overfit {batch} is undecided: {_course(losses)}."
        text = (
            f"The model cannot overfit {batch}: {_course(losses)}, and has stopped falling. Check "
            "that the input reaches the output, the labels belong to it, and the LR is sensible."
        )
        self.log.add([Finding("overfit", text)])
        return f"It does not overfit {batch}."

    def _has_fitted(self, losses: list[float], draws: Sequence[Draw]) -> bool:
        """A loss may fall far while the model ignores its input, or predicts only blanks."""
        module, task, batch = self.module, self.module.task, self.source.load(0, [draws])
        assert task is not None
        labels = [self.source.samples.label(draw.sample) for draw in draws]
        with (
            module.state.preserved(),
            evaluating(task.model),
            autocast(module.device, module.precision),
        ):
            rows = task.score(task.to_device(batch.parts[0], module.device), len(draws))
        if any(labels) and all("prediction" in row for row in rows):
            return [_words(row["prediction"]) for row in rows] == list(map(_words, labels))
        lowest = task.lowest_loss()
        if not 0 <= (left := _level(losses) - lowest) < (losses[0] - lowest) / 2:
            return False
        tensors = nest.leaves(batch.parts, torch.is_tensor)
        if (is_memorised := left < MEMORISED * (losses[0] - lowest)) or not tensors:
            return is_memorised
        # Compare with the loss for inputs that belong to other targets.
        inputs = max(tensors, key=torch.numel)
        rolled = nest.map_tensors(lambda t: t.roll(1, 0) if t is inputs else t, batch.parts)
        control = module.compute(replace(batch, parts=rolled), self._conditions()).loss - lowest
        module.reject()
        return math.isfinite(control) and left < LEARNED * control

    def _train(self, batch: Batch) -> StepResult:
        module = self.module
        while True:
            result = module.compute(batch, conditions := self._conditions())
            if not (result.symptom and result.symptom.is_fault):
                module.commit(result, conditions)
                return replace(result, symptom=None)
            module.reject()
            if result.symptom.kind != Kind.GRADIENT or conditions.loss_scale <= 1:
                return result
            module.loss_scale.lower_to(conditions.loss_scale / 2)

    def _conditions(self) -> Conditions:
        module = self.module
        scale = module.loss_scale.value if module.precision == "fp16" else 1.0
        return Conditions(module.seed, module.state.step, module.precision, scale)

    def _usable(self, layout: Layout) -> Layout:
        def loads(draw: Draw) -> bool:
            with suppress(Exception):  # The data audit has already reported this sample.
                return not nest.non_finite(self.source.sample(0, draw))
            return False

        parts = ([d for d in part if d.sample not in self.unfit and loads(d)] for part in layout)
        return [part for part in parts if part]


def _level(losses: list[float]) -> float:
    return median(losses[-JUDGED_EVERY_STEPS // 2 :])


def _course(losses: list[float]) -> str:
    return f"the loss went from {losses[0]:.3g} to {_level(losses):.3g} in {len(losses)} steps"


def _words(text: object) -> list[str]:
    """Several classes may be listed in any order."""
    return sorted(re.findall(r"\w+", str(text)))
