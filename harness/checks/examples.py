"""What the model received in a step and what it was compared with, as small copies on the host."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from harness.checks.finding import at
from harness.checks.graph import CHECKED, Graph, Op

MAX_ROWS, MAX_COLUMNS = 1024, 2048
MAX_TARGETS = 2**17  # Of one loss in one step.
# The strides at which a long sample is thinned out. There are few, so that padding seldom changes a
# sample's stride. They are prime, so that the kept values do not all come from the same few
# columns.
STRIDES = 1, 7, 61, 509, 4099, 32771
# A row gets a digest only if its neighbouring values differ this often. Plainer rows may be equal
# by chance.
MIN_CHANGES = 6
CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
BINARY_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})


@dataclass(eq=False)
class Input:
    """What a first layer has received. The first axis is taken for the samples."""

    layer: nn.Module
    name: str
    shape: tuple[int, ...]
    rows: Tensor  # Evenly spaced values of each sample. Ids are whole.

    @classmethod
    def of(cls, layer: nn.Module, name: str, data: Tensor) -> Self:
        rows = data.detach()[:MAX_ROWS].reshape(min(len(data), MAX_ROWS), -1)
        if data.is_floating_point():
            stride = next((s for s in STRIDES if rows.shape[1] <= s * MAX_COLUMNS), STRIDES[-1])
            rows = rows[:, ::stride].to("cpu", torch.float32, copy=True)
        else:
            rows = rows.to("cpu", torch.int64, copy=True)
        return cls(layer, name or type(layer).__name__, (*data.shape,), rows)

    @property
    def holds_ids(self) -> bool:
        return not self.rows.is_floating_point()

    @property
    def holds_texts(self) -> bool:
        return self.holds_ids and len(self.shape) == 2 and len(self.rows) == self.shape[0]

    @cached_property
    def digests(self) -> list[int]:
        """A hash of each row that is too varied to equal another by chance.

        Padding at the end of a row does not change its hash.
        """
        rows = self.rows
        bits = (rows + 1) * ~padding_of(rows) if self.holds_ids else rows.view(torch.int32).long()
        is_rich = (rows[:, 1:] != rows[:, :-1]).sum(1) >= MIN_CHANGES
        weights = _weights(rows.shape[1].bit_length())[: rows.shape[1]]
        return (bits * weights).sum(1)[is_rich].tolist()


@dataclass(eq=False)
class Target:
    """What one loss has compared the model's output with."""

    op: Op
    values: Tensor  # Flat and thinned out, if there are very many.
    is_whole: bool
    classes: int  # If the values are class ids, and otherwise 0.
    ignored: int  # The class id that does not count.
    # False if weights or a later mask may change what each value counts for.
    is_plain: bool
    loss: float  # The mean of what the loss has returned.

    @classmethod
    def of(cls, op: Op) -> Self:
        given = op.given
        values, classes = given["target"].detach(), 0
        if op.name in CLASS_LOSSES and not values.is_floating_point():
            classes = op.inputs[0].shape[:2][-1]
        if op.name in CHECKED:
            values = torch.cat(CHECKED[op.name].labels_in(given))
        is_whole = values.numel() <= MAX_TARGETS
        if not is_whole:
            values = values.flatten()[:: values.numel() // MAX_TARGETS + 1 | 1]
        kind = torch.float32 if values.is_floating_point() else torch.int64
        values = torch.atleast_1d(values.to("cpu", kind, copy=True))
        is_weighed = any(given.get(name) is not None for name in ("weight", "pos_weight"))
        is_plain = not (is_weighed or given["result"].ndim)
        loss = given["result"].detach().float().mean().item()
        return cls(op, values, is_whole, classes, given.get("ignore_index", -100), is_plain, loss)

    @property
    def counted(self) -> Tensor:
        """The values that reach the loss."""
        return self.values[self.values != self.ignored] if self.classes else self.values.flatten()

    def __str__(self) -> str:
        return f"{self.op.name} at {at(self.op.site)}"


@dataclass(eq=False)
class Example:
    inputs: list[Input]
    targets: list[Target]
    attention_mask: Tensor | None  # Of ones and zeros, by sample and position.

    @classmethod
    def of(cls, graph: Graph, losses: list[Op]) -> Self:
        # If several layers receive the same tensor, keep only the first of them.
        entries = {entry.value: entry for entry in reversed(graph.entries)}
        inputs = [
            Input.of(each.call.module, each.call.site.module, each.data)
            for each in graph.entries
            if entries[each.value] is each and can_summarise(each.data)
        ]
        mask = graph.attention_mask
        mask = mask.cpu() != 0 if mask is not None and mask.ndim == 2 else None
        targets = [Target.of(op) for op in losses if can_summarise(op.given["target"])]
        return cls(inputs, targets, mask)

    @property
    def size(self) -> int:
        tensors = [each.rows for each in self.inputs] + [each.values for each in self.targets]
        return sum(tensor.numel() for tensor in tensors)

    def has_a_target_for_each_sample(self, target: Target) -> bool:
        sizes = (size for each in self.inputs for size in each.shape[:2])
        is_sequence = any(each.holds_ids and len(each.shape) > 1 for each in self.inputs)
        firsts = sizes if is_sequence else (each.shape[0] for each in self.inputs)
        return target.is_whole and target.values.numel() in firsts


def can_summarise(data: Any) -> bool:
    is_dense = type(data) is Tensor and data.layout == torch.strided and not data.is_nested
    return is_dense and data.ndim > 0 and data.numel() > 0 and not data.is_complex()


def padding_of(rows: Tensor) -> Tensor:
    """Where each row only repeats its last value up to its end."""
    return (rows == rows[:, -1:]).flip(1).cummin(1).values.flip(1)


@cache
def _weights(power: int) -> Tensor:
    """The same random numbers each time, and longer lists begin as the shorter ones do."""
    return torch.randint(
        2**62, (2**power,), generator=torch.Generator().manual_seed(0), device="cpu"
    )
