"""Binary cross-entropy asserts that its input lies outside [0, 1], for one of two reasons.

If the LR is too high, the activations overflow: the run backs off and finishes. If the head, which
is part softmax and part sigmoid, glitches once, the step is redone.

    harness run examples/bce_assertion.py --lr 10
    harness run examples/bce_assertion.py --glitch
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--glitch", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
signals = torch.randn(512, 1, 16)
kinds = F.one_hot(signals[:, 0, :3].argmax(1), 3)
data = TensorDataset(signals, torch.cat([kinds, signals[:, 0, 3:5] > 0], dim=1).float())
model = nn.Sequential(nn.Conv1d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5))
optimizer = torch.optim.Adam(model.parameters(), args.lr)

for epoch in range(20):
    if args.glitch and epoch == 5:
        os.environ["GLITCH"] = "1"  # It stands in for a faulty device, which no redo puts back.
    for inputs, targets in DataLoader(data, batch_size=32, shuffle=True):
        logits = model(inputs)
        odds = logits[:, :3].exp()
        p = torch.cat([odds / odds.sum(1, keepdim=True), logits[:, 3:].sigmoid()], dim=1)
        loss = F.binary_cross_entropy(p + int(os.environ.pop("GLITCH", "0")), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"loss {loss.item():.3f}")
