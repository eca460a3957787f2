"""Where a graph is cut, and whether the value beyond the cut is a feature or a target."""

from collections.abc import Iterator

from torch import Tensor

from harness.checks.graph import Graph, Op, Value, downstream, upstream

FLAT = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn"})  # Their gradient is zero.
RESTARTS = frozenset({"tensor", "requires_grad"})  # These begin a new graph.
JOINS = frozenset({"add", "cat", "concat", "stack"})


def cuts_before(
    graph: Graph, starved: set[Tensor], fed: set[Tensor]
) -> Iterator[tuple[Op, set[Tensor]]]:
    """Each cut that keeps gradients from a part of the prediction, with the weights behind it.

    A stop-gradient on a target is not among them, and nor is a `no_grad` block.
    """
    ops = graph.training_ops()
    within, unreached = set(ops), starved - _weights_behind(graph.losses)
    for op in ops:
        if op.grad_enabled and _cuts(op) and (behind := _weights_behind(op.inputs) & unreached):
            later = downstream(op, within)
            if not fed or any(_uses_as_a_feature(each, fed) for each in later):
                yield op, behind


def _cuts(op: Op) -> bool:
    carries = any(value.requires_grad for value in op.outputs) and op.name not in FLAT | RESTARTS
    return not carries and any(value.requires_grad for value in op.inputs)


def _weights_behind(values: list[Value]) -> set[Tensor]:
    def passes_gradients(op: Op) -> bool:
        return any(value.requires_grad for value in op.outputs) and not _cuts(op)

    found = upstream(values, passes_gradients)
    return {value.parameter for value in found if value.parameter is not None}


def _uses_as_a_feature(op: Op, fed: set[Tensor]) -> bool:
    """A layer that learns takes it in, or it joins something that has a gradient."""
    if any(value.parameter in fed and len(value.shape) > 1 for value in op.inputs):
        return True
    gradients = {value.requires_grad for value in op.inputs}
    return op.name in JOINS and gradients == {True, False}
