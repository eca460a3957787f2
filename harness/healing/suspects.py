"""Wrong labels with a finite loss trip no detector, but they stay hard while the rest get easy.

Each loss is measured against the level and spread of the losses around that step, and averaged
over the run. Samples are then compared with their own kind, so that a rare class or a short
clip is not suspect for being one.
"""

import math
from typing import Any

import numpy as np
import torch

from harness.healing.scales import FAR, LEVEL_STEPS, MANY
from harness.step.result import StepResult

# These were chosen on CIFAR-10, Fashion-MNIST and AN4, with up to a tenth of their labels wrong.
DOUBTFUL, SURE = 6.0, 9.0  # Thresholds on a sample's evidence in `likely_errors`.
HARD_SHARE = 0.02  # More doubtful samples than this share of the data point to wrong labels.
THIN_TAIL = 0.2  # So do more sure samples than this share of the doubtful ones.


class SampleLosses:
    def __init__(self, num_samples: int) -> None:
        self.num_samples = num_samples
        self.table = np.zeros((3, 0), np.float32)  # Each sample's visits, excess and last loss.
        self.level = 0.0
        self.spread = 0.0
        self.steps = 0

    def observe(self, result: StepResult) -> None:
        if len(result.sample_losses) != result.num_samples or self.num_samples < 2:
            return
        losses, samples = np.array(result.sample_losses), np.array(result.samples)
        # A user's data set may grow between epochs.
        if (missing := max(self.num_samples, samples.max() + 1) - self.table.shape[1]) > 0:
            self.table = np.pad(self.table, ((0, 0), (0, missing)))
        self.steps += 1
        rate = 1 / min(self.steps, LEVEL_STEPS)
        self.level += rate * (result.loss - self.level)
        excess = losses - self.level
        self.spread += rate * (float(np.abs(excess).mean()) - self.spread)
        excess = (excess / (self.spread or 1.0)).clip(-FAR, FAR)  # No single step may decide.
        self.table[0, samples] += 1
        self.table[1, samples] += excess
        self.table[2, samples] = losses

    def ranking(self, strata: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The samples that were trained on, the worst first, and their scores."""
        seen = np.flatnonzero(self.table[0])
        if not len(seen):
            return seen, np.zeros(0)
        excess = self.table[1, seen] / self.table[0, seen]
        scores = standardise(excess, np.zeros_like(seen) if strata is None else strata[seen])
        order = np.argsort(-scores, kind="stable")
        return seen[order], scores[order]

    def last_loss(self, sample: int) -> float:
        return float(self.table[2, sample])

    def state_dict(self) -> dict[str, Any]:
        running = {"level": self.level, "spread": self.spread, "steps": self.steps}
        return running | {"table": torch.from_numpy(self.table)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level = state["level"]
        self.spread = state["spread"]
        self.steps = state["steps"]
        self.table = state["table"].numpy().copy()


def standardise(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """How far each value lies above its stratum's median, in that stratum's usual deviations."""
    order = np.argsort(strata, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
    scores = values.astype(float)
    for members in groups:
        scores[members] -= np.median(values[members])
    pooled = np.abs(scores).mean() or 1.0
    for members in groups:
        own = np.abs(scores[members]).sum()
        # The spread of a small stratum is drawn towards that of all strata.
        scores[members] /= (own + MANY * pooled) / (len(members) + MANY)
    return scores


def likely_errors(evidence: dict[int, float], num_samples: int) -> list[int]:
    """The samples whose labels are probably wrong, the surest first.

    Their `evidence` is their score, plus the log of the odds that a classifier ends up giving
    against their label. Right labels thin out quickly past DOUBTFUL. So unless many samples lie
    there, or a good part of them lies far beyond, they are only the hard end of the right ones.
    """
    doubtful = sorted((s for s in evidence if evidence[s] > DOUBTFUL), key=evidence.__getitem__)
    sure = [sample for sample in doubtful if evidence[sample] > SURE]
    are_many = len(doubtful) > max(MANY, HARD_SHARE * num_samples)
    is_thick = len(sure) - math.sqrt(len(sure)) > THIN_TAIL * len(doubtful)  # Beyond chance.
    return (doubtful if are_many or is_thick else sure)[::-1]
