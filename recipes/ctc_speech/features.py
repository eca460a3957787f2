"""Feature extraction from waveforms, and feature augmentation."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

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


class Frontend(nn.Module):
    """Waveform [samples] -> features [frames, width]. Silence gives zeros."""

    sample_rate: int

    def num_frames(self, num_samples: Tensor) -> Tensor:
        raise NotImplementedError


class LogMel(Frontend):
    """Log-mel bands, normalised over the clip."""

    def __init__(self, config: FeatureConfig) -> None:
        super().__init__()
        self.config = config
        self.sample_rate = config.sample_rate
        self.window = round(config.sample_rate * config.window_ms / 1000)
        self.hop = round(config.sample_rate * config.hop_ms / 1000)
        self.mel = torchaudio.transforms.MelSpectrogram(
            config.sample_rate, n_fft=self.window, hop_length=self.hop, n_mels=config.mel_bands
        )

    def num_frames(self, num_samples: Tensor) -> Tensor:
        return num_samples.clamp(min=self.window) // self.hop + 1

    def forward(self, waveform: Tensor) -> Tensor:
        waveform = _pad_to(waveform, self.window)
        power = self.mel(waveform / waveform.abs().max().clamp(min=1e-8)).T
        features = (power + 1e-6).log().double()  # float32 sums vary with the thread count.
        features = features - features.mean(0)
        return (features / features.std().clamp(min=1e-5)).float().contiguous()


class Waveform(Frontend):
    """The samples themselves, for models that learn their own features."""

    def __init__(self, sample_rate: int, standardise: bool) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.standardise = standardise

    def num_frames(self, num_samples: Tensor) -> Tensor:
        return num_samples.clamp(min=self.sample_rate // 20)

    def forward(self, waveform: Tensor) -> Tensor:
        x = _pad_to(waveform, self.sample_rate // 20).double()
        if self.standardise:
            x = (x - x.mean()) / (x.var(correction=0) + 1e-7).sqrt()
        return x.float()[:, None]


def _pad_to(waveform: Tensor, length: int) -> Tensor:
    return F.pad(waveform, (0, length - len(waveform))) if waveform.shape[0] < length else waveform


def spectrogram_image(waveform: Tensor, sample_rate: int) -> Tensor:
    """[1, bands, frames] between 0 and 1, with low frequencies at the bottom."""
    bands = LogMel(FeatureConfig(sample_rate, 64, 32, 10))(waveform).T.flip(0)
    return (bands[None] / 5 + 0.5).clamp(0, 1)


def augment(features: Tensor, config: AugmentConfig, hop_ms: float, min_frames: int) -> Tensor:
    """Stretch, warp and SpecAugment one clip, never shrinking it below `min_frames`."""
    frames, bands = features.shape
    frames = max(min_frames, round(frames * (1 + random.uniform(-1, 1) * config.stretch)))
    warped = max(1, round(bands * (1 + random.uniform(-1, 1) * config.warp)))
    resized = F.interpolate(features[None, None], (frames, warped), mode="bilinear").numpy()[0, 0]
    x = np.empty((frames, bands), np.float32)  # NumPy's small operations cost less than torch's.
    x[:, :warped], x[:, warped:] = resized[:, :bands], resized[:, -1:]
    for _ in range(config.frequency_masks):
        _mask(x.T, round(bands * config.frequency_mask_share))
    for _ in range(int(config.time_masks_per_s * frames * hop_ms / 1000 + random.random())):
        _mask(x, min(config.time_mask_frames, frames // 5))
    return torch.from_numpy(x)


def _mask(x: np.ndarray, widest: int) -> None:
    width = random.randint(0, widest)
    start = random.randint(0, len(x) - width)
    x[start : start + width] = 0
