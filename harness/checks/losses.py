"""Mistakes in the loss: an input on the wrong scale or axis, and a broadcast of all to all."""

import math
from collections.abc import Iterator

from harness.checks.examples import BINARY_LOSSES, CLASS_LOSSES
from harness.checks.finding import Finding, at
from harness.checks.graph import (
    CHECKED,
    ELEMENTWISE_LOSSES,
    REARRANGES,
    RESHAPES,
    WEIGHTED,
    Op,
    Value,
    downstream,
    moves_the_axis,
)

NEED_LOGITS = {
    "softmax": {"cross_entropy", "log_softmax", "logsumexp", "binary_cross_entropy_with_logits"},
    "sigmoid": {
        *("cross_entropy", "log_softmax", "binary_cross_entropy_with_logits"),
        *("log_sigmoid", "softplus", "sigmoid"),
    },
}
NEED_LOG_PROBABILITIES = frozenset({"nll_loss", "kl_div"})
SOFTMAXES = frozenset({"softmax", "log_softmax"})
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "truediv"})
REDUCTIONS = frozenset({"mean", "sum"})


def loss_inputs(ops: list[Op]) -> Iterator[Finding]:
    for op in ops:
        given = op.inputs[0].origin().op if op.inputs and op.inputs[0].requires_grad else None
        while given and given.name == "neg":  # As in softplus(-x).
            given = given.inputs[0].origin().op
        if given is None:
            continue
        if op.name in NEED_LOGITS.get(given.name, ()) and not _feeds_a_layer(op, ops):
            yield Finding(
                "loss_input",
                f"{op.name} at {at(op.site)} expects logits, and gets the probabilities of "
                f"{given.name} at {at(given.site)}. That flattens the gradients, and keeps the "
                f"loss high. Pass the logits, and apply {given.name} only to predict.",
            )
        # Without a reduction, these also serve to pick out each sample's own class.
        elif op.name in NEED_LOG_PROBABILITIES and not op.outputs[0].shape:
            if given.name in ("softmax", *WEIGHTED):
                kind = "probabilities" if given.name == "softmax" else "logits"
                yield Finding(
                    "loss_input",
                    f"{op.name} at {at(op.site)} expects log-probabilities, and gets the {kind} "
                    f"of {given.name} at {at(given.site)}. Pass the log_softmax of the logits.",
                )
            elif _is_over_the_batch(given, op):
                yield Finding(
                    "batch_mixing",
                    f"log_softmax at {at(given.site)} runs over axis 0, which nll_loss takes for "
                    "the batch. Give it dim=1, the classes.",
                )


def _feeds_a_layer(op: Op, ops: list[Op]) -> bool:
    """Then it is an activation within the model, and no part of the loss."""
    return any(later.name in WEIGHTED for later in downstream(op, set(ops)))


def _is_over_the_batch(given: Op, loss: Op) -> bool:
    is_direct = loss.name == "nll_loss" and loss.inputs[0].op is given
    return is_direct and given.name == "log_softmax" and softmax_axis(given) == 0 < _rank(given) - 1


def softmax_axis(op: Op) -> int:
    implicit = 0 if _rank(op) in (0, 1, 3) else 1  # What torch takes if `dim` is left out.
    return op.argument(1, "dim", implicit) % max(_rank(op), 1)


def _rank(op: Op) -> int:
    return len(op.inputs[0].shape)


def broadcasts(ops: list[Op]) -> Iterator[Finding]:
    within = set(ops)
    for op in ops:
        if op.name not in ELEMENTWISE_LOSSES | ARITHMETIC or len(op.inputs) < 2:
            continue
        first, second = op.inputs[:2]
        if not (shape := _all_pairs(first.shape, second.shape)):
            continue
        if _is_unintended(op, first, second) and _is_only_averaged(op, shape, within):
            yield Finding(
                "broadcast",
                f"{op.name} at {at(op.site)} gets the shapes {list(first.shape)} and "
                f"{list(second.shape)}, which broadcast to {list(shape)}. So the loss holds each "
                "sample against every other. Give both the same shape, with squeeze or unsqueeze.",
            )


