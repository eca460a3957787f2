"""A LightningModule on Fashion-MNIST: at its tuned LR, and at 100 times that.

python -m examples.lightning_high_lr
"""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FashionMNIST

from harness.integrations.lightning import Trainer  # In place of Lightning's own.

TUNED_LR = 1e-2  # The best of 1e-3, 3e-3, 1e-2 and 3e-2, on held-out training images.


class Classifier(pl.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.network = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def images(train: bool) -> TensorDataset:
    data = FashionMNIST("runs/data", train, download=True)
    return TensorDataset((data.data[:, None] / 255 - 0.286) / 0.353, data.targets)


def accuracy(lr: float, seed: int = 0) -> float:
    pl.seed_everything(seed)
    train, test = images(train=True), images(train=False)
    trainer = Trainer(max_epochs=1, default_root_dir="runs/lightning")
    trainer.fit(module := Classifier(lr), DataLoader(train, 64, shuffle=True))
    return 100 * trainer.test(module, DataLoader(test, 500), verbose=False)[0]["accuracy"]


if __name__ == "__main__":
    tuned, healed = accuracy(TUNED_LR), accuracy(100 * TUNED_LR)
    print(f"Accuracy: {tuned:.1f}% at the tuned LR, and {healed:.1f}% at 100 times that.")
