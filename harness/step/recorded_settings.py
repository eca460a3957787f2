"""What a user's own loop had set before each step, recorded so that a replay can set it again."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from harness.data.samples import Batch
from harness.state.generators import RandomState
from harness.state.objects import ExtraState, version
from harness.state.parts import all_parameters
from harness.step.settings import StepSettings

LR_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")  # Schedulers add all but the first to a group.


class RecordedSettings(StepSettings):
    """The generators, the hyperparameters, train or eval mode, and what is frozen.

    Their present values are a part of the registry. A step's record also has what the loop did
    to the gradients and to the `objects` since the step before.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        random: RandomState,
        objects: ExtraState,
    ) -> None:
        self.random = random
        self.objects = objects
        self._optimizers = optimizers
        self.read_base_lrs()
        self.records: dict[int, dict[str, Any]] = {}  # By step.
        self.lrs: list[float] = []  # By step, of the first group.
        self._bytes = 0  # Of all the objects' states that were ever recorded.
        self._bytes_before: dict[int, int] = {}  # The same count at each step.
        self._modules = list(model.modules())
        self._params = all_parameters(model, optimizers)
        self._current: int | None = None  # The step whose record equals the present values.
        self._update_lrs: dict[int, dict[tuple[int, int], list[float | None]]] = {}
        self._updates: Counter[int] = Counter()  # By optimizer, in the running attempt.
        self.mark()

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Looked up each time, because an optimizer's `load_state_dict` replaces them."""
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def read_base_lrs(self) -> None:
        self.base_lrs = [float(group.get("initial_lr", group["lr"]) or 0) for group in self.groups]

    @property
    def peak_lr(self) -> float:
        return max(self.lrs, default=self.base_lrs[0])

    def relative_lr(self, step: int) -> float:
        return self.lrs[step]

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": self.random.state_dict(),
            "groups": list(map(_hyperparameters, self.groups)),
            "training": [module.training for module in self._modules],
            "trainable": [param.requires_grad for param in self._params],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._current = None
        self.random.load_state_dict(state["random"])
        for group, values in zip(self.groups, state["groups"], strict=False):
            group.update(_hyperparameters(values))
        for module, training in zip(self._modules, state["training"], strict=True):
            if module.training != training:
                module.training = training
        for param, trainable in zip(self._params, state["trainable"], strict=True):
            param.requires_grad_(trainable)

    def mark(self) -> None:
        """The user's loop takes over. `capture` will tell what it has changed since."""
        self.objects.mark()
        self._gradient_writes = [None if p.grad is None else version(p.grad) for p in self._params]
        self._weight_writes = sum(map(version, self._params))

    def capture(self) -> dict[str, Any]:
        pairs = zip(self._params, self._gradient_writes, strict=True)
        return self.state_dict() | {
            "objects": self.objects.changes(),
            # Both kinds of `zero_grad`: None for no gradient, and True for one written in place.
            "zeroed": [None if p.grad is None else version(p.grad) != old for p, old in pairs],
            "wrote_weights": sum(map(version, self._params)) != self._weight_writes,
        }

    def apply(self, record: dict[str, Any]) -> None:
        self.load_state_dict(record)
        self.objects.load_state_dict(record["objects"])
        for param, zeroed in zip(self._params, record["zeroed"], strict=True):
            if zeroed is None:
                param.grad = None
            elif zeroed and param.grad is not None:
                param.grad.zero_()
        torch.clear_autocast_cache()  # Inside the loop's own autocast, it holds the old weights.

    def resume(self, record: dict[str, Any], lrs: list[float], base_lrs: list[float]) -> None:
        """Apply a saved record. If the user has given other `base_lrs` since, scale all by them."""
        self.apply(record)
        ratios = [
            new / old if old else 1.0 for new, old in zip(self.base_lrs, base_lrs, strict=True)
        ]
        self.lrs = [lr * ratios[0] for lr in lrs]
        if base_lrs == self.base_lrs:
            return
        for group, ratio in zip(self.groups, ratios, strict=True):
            group.update({k: group[k] * ratio for k in LR_KEYS if group.get(k) is not None})
        for each in self.objects.objects:
            if isinstance(each, LRScheduler):
                initial = [group.get("initial_lr") for group in each.optimizer.param_groups]
                each.load_state_dict(_with_base_lrs(each.state_dict(), initial))

    def record(self, step: int, record: dict[str, Any]) -> None:
        """`record` has just been captured."""
        self.records[step], self._current = record, step
        self._bytes_before[step] = self._bytes
        self._bytes += sum(state["bytes"] for state in record["objects"] if state)
        self.lrs.append(float(self.groups[0]["lr"] or 0))

    def prepare(self, step: int, batch: Batch) -> None:
        record = self.records[step]
        if self._current != step:
            self.apply(record)
        self._current = None
        self._updates.clear()
        if not batch.parts:
            # Move the generators on, or a step that draws its own batch would draw it again.
            self.random.load_state_dict(record.get("random_after", record["random"]))
        elif batch.origin not in (None, step):
            self.random.load_state_dict(self.records[batch.origin]["random"])

    def rejected(self, step: int) -> None:
        self.records[step].setdefault("random_after", self.random.state_dict())
        self.apply(self.records[step])

    @contextmanager
    def updating(self, optimizer: Optimizer, step: int, scale: float) -> Iterator[None]:
        """A scheduler computes from the LR that it last set, so it must never see the backoff."""
        groups, key = optimizer.param_groups, (id(optimizer), self._updates[id(optimizer)])
        self._updates[id(optimizer)] += 1
        own = [group.get("lr") for group in groups]
        # A step may set its LR from a variable that has moved on by the time of a replay.
        recorded = self._update_lrs.setdefault(step, {})
        lrs = recorded.setdefault(key, [None if lr is None else float(lr) for lr in own])
        if optimizer is self._optimizers[0]:
            self.lrs[step] = lrs[0] or 0.0
        changed = [i for i, lr in enumerate(lrs) if lr is not None and lr * scale != own[i]]
        for index in changed:
            groups[index]["lr"] = (lrs[index] or 0) * scale
        try:
            yield
        finally:
            for index in changed:
                groups[index]["lr"] = own[index]

    def bytes_since(self, step: int) -> int:
        return self._bytes - self._bytes_before.get(step, self._bytes)

    def forget_before(self, step: int) -> None:
        for old in [old for old in self.records if old < step]:
            del self.records[old], self._bytes_before[old]
            self._update_lrs.pop(old, None)


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """Clone: a scheduler changes a tensor LR in place."""
    return {k: v.clone() if type(v) is Tensor else v for k, v in group.items() if k != "params"}


def _with_base_lrs(state: Any, lrs: list[Any]) -> Any:
    """A scheduler's state, with these base LRs also in the schedulers that it chains."""
    if type(state) is dict:
        return {k: lrs if k == "base_lrs" else _with_base_lrs(v, lrs) for k, v in state.items()}
    return [_with_base_lrs(each, lrs) for each in state] if type(state) is list else state