def _all_pairs(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """The broadcast shape, if an axis of size 1 is all that keeps these two from matching."""
    if len(first) == len(second) or [n for n in first if n != 1] != [n for n in second if n != 1]:
        return None
    rank = max(len(first), len(second))
    shape = tuple(map(max, *((1,) * (rank - len(each)) + each for each in (first, second))))
    return shape if math.prod(shape) > math.prod(first) else None


def _is_unintended(op: Op, first: Value, second: Value) -> bool:
    """Whether a broadcast looks accidental.

    A deliberate pairwise loss has predictions on both sides, or adds the axis in the same line.
    """
    if op.name in ELEMENTWISE_LOSSES:
        return True
    column = max(first, second, key=lambda value: len(value.shape)).op
    on_the_spot = column and column.name in REARRANGES and str(column.site) == str(op.site)
    both_predicted = first.requires_grad and second.requires_grad
    has_a_table = first.from_batch != second.from_batch  # Such as of quantiles, or of bins.
    return not (on_the_spot or both_predicted or has_a_table or first.origin() is second.origin())


def _is_only_averaged(start: Op, shape: tuple[int, ...], within: set[Op]) -> bool:
    """Whether nothing tells the pairs apart, as a mask, a softmax or a minimum would."""
    own = set(stack := [value for value in start.outputs if value.shape == shape])
    others: list[Value] = []
    while stack:
        for op in (user for user in stack.pop().users if user in within):
            if op.name in SOFTMAXES or op.name in ("sort", "cumsum", "triu", "tril", "matmul"):
                return False
            others += op.inputs
            for value in set(op.outputs) - own:
                if value.shape == shape:
                    own.add(value)
                    stack.append(value)
                elif op.name not in REDUCTIONS | ELEMENTWISE_LOSSES:
                    return False
    return all(value in own or value.shape != shape for value in others)


def scrambled(ops: list[Op]) -> Iterator[Finding]:
    """A reshape where the axes had to be swapped, on the way to a loss or to a first layer."""
    for op in ops:
        is_first = op.name in WEIGHTED and op.inputs[0].from_batch and not op.inputs[0].from_weights
        if not (is_first or op.given):
            continue
        value = op.inputs[0]
        # The axis that has to stay whole: the channels, a sequence loss's samples, or the classes.
        is_by_axis = op.name in ("conv2d", *CHECKED, *CLASS_LOSSES) and len(value.shape) > 1
        size = value.shape[1] if is_by_axis else 0
        while size > 1 and (step := value.op) and step.name in REARRANGES | SOFTMAXES:
            before, value = step.inputs[0].shape, step.inputs[0]
            after = step.outputs[0].shape
            is_split = len(after) > len(before)  # As one axis is, into channels and pixels.
            if step.name in RESHAPES and not is_split and moves_the_axis(before, after, size):
                yield Finding(
                    "loss_input" if op.given else "inputs",
                    f"{step.name} at {at(step.site)} turns {list(before)} into {list(after)} for "
                    f"{op.name}, which does not move the axis of {size} but scrambles it. Use "
                    "permute or transpose first.",
                )


def unfit_predictions(ops: list[Op]) -> Iterator[Finding]:
    for op in ops:
        classes = _rank(op) > 1 and op.inputs[0].shape[1] if op.given else 0
        last = op.inputs[0].origin().op if op.given else None
        if last and last.name in SOFTMAXES and last.inputs[0].shape[softmax_axis(last)] == 1:
            if math.prod(last.inputs[0].shape) > 1:
                yield Finding(
                    "loss_input",
                    f"{last.name} at {at(last.site)} runs over an axis of size 1, so it gives a "
                    "constant. For a single output, use a sigmoid. Otherwise correct its dim.",
                )
        elif op.name == "cross_entropy" and classes == 1:
            yield Finding(
                "loss_input",
                f"cross_entropy at {at(op.site)} gets a single class, so it is always zero. Give "
                "it two outputs, or use binary_cross_entropy_with_logits.",
            )
        elif op.name in NEED_LOGITS["softmax"] and last and last.name == "relu":
            yield Finding(
                "loss_input",
                f"{op.name} at {at(op.site)} gets its logits from relu at {at(last.site)}. A class "
                "whose logit falls below zero gets no gradient, and is lost. Remove that relu.",
            )
        elif op.given and op.name in (*CLASS_LOSSES, *BINARY_LOSSES) and _is_swapped(op):
            yield Finding(
                "loss_input",
                f"The arguments of {op.name} at {at(op.site)} are swapped: it takes the labels for "
                "the prediction. Pass the model's output first, and the target second.",
            )
        elif op.given and op.name in CHECKED and (found := CHECKED[op.name].mistake_in(op.given)):
            yield Finding(found[0], f"{op.name} at {at(op.site)} {found[1]}")


def _is_swapped(op: Op) -> bool:
    return op.inputs[1].requires_grad and op.inputs[0].from_batch and not op.inputs[0].from_weights
