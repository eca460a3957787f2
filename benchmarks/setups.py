"""Small real training problems: Fashion-MNIST, and the synthetic spoken digits."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from harness.recipes.ctc_speech.audio import read_audio
from harness.recipes.ctc_speech.features import FeatureConfig, LogMel
from harness.recipes.ctc_speech.manifest import read_clips
from harness.recipes.ctc_speech.models import ConvBiLSTM
from harness.recipes.ctc_speech.recipe import SAMPLE
from harness.recipes.ctc_speech.text import count_errors
from harness.recipes.ctc_speech.vocabulary import Vocabulary
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import harness
from harness.config import DataConfig, ScheduleConfig
from harness.numerics.schedule import Schedule, make_schedule

# Where Debian's package dataset-fashion-mnist puts it.
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
STEPS = 400
DIGIT_CHARACTERS = Vocabulary(" efghinorstuvwxz")

Pair = tuple[Tensor, Tensor]


@cache
def fashion(split: str) -> list[Pair]:
    def read(kind: str, header: int) -> Tensor:
        data = gzip.decompress((FASHION / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    images = (read("images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353
    return list(zip(images, read("labels-idx1", 8).long(), strict=True))


@cache
def digits(split: str) -> list[Pair]:
    log_mel = LogMel(FeatureConfig(16000, 24, 25, 10, "clip"))
    return [
        (log_mel(read_audio(clip, 16000)), torch.tensor(DIGIT_CHARACTERS.encode(clip.text)))
        for clip in read_clips([SAMPLE / f"{split}.jsonl"], DataConfig(), str)
    ]


def cnn(norm: bool = True) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        return [conv, nn.BatchNorm2d(outputs) if norm else nn.Identity(), nn.ReLU()]

    layers = *block(1, 16), *block(16, 32), *block(32, 32)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))


def perceptron() -> nn.Module:
    hidden = (layer for size in (784, 64, 64) for layer in (nn.Linear(size, 64), nn.ReLU()))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


class PatchTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, 48, 7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(16, 48))
        layer = nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(48), False)
        self.head = nn.Linear(48, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.encoder(tokens).mean(1))


class RowReader(nn.Module):
    """Reads an image as a sequence of 14 pairs of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(56, 48, batch_first=True)
        self.head = nn.Linear(48, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(images.view(-1, 14, 56))[0][:, -1])


class ResidualPerceptron(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inputs = nn.Linear(784, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 10))

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.inputs(images.flatten(1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def tanh_cnn() -> nn.Module:
    first = nn.Conv2d(1, 6, 5, stride=2), nn.Tanh(), nn.Conv2d(6, 16, 5, stride=2), nn.Tanh()
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(256, 84), nn.Tanh(), nn.Linear(84, 10))


def speech_model() -> nn.Module:
    classes = len(DIGIT_CHARACTERS)
    return ConvBiLSTM(
        24, classes, channels=8, width=64, layers=2, stride=4, dropout=0.0, conv_layers=0
    )


def image_loss(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def speech_loss(model: Any, batch: Any) -> Tensor:
    features, labels, lengths, label_lengths = batch
    logits = model(features, lengths).transpose(0, 1)
    return harness.ctc_loss(logits, labels, model.output_lengths(lengths), label_lengths)


def pad_clips(items: list[Pair]) -> tuple[Tensor, ...]:
    features, labels = zip(*items, strict=True)
    padded = pad_sequence(list(features), batch_first=True)
    lengths, label_lengths = (torch.tensor([len(x) for x in xs]) for xs in (features, labels))
    return (
        F.pad(padded, (0, 0, 0, -padded.shape[1] % 16)),
        torch.cat(labels),
        lengths,
        label_lengths,
    )


@dataclass(frozen=True)
class Setup:
    title: str
    make_model: Callable[[], nn.Module]
    lr: float  # Tuned.
    cosine: bool = False  # After a warm-up over a tenth of the steps.
    sgd: bool = False
    clip: float | None = 1.0
    speech: bool = False

    @property
    def batch_size(self) -> int:
        return 8 if self.speech else 64

    @property
    def loss(self) -> Callable[[Any, Any], Tensor]:
        return speech_loss if self.speech else image_loss

    @property
    def schedule(self) -> Schedule:
        return make_schedule(
            ScheduleConfig("cosine", 0.1) if self.cosine else ScheduleConfig(), STEPS
        )

    def data(self) -> list[Pair]:
        return digits("train") if self.speech else fashion("train")

    def start(self, seed: int, lr_times: float = 1) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(seed)
        model, lr = self.make_model(), self.lr * lr_times
        if self.sgd:
            return model, torch.optim.SGD(model.parameters(), lr, momentum=0.9)
        return model, torch.optim.AdamW(model.parameters(), lr, fused=True)

    @torch.no_grad()
    def score(self, model: Any) -> float:
        """In percent: accuracy on the test images, or 1 - CER on voices that training lacks."""
        model.eval()
        if not self.speech:
            images, labels = map(torch.stack, zip(*fashion("t10k"), strict=True))
            guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
            return 100 * float((guesses == labels).float().mean())
        errors = total = 0
        for features, labels in digits("valid"):
            best = model(features[None], torch.tensor([len(features)]))[0].argmax(-1).tolist()
            text = "".join(DIGIT_CHARACTERS.characters[label - 1] for label in labels)
            errors += count_errors(text, DIGIT_CHARACTERS.decode(best))["character_errors"]
            total += len(text)
        return 100 * max(0.0, 1 - errors / total)


SETUPS = {
    "cnn": Setup("CNN, AdamW, constant", cnn, 3e-3),
    "cnn_cosine": Setup("CNN, AdamW, cosine", cnn, 6e-3, cosine=True),
    "plain_sgd": Setup("CNN without norm, SGD, cosine", lambda: cnn(False), 0.2, True, sgd=True),
    "ctc": Setup("CTC, AdamW, constant", speech_model, 3e-3, speech=True),
    "ctc_cosine": Setup("CTC, AdamW, cosine", speech_model, 1e-2, cosine=True, speech=True),
    "transformer": Setup("Transformer, AdamW, cosine", PatchTransformer, 5e-3, cosine=True),
    "unclipped_sgd": Setup("CNN, SGD, no clipping, cosine", cnn, 0.1, True, sgd=True, clip=None),
    "plain_adam": Setup("CNN without norm, AdamW, constant", lambda: cnn(False), 4e-3),
    "mlp_adam": Setup("Perceptron, AdamW, constant", perceptron, 3e-3),
    "mlp_sgd": Setup(
        "Perceptron, SGD, no clipping, constant", perceptron, 0.04, sgd=True, clip=None
    ),
    "mlp_clipped": Setup("Perceptron, SGD, constant", perceptron, 0.025, sgd=True),
    # Nothing in healing has been chosen on these three.
    "gru": Setup("GRU, AdamW, constant", RowReader, 5e-3),
    "residual": Setup("Residual perceptron, AdamW, cosine", ResidualPerceptron, 3e-3, cosine=True),
    "tanh_cnn": Setup("CNN with tanh, SGD, cosine", tanh_cnn, 0.1, cosine=True, sgd=True),
}
