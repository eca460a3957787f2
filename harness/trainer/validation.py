"""Score the validation data, every sample once, and keep track of the best result."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.config import TrainerConfig
from harness.data.samples import Draw, Samples, load_part
from harness.engine.step import Engine
from harness.errors import BadSample, InputError, describe, is_certain_bug, is_dead_device
from harness.numerics.precision import autocast
from harness.recipe import Row

LOWER_IS_BETTER = ("loss", "wer", "cer", "err", "mse", "mae", "perplexity")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own mode: some may be frozen on purpose."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


class Validator:
    def __init__(self, engine: Engine, samples: Samples | None, config: TrainerConfig) -> None:
        self.engine = engine
        self.samples = samples
        self.config = config
        self.results: dict[int, dict[str, float]] = {}  # By step.
        self.unusable: dict[int, Exception] = {}
        epochs = config.validate_every_epochs * engine.order.steps_per_epoch
        self.every_steps = config.validate_every_steps or epochs
        words = config.best_metric.lower().replace("/", "_").split("_")
        lower = any(word.startswith(LOWER_IS_BETTER) for word in words)
        self._sign = (
            1 if config.best_mode == "min" or (config.best_mode == "auto" and lower) else -1
        )

    def run(self) -> dict[str, float]:
        engine, samples = self.engine, self.samples
        assert samples is not None
        order = np.arange(len(samples)) if samples.sizes is None else np.argsort(samples.sizes)
        size = engine.order.batch_size
        self.unusable = {}
        with torch.no_grad(), engine.state.average.applied(), evaluating(engine.model):
            batches = np.split(order, range(size, len(order), size))
            rows = [row for batch in batches for row in self._score(samples, batch.tolist())]
        errors = [error for error in self.unusable.values() if not isinstance(error, BadSample)]
        if len(errors) == len(samples):  # Then it is the program that fails.
            raise errors[0]
        metrics = engine.task.metrics(rows)
        if metrics and self.config.best_metric not in metrics:
            raise InputError(
                f"trainer.best_metric={self.config.best_metric} is not a metric of this run. "
                f"Choose one of {', '.join(metrics)}."
            )
        self.results[engine.state.step] = metrics
        return metrics

    def _score(self, samples: Samples, indices: list[int]) -> list[Row]:
        """A batch that fails is halved, so that one bad sample spoils no other's score."""
        engine = self.engine
        try:
            batch = load_part(samples, 0, [Draw(index, None) for index in indices])
            precision = "fp32" if engine.plan.in_fp32(engine.state.step) else engine.precision
            with autocast(engine.device, precision):
                rows = engine.task.score(engine.task.to_device(batch, engine.device), len(indices))
            if any(math.isnan(row.get("loss", 0)) for row in rows):
                raise BadSample("its loss is NaN")
            return rows
        except Exception as error:
            if is_certain_bug(error) or is_dead_device(error):
                raise
            if len(indices) == 1:
                self.unusable[indices[0]] = error
                return [engine.task.score_unusable(samples, indices[0])]
        half = len(indices) // 2
        return self._score(samples, indices[:half]) + self._score(samples, indices[half:])

    def warning(self) -> str | None:
        if not self.unusable or self.samples is None:
            return None
        listed = [f"{self.samples.id(i)} ({describe(e)})" for i, e in self.unusable.items()]
        return f"{len(listed)} validation sample(s) could not be scored: {'; '.join(listed[:5])}"

    def forget_after(self, step: int) -> None:
        self.results = {s: metrics for s, metrics in self.results.items() if s <= step}

    def rank(self, metrics: dict[str, float]) -> float:
        """Lower is better."""
        value = metrics.get(self.config.best_metric, math.nan)
        return math.inf if math.isnan(value) else self._sign * value

    def beats(self, metrics: dict[str, float], best: dict[str, Any] | None) -> bool:
        return best is None or self.rank(metrics) < self.rank(best["metrics"])

    def out_of_patience(self) -> bool:
        if self.config.patience is None or not self.results:
            return False
        ranks = [self.rank(metrics) for metrics in self.results.values()]
        return len(ranks) - 1 - ranks.index(min(ranks)) >= self.config.patience
