"""One sample's output depends on another's input.

Many models do that on purpose. So the graph has to show an operation that does it by accident,
and then an experiment has to show that it happens.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from harness.checks.finding import Finding, at
from harness.checks.graph import RESHAPES, Call, Graph, Op, moves_the_axis
from harness.checks.losses import SOFTMAXES, softmax_axis
from harness.checks.probe import Probe, ProbeFailed
from harness.tensors import nest

LEAK = 1e-4  # Of the largest output. Rounding stays below it.
ODD_SIZES = 7, 11, 13, 5, 3  # Few layers have such a width.
SEQUENCE_LAYERS = nn.RNNBase | nn.MultiheadAttention


def batch_mixing(graph: Graph, ops: list[Op], device: torch.device) -> Iterator[Finding]:
    tried = set()
    for call in graph.calls:
        shape = _first_shape(call)
        if not (call.is_outermost and shape) or call.module in tried:
            continue
        tried.add(call.module)
        # If the source does not count samples, the first axis may be time.
        is_known = graph.batch_size is not None and shape[:2].count(graph.batch_size) == 1
        axis = shape.index(graph.batch_size or 0) if is_known else 0
        own = [op for op in ops if op.call and op.call.outermost() is call]
        suspect = next(_suspects(own, size := shape[axis], is_known), None)
        if size <= 2 or not (suspect or any(_is_ambiguous(op, size) for op in own)):
            continue
        with suppress(ProbeFailed):
            probe = Probe(call, device)
            suspect = suspect or _suspect_in_a_smaller_batch(probe, own, axis, size, is_known)
            if suspect and (leak := _leak(probe, axis, is_known)):
                yield Finding(
                    "batch_mixing",
                    f"The samples of a batch leak into each other: in eval mode, changing one "
                    f"moves the outputs of others by up to {leak:.2g}. {suspect}",
                )


def _first_shape(call: Call) -> tuple[int, ...]:
    return next((tuple(t.shape) for t in nest.leaves(call.arguments, torch.is_tensor)), ())


def _suspects(ops: list[Op], size: int, is_known: bool) -> Iterator[str]:
    for op in ops:
        shape = op.inputs[0].shape if op.inputs else ()
        if op.name in RESHAPES and moves_the_axis(shape, op.outputs[0].shape, size):
            yield (
                f"{op.name} at {at(op.site)} turns {list(shape)} into {list(op.outputs[0].shape)}, "
                "which does not move the batch axis but scrambles it. Use transpose or permute."
            )
        # If two axes have the batch's size, the tensor compares pairs of samples on purpose. If the
        # batch size is unknown, a single column may hold the items of one list to rank.
        # batch may be the items of one list.
        elif op.name in SOFTMAXES and shape.count(size) == 1 and shape[softmax_axis(op)] == size:
            if is_known or math.prod(shape) > size:
                yield (
                    f"{op.name} at {at(op.site)} runs over axis {softmax_axis(op)} of "
                    f"{list(shape)}, which is the batch axis. Give it the right dim."
                )
        elif op.call and isinstance(layer := op.call.module, SEQUENCE_LAYERS):
            shape = op.call.first_shape
            has_batches = len(shape) == 3 and min(shape[:2]) > 1
            time = int(layer.batch_first and len(shape) == 3)
            if shape[:2].count(size) == 1 and shape[time] == size and (is_known or has_batches):
                yield (
                    f"{type(layer).__name__} at {at(op.call.site)} has batch_first="
                    f"{layer.batch_first}, so in {list(shape)} it takes the batch axis for time. "
                    "Change batch_first, or the order of the axes."
                )


def _is_ambiguous(op: Op, size: int) -> bool:
    """Whether a width equals the batch size, so that the shapes do not show the batch axis."""
    if op.call and isinstance(op.call.module, SEQUENCE_LAYERS):
        return op.call.first_shape[:2].count(size) > 1
    shapes = (value.shape for value in (*op.inputs, *op.outputs))
    return op.name in RESHAPES | SOFTMAXES and any(shape.count(size) > 1 for shape in shapes)


def _suspect_in_a_smaller_batch(
    probe: Probe, ops: list[Op], axis: int, size: int, is_known: bool
) -> str | None:
    taken = {n for op in ops for value in op.inputs for n in value.shape}
    if not (smaller := next((n for n in ODD_SIZES if n < size and n not in taken), None)):
        return None

    def shorten(tensor: Tensor) -> Tensor:
        axes = (index for index in (axis, 0, 1) if tensor.shape[index : index + 1] == (size,))
        return tensor if (own := next(axes, None)) is None else tensor.narrow(own, 0, smaller)

    graph = probe.graph(nest.map_tensors(shorten, probe.arguments))
    found = next(_suspects(graph.ops, smaller, is_known), None)
    return found and f"With a batch of {smaller}, {found}"


def _leak(probe: Probe, axis: int, is_known: bool) -> float | None:
    """How far the other samples' outputs move when the first sample is replaced by the last."""
    inputs = nest.leaves(probe.arguments, torch.is_tensor)[0]
    size, changed = inputs.shape[axis], inputs.clone()
    changed.select(axis, 0).copy_(inputs.select(axis, -1))
    usual = probe.output()
    axes = [index for index, n in enumerate(usual.shape) if n == size]
    # If the batch axis is only a guess and the output keeps both of the input's first axes, the
    # first may be time. Mixing along time is no mistake.
    is_a_sequence = inputs.ndim > (2 if inputs.is_floating_point() else 1)
    keeps_both = is_a_sequence and usual.shape[:2] == inputs.shape[:2]
    if not axes or (keeps_both and not is_known):
        return None

    def moved(other: Tensor) -> float:
        if other.shape != usual.shape:
            raise ProbeFailed
        return min((other - usual).narrow(a, 1, size - 1).abs().max().item() for a in axes)

    swapped = nest.map_tensors(lambda t: changed if t is inputs else t, probe.arguments)
    leak = moved(probe.output(swapped))
    is_real = leak > LEAK * usual.abs().max().item() and leak > 10 * moved(probe.output())
    return leak if is_real else None
