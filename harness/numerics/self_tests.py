"""Compare a device's kernels with references that use none of those kernels.

Each test returns what it found, and raises if the device is wrong.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from harness.numerics.ctc import ctc_loss
from harness.numerics.precision import autocast

# Of the largest value. A GPU's fp32 convolutions round their inputs to ten bits, as fp16 does.
TOLERANCES = {"fp32": 3e-3, "fp16": 5e-3, "bf16": 4e-2}
IMPOSSIBLE = -1e30  # A log-probability. The derivative at -inf would be NaN.


class NotApplicable(Exception):
    """The device has no such feature."""


def _require_close(results: list[Tensor], references: list[np.ndarray], tolerance: float) -> str:
    pairs = zip(results, references, strict=True)
    errors = [
        abs(r.detach().cpu().double().numpy() - ref).max() / abs(ref).max() for r, ref in pairs
    ]
    if not (worst := np.max(errors)) <= tolerance:
        raise ArithmeticError(f"it is off by {worst:.2g}, where {tolerance:g} is allowed")
    return f"off by {worst:.1g}"


def _layers(precision: str, device: torch.device) -> str:
    """A convolution and a linear layer, with the gradients of both."""
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        raise NotApplicable("this GPU has no bf16")
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=s) for s in ((8, 16, 34), (32, 16, 3), (24, 32), (8, 32, 24))]
    signal, kernel, weight, slope = arrays
    windows = np.lib.stride_tricks.sliding_window_view(signal, 3, axis=2)
    hidden = np.einsum("bctk,ock->bot", windows, kernel)
    references = [
        hidden @ weight.T,
        np.einsum("bot,bctk->ock", slope @ weight, windows),
        np.einsum("bon,bot->nt", slope, hidden),
    ]
    x, k, w, s = (torch.tensor(a, dtype=torch.float32).to(device).requires_grad_() for a in arrays)
    with autocast(device, precision):
        output = F.linear(F.conv1d(x, k), w)
    gradients = torch.autograd.grad((output.float() * s).sum(), (k, w))
    return _require_close([output, *gradients], references, TOLERANCES[precision])


def _ctc_by_its_definition(logits: Tensor, target: list[int]) -> Tensor:
    """The forward recursion of Graves and others (2006), for logits [frames, classes]."""
    states = torch.tensor([0, *(state for label in target for state in (label, 0))])
    may_skip = (states != 0) & (states != states.roll(2))
    scores = (logits - logits.logsumexp(1, keepdim=True))[:, states]
    alpha = scores[0].where(torch.arange(len(states)) < 2, IMPOSSIBLE)
    for frame in scores[1:]:
        one_back, two_back = (F.pad(alpha, (n, 0), value=IMPOSSIBLE)[:-n] for n in (1, 2))
        ways = alpha, one_back, two_back.where(may_skip, IMPOSSIBLE)
        alpha = torch.stack(ways).logsumexp(0) + frame
    return -alpha[-2:].logsumexp(0)


def _ctc(backend: str, device: torch.device) -> str:
    if backend == "cudnn" and not (device.type == "cuda" and torch.backends.cudnn.is_available()):
        raise NotApplicable("it needs CUDA")
    targets, frames = [[1, 2, 2, 3], [4], [5, 1, 5, 5, 5, 2]], [30, 7, 22]
    logits = torch.tensor(np.random.default_rng(0).normal(size=(30, 3, 6)), requires_grad=True)
    each = (_ctc_by_its_definition(logits[: frames[i], i], t) for i, t in enumerate(targets))
    losses = torch.stack(list(each))
    references = [t.detach().numpy() for t in (losses, *torch.autograd.grad(losses.sum(), logits))]
    logits = logits.detach().float().to(device).requires_grad_()
    labels = torch.tensor([label for target in targets for label in target])
    losses = ctc_loss(logits, labels, frames, list(map(len, targets)), 0, "none", backend=backend)
    return _require_close([losses, *torch.autograd.grad(losses.sum(), logits)], references, 1e-3)


KERNEL_TESTS: dict[str, Callable[[torch.device], str]] = {
    **{precision: partial(_layers, precision) for precision in ("fp32", "bf16", "fp16")},
    "native CTC": partial(_ctc, "native"),
    "cuDNN's CTC": partial(_ctc, "cudnn"),
}
