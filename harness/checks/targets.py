"""Targets that do not fit their loss, or that never reach it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from harness.checks.examples import BINARY_LOSSES, Example, Target
from harness.checks.finding import Finding, at, listed
from harness.checks.graph import ELEMENTWISE_LOSSES, LOSSES, Op, Value
from harness.tracing.sites import Site

MIN_LABELS = 500  # Fewer could all be alike because a class is rare.
MIN_SAMPLES = 64
RANGES = {
    **dict.fromkeys(("sigmoid", "softmax"), (0.0, 1.0)),
    "tanh": (-1.0, 1.0),
    "relu": (0.0, torch.inf),
    "log_softmax": (-torch.inf, 0.0),
}
OUT_OF_REACH = 0.1  # The share of the targets. A few may lie outside, as after added noise.
SLACK = 0.05
SORTED_RUN = 16  # Equal labels in a row, on average.
# With this many labels per class, a class that never appears is absent or very rare.
DRAWS_A_CLASS = 50


def out_of_range(targets: list[Target]) -> Iterator[Finding]:
    """`targets` are of a step that was recorded whole."""
    for target in targets:
        op, values = target.op, target.values
        low, high = values.min().item(), values.max().item()
        seen = f"The targets of {target} run from {low:.4g} to {high:.4g}"
        last = op.inputs[0].origin().op
        if op.name in BINARY_LOSSES and (low < -SLACK or high > 1 + SLACK) and target.is_plain:
            text = f"{seen}, and it needs 0 to 1. Map the labels, or divide a mask by 255."
            yield Finding("targets", text)
        elif op.name in BINARY_LOSSES and low == 0 and abs(255 * high - 1) < 1e-3:
            text = f"{seen}: a mask of 0 and 1 has been divided by 255, as ToTensor does."
            yield Finding("targets", f"{text} Multiply it by 255.")
        elif op.name in ELEMENTWISE_LOSSES and last and last.name in RANGES and target.is_plain:
            least, most = RANGES[last.name]
            share = ((values < least - SLACK) | (values > most + SLACK)).float().mean().item()
            if share > OUT_OF_REACH and op.inputs[0].requires_grad:
                yield Finding(
                    "targets",
                    f"{seen}, and the output of {last.name} at {at(last.site)} cannot reach "
                    f"{share:.0%} of them. Remove that activation, or scale the targets to fit it.",
                )


def never_counted(series: list[tuple[Example, Target]]) -> Iterator[Finding]:
    """`series` has the targets of one loss, step by step."""
    example, first = series[0]
    if not first.classes:
        return
    counted = torch.cat([target.counted for _, target in series])
    total = sum(target.values.numel() for _, target in series)
    present = counted.unique().tolist()
    ignores = f"ignore_index={first.ignored}"
    is_a_class = first.ignored in range(first.classes)
    is_for_a_sample = example.has_a_target_for_each_sample(first)
    absent = sorted(set(range(first.classes)) - {*present, first.ignored})
    if not present:
        yield Finding(
            "targets",
            f"No target reaches {first}: in {len(series)} steps, all were masked by {ignores}. "
            "Check the masking, and whether truncation to the maximum length cuts the answers off.",
        )
    elif len(present) == 1 and total > len(counted) >= MIN_LABELS:
        yield Finding(
            "constant_labels",
            f"All {len(counted):,} labels that count for {first} are {present[0]}, and {ignores} "
            f"hides the other {1 - len(counted) / total:.0%}. If those are a class, renumber them.",
        )
    elif is_a_class and is_for_a_sample and len(counted) < total:
        yield Finding(
            "targets",
            f"{first} has {ignores}, so the {1 - len(counted) / total:.0%} of the samples that "
            f"have class {first.ignored} never reach the loss. Mask with -100, which is no class.",
        )
    elif is_for_a_sample and len(counted) >= DRAWS_A_CLASS * first.classes and absent:
        text = (
            f"{len(absent)} of the {first.classes} classes of {first} were not among the first "
            f"{len(counted):,} labels: {listed(map(str, absent))}."
        )
        yield Finding("targets", text, is_mistake=False)


def sorted_by_class(series: list[tuple[Example, Target]]) -> Iterator[Finding]:
    targets = [target for _, target in series]
    is_labelled = targets[0].classes or targets[0].op.name in BINARY_LOSSES
    if not (is_labelled and all(e.has_a_target_for_each_sample(t) for e, t in series)):
        return
    labels = torch.cat([target.values.flatten() for target in targets])
    shares = labels.unique(return_counts=True)[1] / len(labels)
    changes = int((labels[1:] != labels[:-1]).sum())
    if_shuffled = len(labels) * (1 - shares.square().sum().item())
    alike = sum(len(target.values.unique()) == 1 for target in targets)
    is_sorted = 0 < changes < min(len(labels) / SORTED_RUN, if_shuffled / 8)
    if is_sorted and 2 * alike > len(targets) and len(labels) >= MIN_SAMPLES:
        yield Finding(
            "data_order",
            f"The data come sorted by class: {alike} of the first {len(targets)} batches at "
            f"{targets[0]} hold a single one. The label changed {changes} times, and would about "
            f"{if_shuffled:.0f} times if shuffled. Shuffle the training data (shuffle=True).",
        )


class Labels:
    """Follows the targets of the loss for as long as every sample has the same one."""

    def __init__(self) -> None:
        self.are_alike = True
        self._count = 0
        self._label: Tensor | None = None
        self._site = Site()

    def observe(self, ops: list[Op]) -> None:
        targets = [(op, value.data) for op in ops if (value := _target(op))]
        self.are_alike &= bool(targets)
        for op, data in targets:
            if data is None or not data.numel():  # It is computed, as a teacher's output is.
                self.are_alike = False
                return
            rows = torch.atleast_1d(data.detach())
            if self._label is None:
                self._label, self._site = rows[0].clone(), op.site
            self.are_alike &= rows[0].shape == self._label.shape and bool(
                (rows == self._label).all()
            )
            self._count += len(rows)

    def findings(self) -> Iterator[Finding]:
        if self.are_alike and self._label is not None and self._count >= MIN_LABELS:
            values = self._label.unique().tolist()
            label = f"{values[0]:g}" if len(values) == 1 else "the same"
            yield Finding(
                "constant_labels",
                f"All {self._count:,} labels that have reached the loss at {at(self._site)} are "
                f"{label}. Check how the labels are read and converted, and shuffle the data.",
            )


def _target(op: Op) -> Value | None:
    if op.name in LOSSES:
        return op.inputs[1]
    if op.name in ("sub", "gather") and op.call is None and len(op.inputs) == 2:  # Handwritten.
        given = [value for value in op.inputs if value.data is not None]
        return given[0] if given and any(value.requires_grad for value in op.inputs) else None
    return None
