"""Clips as samples: features, labels, and whether the one can hold the other."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from harness.data.samples import Samples
from harness.errors import Infeasible
from harness.numerics.ctc import frames_needed

from ..cache import Cache
from .features import AugmentConfig, LogMel, augment
from .manifest import Clip, read_audio
from .text import Vocabulary

# CPU kernels are built and cached for each shape, so fewer shapes save time and memory.
PAD_FRAMES_TO = 16


class SpeechSamples(Samples):
    sizes: np.ndarray

    def __init__(
        self, clips: list[Clip], vocabulary: Vocabulary, log_mel: LogMel, augment: AugmentConfig
    ) -> None:
        self.clips = clips
        self.vocabulary = vocabulary
        self.log_mel = log_mel
        self.augment = augment
        self.sizes = np.array([log_mel.num_frames(clip.duration_s) for clip in clips])
        self._cache = Cache()
        # The model's subsampling, which `screen` tells a training set.
        self._output_frames: Callable[[int], int] | None = None

    def __len__(self) -> int:
        return len(self.clips)

    def id(self, index: int) -> str:
        return self.clips[index].id

    def file(self, index: int) -> Path:
        return self.clips[index].file

    def screen(self, output_frames: Callable[[int], int]) -> dict[int, str]:
        """Clips too short for their transcript, by the manifest. `load` checks the real audio."""
        self._output_frames = output_frames
        known = (index for index, clip in enumerate(self.clips) if clip.duration_s)
        suspects = [index for index in known if self._infeasible(index, int(self.sizes[index]))]
        return {index: why for index in suspects if (why := self._confirm(index))}

    def load(self, index: int, augment: bool) -> dict[str, Any]:
        features, text = self._cache.get(index, self._features), self.clips[index].text
        if reason := self._infeasible(index, len(features)):
            raise Infeasible(reason)
        if augment:
            features = self._augmented(index, features)
        labels = torch.tensor(self.vocabulary.encode(text), dtype=torch.int64)
        return {"features": features, "text": text, "labels": labels}

    def collate(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        features = pad_sequence([item["features"] for item in items], batch_first=True)
        return {
            "features": F.pad(features, (0, 0, 0, -features.shape[1] % PAD_FRAMES_TO)),
            "lengths": torch.tensor([len(item["features"]) for item in items]),
            "labels": torch.cat([item["labels"] for item in items]),
            "label_lengths": torch.tensor([len(item["labels"]) for item in items]),
            "texts": [item["text"] for item in items],
        }

    def _features(self, index: int) -> Tensor:
        return self.log_mel(read_audio(self.clips[index], self.log_mel.config.sample_rate))

    def _augmented(self, index: int, features: Tensor) -> Tensor:
        hop_ms = self.log_mel.config.hop_ms
        changed = augment(features, self.augment, hop_ms, min_frames=1)
        if self._infeasible(index, len(changed)):  # Sped up too far.
            changed = augment(features, self.augment, hop_ms, min_frames=len(features))
        return changed

    def _confirm(self, index: int) -> str | None:
        """A manifest's duration may be wrong, so the audio has the last word."""
        try:
            return self._infeasible(index, len(self._features(index)))
        except Exception:  # Training will meet it, and say why.
            return None

    def _infeasible(self, index: int, frames: int) -> str | None:
        if self._output_frames is None:
            return None
        given = self._output_frames(frames)
        needed = frames_needed(self.vocabulary.encode(self.clips[index].text))
        if given >= needed:
            return None
        return (
            f"infeasible for CTC: the transcript needs {needed} output frames and the model gives "
            f"{given}. Lower model.stride, or correct the transcript"
        )
