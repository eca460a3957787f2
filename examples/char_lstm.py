"""A character-level LSTM on synthetic text, trained with truncated backpropagation through time."""

from typing import Any

import torch
from torch import Tensor, nn

import harness
from examples.synthetic_text import ALPHABET, splits

BPTT, WIDTH, LAYERS, BATCH, DROPOUT = 24, 64, 2, 24, 0.2
TRAIN, HELD_OUT = splits(1500)
Hidden = tuple[Tensor, Tensor]


class CharLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), WIDTH)
        self.dropout = nn.Dropout(DROPOUT)
        self.lstm = nn.LSTM(WIDTH, WIDTH, LAYERS, dropout=DROPOUT)
        self.decoder = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, x: Tensor, hidden: Hidden) -> tuple[Tensor, Hidden]:
        output, hidden = self.lstm(self.dropout(self.embedding(x)), hidden)
        return self.decoder(self.dropout(output)).flatten(0, 1).log_softmax(1), hidden


def init_hidden() -> Hidden:
    return torch.zeros(LAYERS, BATCH, WIDTH), torch.zeros(LAYERS, BATCH, WIDTH)


def batchify(ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Time-first batches. Each column continues the same column of the batch before it."""
    columns = ids[: len(ids) // BATCH * BATCH].view(BATCH, -1).t().contiguous()
    inputs, targets = columns[:-1].split(BPTT), columns[1:].split(BPTT)
    return [(x, y.flatten()) for x, y in zip(inputs, targets, strict=True)]


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    model.eval()
    hidden, total, count = init_hidden(), 0.0, 0
    for x, y in batchify(HELD_OUT):
        log_probs, hidden = model(x, hidden)
        total += nn.functional.nll_loss(log_probs, y, reduction="sum").item()
        count += len(y)
    return total / count


def main(lr: float = 30.0, steps: int = 400, seed: int = 0, **options: Any) -> nn.Module:
    torch.manual_seed(seed)
    batches = batchify(TRAIN)
    model = CharLSTM()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)

    def train_step(x: Tensor, y: Tensor, hidden: Hidden) -> tuple[Tensor, Hidden]:
        optimizer.zero_grad()
        # The state carries over from the previous batch, but the gradient stops here.
        log_probs, hidden = model(x, (hidden[0].detach(), hidden[1].detach()))
        loss = nn.functional.nll_loss(log_probs, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        return loss, hidden

    hidden = init_hidden()
    with harness.protect(train_step, **options) as step:
        for it in range(step.steps, steps):
            epoch, index = divmod(it, len(batches))
            x, y = batches[index]
            loss, hidden = step(x, y, hidden)
            if index == len(batches) - 1 or it == steps - 1:
                print(f"epoch {epoch}: loss {loss.item():.3f}, held out {held_out_loss(model):.3f}")
                scheduler.step()
                model.train()
                hidden = init_hidden()
    return model


if __name__ == "__main__":
    main()
