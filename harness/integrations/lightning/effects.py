"""What a `training_step` collects for the end of the epoch: torchmetrics, and plain lists."""

import copy
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from harness.step.journal import SideEffects

BOOKKEEPING = "_update_count", "_forward_cache", "_computed"  # Of a Metric, besides its state.
# `forward` changes these while it runs, and an exception leaves them so.
FLAGS = "_to_sync", "_should_unsync", "_enable_grad", "compute_on_cpu"


class ModuleEffects(SideEffects):
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._metrics = [each for each in module.modules() if isinstance(each, Metric)]
        self.mark()

    def mark(self) -> None:
        self._start = self._metric_states()
        lists = [value for value in vars(self.module).values() if type(value) is list]
        self._lengths_at_start = self._lengths = [(each, len(each)) for each in lists]

    def rewind(self) -> Any:
        """The lists stay as they are until `settle`, since the step may read them too."""
        effects = self._metric_states(), [each[length:] for each, length in self._lengths]
        self._lengths = [(each, len(each)) for each, _ in self._lengths]
        self._load(self._start)
        return effects

    def settle(self, effects: Any) -> None:
        states, tails = effects or (self._start, [()] * len(self._lengths))
        self._load(states)
        for (each, length), tail in zip(self._lengths_at_start, tails, strict=True):
            each[length:] = tail
        self._lengths = self._lengths_at_start

    def _metric_states(self) -> list[dict[str, Any]]:
        return [
            {
                name: _copy(getattr(each, name))
                for name in (*each.metric_state, *BOOKKEEPING, *FLAGS)
            }
            for each in self._metrics
        ]

    def _load(self, states: list[dict[str, Any]]) -> None:
        for metric, state in zip(self._metrics, states, strict=True):
            for name, value in state.items():
                setattr(metric, name, _copy(value))


def _copy(value: Any) -> Any:
    """A metric adds to its tensors and lists in place."""
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
