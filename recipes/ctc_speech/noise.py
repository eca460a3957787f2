"""Noise and reverberation from the user's own recordings, added to a waveform."""

import logging
import math
import random
from collections.abc import Callable
from pathlib import Path

import torch
import torchaudio.functional as audio_functional
from torch import Tensor

from harness.data.storage import is_storage_error
from harness.errors import BadSample, InputError, describe
from harness.process.output import plural

from . import audio
from .clip import Clip
from .features import AugmentConfig
from .manifest import audio_files

log = logging.getLogger(__name__)

LONGEST_RESPONSE_S = 2.0


class Recordings:
    """A folder of audio. A fault in one of its files is never that of a training sample."""

    def __init__(self, key: str, folder: str) -> None:
        if not Path(folder).expanduser().is_dir():
            raise InputError(f"{key}={folder} is not a folder. Check the path.")
        self.key, self.files = key, list(audio_files(Path(folder).expanduser()))
        self._warned: set[str] = set()
        if not any(audio.header(Clip(file, file))[0] for file in self.files):
            raise InputError(
                f"{key}={folder} holds no audio that can be read. Give a folder of it."
            )

    def draw(self, seconds: float, rate: int, from_the_start: bool) -> Tensor | None:
        """Up to `seconds` of a random file. None if that is silent, or cannot be read."""
        file, place = random.choice(self.files), random.random()
        clip = Clip(file, file)
        try:
            length = audio.read_header(clip)[0]
            offset = 0.0 if from_the_start else place * max(0, length - seconds)
            drawn = audio.read_audio(
                clip._replace(offset_s=offset, duration_s=min(seconds, length)), rate
            )
        except (BadSample, OSError) as error:
            if is_storage_error(error):
                raise
            if file not in self._warned:
                self._warned.add(file)
                log.warning("%s: %s is passed over (%s).", self.key, file, describe(error))
            return None
        return drawn if drawn.double().square().mean() > 1e-20 else None


class Surroundings:
    def __init__(self, config: AugmentConfig) -> None:
        self.config = config
        self.rooms = Recordings("recipe.augment.reverb", config.reverb) if config.reverb else None
        self.noises = Recordings("recipe.augment.noise", config.noise) if config.noise else None

    def describe(self) -> list[str]:
        kinds = {"noise": self.noises, "room response": self.rooms}
        counts = [plural(len(own.files), name) for name, own in kinds.items() if own]
        return [f"Augmenting with {' and '.join(counts)}."] if counts else []

    def applied(self, read: Callable[[], Tensor], rate: int) -> Tensor | None:
        """None if chance leaves the clip as it is, and then it is not `read`."""
        chances = (_in_a_room, self.rooms), (self._in_noise, self.noises)
        chosen = [(add, own) for add, own in chances if own and random.random() < self.config.share]
        if not chosen:
            return None
        waveform = read()
        for add, recordings in chosen:
            waveform = add(waveform, recordings, rate)
        return waveform

    def _in_noise(self, waveform: Tensor, noises: Recordings, rate: int) -> Tensor:
        noise = noises.draw(len(waveform) / rate, rate, from_the_start=False)
        if noise is None:
            return waveform
        noise = noise.repeat(math.ceil(len(waveform) / len(noise)))[: len(waveform)]
        snr = torch.tensor(random.uniform(*self.config.snr_db), dtype=torch.float64)
        return audio_functional.add_noise(waveform.double(), noise.double(), snr).float()


def _in_a_room(waveform: Tensor, rooms: Recordings, rate: int) -> Tensor:
    """The length stays, and so does the timing."""
    response = rooms.draw(LONGEST_RESPONSE_S, rate, from_the_start=True)
    if response is None:
        return waveform
    direct = int(response.abs().argmax())
    echoing = audio_functional.fftconvolve(waveform, response / response.norm())
    return echoing[direct : direct + len(waveform)]
