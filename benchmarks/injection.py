"""Faults that any trainer can be given: they live in the data set and in the loss function."""

import math
import random
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.setups import STEPS, Pair, Setup

FAULTS = {
    "none": "none",
    "nan_input": "NaN value in 1% of inputs",
    "bad_label": "label out of range in 0.2%",
    "unreadable": "0.2% fail to load",
    "nan_gradient": "NaN gradient twice",
    "nan_weight": "NaN written into a weight",
    "oom_once": "out of memory once",
    "memory_limit": "only half a batch fits, from mid-run",
    "fragile_op": "sqrt(0) for one sample, three times",
    "fp16_overflow": "fp16 with overflowing gradients",
    "three_faults": "NaN inputs, a NaN weight and the memory limit",
    "blown_layer": "one layer's weights x 1000",
    "late_outlier": "one input value of 1e6, 20 steps from the end",
}
SHARES = {"nan_input": 0.01, "three_faults": 0.01, "bad_label": 0.002, "unreadable": 0.002}


class FaultyData(torch.utils.data.Dataset[Pair]):
    def __init__(self, setup: Setup, fault: str) -> None:
        self.items = setup.data()
        self.fault = fault
        count = math.ceil(SHARES.get(fault, 0) * len(self.items))
        self.bad = set(random.Random(0).sample(range(len(self.items)), count))
        self.loaded: set[int] = set()
        self.strike_next = False

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Pair:
        if self.strike_next:
            self.strike_next = False
            self.bad.add(index)
        self.loaded.add(index)
        x, y = self.items[index]
        if index not in self.bad:
            return x, y
        if self.fault == "unreadable":
            raise OSError("truncated file")
        if self.fault == "bad_label":
            return x, y + 100
        x = x.clone()
        x.view(-1)[x.numel() // 2 + 14] = 1e6 if self.fault == "late_outlier" else math.nan
        return x, y


def faulty_loss(setup: Setup, fault: str, data: FaultyData) -> Callable[[Any, Any], Tensor]:
    """No rollback rewinds a faulty device. Healing does not look into a `Future`, either."""
    hidden: Future[_FaultyLoss] = Future()
    hidden.set_result(_FaultyLoss(setup, fault, data))
    return lambda model, batch: hidden.result()(model, batch)


class _FaultyLoss:
    """Counts its calls, so that a one-off fault does not come back on a replay."""

    def __init__(self, setup: Setup, fault: str, data: FaultyData) -> None:
        self.loss: Callable[[Any, Any], Tensor] = setup.loss
        self.half_batch = setup.batch_size // 2
        self.fault = fault
        self.data = data
        self.calls = 0
        self.kink = torch.tensor(math.inf)

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        self.calls += 1
        fault, midway = self.fault, self.calls == STEPS // 2 + 10
        matrices = [param for param in model.parameters() if param.ndim > 1]
        weight = matrices[len(matrices) // 2]
        if midway and fault in ("nan_weight", "three_faults"):
            weight.data.view(-1)[0] = math.nan
        if midway and fault == "blown_layer":
            weight.data *= 1000
        limited = fault in ("memory_limit", "three_faults") and self.calls > STEPS // 2 + 30
        if (midway and fault == "oom_once") or (limited and len(batch[0]) > self.half_batch):
            raise torch.OutOfMemoryError("out of memory")
        if fault == "late_outlier" and self.calls == STEPS - 20:
            self.data.strike_next = True

        loss = self.loss(model, batch)
        if fault == "nan_gradient" and self.calls in (130, 270):
            loss.register_hook(lambda grad: grad * math.nan)
        if fault == "fragile_op":
            # The distance to a point that one sample hits exactly, at one set of weights.
            values = batch[0].flatten(1)[:, :400].double().sum(1) + weight.double().square().sum()
            if self.calls in (100, 200, 300):
                self.kink = values[0].detach()
            near = (values - self.kink).clamp(-1, 1)
            loss = loss + 0 * near.square().sqrt().sum().float()
        return loss
