"""Compare the targets with trivial predictors: one input column, a linear probe, a constant."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.checks.examples import BINARY_LOSSES, Example, Target
from harness.checks.finding import Finding

MIN_SAMPLES, MAX_SAMPLES = 128, 2048
MIN_COLUMNS = 4  # With fewer, the task may well be to learn one of them.
EXACT = 1e-7  # The share of the targets' variance that a copy leaves unexplained.
# For class targets, a column also counts as a copy if the class leaves less than the first share of
# its variance unexplained, and more than the second share of the next best column's.
NEARLY_EXACT, FAR_FROM_IT = 0.01, 0.3
DRAWS_A_CLASS = 10
PROBED_COLUMNS, PROBED_TARGETS = 256, 32
CLEAR_SIGNAL = 4.0  # Standard errors.


@dataclass
class Pairs:
    """Different samples' inputs, each with its targets. Classes are one-hot."""

    inputs: Tensor
    targets: Tensor
    layer: str
    # How many of the last columns are features, or those of a sequence's last step.
    features: int

    @classmethod
    def of(cls, series: list[tuple[Example, Target]]) -> Self | None:
        if not all(len(e.inputs) == 1 and t.is_whole for e, t in series):
            return None
        first, classes = series[0][0].inputs[0], series[0][1].classes
        both = [(example.inputs[0], target.values) for example, target in series]
        fits = all(i.shape[1:] == first.shape[1:] and len(i.rows) == len(t) for i, t in both)
        if first.holds_ids or not fits or (classes and both[0][1].ndim > 1):
            return None
        if len({values.shape[1:] for _, values in both}) > 1:
            return None
        inputs = torch.cat([each.rows for each, _ in both])[:MAX_SAMPLES].double()
        targets = torch.cat([values.reshape(len(values), -1) for _, values in both])[:MAX_SAMPLES]
        # A later epoch brings samples again, and then a probe could learn them by heart.
        sums = inputs @ torch.linspace(1, 2, inputs.shape[1], dtype=inputs.dtype, device="cpu")
        kept = list({total: row for row, total in enumerate(sums.tolist())}.values())
        inputs, targets = inputs[kept], targets[kept]
        if classes:
            targets = F.one_hot(targets[:, 0].unique(return_inverse=True)[1])
        is_complete = inputs.shape[1] == math.prod(first.shape[1:])
        features = first.shape[-1] if is_complete and len(first.shape) < 4 else 0
        is_usable = (
            len(kept) >= MIN_SAMPLES and inputs.isfinite().all() and targets.isfinite().all()
        )
        return cls(inputs, targets.double(), first.name, features) if is_usable else None

    def has_a_signal(self) -> bool:
        """Whether a ridge regression on half of the samples predicts the other half."""
        inputs = _standardised(self.inputs[:, :: self.inputs.shape[1] // PROBED_COLUMNS + 1])
        targets = _standardised(self.targets[:, :: self.targets.shape[1] // PROBED_TARGETS + 1])
        own, other = inputs[::2], inputs[1::2]
        ridge = len(own) * torch.eye(own.shape[1], dtype=own.dtype, device="cpu")
        weights = torch.linalg.solve(own.T @ own + ridge, own.T @ targets[::2])
        agreement = (other @ weights * targets[1::2]).sum(1)
        return bool(agreement.mean() * len(other) ** 0.5 > CLEAR_SIGNAL * agreement.std())


def _standardised(columns: Tensor) -> Tensor:
    return (columns - columns.mean(0)) / columns.std(0).clamp(min=1e-12)


def copied_column(pairs: Pairs, target: Target) -> Iterator[Finding]:
    """An autoencoder copies all columns on purpose, so this asks about a single target."""
    inputs, targets = _standardised(pairs.inputs), pairs.targets
    is_a_class = bool(target.classes) or target.op.name in BINARY_LOSSES
    is_single = target.classes or targets.shape[1] == 1
    has_enough = len(targets) >= DRAWS_A_CLASS * targets.shape[1] and targets.std(0).all()
    if not (pairs.features and is_single and has_enough) or inputs.shape[1] < MIN_COLUMNS:
        return
    # How much of each column the target leaves unexplained.
    basis = targets if target.classes else _standardised(targets)
    explained = basis @ ((basis.T @ inputs) / basis.square().sum(0)[:, None])
    left = ((inputs - explained).square().mean(0) / inputs.square().mean(0)).nan_to_num(1)
    (best, second), (column, _) = (each.tolist() for each in left.topk(2, largest=False))
    if column < inputs.shape[1] - pairs.features:
        return  # Recalling an earlier position of a sequence is a legitimate task.
    if target.classes:  # The column has to tell all classes apart, and not just one from the rest.
        means = ((basis.T @ inputs[:, column]) / basis.sum(0)).sort().values
        best = max(best, 1 - float(means.diff().min() > 4 * best**0.5 + EXACT))
    if best < EXACT or (is_a_class and best < NEARLY_EXACT and second > FAR_FROM_IT):
        yield Finding(
            "answer_in_input",
            f"Column {column} of the input of {pairs.layer} gives away the targets of {target}: in "
            f"{len(targets):,} samples, it alone determines them. If it holds the label or is "
            "computed from it, leave it out of the inputs.",
        )


@dataclass
class Guess:
    """The best prediction that ignores the input."""

    target: str
    loss: float
    accuracy: float | None  # If the targets are classes.
    has_a_signal: bool | None  # None: no probe could be fitted.

    @classmethod
    def of(cls, series: list[tuple[Example, Target]], pairs: Pairs | None) -> Self | None:
        first, accuracy = series[0][1], None
        is_a_mean = first.op.argument(-1, "reduction") == "mean"
        if not (is_a_mean and all(target.is_plain and target.is_whole for _, target in series)):
            return None
        if first.classes:
            counts = torch.cat([t.counted for _, t in series]).unique(return_counts=True)[1]
            if counts.sum() < max(MIN_SAMPLES, DRAWS_A_CLASS * len(counts)):
                return None
            shares = counts / counts.sum()
            smoothing = first.op.argument(-1, "label_smoothing", 0.0)
            smoothed = (1 - smoothing) * shares + smoothing / first.classes
            loss, accuracy = torch.special.entr(smoothed).sum(), shares.max().item()
        else:
            is_regular = len({target.values.shape[1:] for _, target in series}) == 1
            if not is_regular or sum(len(target.values) for _, target in series) < MIN_SAMPLES:
                return None
            values = torch.cat([target.values for _, target in series]).float()
            loss = _least_loss(first.op.name, values)
            if first.op.name in BINARY_LOSSES and values[0].numel() == 1:
                accuracy = 0.5 + abs(values.mean().item() - 0.5)
        has_a_signal = pairs.has_a_signal() if pairs else None
        return cls(str(first), loss.item(), accuracy, has_a_signal) if loss > 0 else None


def _least_loss(name: str, values: Tensor) -> Tensor:
    """Of one prediction for all samples. Zero if it is not known for this loss."""
    if name in BINARY_LOSSES:
        shares = values.mean(0).clamp(0, 1)
        return (torch.special.entr(shares) + torch.special.entr(1 - shares)).mean()
    if name == "l1_loss":
        return (values - values.median(0).values).abs().mean()
    return values.var(0).mean() * (name == "mse_loss")
