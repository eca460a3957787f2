"""Score the validation data, every sample once, and keep track of the best result."""

import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.checks.course import Course
from harness.config import Settings
from harness.data.names import by_set
from harness.data.samples import Samples, checksums
from harness.errors import InputError
from harness.healing.healer import Healer
from harness.state.registry import StateRegistry
from harness.step.scoring import Loaders, Scorer
from harness.tasks.intervals import Spread
from harness.tasks.metric_names import minimises
from harness.tasks.recipe import Row
from harness.trainer.evaluation_faults import EvaluationFaults, all_raised

# Above this WER, a model that outputs nothing would rank best. CER ranks such models instead.
NO_WORDS_YET = 0.9


@dataclass
class ValidationSet:
    samples: Samples
    fatal: dict[int, str] = field(default_factory=dict)  # Samples that crash their loader.
    # These are of the latest validation.
    rows: list[Row] = field(default_factory=list)
    model_fault: str | None = None
    metric_fault: str | None = None

    def score(self, scorer: Scorer, state: StateRegistry) -> dict[str, float]:
        scorer.fatal = self.fatal
        rows = scorer.score(self.samples)
        if scorer.errors and all("problem" in row for row in rows):
            raise all_raised(scorer.errors[0], state.step, len(rows))
        metrics = scorer.task.metrics(rows)
        faults = EvaluationFaults(scorer, state, self.samples, rows)
        self.model_fault = faults.of_the_model()
        self.metric_fault = faults.of_a_metric(metrics)
        self.rows = rows
        return metrics

    def unscored(self) -> str | None:
        problems = {i: row["problem"] for i, row in enumerate(self.rows) if "problem" in row}
        if not problems:
            return None
        if self.model_fault:
            return f"{len(problems)} validation sample(s) count as errors. {self.model_fault}"
        listed = [f"{self.samples.id(index)} ({problem})" for index, problem in problems.items()]
        return (
            f"{len(listed)} validation sample(s) could not be scored, and count as errors: "
            + "; ".join(listed[:5] + ["`harness check` lists the rest"] * (len(listed) > 5))
        )


