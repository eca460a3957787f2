"""The task of the `vision` recipe: one class for each image."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.devices.transfers import send
from harness.state import files
from harness.tasks.recipe import Row, mean_of

from . import figures
from .images import ImageSamples
from .task import ImageTask


@dataclass
class VisionTask(ImageTask):
    label_smoothing: float

    def losses(self, logits: Tensor, targets: Tensor, training: bool) -> Tensor:
        if not 0 <= targets.min() <= targets.max() < logits.shape[1]:
            raise IndexError(f"a label is outside the {logits.shape[1]} classes")
        losses = F.cross_entropy(
            logits,
            send(targets, logits.device),
            reduction="none",
            label_smoothing=self.label_smoothing * training,
        )
        if training and "counts" in self.labels:
            losses = losses * send(self.class_weights[targets], logits.device)
        return losses

    def lowest_loss(self) -> float:
        """The entropy of a smoothed label."""
        label = torch.full((self.exclusive,), self.label_smoothing / self.exclusive)
        label[0] += 1 - self.label_smoothing
        return float(torch.special.entr(label).sum())

    def log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def decode(self, log_probs: Tensor) -> str:
        return self.labels.get("titles", self.outputs())[int(log_probs.argmax())]

    def score(self, batch: list[Tensor], size: int) -> list[Row]:
        logits, names = self.logits(batch[0]), self.outputs()
        losses, own = self.losses(logits, batch[1], False), send(batch[1][:, None], logits.device)
        margins = logits.scatter(1, own, -math.inf).amax(1) - logits.gather(1, own)[:, 0]
        columns = (each.tolist() for each in (batch[1], logits.argmax(1), losses, margins))
        return [
            {"label": names[label], "prediction": names[guess], "loss": loss, "margin": margin}
            for label, guess, loss, margin in zip(*columns, strict=True)
        ]

    def score_unusable(self, samples: ImageSamples, index: int) -> Row:
        return {"label": samples.label(index)}

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        actual = Counter(row["label"] for row in rows)
        predicted = Counter(row["prediction"] for row in rows if "prediction" in row)
        hits = Counter(row["label"] for row in rows if row.get("prediction") == row["label"])
        f1 = [2 * hits[name] / (actual[name] + predicted[name]) for name in actual | predicted]
        return {
            "accuracy": hits.total() / len(rows),
            "macro_f1": sum(sorted(f1)) / len(f1),
            "loss": mean_of(rows, "loss"),
            **{f"recall/{name}": hits[name] / actual[name] for name in sorted(actual) if name},
        }

    def show(self, board: Any, tick: int, samples: ImageSamples, rows: list[Row]) -> None:
        super().show(board, tick, samples, rows)
        board.add_figure("examples/confusion", figures.confusion(rows), tick)

    def write_analysis(self, folder: Path, rows: list[Row]) -> list[str]:
        pairs = Counter((row["label"], row["prediction"]) for row in rows if "prediction" in row)
        counted = ([*pair, count] for pair, count in pairs.most_common())
        files.write_csv(folder / "confusion.csv", ["label", "prediction", "images"], counted)
        figures.confusion(rows).savefig(folder / "confusion.png", dpi=120)
        return [f"Confusion matrix: {folder / 'confusion.png'}"]
