"""CTC turns NaN early in the first epoch, a lower LR does nothing, and long batches do not fit.

Some transcripts belong to longer clips. They are named and set aside, the LR stays, and the long
batch is split.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import harness

WRONG = (17, 230, 411)
MEMORY_FRAMES = 1200  # Stands in for the size of a GPU.


def make_clips() -> list[tuple[Tensor, Tensor]]:
    """128 bands, in which each label lasts for four frames."""
    sounds, clips = torch.randn(10, 128), []
    for index in range(640):
        labels = torch.randint(1, 10, (30 if index == 300 else 3 + index % 5,))
        features = sounds[labels.repeat_interleave(4)]
        if index in WRONG:
            labels = torch.randint(1, 10, (40,))
        clips.append((features + torch.randn_like(features), labels))
    return clips


def loss_fn(model: nn.Module, clips: list[tuple[Tensor, Tensor]]) -> Tensor:
    features = pad_sequence([x for x, _ in clips])
    if features.shape[0] * features.shape[1] > MEMORY_FRAMES:
        raise torch.OutOfMemoryError("out of memory")
    frames, label_counts = torch.tensor([(len(x), len(y)) for x, y in clips]).T
    labels = torch.cat([y for _, y in clips])
    return F.ctc_loss(model(features).log_softmax(-1), labels, frames, label_counts)


def main() -> harness.Summary:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    return harness.fit(
        model, optimizer, loss_fn, make_clips(), collate_fn=list, batch_size=16, max_epochs=3
    )


if __name__ == "__main__":
    main()
