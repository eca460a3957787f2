"""Validation gives NaN. Is it those samples, the model in eval mode, or a metric?"""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from harness.data.samples import Batch, Draw, Samples, load_batch
from harness.healing.incidents import Cause, Unhealable
from harness.numerics.precision import autocast
from harness.state.registry import StateRegistry
from harness.step.scoring import NAN_LOSS, Scorer, evaluating
from harness.step.symptoms import Kind, Symptom, error_symptom
from harness.tasks.recipe import Row, total_loss
from harness.tracing.explain import trace_passes
from harness.tracing.finding import Finding, conclude

UNUSABLE_SHARE = 0.5  # A model that gives NaN for more of the sound samples is of no use.


@dataclass
class EvaluationFaults:
    """The experiments of one validation. They leave the state as it was."""

    scorer: Scorer
    state: StateRegistry
    samples: Samples
    rows: list[Row]

    def of_the_model(self) -> str | None:
        """A sentence if the model is to blame for a few samples. Raises if it is for most."""
        failed = [index for index, row in enumerate(self.rows) if row.get("problem") == NAN_LOSS]
        if all(row.get("loss") == math.inf for row in self.rows):
            failed = list(range(len(self.rows)))
        if not failed:
            return None
        batch = self._load(failed)
        finding = self._trace(batch, self.scorer.task.loss)
        of_the_data = finding is not None and finding.pattern == "non_finite_input"
        only_in_eval = not of_the_data and self._is_clean(batch)  # In training mode.
        if not (of_the_data or only_in_eval) and self._is_clean_when_mixed(failed):
            why = "The same samples are clean when mixed, so the fault is in the batches' make-up."
            return f"{why} Shuffle the validation data.{_described(finding)}"
        why = "No experiment shows why."
        if of_the_data:
            why = "They hold NaN or infinity, so look at how the validation data is prepared."
        elif only_in_eval:
            why = "They are clean in training mode, so the model is at fault, in eval mode."
        elif len(failed) == len(self.rows):
            why = "Since all fail, look at the model and the loss before the data."
        share = len(failed) / len(self.rows)
        if share == 1 or (only_in_eval and share > UNUSABLE_SHARE):
            text = f"non-finite loss for {len(failed)} of {len(self.rows)} validation samples"
            raise Unhealable(
                Symptom(Kind.EVALUATION, self.state.step, text),
                why + (f" It arises in {finding.headline}." if finding else ""),
                in_step=False,
                cause=None if of_the_data else Cause.EVALUATION,
                finding=finding,
                batch=batch,
                batch_ids=[self.samples.id(draw.sample) for draw in batch.layout[0]],
            )
        return why + _described(finding) if only_in_eval else None

    def of_a_metric(self, metrics: dict[str, float]) -> str | None:
        """A warning for the first metric that is NaN although the loss is not."""
        for name in (name for name, value in metrics.items() if math.isnan(value)):
            if failed := [i for i, row in enumerate(self.rows) if math.isnan(row.get(name, 0))]:
                batch = self._load(failed)
                size = len(batch.layout[0])
                finding = self._trace(batch, lambda part, n=size: self.scorer.task.score(part, n))
                return (
                    f"The metric {name} is NaN for {len(failed)} of {len(self.rows)} validation "
                    f"samples whose loss is finite, so the metric is at fault.{_described(finding)}"
                )
        return None

    def _load(self, indices: list[int]) -> Batch:
        chosen = indices[: self.scorer.data.batch_size]
        twice = 2 if len(chosen) == 1 else 1  # BatchNorm refuses to train on one sample.
        return load_batch(self.samples, 0, [[Draw(index, None) for index in chosen] * twice])

    def _trace(self, batch: Batch, function: Callable[..., object]) -> Finding | None:
        scorer, task = self.scorer, self.scorer.task
        part = task.to_device(batch.parts[0], scorer.device)
        precision = autocast(scorer.device, scorer.precision)
        with self.state.preserved(), evaluating(task.model), precision:
            return conclude(trace_passes(task.model, lambda: lambda _: function(part), []))

    def _is_clean_when_mixed(self, failed: list[int]) -> bool:
        """Validation keeps the data's order, in which a batch may hold a single class."""
        mixed = self._load(random.Random(0).sample(failed, len(failed)))
        with evaluating(self.scorer.task.model):
            return len(failed) > 1 and self._is_clean(mixed)

    def _is_clean(self, batch: Batch) -> bool:
        scorer, task = self.scorer, self.scorer.task
        with self.state.preserved(), suppress(Exception), autocast(scorer.device, scorer.precision):
            loss = task.loss(task.to_device(batch.parts[0], scorer.device))
            return bool(torch.isfinite(total_loss(loss)).all())
        return False


def all_raised(error: Exception, step: int, count: int) -> Unhealable:
    """No validation sample could be scored, and `error` is the first reason."""
    symptom, reason = error_symptom(error, step), f"All {count} validation samples fail"
    if isinstance(error, OSError) or symptom.kind == Kind.MEMORY:
        return Unhealable(symptom, f"{reason}.", in_step=False)
    reason += ", and training is clean. Look at what differs: eval mode, the metric, their shapes."
    return Unhealable(symptom, reason, in_step=False, cause=Cause.EVALUATION)


def _described(finding: Finding | None) -> str:
    return f" {finding.summary}" if finding else ""
