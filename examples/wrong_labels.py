"""CTC turns NaN early in the first epoch, a lower LR does nothing, and long batches do not fit.

Some transcripts belong to longer clips. They are named and set aside, the LR stays, and the long
batch is split.

    harness run examples/wrong_labels.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

WRONG = (17, 230, 411)
MEMORY_FRAMES = 1200  # Stands in for the size of a GPU.


class Clips(Dataset[tuple[Tensor, Tensor]]):
    """128 bands, in which each label lasts for four frames."""

    def __init__(self) -> None:
        sounds, self.clips = torch.randn(10, 128), []
        for index in range(640):
            labels = torch.randint(1, 10, (30 if index == 300 else 3 + index % 5,))
            features = sounds[labels.repeat_interleave(4)]
            if index in WRONG:
                labels = torch.randint(1, 10, (40,))
            self.clips.append((features + torch.randn_like(features), labels))

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.clips[index]


def collate(clips: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    columns = [list(column) for column in zip(*clips, strict=True)]
    padded = [pad_sequence(column, batch_first=True) for column in columns]
    return padded + [torch.tensor([len(each) for each in column]) for column in columns]


def main() -> None:
    torch.manual_seed(0)
    loader = DataLoader(Clips(), batch_size=16, shuffle=True, collate_fn=collate)
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(3):
        total = 0.0
        for features, labels, frames, label_counts in loader:
            optimizer.zero_grad()
            log_probs = model(fitted(features)).log_softmax(-1).transpose(0, 1)
            loss = F.ctc_loss(log_probs, labels, frames, label_counts)
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


def fitted(features: Tensor) -> Tensor:
    if features.shape[0] * features.shape[1] > MEMORY_FRAMES:
        raise torch.OutOfMemoryError("out of memory")
    return features


if __name__ == "__main__":
    main()