class Validator:
    def __init__(
        self,
        healer: Healer,
        sets: Mapping[str, Samples],
        settings: Settings,
        should_stop: Callable[[], bool],
    ) -> None:
        self.healer = healer
        self.module = healer.module
        self.source = healer.source
        self.sets = {name: ValidationSet(samples) for name, samples in sets.items()}
        self.data = settings.data
        self.loaders = Loaders()
        self.config = config = settings.trainer
        self.should_stop = should_stop
        wanted = config.validate_first
        self._validates_first = (
            bool(getattr(settings, "init_from", None)) if wanted is None else wanted
        )
        self._without_workers: str | None = None  # The warning, once it has given up on them.
        self.results: dict[int, dict[str, float]] = {}  # By step.
        self.best: dict[str, Any] | None = None  # The step and metrics of best.pt.
        epochs = config.validate_every_epochs * self.source.steps_per_epoch
        self.every_steps = config.validate_every_steps or epochs

    @cached_property
    def identity(self) -> list[Any]:
        """What two validations must share to be compared."""
        sets = [checksums(each.samples) for each in self.sets.values()]
        return [sets[0] if sets else None, self.config.best_metric, *sets[1:]]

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
        at_the_start = step == 0 and self._validates_first and not self.results
        return bool(self.sets) and (passed or at_the_end or at_the_start)

    def run(self) -> dict[str, float]:
        state, sets = self.module.state, self.sets.items()
        with self.module.average.applied():
            metrics = by_set({name: self._score(each, state) for name, each in sets})
            self.healer.runner.dist.barrier()  # Another rank may still need these shards.
        if metrics and (wanted := self.config.best_metric) not in metrics:
            names = [*dict.fromkeys([*difflib.get_close_matches(wanted, metrics, 1), *metrics])]
            raise InputError(
                f"trainer.best_metric={wanted} is not a metric of this run. Resume it with one of "
                f"{', '.join(names[:8])}{' and others' * (len(names) > 8)}."
            )
        self.results[self.module.state.step] = metrics
        return metrics

    def _score(self, valid: ValidationSet, state: StateRegistry) -> dict[str, float]:
        scorer = self.scorer()
        scorer.loaders = self.loaders
        metrics = valid.score(scorer, state)
        if scorer.warning:
            self.data = scorer.data
            self._without_workers = scorer.warning
        return metrics

    def show(self, writer: Any, tick: int) -> None:
        first = next(iter(self.sets.values()))
        self.scorer().task.show(writer, tick, first.samples, first.rows)

    def warnings(self) -> list[str]:
        of_the_sets = [
            f"{name}: {text}" if len(self.sets) > 1 else text
            for name, each in self.sets.items()
            for text in filter(None, (each.unscored(), each.metric_fault))
        ]
        return [*of_the_sets, *filter(None, [self._without_workers])]

    def adopt(self, course: Course) -> None:
        """Find a third-party trainer's best validation, by the first metric that it monitors."""
        if course.first_step:  # The best may be from before the resume, and those are not known.
            return
        for metric, mode in list(course.chosen.items())[:1]:
            scores = {step: own.get(metric, math.nan) for step, own in self.results.items()}
            if steps := [step for step in scores if math.isfinite(scores[step])]:
                step = (min if mode == "min" else max)(steps, key=scores.__getitem__)
                self.best = {"step": step, "metrics": self.results[step]}

    def tell(self, course: Course, best: Path) -> None:
        """Give the checks the results. `best` is where our own best checkpoint is kept."""
        for step, metrics in self._of_the_training().items():
            course.add_validation(step, metrics)
        if not (self.best and self.sets):
            return
        metric, best_step = self.config.best_metric, self.best["step"]
        course.chosen = {metric: "min" if minimises(metric, self.config.best_mode) else "max"}
        course.checkpoint_of = lambda step, metric: step == best_step and best

    def forget_after(self, step: int) -> None:
        self.results = {s: metrics for s, metrics in self.results.items() if s <= step}

    def rank(self, metrics: dict[str, float]) -> float:
        """Lower is better."""
        name = self.config.best_metric
        value = metrics.get(name, math.nan)
        if name.endswith("wer") and value > NO_WORDS_YET:
            value = NO_WORDS_YET + metrics.get(f"{name.removesuffix('wer')}cer", value)
        sign = 1 if minimises(name, self.config.best_mode) else -1
        return math.inf if math.isnan(value) else sign * value

    def is_best(self, metrics: dict[str, float]) -> bool:
        return self.best is None or self.rank(metrics) < self.rank(self.best["metrics"])

    def out_of_patience(self) -> bool:
        if self.config.patience is None or not (results := self._of_the_training()):
            return False
        ranks = [self.rank(metrics) for metrics in results.values()]
        return len(ranks) - 1 - ranks.index(min(ranks)) >= self.config.patience

    def _of_the_training(self) -> dict[int, dict[str, float]]:
        """The results without our own validation at step 0.

        A fine-tune often gets worse at first, which must not count as overfitting or use up
        patience.
        """
        return {step: own for step, own in self.results.items() if step or not self.sets}

    def no_gain(self) -> str | None:
        """A warning for a fine-tune that ends worse than it began."""
        start, end = self.results.get(0), self.results.get(self.module.state.step)
        if not (self.sets and self.best and start and end) or self.rank(end) <= self.rank(start):
            return None
        name, step = self.config.best_metric, self.best["step"]
        if name.endswith("wer") and min(start[name], end[name]) > NO_WORDS_YET:
            return None
        return (
            f"Training has made {name} worse: it was {start[name]:.4g} before the first step, and "
            f"is {end[name]:.4g} now. best.pt has the weights of step {step}."
        )

    def spreads(self) -> dict[str, Spread]:
        """Of the latest validation, by set."""
        task = self.module.task
        scored = {name: each for name, each in self.sets.items() if each.rows}
        return {n: Spread.of(s.rows, task.metrics, s.samples) for n, s in scored.items() if task}
