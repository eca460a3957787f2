"""Mistakes in the data, as the model and the loss receive it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from harness.checks.finding import Finding, at
from harness.checks.graph import LOSSES, WEIGHTED, Graph, Op, Value
from harness.tracing.sites import Site

PIXEL_PEAK = 200, 255  # Where the brightest value of a batch of 8-bit images lies.
LARGE_RMS = 30.0  # The usual initialisations are made for about 1.
MIN_LABELS = 500  # Fewer could all be alike because a class is rare.
CHECKSUM_VALUES = 2**16  # Of each tensor in a batch.
MIN_DIFFERENT_VALUES = 20


def input_scales(ops: list[Op]) -> Iterator[Finding]:
    for op in ops:
        if op.name not in WEIGHTED or (data := op.inputs[0].data) is None or not data.numel():
            continue
        data = data.detach().float()
        low, high, rms = data.min().item(), data.max().item(), data.square().mean().sqrt().item()
        if rms < LARGE_RMS:
            continue
        layer = op.site.module or f"{op.name} at {at(op.site)}"
        seen = f"The input of {layer} runs from {low:.4g} to {high:.4g}"
        if low >= 0 and PIXEL_PEAK[0] <= high <= PIXEL_PEAK[1]:
            advice = "Divide by 255, or normalise to a mean of 0 and a deviation of 1."
            yield Finding("input_scale", f"{seen}, as pixels of 0 to 255 do. {advice}")
        elif not any("norm" in user.name for user in op.outputs[0].users):
            advice = "Normalise it to a mean of 0 and a deviation of 1."
            yield Finding("input_scale", f"{seen}, far from the scale that layers expect. {advice}")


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


def batch_checksum(graph: Graph) -> list[float] | None:
    """None if the batch has so few different values that two could be equal by chance."""
    flat = [tensor.detach().flatten()[:CHECKSUM_VALUES].float() for tensor in graph.batch]
    if sum(len(each.unique()) for each in flat) < MIN_DIFFERENT_VALUES:
        return None
    return [value.item() for each in flat for value in (each.sum(), each[::2].norm())]


def same_samples(checksums: list[list[float] | None]) -> Iterator[Finding]:
    """`checksums` is by rank."""
    if checksums[0] and all(each == checksums[0] for each in checksums):
        yield Finding(
            "same_samples",
            f"All {len(checksums)} processes got the same samples, although each asked for other "
            "indices. Make the data set return the sample of its index, or draw from the global "
            "generators, which are seeded for each sample.",
        )
