"""What a trace found, in plain values that can be printed and stored."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.numerics import CHECKED_LOSSES
from harness.tracing.patterns import (
    FROM_GROWTH,
    WEIGHT_WRITE,
    Advice,
    advise,
    advise_on_huge,
    masked_too_late,
)
from harness.tracing.tracer import Call, Origin, Tracer


@dataclass
class Finding:
    operation: str
    phase: str  # "forward", "backward" or "update"
    module: str
    file: str  # For the backward pass, the forward line that it comes from.
    line: int
    source: str
    pattern: str
    cause: str
    fix: str
    inputs: list[str] = field(default_factory=list)
    samples: list[int | str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        module = f" in {self.module}" if self.module else ""
        place = f", at {self.file}:{self.line}" if self.file else ""
        return f"{self.operation} ({self.phase}){module}{place}"

    @property
    def summary(self) -> str:
        return f"It arises in {self.headline}. {self.cause} {self.fix}"

    def __str__(self) -> str:
        lines = [f"First bad operation: {self.headline}", f"    {self.source}"]
        lines += [f"Input: {description}" for description in self.inputs]
        if self.samples:
            lines.append("Samples: " + ", ".join(map(str, self.samples)))
        return "\n".join([*lines, *self.notes, f"Likely cause: {self.cause}", f"Fix: {self.fix}"])


def conclude(tracer: Tracer) -> Finding | None:
    origin, writes = tracer.culprit, tracer.weight_writes
    writer = next(iter(writes.values()), None)
    adviser = advise if tracer.limit == math.inf else advise_on_huge
    advice = adviser(origin) if origin else None
    notes = [f"Written outside the optimizer: {', '.join(list(writes)[:8])}"] if writer else []
    # A write to the weights is blamed only for the faults that growing weights can cause.
    if writer and (advice is None or advice.pattern in FROM_GROWTH):
        if origin:
            notes.append(f"The first non-finite value appears in {origin.call.name}.")
        return _finding(writer, "forward", WEIGHT_WRITE, [], notes)
    if origin is None or advice is None:
        return None
    if (late := masked_too_late(origin)) and late.meets_the_weights:
        return _finding(late.meets_the_weights, "backward", advice, [], notes)
    phase = "backward" if origin.call.node else "forward"
    if origin.call.site.in_optimizer:
        phase = "update"
    if origin.call.node:
        notes.append(f"It arises in {origin.call.node}, the derivative of this line.")
    samples = [] if phase == "update" else _affected(origin)
    return _finding(origin.call.forward or origin.call, phase, advice, samples, notes)


def _finding(
    call: Call, phase: str, advice: Advice, samples: list[int | str], notes: list[str]
) -> Finding:
    site = call.site
    if site.called_from:
        notes = [*notes, f"Called from {site.called_from}."]
    infeasible = any(advice.pattern == loss.pattern for loss in CHECKED_LOSSES)
    name = site.in_loss if site.in_loss and infeasible else call.name
    inputs = [statistics(tensor) for tensor in call.inputs[:4]]
    where = site.module, site.file, site.line, site.source
    return Finding(name, phase, *where, *advice, inputs, samples, notes)


def statistics(tensor: Tensor) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    if tensor.layout != torch.strided or tensor.is_complex():
        return text
    x = tensor.detach().cpu().double()
    finite = x[x.isfinite()]
    if finite.numel():
        text += f", min {finite.min():.4g}, max {finite.max():.4g}, mean {finite.mean():.4g}"
    counts = {"NaN": x.isnan(), "+inf": x.isposinf(), "-inf": x.isneginf(), "zero": x == 0}
    if x.ndim > 1 and x.shape[-1]:
        counts["rows all -inf"] = x.isneginf().all(-1)
    return text + "".join(f", {int(n.sum())} {name}" for name, n in counts.items() if n.any())


def _affected(origin: Origin) -> list[int | str]:
    """The samples whose rows are not finite, if an axis can be told to be the batch."""
    output, count = origin.output, len(origin.samples)
    if output is None or not count or (origin.arrived_in not in ("", "an input")):
        return []
    if origin.intended and not origin.call.site.in_loss:
        return []  # A mask is infinite for healthy samples too.
    bad = ~output.isfinite()
    if count in bad.shape[:2]:
        bad = bad.movedim(bad.shape.index(count), 0)
    elif not bad.ndim or not len(bad) or len(bad) % count:
        return []  # The first axis is not the batch, nor the batch times heads or frames.
    rows = bad.reshape(count, -1).any(1).tolist()
    return [sample for sample, hit in zip(origin.samples, rows, strict=True) if hit]
