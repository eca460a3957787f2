"""Anomaly mode blames the backward pass. The NaN comes from a softmax over an empty sequence.

One sample in five is empty, too many to set aside, so the run stops and names the line.

    harness run examples/masked_softmax.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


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


torch.manual_seed(0)
numbers = torch.arange(400)
data = TensorDataset(torch.randn(400, 6, 8) + numbers[:, None, None] % 2, numbers % 5, numbers % 2)
model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

for epoch in range(3):
    for tokens, lengths, labels in DataLoader(data, batch_size=16, shuffle=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens, lengths), labels)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
