"""Weigh the parts of a split batch, so that their gradients add up to the whole batch's."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from harness.data.samples import Batch, Layout, Share
from harness.state.schemas import Weighing
from harness.tensors import nest

AnyBatch = TypeVar("AnyBatch", bound=Batch)

BY_SAMPLES: Weighing = {"by": "samples"}
AS_A_SUM: Weighing = {"by": "sum"}


def weigh(batch: AnyBatch, wholes: Layout, weighing: Weighing | None) -> AnyBatch:
    """`wholes` is the layout before the split. A part that counts for nothing is dropped."""
    if weighing is None:
        return batch
    whole_of = {draw: number for number, whole in enumerate(wholes) for draw in whole}
    groups: dict[int | None, list[int]] = {}
    for index, part in enumerate(batch.layout):
        groups.setdefault(whole_of.get(part[0]), []).append(index)
    total = sum(map(len, batch.layout))
    shares: dict[int, Share] = {}
    for group in groups.values():
        sizes = [len(batch.layout[index]) for index in group]
        own = _shares([batch.parts[index] for index in group], sizes, weighing)
        shares |= {i: Share(s, s * sum(sizes) / total) for i, s in zip(group, own, strict=True)}
    return batch.with_shares([shares[index] for index in range(len(batch.parts))])


def describe(weighing: Weighing) -> str:
    return "cut along the second axis and " * weighing.get("axis", 0) + _describe_weights(weighing)


def _describe_weights(weighing: Weighing) -> str:
    if "field" not in weighing:
        return "added up" if weighing["by"] == "sum" else "weighted by their samples"
    if weighing["by"] == "total":
        return f"weighted by the sum of the batch's entry {weighing['field']}"
    what = "class weights of the targets" if weighing.get("class_weights") else "targets"
    return f"weighted by the {what} in the batch's entry {weighing['field']}"


def _shares(parts: Sequence[Any], sizes: list[int], weighing: Weighing) -> list[float]:
    if weighing["by"] == "sum" or len(parts) == 1:
        return [1.0] * len(parts)
    counts = [_count(part, weighing) for part in parts if "field" in weighing]
    if not sum(counts) > 0:  # Also for a batch that holds NaN, or has no targets.
        counts = list(map(float, sizes))
    return [count / sum(counts) for count in counts]


def _count(part: Any, weighing: Weighing) -> float:
    """What the loss of this part is divided by."""
    values = dict(nest.tensors(part)).get(weighing["field"], torch.zeros(0))
    values = values[..., 1:] if weighing.get("is_shifted") else values
    if weighing["by"] == "finite":
        return float(values.isfinite().sum())
    if weighing["by"] == "total":
        return float(values.double().sum())
    targets = values[values != weighing["ignored"]]
    if not (table := weighing.get("class_weights")):
        return float(len(targets))
    classes = targets.long().cpu().clamp(0, len(table) - 1)  # The loss itself refuses the others.
    return float(torch.tensor(table)[classes].sum())
