"""Feature extraction from waveforms, and feature augmentation."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from harness.errors import require, require_choice

# With `normalise: speech`. The first two are natural logarithms of power.
LOG_SPREAD = 3.0  # Features are divided by this, which is about their standard deviation.
LOG_FLOOR = -9.0  # 39 dB under the speech. Digital silence then looks like a quiet room.
SILENCE = LOG_FLOOR / LOG_SPREAD
HALF_WEIGHT_POWER = 1e-3  # A frame with this share of the loudest one's power counts half.
RETRIMMED_SHARE = 0.3  # Of the clips' ends.
QUIET = 0.3  # Frames within this many standard deviations of the quietest one are silence.


@dataclass
class FeatureConfig:
    sample_rate: int  # Audio at any other rate is resampled to this one.
    mel_bands: int
    window_ms: float
    hop_ms: float
    # `speech`: one level for all bands, from the loud frames, so that silence changes nothing.
    # `clip`: each band's mean over all frames. That cancels a microphone's colour, and in a short
    # clip some of the word's too.
    normalise: str

    def __post_init__(self) -> None:
        require_choice("recipe.features.normalise", self.normalise, ("speech", "clip"))
        for key in ("sample_rate", "mel_bands", "window_ms", "hop_ms"):
            value = getattr(self, key)
            require(value >= 1, f"recipe.features.{key}", value, "at least 1")


@dataclass
class AugmentConfig:
    stretch: float  # Largest relative change of speed.
    warp: float  # Largest relative change of the frequency axis, as between speakers.
    frequency_masks: int
    frequency_mask_share: float  # Widest mask, as a share of the bands.
    time_masks_per_s: float
    time_mask_frames: int  # Widest mask; never more than a fifth of the clip.
    silence_s: float  # Some clips are trimmed, and get up to this much silence at an end.
    # In each epoch, stretch and pad clips of a similar length alike. Their batch then needs a
    # fifth less padding.
    by_length: bool
    noise: str | None = None  # A folder of recordings to add.
    reverb: str | None = None  # A folder of room impulse responses.
    share: float = 0.5  # Of the clips, for each of those two.
    snr_db: list[float] = field(default_factory=lambda: [5.0, 20.0])  # Lowest and highest.

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, int | float):
                require(0 <= value < math.inf, f"recipe.augment.{key}", value, "0 or more")
        require(self.share <= 1, "recipe.augment.share", self.share, "0 to 1")
        ends = self.snr_db
        ascends = len(ends) == 2 and -100 < ends[0] <= ends[1] < 200
        require(ascends, "recipe.augment.snr_db", ends, "[lowest,highest], such as [5,20]")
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
        if self.config.normalise == "speech":
            # ONNX's optimiser would drop the addition of so small a number.
            total = power.double().sum(1, keepdim=True).clamp(min=1e-20)
            weights = total / (total + HALF_WEIGHT_POWER * total.max())
            features = features - features[:1, :1]  # Rounding then leaves silence at exactly zero.
            features = features - (weights * features).mean(1).sum() / weights.sum()
            return (features.clamp(min=LOG_FLOOR) / LOG_SPREAD).float().contiguous()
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
    # Not an `if`: torch.export would keep only the branch that its example takes.
    missing: Any = torch.sym_max(0, length - waveform.shape[0])
    return F.pad(waveform, (0, missing))


def spectrogram_image(waveform: Tensor, sample_rate: int) -> Tensor:
    """[1, bands, frames] between 0 and 1, with low frequencies at the bottom."""
    bands = LogMel(FeatureConfig(sample_rate, 64, 32, 10, "clip"))(waveform).T.flip(0)
    return (bands[None] / 5 + 0.5).clamp(0, 1)


def augment(
    features: Tensor,
    config: AugmentConfig,
    hop_ms: float,
    min_frames: int,
    views: int = 1,
    timing: Any = random,
) -> list[Tensor]:
    """Retrim, stretch and warp one clip, not to below `min_frames`. Each view has its own masks.

    `timing` is the generator for what lengthens it.
    """
    if config.silence_s:
        features = torch.from_numpy(
            _retrimmed(features.numpy(), round(1000 * config.silence_s / hop_ms), timing)
        )
    frames, bands = features.shape
    frames = max(min_frames, round(frames * (1 + timing.uniform(-1, 1) * config.stretch)))
    warped = max(1, round(bands * (1 + random.uniform(-1, 1) * config.warp)))
    resized = F.interpolate(features[None, None], (frames, warped), mode="bilinear").numpy()[0, 0]
    x = np.empty((frames, bands), np.float32)  # NumPy's small operations cost less than torch's.
    x[:, :warped], x[:, warped:] = resized[:, :bands], resized[:, -1:]
    return [_spec_augment(x.copy(), config, hop_ms) for _ in range(views)]


def _spec_augment(x: np.ndarray, config: AugmentConfig, hop_ms: float) -> Tensor:
    frames, bands = x.shape
    for _ in range(config.frequency_masks):
        _mask(x.T, round(bands * config.frequency_mask_share))
    for _ in range(int(config.time_masks_per_s * frames * hop_ms / 1000 + random.random())):
        _mask(x, min(config.time_mask_frames, frames // 5))
    return torch.from_numpy(x)


def _retrimmed(x: np.ndarray, most_frames: int, timing: Any) -> np.ndarray:
    """An end may lose some of its own silence, and gain some that is digital or like the room's."""
    for _ in range(2):
        x = x[::-1]
        if timing.random() < RETRIMMED_SHARE:
            loudness = x.mean(1)
            own = int((loudness > loudness.min() + QUIET * loudness.std()).argmax())
            room = x[loudness.argsort()[:10]]
            added = room[np.random.randint(len(room), size=timing.randint(0, most_frames))]
            added = np.full_like(added, SILENCE) if random.random() < 0.5 else added
            x = np.concatenate([added, x[random.randint(0, own) :]])
    return np.ascontiguousarray(x)


def _mask(x: np.ndarray, widest: int) -> None:
    width = random.randint(0, widest)
    start = random.randint(0, len(x) - width)
    x[start : start + width] = 0
