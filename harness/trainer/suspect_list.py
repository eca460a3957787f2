"""suspects.csv: every sample that was trained on, the worst first."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.data.samples import Samples
from harness.errors import Infeasible, Interrupted
from harness.healing.healer import Healer
from harness.state import files
from harness.step.scoring import Scorer

COLUMNS = ("id", "score", "loss", "label", "prediction", "where", "note")
# Only the worst samples get a prediction, so that it costs this share of the run's forward passes.
PREDICTED_SHARE = 0.02
MIN_PREDICTED = 32


def write_suspects(path: Path, samples: Samples, healer: Healer, scorer: Scorer) -> None:
    losses, set_aside = healer.monitor.sample_losses, healer.quarantine
    ranked, scores = losses.ranking(samples.strata())
    if not len(ranked):  # The loss was a batch's mean.
        return
    trained_on = healer.state.step * healer.source.samples_per_step
    count = max(MIN_PREDICTED, round(PREDICTED_SHARE * trained_on))
    worst = [index for index in ranked[:count].tolist() if samples.label(index)]
    predicted = {}
    with suppress(Interrupted):  # The run is done, and the list is worth having without them.
        predicted = dict(zip(worst, scorer.score(samples, worst), strict=True))

    def row(index: int, score: Any, loss: Any, note: str = "") -> tuple[Any, ...]:
        guess = predicted.get(index, {}).get("prediction", "")
        name, label, where = samples.id(index), samples.label(index), samples.where(index)
        return name, score, loss, label, guess, where, note

    def rows() -> Iterator[tuple[Any, ...]]:
        # A label that the model cannot even produce is the most suspect of all.
        for index, (_, reason) in set_aside.items():
            if reason.startswith(Infeasible.PREFIX):
                yield row(index, "", "", reason)
        for index, score in zip(map(int, ranked), map(float, scores), strict=True):
            if index not in set_aside:
                yield row(index, round(score, 2), float(f"{losses.last_loss(index):.4g}"))

    if scorer.dist.is_main:
        files.write_csv(path, COLUMNS, rows())
