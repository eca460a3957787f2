"""What most programs share: clusters of points, a small network, and cross-entropy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.programs import Program

Pairs = list[tuple[Tensor, Tensor]]


def clusters(size: int = 512, classes: int = 4, noise: float = 1.0) -> Pairs:
    labels = torch.arange(size) % classes
    points = 3 * torch.eye(classes, 16)[labels] + noise * torch.randn(size, 16)
    order = torch.randperm(size)
    return list(zip(points[order], labels[order], strict=True))


def sums(size: int = 512) -> Pairs:
    """For regression."""
    return [(x, x[:4].sum() + 0.1 * torch.randn(())) for x in torch.randn(size, 16)]


def mlp(outputs: int = 4, norm: bool = False) -> nn.Sequential:
    middle = nn.BatchNorm1d(32) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(16, 32), middle, nn.ReLU(), nn.Linear(32, outputs))


def entropy(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def squared_error(model: nn.Module, batch: Any) -> Tensor:
    return F.mse_loss(model(batch[0])[:, 0], batch[1])


def with_adam(model: nn.Module, loss: Any, data: Any, lr: float = 3e-3, **options: Any) -> Program:
    return Program(model, torch.optim.Adam(model.parameters(), lr), loss, data, **options)


def with_sgd(model: nn.Module, loss: Any, data: Any, lr: float, **options: Any) -> Program:
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    return Program(model, optimizer, loss, data, **options)
