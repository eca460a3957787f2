"""Choose the model's stride from how fast the corpus is spoken.

CTC needs a frame for each token. Silence around fast speech gives a clip enough frames in total,
yet the model cannot emit the tokens where they are spoken. So only the speech is measured.
"""

import statistics
from contextlib import suppress

import torch

from harness.errors import BadSample
from harness.numerics.ctc import frames_needed

from ..listing import evenly_spaced
from . import audio
from .features import FeatureConfig
from .samples import SpeechSamples

STRIDES = 4, 3, 2
MOST_IN_USE = 2 / 3  # Of the frames during speech.
HEARD_CLIPS = 50
SPEECH = 0.005, 0.995  # It lies between these shares of a clip's energy.


def fitting_stride(train: SpeechSamples, features: FeatureConfig) -> tuple[int, str]:
    """The largest that leaves room, and a line for the console if that is not the usual one."""
    within = len(train) if train.blocks is None else min(len(train), train.window)
    paces = []
    for clip in (train.rows[index] for index in evenly_spaced(within, HEARD_CLIPS)):
        with suppress(BadSample, OSError):  # Loading the clip reports the error later.
            if not clip.problem:
                waveform = audio.read_audio(clip, features.sample_rate, train.max_seconds)
                energy = waveform.double().square().cumsum(0)
                start, end = torch.searchsorted(energy, energy[-1] * torch.tensor(SPEECH)).tolist()
                if end > start and (needed := frames_needed(train.vocabulary.encode(clip.text))):
                    paces.append(needed * features.sample_rate / (end - start))
    pace = statistics.median(paces or [0])
    room = MOST_IN_USE * 1000 / features.hop_ms
    stride = next((each for each in STRIDES if pace <= room / each), STRIDES[-1])
    why = f"The speech has {pace:.0f} tokens a second, so the model gets more frames: "
    return stride, f"{why}model.stride={stride}." * (stride != STRIDES[0])
