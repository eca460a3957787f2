"""How often the intervals cover the true value, and how often equal models are told apart."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.jobs import print_table
from harness.data.samples import Samples
from harness.tasks.intervals import LEVEL, Rows, Spread

TRIALS = 2000
Draw = Callable[[np.random.Generator], tuple[Rows, Rows]]  # Two equally good models' results.


class Grouped(Samples):
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def load(self, index: int, augment: bool) -> Any:
        return self.rows[index]

    def group(self, index: int) -> str:
        return self.rows[index].get("group", "")


def speech(speakers: int, wer: float, spread: float) -> tuple[Draw, str, float]:
    """The speakers' error rates are log-normal, with this standard deviation of their logs."""

    def draw(random: np.random.Generator) -> tuple[Rows, Rows]:
        who = np.repeat(np.arange(speakers), random.integers(6, 20, speakers))
        words = random.integers(2, 11, len(who))
        rates = wer * np.exp(spread * random.normal(size=speakers) - spread**2 / 2)
        first, second = (
            [
                {"group": str(speaker), "words": count, "errors": errors}
                for speaker, count, errors in zip(who, words, own, strict=True)
            ]
            for own in random.poisson(rates[who] * words, (2, len(who)))
        )
        return first, second

    return draw, "wer", wer


def images(count: int, accuracy: float) -> tuple[Draw, str, float]:
    def draw(random: np.random.Generator) -> tuple[Rows, Rows]:
        chances = random.beta(accuracy, 1 - accuracy, count)  # Some are hard for both models.
        missed = (random.random((2, count)) > chances).tolist()
        first, second = ([{"words": 1, "errors": errors} for errors in own] for own in missed)
        return first, second

    return draw, "accuracy", accuracy


CASES = {
    "WER 6%, 5 speakers": speech(5, 0.06, 0.5),
    "WER 6%, 10 speakers": speech(10, 0.06, 0.5),
    "WER 6%, 10 very unlike speakers": speech(10, 0.06, 0.8),
    "WER 60%, 10 speakers": speech(10, 0.6, 0.2),
    "WER 15%, 40 speakers": speech(40, 0.15, 0.5),
    "Accuracy 80%, 50 images": images(50, 0.8),
    "Accuracy 95%, 400 images": images(400, 0.95),
}


def simulate(draw: Draw, metric: str, truth: float, trials: int) -> tuple[float, float]:
    """The share of intervals that cover the truth, and of paired tests that find a difference."""

    def metrics(rows: Rows) -> dict[str, float]:
        rate = float(sum(row["errors"] for row in rows) / sum(row["words"] for row in rows))
        return {metric: rate if metric == "wer" else 1 - rate}

    random, covered, told_apart = np.random.default_rng(0), 0, 0
    for _ in range(trials):
        first, second = (Spread.of(rows, metrics, Grouped(rows)) for rows in draw(random))
        low, high = first.intervals().get(metric, [1, 0])  # Having none counts as a miss.
        difference = first.minus(second, metric)
        covered += low <= truth <= high
        told_apart += bool(difference and difference.p <= 1 - LEVEL)
    return covered / trials, told_apart / trials


def main() -> None:
    shares = ((name, simulate(*case, TRIALS)) for name, case in CASES.items())
    rows = ([name, *(f"{100 * share:.1f}" for share in own)] for name, own in shares)
    print_table(["Simulated", "Covered (%)", "Equal models told apart (%)"], rows)


if __name__ == "__main__":
    main()
