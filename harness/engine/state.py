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
        buffers = self.model.named_buffers(remove_duplicate=False)
        others = {name: buffer for name, buffer in buffers if name not in weights}
        return {"weights": weights, "other_buffers": others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = next(self.model.parameters(), torch.empty(0)).device
        for prefix, module in self.model.named_modules():
            for key, buffer in module._buffers.items():
                name = f"{prefix}.{key}" if prefix else key
                saved = state["weights"].get(name, state["other_buffers"].get(name))
                if buffer is None or saved is None or saved.shape != buffer.shape:
                    # A forward pass has filled or grown it.
                    module._buffers[key] = None if saved is None else saved.to(device, copy=True)
                elif name in state["other_buffers"]:
                    buffer.detach().copy_(saved)
        self.model.load_state_dict(state["weights"])


class OutsideParameters:
    """What the optimizer trains besides the model, such as a loss's own temperature."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        inside = set(model.parameters())
        self.params = [p for g in optimizer.param_groups for p in g["params"] if p not in inside]

    def state_dict(self) -> list[Tensor]:
        return self.params

    def load_state_dict(self, state: list[Tensor]) -> None:
        for param, saved in zip(self.params, state, strict=True):
            param.detach().copy_(saved)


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
            "outside_parameters": OutsideParameters(model, optimizer),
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

    def remember_buffers(self) -> Callable[[], None]:
        """A function that puts the buffers back: a forward pass changes them before any vote."""
        saved = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
        ]

        def restore() -> None:
            for module, name, buffer, values in saved:
                if buffer is not None and values is not None:
                    buffer.data = values.clone()
                module._buffers[name] = buffer  # The module may have replaced it.

        return restore

    def non_finite(self) -> list[str]:
        """The weights, buffers and optimizer state that hold a NaN or an infinity."""
        names: dict[Tensor, str] = {param: name for name, param in self.model.named_parameters()}
        buffers = dict(self.model.named_buffers())
        moments = {names.get(p, i): s for i, (p, s) in enumerate(self.optimizer.state.items())}
        return nest.non_finite(
            dict(self.model.named_parameters())
            | {name: b for name, b in buffers.items() if name not in self._born_non_finite}
            | {"optimizer": moments}
            | {name: self.parts[name].state_dict() for name in ("outside_parameters", "average")}
        )


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(
                tensor.cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()
