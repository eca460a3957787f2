"""Catch on the host what a GPU's kernel would assert, since that assert ends the process.

A bad label then raises the error that it does on a CPU, and can be healed as it is there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from harness.devices.private_names import DispatchMode
from harness.tensors import nest


def _within(values: Tensor, low: float, high: float) -> bool:
    """Inclusive. A NaN is outside."""
    return bool(((values >= low) & (values <= high)).all())


def _labels(scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> bool:
    classes = scores.shape[min(1, scores.ndim - 1)]
    return _within(labels.masked_fill(labels == ignored, 0), 0, classes - 1)


def _rows(table: Tensor, indices: Tensor, *rest: Any) -> bool:
    return _within(indices, 0, len(table) - 1)


def _along_an_axis(source: Tensor, axis: int, indices: Tensor, *rest: Any) -> bool:
    return not source.ndim or _within(indices, 0, source.shape[axis] - 1)


def _subscripts(source: Tensor, subscripts: list[Tensor | None], *rest: Any) -> bool:
    axis = 0
    for each in subscripts:
        if each is not None and each.dtype in (torch.bool, torch.uint8):
            axis += each.ndim
            continue
        if each is not None and not _within(each, -source.shape[axis], source.shape[axis] - 1):
            return False
        axis += 1
    return True


def _probabilities(predicted: Tensor, targets: Tensor, *rest: Any) -> bool:
    return _within(predicted, 0, 1) and _within(targets, 0, 1)


def _odds(weights: Tensor, *rest: Any) -> bool:
    return _within(weights, 0, torch.finfo(weights.dtype).max) and bool(weights.sum(-1).all())


# By operator: whether its arguments are valid.
CONDITIONS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _labels),
    **dict.fromkeys(("embedding", "embedding_bag", "embedding_bag_forward_only"), _rows),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "gather"), _along_an_axis),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _along_an_axis),
    **dict.fromkeys(("index", "index_put", "index_put_impl"), _subscripts),
    "binary_cross_entropy": _probabilities,
    "multinomial": _odds,
}


class HostAsserts(DispatchMode):
    """Each check waits for the device. So they run only where an assert is to be expected."""

    def __init__(self) -> None:
        super().__init__()
        self.until_step = -1  # Where an assert ended an earlier attempt.
        self.has_caught = False  # Then more bad samples are likely, so the checks stay on.

    def at(self, step: int) -> AbstractContextManager:
        return self if self.has_caught or step <= self.until_step else nullcontext()

    def warning(self) -> str | None:
        text = (
            "After a device assert, indices and labels were checked on the host, which slows every "
            "step. Repair the samples, or give their quarantine.jsonl as data.exclude."
        )
        return text if self.has_caught else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_valid = kwargs or {}, CONDITIONS.get(func.overloadpacket.__name__.strip("_"))
        if is_valid and not args[0].is_cpu and not is_valid(*args):
            self.has_caught = True
            host_args, host_kwargs = nest.map_tensors(Tensor.cpu, (args, kwargs))
            func(*host_args, **host_kwargs)  # This raises.
        return func(*args, **kwargs)
