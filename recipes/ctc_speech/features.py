"""Log-mel features and their augmentation."""

import random
from dataclasses import dataclass

import torch.nn.functional as F
import torchaudio
from torch import Tensor

from harness.errors import require


@dataclass
class FeatureConfig:
    sample_rate: int  # Audio at any other rate is resampled to this one.
    mel_bands: int
    window_ms: float
    hop_ms: float

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            require(value >= 1, f"recipe.features.{key}", value, "at least 1")


@dataclass
class AugmentConfig:
    stretch: float  # Largest relative change of speed.
    warp: float  # Largest relative change of the frequency axis, as between speakers.
    frequency_masks: int
    frequency_mask_share: float  # Widest mask, as a share of the bands.
    time_masks_per_s: float
    time_mask_frames: int  # Widest mask; never more than a fifth of the clip.

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            require(value >= 0, f"recipe.augment.{key}", value, "0 or more")
        for key in ("stretch", "warp", "frequency_mask_share"):
            value = getattr(self, key)
            require(value < 1, f"recipe.augment.{key}", value, "below 1")


class LogMel:
    """Waveform [samples] -> features [frames, bands], normalised over the clip."""

    def __init__(self, config: FeatureConfig) -> None:
        self.config = config
        self.window = round(config.sample_rate * config.window_ms / 1000)
        self.hop = round(config.sample_rate * config.hop_ms / 1000)
        self.mel = torchaudio.transforms.MelSpectrogram(
            config.sample_rate, n_fft=self.window, hop_length=self.hop, n_mels=config.mel_bands
        )

    def num_frames(self, duration_s: float) -> int:
        return max(round(duration_s * self.config.sample_rate), self.window) // self.hop + 1

    def __call__(self, waveform: Tensor) -> Tensor:
        waveform = F.pad(waveform, (0, max(0, self.window - len(waveform))))
        power = self.mel(waveform / waveform.abs().max().clamp(min=1e-8)).T
        features = (power + 1e-6).log()
        features = features - features.mean(0)
        return (features / features.std().clamp(min=1e-5)).contiguous()


def augment(features: Tensor, config: AugmentConfig, hop_ms: float, min_frames: int) -> Tensor:
    """Stretch, warp and SpecAugment one clip, never shrinking it below `min_frames`."""
    frames, bands = features.shape
    frames = max(min_frames, round(frames * (1 + random.uniform(-1, 1) * config.stretch)))
    warped = max(1, round(bands * (1 + random.uniform(-1, 1) * config.warp)))
    x = F.interpolate(features[None, None], (frames, warped), mode="bilinear")[0]
    x = F.pad(x, (0, bands - warped), mode="replicate")[0]
    for _ in range(config.frequency_masks):
        _mask(x.T, round(bands * config.frequency_mask_share))
    for _ in range(int(config.time_masks_per_s * frames * hop_ms / 1000 + random.random())):
        _mask(x, min(config.time_mask_frames, frames // 5))
    return x


def _mask(x: Tensor, widest: int) -> None:
    width = random.randint(0, widest)
    start = random.randint(0, len(x) - width)
    x[start : start + width] = 0
