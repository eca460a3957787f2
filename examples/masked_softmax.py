"""Anomaly mode blames the backward pass. The NaN comes from a softmax over an empty sequence.

One sample in five is empty, too many to set aside, so the run stops and names the line.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness


class AttentionPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Linear(8, 1)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        padding = torch.arange(tokens.shape[1]) >= lengths[:, None]
        scores = self.score(tokens)[..., 0].masked_fill(padding, -torch.inf)
        weights = F.softmax(scores, dim=-1)
        return (weights[..., None] * tokens).sum(1)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pool = AttentionPool()
        self.head = nn.Linear(8, 2)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        return self.head(self.pool(tokens, lengths))


def loss_fn(model: nn.Module, batch: list[Tensor]) -> Tensor:
    tokens, lengths, labels = batch
    return F.cross_entropy(model(tokens, lengths), labels)


def main() -> None:
    torch.manual_seed(0)
    data = [(torch.randn(6, 8) + index % 2, index % 5, index % 2) for index in range(400)]
    model = Classifier()
    harness.fit(model, torch.optim.AdamW(model.parameters(), 1e-2), loss_fn, data, batch_size=16)


if __name__ == "__main__":
    with contextlib.suppress(harness.TrainingFailed):  # The console has shown the verdict.
        main()
