"""One loop, with its step inline or in a function. It takes a turn for each byte that it reads."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.setups import cnn
from benchmarks.turns import TURN_STEPS

BATCH_SIZE = 120


def set_up() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = cnn()
    return model, torch.optim.AdamW(model.parameters(), 1e-4)


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    """Of synthetic images. Prints the seconds that each turn took."""
    images, labels = torch.randn(4096, 1, 28, 28), torch.randint(10, (4096,))
    while os.read(0, 1):
        start = time.perf_counter()
        for rows in torch.randint(len(images), (TURN_STEPS, BATCH_SIZE)):
            yield images[rows], labels[rows]
        print(time.perf_counter() - start, flush=True)


def inline() -> None:
    model, optimizer = set_up()
    for x, y in batches():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()


def in_a_function(protect: Callable[..., Any]) -> None:
    model, optimizer = set_up()

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    with protect(train_step, quiet=True) as step:
        for x, y in batches():
            step(x, y)


if __name__ == "__main__":
    inline()
