"""The task of the `vision_multilabel` recipe: any number of labels for each image."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.devices.transfers import send
from harness.process.output import aligned
from harness.state import files
from harness.tasks.recipe import Row, mean_of

from .images import ImageSamples
from .task import ImageTask

COLUMNS = ("label", "images", "precision", "recall", "f1", "best_threshold", "best_f1")
MAX_PRINTED = 30


class MultilabelTask(ImageTask):
    def losses(self, logits: Tensor, targets: Tensor, training: bool) -> Tensor:
        """Computed from logits: a loss on probabilities fails when rounding leaves [0, 1]."""
        n, weighted = self.exclusive, training and "counts" in self.labels
        present = targets * self.class_weights if weighted else targets
        present = send(present, logits.device)
        absent = 1 - send(targets[:, n:], logits.device)
        terms = (self.log_probs(logits) * present).sum(1)
        terms = terms + (F.logsigmoid(-logits[:, n:]) * absent).sum(1)
        return -terms / (absent.shape[1] + bool(n))

    def log_probs(self, logits: Tensor) -> Tensor:
        n = self.exclusive
        return torch.cat([logits[:, :n].log_softmax(1), F.logsigmoid(logits[:, n:])], dim=1)

    def decode(self, log_probs: Tensor) -> str:
        return "; ".join(self.outputs()[i] for i in self._predicted(log_probs))

    def _predicted(self, log_probs: Tensor) -> list[int]:
        n = self.exclusive
        likely = (log_probs[n:] > math.log(0.5)).nonzero()[:, 0] + n
        return [int(log_probs[:n].argmax()), *likely.tolist()] if n else likely.tolist()

    def score(self, batch: list[Tensor], size: int) -> list[Row]:
        logits = self.logits(batch[0])
        losses = self.losses(logits, batch[1], False).tolist()
        return [
            {"prediction": self.decode(scores), "loss": loss, "margin": _margin(scores, target)}
            | {"scores": scores.tolist(), "target": target, "chosen": self._predicted(scores)}
            for scores, target, loss in zip(
                self.log_probs(logits.cpu().double()), batch[1].tolist(), losses, strict=True
            )
        ]

    def score_unusable(self, samples: ImageSamples, index: int) -> Row:
        target = samples.target(samples.rows[index]).tolist()
        # The worst possible ranking: last for the labels that it has, and first for the rest.
        scores = [-math.inf if has else math.inf for has in target]
        return {"scores": scores, "target": target, "chosen": []}

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        scores, targets, chosen = _by_label(rows)
        hits, actual = (chosen * targets).sum(1), targets.sum(1)
        occurring = actual.nonzero()[:, 0].tolist()
        precisions = [average_precision(scores[i], targets[i]) for i in occurring]
        return {
            "map": float(torch.tensor(precisions, dtype=torch.float64).mean()),
            "macro_f1": float((2 * hits / (actual + chosen.sum(1))).nanmean()),
            "loss": mean_of(rows, "loss"),
            **{f"recall/{self.outputs()[i]}": float(hits[i] / actual[i]) for i in occurring},
        }

    def write_analysis(self, folder: Path, rows: list[Row]) -> list[str]:
        table: list[list[object]] = []
        for number, (scores, targets, chosen) in enumerate(zip(*_by_label(rows), strict=True)):
            hits, actual, said = (chosen * targets).sum(), targets.sum(), chosen.sum()
            rates = [hits / said, hits / actual, 2 * hits / (actual + said)]
            # A softmax chooses by comparison, so its labels have no threshold.
            has_threshold = number >= self.exclusive and actual > 0
            best = best_threshold(scores, targets) if has_threshold else (math.nan, math.nan)
            cells = [None if math.isnan(value) else float(value) for value in (*rates, *best)]
            table.append([self.outputs()[number], int(actual), *cells])
        files.write_csv(folder / "labels.csv", COLUMNS, table)
        lines = aligned([COLUMNS, *table[:MAX_PRINTED]])
        return [*lines, f"Each label's result: {folder / 'labels.csv'}"]


def _margin(log_probs: Tensor, target: list[float]) -> float:
    """The log of the odds against the label that the model doubts most."""
    log_odds = log_probs - (-log_probs.expm1()).log()
    return float((log_odds * (1 - 2 * torch.tensor(target))).max())


def _by_label(rows: list[Row]) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, the targets and the decisions, each as [labels, images]."""
    scores, targets = (
        torch.tensor([row[key] for row in rows], dtype=torch.float64).T
        for key in ("scores", "target")
    )
    chosen = torch.zeros_like(targets)
    for place, row in enumerate(rows):
        chosen[row["chosen"], place] = 1
    return scores, targets, chosen


def _ranking(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each distinct score from the top, and how many samples and how many positives reach it."""
    ranked, order = scores.nan_to_num(-math.inf).sort(descending=True)
    distinct, counts = ranked.unique_consecutive(return_counts=True)
    ends = counts.cumsum(0)
    return distinct, ends, targets[order].double().cumsum(0)[ends - 1]


def average_precision(scores: Tensor, targets: Tensor) -> float:
    """The precision at each positive, averaged. Samples with equal scores share their rank."""
    _, ends, hits = _ranking(scores, targets)
    gained = hits.diff(prepend=hits.new_zeros(1))
    return float((gained * hits / ends).sum() / hits[-1])


def best_threshold(log_probs: Tensor, targets: Tensor) -> tuple[float, float]:
    """The probability from which to say yes for the highest F1, and that F1."""
    distinct, ends, hits = _ranking(log_probs, targets)
    f1 = 2 * hits / (ends + hits[-1])
    best = int(f1.argmax())
    either_side = F.pad(distinct.exp().clamp(max=1), (0, 1))[best : best + 2]
    return float(either_side.mean()), float(f1[best])
