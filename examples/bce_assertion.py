"""Binary cross-entropy asserts that its input lies outside [0, 1]. Twice, for two reasons.

In the first run the LR is too high and the activations overflow: it backs off and finishes. In
the second, a head that is part softmax and part sigmoid glitches once: the step is redone.
"""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness


def run(lr: float, glitch_at: int | None) -> harness.Summary:
    torch.manual_seed(0)
    inputs = torch.randn(512, 1, 16)
    kinds = F.one_hot(inputs[:, 0, :3].argmax(1), 3)
    targets = torch.cat([kinds, inputs[:, 0, 3:5] > 0], dim=1).float()
    model = nn.Sequential(nn.Conv1d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5))
    os.environ["CALLS"] = "0"  # A redo puts Python's variables back, and would repeat the glitch.

    def loss_fn(model: nn.Module, batch: list[Tensor]) -> Tensor:
        logits = model(batch[0])
        odds = logits[:, :3].exp()
        p = torch.cat([odds / odds.sum(1, keepdim=True), logits[:, 3:].sigmoid()], dim=1)
        calls = int(os.environ["CALLS"])
        os.environ["CALLS"] = str(calls + 1)
        return F.binary_cross_entropy(p + (calls == glitch_at), batch[1])

    optimizer = torch.optim.Adam(model.parameters(), lr)
    data = list(zip(inputs, targets, strict=True))
    return harness.fit(model, optimizer, loss_fn, data, max_epochs=20)


def main() -> tuple[harness.Summary, harness.Summary]:
    return run(lr=10.0, glitch_at=None), run(lr=3e-3, glitch_at=70)


if __name__ == "__main__":
    main()
