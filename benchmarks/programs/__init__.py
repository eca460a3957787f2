"""Small programs whose fault is their own: no injector, and only synthetic data."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader


@dataclass
class Program:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[Any, Any], Tensor]
    data: Any  # Map-style.
    batch_size: int = 16
    steps: int = 300
    shuffle: bool = True
    clip: float | None = 1.0
    precision: str = "fp32"
    valid: Any = None
    metrics: Callable[[Any, Any], dict[str, Tensor]] | None = None
    bad: Collection[int] = ()  # The samples that are really broken. All others are healthy.
    own_loop: bool = False  # Under `harness.Guard` with a DataLoader, and not `harness.fit`.

    def loader(self) -> DataLoader[Any]:
        order = torch.Generator().manual_seed(0)
        return DataLoader(self.data, self.batch_size, self.shuffle, generator=order)


@dataclass(frozen=True)
class Truth:
    """A program's right outcome, which is fixed before the harness first runs it."""

    build: Callable[[], Program]
    causes: tuple[str, ...]  # The true cause, and any other that is as true. "none": no fault.
    names: str  # A regular expression that the report has to match, such as the operation.


PROGRAMS: dict[str, Truth] = {}


def truth(*causes: str, names: str = "") -> Callable[[Callable[[], Program]], Any]:
    def register(build: Callable[[], Program]) -> Callable[[], Program]:
        PROGRAMS[build.__name__] = Truth(build, causes, names)
        return build

    return register


def plain_losses(program: Program) -> Iterator[float]:
    """Train in a plain loop, which heals nothing."""
    model, optimizer, loader = program.model, program.optimizer, program.loader()
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(program.precision)
    scaler = torch.amp.GradScaler("cpu", enabled=program.precision == "fp16")
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(batches, program.steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = program.loss(model, batch).mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if program.clip:
            nn.utils.clip_grad_norm_(model.parameters(), program.clip)
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()
