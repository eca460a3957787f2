"""Learnable data sets and short loops. All draw from torch's global generator."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import harness
from harness import Summary

Batch = Sequence[Tensor]

SAMPLES = 640
BATCH_SIZE = 32
STEPS = 80


def blobs(features: int = 16, classes: int = 4, samples: int = SAMPLES) -> TensorDataset:
    """Points around one centre for each class."""
    labels = torch.randint(classes, (samples,))
    return TensorDataset(
        0.7 * (torch.randn(classes, features)[labels] + torch.randn(samples, features)), labels
    )


def plane(features: int = 16) -> TensorDataset:
    """Points with a noisy linear target of shape [N]."""
    x = torch.randn(SAMPLES, features)
    return TensorDataset(x, x @ torch.randn(features) / features**0.5 + 0.1 * torch.randn(SAMPLES))


def images(size: int = 8, classes: int = 4) -> TensorDataset:
    """Noisy RGB images in [0, 1], with one coarse pattern for each class."""
    labels = torch.randint(classes, (SAMPLES,))
    patterns = F.interpolate(torch.randn(classes, 3, 2, 2), size=size)
    return TensorDataset((patterns[labels] + torch.randn(SAMPLES, 3, size, size)).sigmoid(), labels)


def tokens(vocabulary: int = 32, length: int = 12) -> TensorDataset:
    """Ids that count upwards and wrap around, and the id that follows each."""
    ids = (torch.randint(vocabulary, (SAMPLES, 1)) + torch.arange(length + 1)) % vocabulary
    return TensorDataset(ids[:, :-1].clone(), ids[:, 1:].clone())


def mlp(inputs: int = 16, outputs: int = 4) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def adam(model: nn.Module, lr: float = 3e-3) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=lr)


def classify(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def batches(data: TensorDataset, size: int = BATCH_SIZE) -> Iterator[Batch]:
    """Shuffled batches for one run."""
    loader = DataLoader(data, size, shuffle=True)
    return islice((batch for _ in range(STEPS) for batch in loader), STEPS)


def protected(
    train_step: Callable[..., Any],
    objects: Sequence[Any],
    data: TensorDataset,
    batch_size: int = BATCH_SIZE,
    **options: Any,
) -> Summary:
    """Call `train_step` with the tensors of each batch, under `harness.protect`."""
    with harness.protect(train_step, *objects, **options) as step:
        for batch in batches(data, batch_size):
            step(*batch)
    assert step.summary is not None
    return step.summary


def guarded(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: Callable[..., Any],
    data: TensorDataset,
    batch_size: int = BATCH_SIZE,
    after_step: Callable[[], object] = lambda: None,
    after_epoch: Callable[[], object] = lambda: None,
    **options: Any,
) -> Summary:
    """Train for whole epochs under `harness.Guard`."""
    loader = DataLoader(data, batch_size, shuffle=True)
    with harness.Guard(model, optimizer, loss_fn, loader, **options) as guard:
        for _ in range(STEPS // len(loader)):
            for _loss in guard:
                after_step()
            after_epoch()
    assert guard.summary is not None
    return guard.summary
