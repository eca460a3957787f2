"""The loop multiplies the weights by a statistic at every step, until they overflow.

No LR can cure that. The run stops, and names the layers, their growth and the line.

    harness run examples/growing_weights.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
classes = torch.arange(512) % 4
data = TensorDataset(torch.randn(512, 3, 8, 8) + classes.view(-1, 1, 1, 1) / 2, classes)
model = nn.Sequential(
    *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(128, 4)),
)
optimizer = torch.optim.SGD(model.parameters(), 1e-2)

for epoch in range(4):
    for images, labels in DataLoader(data, batch_size=32, shuffle=True):
        for layer in model:
            if isinstance(layer, nn.Conv2d):
                layer.weight.data.mul_(images.abs().max())
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
