"""Measurements of the model. They stay on the device until the step's one read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness import nest

READ_EVERY_STEPS = 5
READ_EVERY_STEP_UNTIL = 10  # A rate that is far too high shows within the first updates.


def is_due(step: int) -> bool:
    return step < READ_EVERY_STEP_UNTIL or step % READ_EVERY_STEPS == 0


def norms(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    with torch.no_grad():
        return list(torch._foreach_norm(tensors))


def read(groups: dict[str, list[Tensor]]) -> dict[str, list[float]]:
    """Bring groups of scalars to the host together, which on a GPU is a single sync."""
    scalars = [scalar for group in groups.values() for scalar in group]
    with torch.no_grad():
        values = iter(torch.stack(scalars).tolist() if scalars else ())
    return {name: [next(values) for _ in group] for name, group in groups.items()}


class Gauges:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.weights = {n: p for n, p in model.named_parameters() if p.is_floating_point()}
        self._norm_layers: dict[str, Any] = {
            name: module
            for name, module in model.named_modules()
            if isinstance(getattr(module, "running_var", None), Tensor)
        }
        self.norm_layer_names = list(self._norm_layers)

    def weight_norms(self) -> list[Tensor]:
        return norms(list(self.weights.values()))

    def variance_norms(self) -> list[Tensor]:
        return norms([layer.running_var for layer in self._norm_layers.values()])

    @contextmanager
    def output_spread(self, wanted: bool = True) -> Iterator[list[Tensor]]:
        """Collects how much the model's output differs between samples and positions."""
        spreads: list[Tensor] = []

        def measure(module: nn.Module, inputs: Any, output: Any) -> None:
            floats = (t for _, t in nest.tensors(output) if t.is_floating_point() and t.ndim)
            first = next(floats, None)
            if first is not None and not spreads and first.numel():
                rows = first.detach().float().reshape(-1, first.shape[-1] if first.ndim > 1 else 1)
                if len(rows) > 1:
                    spreads.append(rows.std(0).mean())

        hookable = not isinstance(self.model, torch.jit.ScriptModule)
        hook = self.model.register_forward_hook(measure) if wanted and hookable else None
        try:
            yield spreads
        finally:
            if hook:
                hook.remove()
