"""suspects.csv: every sample that was trained on. The likely errors come first, then the worst."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.data.samples import Samples
from harness.errors import Infeasible, Interrupted
from harness.healing.healer import Healer
from harness.healing.suspects import likely_errors
from harness.reporting.page.stored import AFTER_THE_LIKELY, LIKELY_ERROR, MAX_LIKELY
from harness.state import files
from harness.step.scoring import Scorer

COLUMNS = ("id", "score", "loss", "label", "prediction", "where", "note")
# Only the worst samples get a prediction, so that it costs this share of the run's forward passes.
PREDICTED_SHARE = 0.02
MIN_PREDICTED = 32


def write_suspects(path: Path, samples: Samples, healer: Healer, scorer: Scorer) -> dict[int, bool]:
    """Returns those that the run's page shows, each with whether the model has answered."""
    losses, set_aside = healer.monitor.sample_losses, healer.quarantine
    ranked, scores = losses.ranking(samples.strata())
    if not len(ranked):  # The loss was a batch's mean.
        return {}
    trained_on = healer.state.step * healer.source.samples_per_step
    count = max(MIN_PREDICTED, round(PREDICTED_SHARE * trained_on))
    worst = [index for index in ranked[:count].tolist() if samples.label(index)]
    predicted = {}
    with suppress(Interrupted):  # The run is done, and the list is worth having without them.
        predicted = dict(zip(worst, scorer.score(samples, worst), strict=True))

    def in_order() -> Iterator[tuple[int, float]]:
        pairs = zip(map(int, ranked), map(float, scores), strict=True)
        return (pair for pair in pairs if pair[0] not in set_aside)

    def evidence(index: int, score: float) -> float:
        answer = predicted.get(index, {})
        # Without a prediction, a sample counts only if its loss ends above the run's first loss.
        if "prediction" not in answer:
            return score * (losses.last_loss(index) > healer.monitor.baseline.first_loss)
        return score + answer.get("margin", 0)

    top = dict(itertools.islice(in_order(), count))
    likely = dict.fromkeys(likely_errors({i: evidence(i, s) for i, s in top.items()}, len(ranked)))

    def others() -> Iterator[tuple[int, float]]:
        return (pair for pair in in_order() if pair[0] not in likely)

    def row(index: int, score: float | None, note: str = "") -> tuple[Any, ...]:
        guess = predicted.get(index, {}).get("prediction", "")
        name, label, where = samples.id(index), samples.label(index), samples.where(index)
        if score is None:
            return name, "", "", label, guess, where, note
        loss = float(f"{losses.last_loss(index):.4g}")
        return name, round(score, 2), loss, label, guess, where, note

    def rows() -> Iterator[tuple[Any, ...]]:
        # A label that the model cannot even produce is the most suspect of all.
        for index, (_, reason) in set_aside.items():
            if reason.startswith(Infeasible.PREFIX):
                yield row(index, None, reason)
        yield from (row(index, top[index], LIKELY_ERROR) for index in likely)
        yield from itertools.starmap(row, others())

    if scorer.dist.is_main:
        files.write_csv(path, COLUMNS, rows())
    shown = [*list(likely)[:MAX_LIKELY], *dict(itertools.islice(others(), AFTER_THE_LIKELY))]
    return {index: "prediction" in predicted.get(index, {}) for index in shown}
