"""A character-level Transformer on synthetic text, trained in the manner of nanoGPT."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import harness
from examples.synthetic_text import ALPHABET, splits

CONTEXT, WIDTH, BATCH, ACCUMULATE, WARMUP, DROPOUT = 16, 48, 8, 2, 40, 0.1
TRAIN, HELD_OUT = splits()


class CharTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(len(ALPHABET), WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 2, 2 * WIDTH, DROPOUT, "gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(ALPHABET)))
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
        h = self.dropout(self.tokens(x) + self.positions(torch.arange(x.size(1))))
        logits = self.head(self.block(h, mask, is_causal=True))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten())


def get_batch(data: Tensor) -> tuple[Tensor, Tensor]:
    index = torch.randint(len(data) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT)
    return data[index], data[index + 1]


@torch.no_grad()
def estimate_loss(model: nn.Module) -> list[float]:
    model.eval()
    means = [sum(model(*get_batch(d))[1].item() for _ in range(10)) / 10 for d in (TRAIN, HELD_OUT)]
    model.train()
    return means


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    windows = HELD_OUT.unfold(0, CONTEXT + 1, CONTEXT)
    return model.eval()(windows[:, :-1], windows[:, 1:])[1].item()


def main(lr: float = 3e-3, steps: int = 400, seed: int = 0, **options: Any) -> nn.Module:
    torch.manual_seed(seed)
    model = CharTransformer()
    decayed = {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1}
    others = {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0}
    optimizer = torch.optim.AdamW([decayed, others], lr=lr, betas=(0.9, 0.95))

    def get_lr(it: int) -> float:
        if it < WARMUP:
            return lr * (it + 1) / WARMUP
        return lr * (0.55 + 0.45 * math.cos(math.pi * (it - WARMUP) / (steps - WARMUP)))

    def train_step() -> float:
        total = 0.0
        for _ in range(ACCUMULATE):
            loss = model(*get_batch(TRAIN))[1] / ACCUMULATE
            loss.backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return total

    with harness.protect(train_step, **options) as step:
        for it in range(step.steps, steps):
            for group in optimizer.param_groups:
                group["lr"] = get_lr(it)
            loss = step()
            if it % 100 == 0 or it == steps - 1:
                train, held_out = estimate_loss(model)
                print(f"step {it}: loss {loss:.3f}, train {train:.3f}, held out {held_out:.3f}")
    return model


if __name__ == "__main__":
    main()
