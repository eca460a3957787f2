"""Your own loop, with a guard. One of its synthetic samples holds a NaN."""

from typing import Any

import torch
from torch import Tensor, nn

import harness


def loss_fn(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def main() -> harness.Summary:
    torch.manual_seed(0)
    data = [(torch.randn(8) + i % 2, i % 2) for i in range(1000)]
    data[7][0][0] = float("nan")
    loader: Any = torch.utils.data.DataLoader(data, batch_size=50, shuffle=True)  # type: ignore[arg-type]
    model = nn.Linear(8, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    with harness.Guard(model, optimizer, loss_fn, loader) as guard:
        for epoch in range(guard.epoch, 5):
            losses = list(guard)
            scheduler.step()
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
    return guard.summary


if __name__ == "__main__":
    main()
