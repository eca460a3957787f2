"""The likely cause and fix. A pattern applies only if the recorded values bear it out."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from harness.numerics import CHECKED_LOSSES
from harness.tracing.tracer import Call, Origin


class Advice(NamedTuple):
    pattern: str
    cause: str
    fix: str


UNKNOWN = Advice(
    "unknown",
    "The evidence does not settle why.",
    "Look at this operation's inputs: `harness replay --debug` stops at it.",
)
WEIGHT_WRITE = Advice(
    "weights_changed_outside_optimizer",
    "Weights are changed outside the optimizer step, so the LR has no hold on them.",
    "Remove the in-place write, or scale the layer's output instead of its weights.",
)

ENLARGE_THE_LAYER = "Make that layer larger, or check the indices against its size."
MASKED_TOO_LATE = "masked_too_late"
# Runaway weights can cause the patterns in FROM_GROWTH. Those in the other two groups can also
# occur in a well-trained model.
FROM_GROWTH = ("overflow", "exp_overflow", "non_finite_weights", "unknown")
OF_A_GROUP = ("division_by_zero", "std_of_one_element")
AT_AN_EDGE = ("domain_edge", "nan_in_unused_branch", *OF_A_GROUP)

_FIND_THE_GROWTH = "Find what made them grow: the data's scale, or weights that ran away."
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh", "pow")
# Where each function or its derivative stops being finite, and how to stay clear of it.
_EDGES: dict[str, tuple[Callable[[Tensor], Tensor], str, str]] = {
    **dict.fromkeys(
        ("log", "log2", "log10"),
        (lambda x: x <= 0, "zero or below", "use log_softmax or logsigmoid, or clamp(min=eps)"),
    ),
    **dict.fromkeys(
        ("sqrt", "rsqrt", "pow"), (lambda x: x <= 0, "zero or below", "use x.clamp(min=eps)")
    ),
    **dict.fromkeys(
        ("acos", "asin", "atanh", "erfinv"),
        (lambda x: x.abs() >= 1, "at or beyond 1 or -1", "use x.clamp(-1 + eps, 1 - eps)"),
    ),
    "log1p": (lambda x: x <= -1, "-1 or below", "use x.clamp(min=-1 + eps)"),
    "acosh": (lambda x: x <= 1, "1 or below", "use x.clamp(min=1 + eps)"),
    "logit": (lambda x: (x <= 0) | (x >= 1), "at or beyond 0 or 1", "pass eps="),
    **dict.fromkeys(
        ("linalg_vector_norm", "norm", "hypot", "atan2"),
        (lambda x: x == 0, "zero", "add eps inside the root: (x.square().sum() + eps).sqrt()"),
    ),
}


def advise(origin: Origin) -> Advice:
    call = origin.call.forward or origin.call
    patterns = _arrived, _infeasible, _raised, _unused_branch, _masks, _empty, _edge, _overflow
    for pattern in patterns:
        if advice := pattern(origin, call):
            return advice
    return UNKNOWN


def advise_on_huge(origin: Origin) -> Advice:
    """For a value that is finite, and too large to be squared."""
    name = (origin.call.forward or origin.call).name
    size = float(origin.output.abs().max()) if origin.output is not None else 0.0
    cause = f"Values reach {size:.2g} here. They are finite, but the gradient's norm overflows."
    if name in _EXPONENTIALS and not origin.arrived_in:
        fix = f"Bound the input of {name} with clamp, or work with logarithms."
        return Advice("exp_overflow", cause, fix)
    return Advice("overflow", cause, _FIND_THE_GROWTH)


def masked_too_late(origin: Origin) -> Origin | None:
    source = origin.input or origin
    return source.masked_late if source.is_looked_for else None


def _arrived(origin: Origin, call: Call) -> Advice | None:
    if not origin.arrived_in or origin.intended:
        return None
    if late := masked_too_late(origin):
        return Advice(
            MASKED_TOO_LATE,
            f"Missing values are masked only after this operation, at {late.dropped_at}. That "
            "keeps them out of the loss, but the backward pass multiplies them by zero, which "
            "gives NaN.",
            "Mask them before it, as in loss(output[known], target[known]).",
        )
    if origin.arrived_in == "an input":
        return Advice(
            "non_finite_input",
            "This operation is innocent: its input was not finite before the step began.",
            "Repair or remove those samples, or the preprocessing that made them.",
        )
    return Advice(
        "non_finite_weights",
        f"{origin.arrived_in} was not finite before the step began.",
        "The cause lies in an earlier update, or in code that writes to the weights.",
    )


def _infeasible(origin: Origin, call: Call) -> Advice | None:
    if origin.output is None or not origin.output.isposinf().any():
        return None
    for loss in CHECKED_LOSSES:
        if call.name in loss.operators or (call.site.in_loss == loss.name and origin.intended):
            return Advice(loss.pattern, loss.cause, loss.fix)
    return None


def _raised(origin: Origin, call: Call) -> Advice | None:
    if call.name == "binary_cross_entropy":
        return Advice(
            "bce_on_probabilities",
            "Binary cross-entropy was given a probability or a target outside [0, 1].",
            "Give logits to binary_cross_entropy_with_logits, and keep targets within [0, 1].",
        )
    if "out of bounds" in origin.error or "out of range" in origin.error:
        return _just_beyond(origin.call) or Advice(
            "index_out_of_range",
            "A label or an index lies outside the classes or the table that it points into.",
            "Check the labels against the model's number of classes.",
        )
    if "positive-definite" in origin.error or "singular" in origin.error:
        return Advice(
            "domain_edge",
            "The matrix is singular, or too nearly so for this precision.",
            "Add a small multiple of the identity to it.",
        )
    return UNKNOWN if origin.error else None


def _just_beyond(call: Call) -> Advice | None:
    """Advise a larger layer if the largest index is less than twice the layer's size.

    Such an index is probably valid and the layer too small. One far beyond is more likely corrupt.
    """
    if len(call.inputs) < 2 or not call.name.startswith(("embedding", "nll_loss")):
        return None
    table, indices = call.inputs[:2]
    is_embedding = call.name.startswith("embedding")
    size = len(table) if is_embedding else table.shape[min(1, table.ndim - 1)]
    if not size <= (largest := int(indices.max())) < 2 * size:
        return None
    what = "rows of the embedding" if is_embedding else "outputs of the model"
    cause = f"The index {largest} lies just beyond the {size} {what}."
    return Advice("index_out_of_range", cause, ENLARGE_THE_LAYER)


def _unused_branch(origin: Origin, call: Call) -> Advice | None:
    dropped_at = origin.dropped_at or (call.origin and call.origin.dropped_at)
    if not dropped_at or origin.intended or origin.mask:
        return None
    return Advice(
        "nan_in_unused_branch",
        f"The forward pass drops this non-finite value at {dropped_at}, but the backward pass "
        "multiplies it by zero, which gives NaN.",
        "Make the input safe first: f(torch.where(ok, x, 1)) instead of f(x).",
    )


def _masks(origin: Origin, call: Call) -> Advice | None:
    if origin.intended:
        return Advice(
            "mask_reaches_loss",
            "The infinity is written here on purpose, but it reaches the loss.",
            "Check that no target points at a masked entry, and that none is summed.",
        )
    if origin.mask is None:
        return None
    if any(word in call.name for word in ("softmax", "logsumexp", "attention")):
        return Advice(
            "fully_masked_row",
            f"A whole row is -inf (masked at {origin.mask}), so its softmax is 0/0.",
            "Leave one position of every row unmasked, or mask with torch.finfo(dtype).min.",
        )
    return Advice(
        "arithmetic_on_mask",
        f"Infinities from {origin.mask} meet a zero or each other here: 0 x inf is NaN.",
        "Select with torch.where instead of multiplying, or mask with torch.finfo(dtype).min.",
    )


def _empty(origin: Origin, call: Call) -> Advice | None:
    x, output = call.inputs[:1], origin.output
    if not x or output is None:
        return None
    if call.name in ("std", "var", "std_mean", "var_mean") and x[0].numel() <= output.numel():
        return Advice(
            "std_of_one_element",
            f"The unbiased {call.name} of a single element divides by zero.",
            "Pass correction=0, or skip groups of one.",
        )
    if call.name in ("div", "reciprocal", "floor_divide", "remainder", "fmod"):
        divisor = call.args[0 if call.name == "reciprocal" else 1]
        if (torch.as_tensor(divisor) == 0).any():
            return Advice(
                "division_by_zero",
                "The divisor is zero, as the sum of an empty mask or the norm of zeros is.",
                "Divide by divisor.clamp(min=eps), or use F.normalize.",
            )
    ignored = call.name.startswith("nll_loss") and (call.inputs[1] == call.args[4]).all()
    if ignored or not x[0].numel():
        masking = " If every batch's labels are all masked, check the masking and the truncation."
        return Advice(
            "division_by_zero",
            "This is a mean over no elements, which is 0/0.",
            "Take the sum, and divide it by count.clamp(min=1)." + (masking if ignored else ""),
        )
    return None


def _edge(origin: Origin, call: Call) -> Advice | None:
    if call.name not in _EDGES or not (call.args and isinstance(call.args[0], Tensor)):
        return None
    outside, where, fix = _EDGES[call.name]
    exponent = call.args[1] if call.name == "pow" else None
    whole_power = isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0
    if whole_power or not outside(call.args[0]).any():
        return None
    what = "its derivative is" if origin.call.node else "it is"
    return Advice(
        "domain_edge",
        f"An input of {call.name} is {where}, where {what} not finite.",
        f"Keep the input inside the domain: {fix}.",
    )


def _overflow(origin: Origin, call: Call) -> Advice | None:
    output = origin.output
    if output is None or not output.isinf().any():
        return None
    if output.dtype == torch.float16:
        return Advice(
            "fp16_overflow",
            "The result exceeds 65504, the largest number in fp16.",
            "Run this part in fp32 with autocast off, or train in bf16.",
        )
    if call.name in _EXPONENTIALS:
        return Advice(
            "exp_overflow",
            f"{call.name} overflows on an input this large.",
            "Use logsumexp, softplus or softmax, or subtract the maximum first.",
        )
    floats = [t for t in origin.call.inputs if t.is_floating_point() and t.numel()]
    if any(t.abs().max() > 1e9 for t in floats):
        return Advice(
            "overflow",
            "The inputs are so large that the result overflows.",
            _FIND_THE_GROWTH,
        )
    return None
