"""What a loss may be divided by. These are only candidates, which parts.py tries."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.data.samples import Batch
from harness.state.schemas import Weighing
from harness.tensors import nest


def guesses(fields: dict[str, Tensor]) -> Iterator[Weighing]:
    """A loss may be divided by a mask's sum, by lengths, or by the targets that are no padding."""
    for field, values in fields.items():
        if values.isnan().any():
            yield {"by": "finite", "field": field}
        for is_shifted in (False, True)[: values.ndim]:
            if values.min() >= 0:
                yield {"by": "total", "field": field, "is_shifted": is_shifted}
            for ignored in () if values.is_floating_point() else {0, int(values.flatten()[-1])}:
                yield _by_targets(field, is_shifted, ignored)
            if values.min() < 0 and not values.is_floating_point():
                yield _by_targets(field, is_shifted, int(values.min()))


def is_a_guess(weighing: Weighing) -> bool:
    """Whether `guesses` proposed this weighing from the batch's fields alone.

    A weighing that `LossWatch` read from a real loss call always has the key "class_weights".
    """
    return "field" in weighing and "class_weights" not in weighing


def _by_targets(field: str, is_shifted: bool, ignored: int) -> Weighing:
    return {"by": "targets", "field": field, "is_shifted": is_shifted, "ignored": ignored}


class LossWatch(TorchFunctionMode):
    """Reads from a call of torch's classification losses what they divide by."""

    def __init__(self) -> None:
        super().__init__()
        self.fields: dict[str, Tensor] = {}
        self.weighings: list[Weighing] = []

    def of(self, batch: Batch) -> "LossWatch":
        tensors = nest.tensors(batch.parts[0])
        real = ((name, t) for name, t in tensors if t.layout == torch.strided and t.numel())
        self.fields = {name: t.detach().cpu().clone() for name, t in real if not t.is_complex()}
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean":
            self._note(args[1].detach().cpu(), kwargs["ignore_index"], kwargs["weight"])
        return func(*args, **kwargs)

    def _note(self, targets: Tensor, ignored: int, class_weights: Tensor | None) -> None:
        counted = targets[targets != ignored].tolist()
        for field, values in self.fields.items():
            for is_shifted in (False, True)[: 0 if values.is_floating_point() else values.ndim]:
                own = values[..., 1:] if is_shifted else values
                if sorted(own[own != ignored].tolist()) == sorted(counted):
                    table = None if class_weights is None else class_weights.tolist()
                    weighing = _by_targets(field, is_shifted, ignored)
                    weighing["class_weights"] = table
                    self.weighings += [weighing] * (weighing not in self.weighings)
