"""The loop multiplies the weights by a statistic at every step, until they overflow.

No LR can cure that. The run stops, and names the layers, their growth and the line.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness


def loss_fn(model: nn.Sequential, batch: list[Tensor]) -> Tensor:
    images, labels = batch
    for layer in model:
        if isinstance(layer, nn.Conv2d):
            layer.weight.data.mul_(images.abs().max())
    return F.cross_entropy(model(images), labels)


def main() -> None:
    torch.manual_seed(0)
    data = [(torch.randn(3, 8, 8) + index % 4 / 2, index % 4) for index in range(512)]
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128, 4)),
    )
    harness.fit(model, torch.optim.SGD(model.parameters(), 1e-2), loss_fn, data)


if __name__ == "__main__":
    with contextlib.suppress(harness.TrainingFailed):  # The console has shown the verdict.
        main()
