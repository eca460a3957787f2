"""What a user's own loop had set before each step, recorded so that a replay can set it again."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from harness.data.samples import Batch
from harness.state.found.program import Program
from harness.state.generators import RandomState
from harness.state.objects import ExtraState, versions
from harness.state.parts import all_parameters, gradients_of
from harness.step.settings import StepSettings

LR_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")  # Schedulers add all but the first to a group.


@dataclass
class _Notes:
    """What only this process needs to know of a step."""

    bytes_before: int  # Of all earlier records.
    autocast: torch.dtype | None  # The loop's own, around the step.
    # The LRs of each update, by its optimizer's id and its number in the step.
    lrs: dict[tuple[int, int], list[float | None]] = field(default_factory=dict)
    random_after: dict[str, Any] | None = None  # The generators after its first failed attempt.


class RecordedSettings(StepSettings):
    """The generators, the hyperparameters, train or eval mode, and what is frozen.

    Their present values are a part of the registry. A step's record also has what the loop did
    to the gradients and to the `objects` since the step before. The `program` has the rest.
    """

    def __init__(self, program: Program, random: RandomState, objects: ExtraState) -> None:
        self.program = program
        self.random = random
        self.objects = objects
        # A record of an average would bring back the weights that a rollback has undone.
        objects.leave_out(program.tensors.is_like_a_weight)
        self._optimizers = program.search.optimizers
        self.records: dict[int, dict[str, Any]] = {}  # By step, as a checkpoint stores them.
        self.lrs: list[float] = []  # By step, of the first group.
        self._notes: dict[int, _Notes] = {}  # By step.
        self._bytes = 0  # Of all the objects' states that were ever recorded.
        self._updates: Counter[int] = Counter()  # By optimizer, in the running attempt.
        self.read_parameters()

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Looked up each time, because an optimizer's `load_state_dict` replaces them."""
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def read_parameters(self) -> None:
        model = self.program.search.model
        self._modules = list(model.modules())
        self._params = all_parameters(model, self._optimizers)
        self.mark()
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
            "training": list(map(attrgetter("training"), self._modules)),
            "trainable": list(map(attrgetter("requires_grad"), self._params)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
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
        self._gradient_writes = versions(gradients_of(self._params))

    def capture(self) -> dict[str, Any]:
        writes = versions(gradients_of(self._params))
        if writes == self._gradient_writes and None not in writes:
            zeroed: list[bool | None] = [False] * len(writes)
        else:
            pairs = zip(writes, self._gradient_writes, strict=True)
            zeroed = [None if now is None else now != old for now, old in pairs]
        return self.state_dict() | {
            "objects": self.objects.changes(),
            # Both kinds of `zero_grad`: None for no gradient, and True for one written in place.
            "zeroed": zeroed,
        }

    def apply(self, step: int) -> None:
        self.set_as_in(self.records[step])

    def set_as_in(self, record: dict[str, Any]) -> None:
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
        self.set_as_in(record)
        self.mark()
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
        self.records[step] = record
        self._notes[step] = _Notes(self._bytes, _autocast(self.random.device.type))
        self._bytes += sum(state["bytes"] for state in record["objects"] if state)
        self._bytes += self.program.gaps.bytes_in(step)
        self.lrs.append(float(self.groups[0]["lr"] or 0))

    def prepare(self, step: int, batch: Batch) -> None:
        self._updates.clear()
        if not batch.parts:
            # Move the generators on, or a step that draws its own batch would draw it again.
            after = self._notes[step].random_after
            self.random.load_state_dict(after or self.records[step]["random"])
        elif batch.origin not in (None, step):
            self.random.load_state_dict(self.records[batch.origin]["random"])

    def repeating(self, step: int) -> AbstractContextManager:
        device, then = self.random.device.type, self._notes[step].autocast
        if then == _autocast(device):
            return nullcontext()
        return torch.autocast(device, then, enabled=then is not None)

    def rejected(self, step: int) -> None:
        notes = self._notes[step]
        notes.random_after = notes.random_after or self.random.state_dict()

    @contextmanager
    def updating(self, optimizer: Optimizer, step: int, scale: float) -> Iterator[None]:
        """Apply the LR backoff `scale` during this update only.

        A scheduler computes the next LR from the one that it last set, so it must never see the
        backoff.
        """
        self.program.tensors.keep_thawed(optimizer)
        groups, key = optimizer.param_groups, (id(optimizer), self._updates[id(optimizer)])
        self._updates[id(optimizer)] += 1
        own = [group.get("lr") for group in groups]
        # A step may set its LR from a variable that has moved on by the time of a replay.
        recorded = self._notes[step].lrs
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
        return self._bytes - self._notes[step].bytes_before if step in self._notes else 0

    def forget_before(self, step: int) -> None:
        for old in [old for old in self.records if old < step]:
            del self.records[old]
            self._notes.pop(old, None)


def _autocast(device: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """Clone: a scheduler changes a tensor LR in place."""
    return {k: v.clone() if type(v) is Tensor else v for k, v in group.items() if k != "params"}


def _with_base_lrs(state: Any, lrs: list[Any]) -> Any:
    """A scheduler's state, with these base LRs also in the schedulers that it chains."""
    if type(state) is dict:
        return {k: lrs if k == "base_lrs" else _with_base_lrs(v, lrs) for k, v in state.items()}
    return [_with_base_lrs(each, lrs) for each in state] if type(state) is list else state
