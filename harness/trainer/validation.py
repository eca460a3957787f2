"""Score the validation data, every sample once, and keep track of the best result."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

from harness.config import Settings
from harness.data.samples import Samples, checksums
from harness.errors import InputError
from harness.healing.healer import Healer
from harness.metric_names import minimises
from harness.recipe import Row
from harness.step.scoring import Scorer
from harness.trainer.evaluation_faults import EvaluationFaults, all_raised


class Validator:
    def __init__(
        self,
        healer: Healer,
        samples: Samples | None,
        settings: Settings,
        should_stop: Callable[[], bool],
    ) -> None:
        self.healer, self.module, self.source = healer, healer.module, healer.source
        self.samples = samples
        self.data = settings.data
        self.config = config = settings.trainer
        self.should_stop = should_stop
        self.results: dict[int, dict[str, float]] = {}  # By step.
        self.best: dict[str, Any] | None = None  # The step and metrics of best.pt.
        self.rows: list[Row] = []  # Of the latest validation.
        self._fatal: dict[int, str] = {}
        self._model_fault: str | None = None  # Both are of the latest validation.
        self._metric_fault: str | None = None
        epochs = config.validate_every_epochs * self.source.steps_per_epoch
        self.every_steps = config.validate_every_steps or epochs

    @cached_property
    def identity(self) -> list[Any]:
        """What two validations must share to be compared."""
        return [self.samples and checksums(self.samples), self.config.best_metric]

    def scorer(self) -> Scorer:
        task, runner = self.module.task, self.healer.runner
        assert task is not None
        precision = runner.conditions().precision  # Healing may have switched to fp32.
        options = runner.dist, self.should_stop, self.healer.config.max_storage_wait_s
        return Scorer(task, self.module.device, precision, self.data, *options)

    def is_due(self) -> bool:
        step, last = self.module.state.step, max(self.results, default=0)
        at_the_end = step == self.source.num_steps != last
        passed = step // self.every_steps > last // self.every_steps
        return self.samples is not None and (passed or at_the_end)

    def run(self) -> dict[str, float]:
        scorer = self.scorer()
        assert self.samples is not None
        scorer.fatal = self._fatal
        with self.module.average.applied():
            rows = scorer.score(self.samples)
            if scorer.errors and all("problem" in row for row in rows):
                raise all_raised(scorer.errors[0], self.module.state.step, len(rows))
            metrics = scorer.task.metrics(rows)
            faults = EvaluationFaults(scorer, self.module.state, self.samples, rows)
            self._model_fault = faults.of_the_model()
            self._metric_fault = faults.of_a_metric(metrics)
        self.rows = rows
        if metrics and self.config.best_metric not in metrics:
            raise InputError(
                f"trainer.best_metric={self.config.best_metric} is not a metric of this run. "
                f"Choose one of {', '.join(list(metrics)[:8])}."
            )
        self.results[self.module.state.step] = metrics
        return metrics

    def show(self, writer: Any, tick: int) -> None:
        self.scorer().task.show(writer, tick, self.samples, self.rows)

    def warnings(self) -> list[str | None]:
        return [self._unscored(), self._metric_fault]

    def _unscored(self) -> str | None:
        problems = {i: row["problem"] for i, row in enumerate(self.rows) if "problem" in row}
        if not problems or self.samples is None:
            return None
        if self._model_fault:
            return f"{len(problems)} validation sample(s) count as errors. {self._model_fault}"
        listed = [f"{self.samples.id(index)} ({problem})" for index, problem in problems.items()]
        return (
            f"{len(listed)} validation sample(s) could not be scored, and count as errors: "
            + "; ".join(listed[:5] + ["`harness check` lists the rest"] * (len(listed) > 5))
        )

    def forget_after(self, step: int) -> None:
        self.results = {s: metrics for s, metrics in self.results.items() if s <= step}

    def rank(self, metrics: dict[str, float]) -> float:
        """Lower is better."""
        value = metrics.get(self.config.best_metric, math.nan)
        sign = 1 if minimises(self.config.best_metric, self.config.best_mode) else -1
        return math.inf if math.isnan(value) else sign * value

    def is_best(self, metrics: dict[str, float]) -> bool:
        return self.best is None or self.rank(metrics) < self.rank(self.best["metrics"])

    def out_of_patience(self) -> bool:
        if self.config.patience is None or not self.results:
            return False
        ranks = [self.rank(metrics) for metrics in self.results.values()]
        return len(ranks) - 1 - ranks.index(min(ranks)) >= self.config.patience
