"""A model of your own for our vision recipe, and a whole recipe of your own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import harness


def perceptron(num_classes: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(3 * 32 * 32, width), nn.GELU(), nn.Linear(width, num_classes)
    )


@dataclass
class Points(harness.Samples):
    """Synthetic points of a sine curve."""

    count: int
    noise: float

    def __len__(self) -> int:
        return self.count

    def load(self, index: int, augment: bool) -> tuple[Tensor, Tensor]:
        x = torch.tensor([6 * index / self.count - 3])
        return x, x.sin() + augment * self.noise * torch.randn(1)


@dataclass
class Regression(harness.Task):
    model: nn.Module

    def loss(self, batch: list[Tensor]) -> Tensor:
        return (self.model(batch[0]) - batch[1]).square().sum(1)


@dataclass
class Curve(harness.Recipe):
    noise: float

    def read(self, data: Any) -> harness.Corpus:
        return harness.Corpus(Points(1000, self.noise), Points(99, 0))

    def build(self, make_model: Callable[..., nn.Module], labels: Any) -> harness.Task:
        return Regression(nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)))
