"""CTC turns NaN on targets that fit their clips, until their repeats are counted.

The clips are named and set aside, with that reason. One NaN gradient does not reproduce, so its
step is redone and recorded.

    harness run examples/infeasible_ctc.py
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

REPEATING = [40, 170]

torch.manual_seed(0)
texts = torch.rand(320, 9).argsort(1)[:, :8] + 1  # Eight different letters, for twelve frames.
texts[REPEATING] = 3  # With a blank between each two of them, these need fifteen.
sounds = torch.randn(10, 32)[texts[:, torch.arange(12) * 2 // 3]]
data = TensorDataset(sounds + torch.randn_like(sounds), texts)
model = nn.Linear(32, 10)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
criterion = nn.CTCLoss()
# This stands in for a faulty kernel, which no redo puts back.
model.bias.register_hook(lambda gradient: gradient * float(os.environ.pop("GLITCH", "1")))

for epoch in range(4):
    if epoch == 2:
        os.environ["GLITCH"] = "nan"
    for clips, targets in DataLoader(data, batch_size=16, shuffle=True):
        log_probs = model(clips).log_softmax(-1).transpose(0, 1)
        loss = criterion(log_probs, targets, [12] * len(clips), [8] * len(clips))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
