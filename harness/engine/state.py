"""Everything that a step changes, and so everything that a snapshot holds.

Random generators, the data position and the schedule are missing because each is a function
of the step number.
"""

import copy
import hashlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness import nest
from harness.config import Settings
from harness.numerics.averaging import WeightAverage
from harness.numerics.clipping import Clipper
from harness.numerics.precision import INITIAL_SCALE, LossScale

Snapshot = dict[str, Any]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class ModelState:
    """A model's state_dict, with the non-persistent buffers that it leaves out."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def state_dict(self) -> dict[str, Any]:
        weights = self.model.state_dict()
        others = {name: b for name, b in self.model.named_buffers() if name not in weights}
        return {"weights": weights, "other_buffers": others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["weights"])
        for name, buffer in self.model.named_buffers():
            saved = state["other_buffers"].get(name)
            if saved is not None and saved.shape == buffer.shape:  # A cache may have grown.
                buffer.detach().copy_(saved)


class TrainState:
    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, settings: Settings
    ) -> None:
        self.step = 0  # Steps committed, which is also the number of the next one.
        self.model = model
        self.optimizer = optimizer
        floor = settings.trainer.min_loss_scale
        self.loss_scale = LossScale(floor, max(floor, INITIAL_SCALE))
        self.clipper = Clipper(settings.clip)
        self.average = WeightAverage(model, settings.trainer.average_decay)
        self.parts: dict[str, Stateful] = {
            "model": ModelState(model),
            "optimizer": optimizer,
            "loss_scale": self.loss_scale,
            "clipper": self.clipper,
            "average": self.average,
        }
        # Attention masks and the bounds of quantisation observers are infinite from the start.
        self._born_non_finite = set(nest.non_finite(dict(model.named_buffers())))

    def register(self, **parts: Stateful) -> None:
        self.parts.update(parts)

    def snapshot(self) -> Snapshot:
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        return nest.host_copy({"step": self.step} | parts)

    def restore(self, snapshot: Snapshot) -> None:
        self.step = snapshot["step"]
        for name, part in self.parts.items():
            # An optimizer would go on to update the very tensors that it is given.
            saved = copy.deepcopy(snapshot[name]) if part is self.optimizer else snapshot[name]
            part.load_state_dict(saved)

    def non_finite(self) -> list[str]:
        """The weights, buffers and optimizer state that hold a NaN or an infinity."""
        names: dict[Tensor, str] = {param: name for name, param in self.model.named_parameters()}
        buffers = dict(self.model.named_buffers())
        moments = {names.get(p, i): s for i, (p, s) in enumerate(self.optimizer.state.items())}
        return nest.non_finite(
            dict(self.model.named_parameters())
            | {name: b for name, b in buffers.items() if name not in self._born_non_finite}
            | {"optimizer": moments, "average": self.average.state_dict()}
        )


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """A function that puts the buffers back. A forward pass changes them before any verdict."""
    saved = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]

    def restore() -> None:
        for module, name, buffer, values in saved:
            buffer.data = values.clone()
            module._buffers[name] = buffer  # The module may have replaced it.

    return restore


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
