"""The recipe: a corpus from manifests, and a task that trains and scores with CTC."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.config import DataConfig
from harness.data.splits import hold_out
from harness.errors import InputError, require_choice
from harness.numerics.ctc import BACKENDS, ctc_loss
from harness.recipe import Corpus, Labels, Recipe, Row, Task, mean_of

from .features import AugmentConfig, FeatureConfig, LogMel
from .manifest import Clip, read_manifest
from .models import valid_frames
from .samples import SpeechSamples
from .text import BLANK, Vocabulary, count_errors

SAMPLE = Path(__file__).parent / "sample"
COLLAPSED_BLANK_SHARE = 0.98


@dataclass
class SpeechRecipe(Recipe):
    ctc_backend: str
    features: FeatureConfig
    augment: AugmentConfig

    def __post_init__(self) -> None:
        require_choice("recipe.ctc_backend", self.ctc_backend, BACKENDS)

    def read(self, data: DataConfig) -> Corpus:
        train = read_manifest(Path(data.train or SAMPLE / "train.jsonl"))
        if data.valid or not data.train:
            valid = read_manifest(Path(data.valid or SAMPLE / "valid.jsonl"))
        else:
            by_speaker = len({clip.speaker for clip in train}) > 2
            train, valid = hold_out(
                train, data.valid_share, lambda clip: (by_speaker and clip.speaker) or clip.id
            )
        vocabulary = Vocabulary.of(clip.text for clip in train)
        if not vocabulary.characters:
            raise InputError(f"Every transcript in {data.train} is empty. Check its text field.")
        description = (
            f"Data: {data.train or 'the built-in synthetic speech sample'}; {_size(train)} to "
            f"train, {_size(valid)} to validate, {len(vocabulary.characters)} characters."
        )
        if unknown := {c for clip in valid for c in clip.text} - set(vocabulary.characters):
            description += (
                f"\nOnly in validation, and so always errors: {' '.join(sorted(unknown))}"
            )
        log_mel = LogMel(self.features)
        return Corpus(
            SpeechSamples(train, vocabulary, log_mel, self.augment),
            SpeechSamples(valid, vocabulary, log_mel, self.augment),
            {"characters": vocabulary.characters},
            description,
        )

    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task:
        vocabulary = Vocabulary(labels["characters"])
        model = make_model(num_features=self.features.mel_bands, num_classes=len(vocabulary))
        return SpeechTask(model, vocabulary, self.ctc_backend)


def _size(clips: list[Clip]) -> str:
    return f"{len(clips)} clips ({sum(clip.duration_s for clip in clips) / 60:.1f} min)"


@dataclass
class SpeechTask(Task):
    model: Any
    vocabulary: Vocabulary
    backend: str

    def to_device(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        # Lengths and labels are checked on the host, so they stay there.
        return batch | {"features": super().to_device(batch["features"], device)}

    def screen(self, samples: SpeechSamples) -> dict[int, str]:
        return samples.screen(cache(lambda n: int(self.model.output_lengths(torch.tensor(n)))))

    def loss(self, batch: dict[str, Any]) -> Tensor:
        return self._losses(batch, *self._forward(batch))

    def score(self, batch: dict[str, Any], size: int) -> list[Row]:
        logits, lengths = self._forward(batch)
        losses = self._losses(batch, logits, lengths).tolist()
        rows = []
        for text, loss, best, n in zip(
            batch["texts"], losses, logits.argmax(-1).tolist(), lengths.tolist(), strict=True
        ):
            row: Row = count_errors(text, self.vocabulary.decode(best[:n]))
            # An infeasible clip has no loss to average. It is counted, and its errors count too.
            rows.append(row | ({"infeasible": 1} if loss == math.inf else {"loss": loss}))
        return rows

    def score_unusable(self, samples: SpeechSamples, index: int) -> Row:
        return count_errors(samples.clips[index].text, "")

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        def total(key: str) -> int:
            return sum(row.get(key, 0) for row in rows)

        metrics = {
            "wer": total("word_errors") / max(1, total("words")),
            "cer": total("character_errors") / max(1, total("characters")),
            "loss": mean_of(rows, "loss"),
        }
        return metrics | ({"infeasible": total("infeasible")} if total("infeasible") else {})

    def signs_of_collapse(self, batch: dict[str, Any]) -> list[str]:
        logits, lengths = self._forward(batch)
        best = logits.argmax(-1)[valid_frames(lengths, logits.shape[1], logits.device)]
        share = float((best == BLANK).float().mean())
        return [f"{share:.1%} of frames are CTC blanks"] if share > COLLAPSED_BLANK_SHARE else []

    def _forward(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        logits = self.model(batch["features"], batch["lengths"])
        return logits, self.model.output_lengths(batch["lengths"])

    def _losses(self, batch: dict[str, Any], logits: Tensor, lengths: Tensor) -> Tensor:
        """Each clip's loss for one character, so that long clips do not outweigh short ones."""
        labels, label_lengths = batch["labels"], batch["label_lengths"]
        losses = ctc_loss(
            logits.transpose(0, 1),
            labels,
            lengths,
            label_lengths,
            BLANK,
            "none",
            backend=self.backend,
        )
        return losses / label_lengths.clamp(min=1).to(losses.device)
