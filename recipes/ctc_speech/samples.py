"""Clips as samples: features, labels, and the check that a clip is long enough for CTC."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.config import DataConfig
from harness.data.packed import Packed, Rows
from harness.data.previews import Preview, Sound
from harness.data.sampler import bucket_of
from harness.data.samples import Inspection, digest_of
from harness.devices.seeding import derive_seed
from harness.errors import BadSample, Infeasible, InputError

from ..samples import ManifestSamples
from . import audio
from .clip import Clip
from .features import AugmentConfig, Frontend, LogMel, augment
from .noise import Surroundings
from .text import characters_and_frames, script_of, unspoken
from .vocabulary import Subwords, Vocabulary

# CPU kernels are built and cached for each shape, so fewer shapes save time and memory.
PAD_FRAMES_TO = 16
SIZES_PER_S = 100
SAMPLED_CLIPS = 1000  # How many headers are read to spot-check a manifest's durations.
LENGTH_STRATA = 8
LENGTH_BITS = 31
RARE = 4  # A character that occurs no more often than this cannot be learned.
RARE_AMONG = 20_000  # Characters. In less text, ordinary letters are rare too.
VIEWS = "features", "second_view"
ONE_CHANNEL = "read from one channel, because the channels cancel each other"


@dataclass
class InputSpec:
    """The features that a model takes, and how many output frames it makes of them."""

    frontend: Frontend
    # The shortest input for 1, 2, ... output frames, as far as the longest transcript needs. It
    # stands in for the model's own function, which would take the model along to each worker.
    shortest: np.ndarray

    def output_frames(self, features: Tensor) -> int:
        return int(self.shortest.searchsorted(features.shape[0], "right"))


def _shortest_inputs(output_lengths: Callable[[Tensor], Tensor], up_to: int) -> np.ndarray:
    """By bisection."""
    wanted = torch.arange(1, max(up_to, 1) + 1)
    too_short, enough = torch.zeros_like(wanted), torch.full_like(wanted, 2**LENGTH_BITS)
    for _ in range(LENGTH_BITS):
        middle = (too_short + enough) // 2
        fits = output_lengths(middle) >= wanted
        too_short, enough = too_short.where(fits, middle), middle.where(fits, enough)
    return enough.numpy()


def padded_length(frames: int) -> int:
    return frames + -frames % PAD_FRAMES_TO


def _padded(clips: list[np.ndarray]) -> Tensor:
    longest, width = max(map(len, clips)), clips[0].shape[1]
    batch = np.zeros((len(clips), padded_length(longest), width), np.float32)
    for row, clip in zip(batch, clips, strict=True):
        row[: len(clip)] = clip
    return torch.from_numpy(batch)


def _survey(clips: Rows[Clip]) -> tuple[np.ndarray, ...]:
    """Each clip's listed seconds and needed frames, the broken ones, and the characters' counts."""
    seconds, needed, is_broken = [], [], []
    characters: Counter[str] = Counter()
    for chunk in clips.chunks():
        own, frames = characters_and_frames(["" if clip.problem else clip.text for clip in chunk])
        characters += own
        needed.append(frames.astype(np.int32))
        seconds.append(np.array([clip.duration_s for clip in chunk], float))
        is_broken.append(np.array([bool(clip.problem) for clip in chunk]))
    broken = np.flatnonzero(np.concatenate(is_broken))
    counts = np.array([(ord(character), n) for character, n in characters.items()], int)
    return np.concatenate(seconds), np.concatenate(needed), broken, counts


class SpeechSamples(ManifestSamples):
    rows: Rows[Clip]
    sizes: np.ndarray
    group_name = "speaker"
    intended = ""  # The characters that the user has asked for. They need no remark.
    vocabulary: Vocabulary  # The recipe gives it, once it has seen the training transcripts.
    input_spec: InputSpec  # `SpeechTask.prepare` sets this.

    def __init__(
        self,
        clips: Rows[Clip],
        data: DataConfig,
        max_seconds: float,
        augment: AugmentConfig | None = None,  # Only a training set has any.
        views: int = 1,  # Of an augmented clip. Two are for the consistency loss.
    ) -> None:
        super().__init__(clips, data)
        self._data, self._views = data, views
        self.max_seconds = max_seconds
        self.augment, self.surroundings = augment, augment and Surroundings(augment)
        self.seconds, self._frames_needed, broken, characters = clips.derived(
            "survey", lambda: _survey(clips)
        )
        self.characters = {chr(code): count for code, count in characters.tolist()}
        self.broken_rows = {i: f"{clips[i].where}: {clips[i].problem}" for i in broken.tolist()}
        self.headers = self._read_headers()
        self.sizes = np.ceil(self.seconds.clip(max=max_seconds) * SIZES_PER_S).astype(np.int32)
        self.size_limit = round(data.batch_seconds * SIZES_PER_S)

    def _read_headers(self) -> np.ndarray:
        """Read the header of each clip without a duration, and of a sample of the others."""
        chosen = self.seconds == 0
        chosen[:: -(-len(chosen) // SAMPLED_CLIPS)] = True
        headers = audio.scan(self.rows.select(chosen), self._disk)
        listed, real = self.seconds[chosen], headers["seconds"]
        known = (listed > 0) & (real > 0)
        if known.any() and np.median(listed[known] / real[known]) > 100:
            clip = self.rows[np.flatnonzero(chosen)[known.argmax()]]
            raise InputError(
                f"{clip.where}: a duration of {clip.duration_s:g} is not in seconds. "
                "Convert the durations, or remove them."
            )
        self.seconds[chosen] = np.where(real > 0, real, listed)
        return headers[real > 0]

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        if isinstance(vocabulary, Subwords):
            texts = (["" if c.problem else c.text for c in chunk] for chunk in self.rows.chunks())
            (self._frames_needed,) = self.rows.derived(
                ("frames needed", vocabulary.tokens),
                lambda: (np.concatenate(list(map(vocabulary.frames_needed, texts))),),
            )

    def set_input_spec(
        self, frontend: Frontend, output_lengths: Callable[[Tensor], Tensor]
    ) -> None:
        longest = int(self._frames_needed.max(initial=0))
        self.input_spec = InputSpec(frontend, _shortest_inputs(output_lengths, longest))

    @cached_property
    def rare_characters(self) -> set[str]:
        rare = {character for character, count in self.characters.items() if count <= RARE}
        return rare - {*self.intended} if sum(self.characters.values()) >= RARE_AMONG else set()

    @cached_property
    def _stray_letters(self) -> set[str]:
        """The rare ones of a script that the rest of the text is not in."""
        scripts = set(map(script_of, self.characters.keys() - self.rare_characters))
        return {c for c in self.rare_characters if c.isalpha() and script_of(c) not in scripts}

    def of_other_clips(self, clips: list[Clip]) -> "SpeechSamples":
        """Untranscribed ones, for the same model."""
        other = SpeechSamples(Packed(Clip, clips), self._data, math.inf)
        other.vocabulary, other.input_spec = self.vocabulary, self.input_spec
        return other

    def label(self, index: int) -> str:
        return self.rows[index].text

    def group(self, index: int) -> str:
        return self.rows[index].speaker

    def recording(self, index: int) -> str:
        return self.rows[index].source

    def listing(self) -> Iterator[tuple[str, str]]:
        return map(attrgetter("id", "text"), self.rows)

    def strata(self) -> np.ndarray:
        """Length buckets, because the per-character loss of short clips varies more."""
        edges = np.quantile(self.sizes, np.arange(1, LENGTH_STRATA) / LENGTH_STRATA)
        return edges.searchsorted(self.sizes)

    def screen(self) -> dict[int, str]:
        """Broken rows, and clips too short for their transcript. `load` checks the real audio."""
        candidates = np.flatnonzero(self._too_short(self.seconds, self._frames_needed))
        seconds = self.seconds[candidates]
        # A listed duration may be wrong, so check the headers. If a sample of them confirms the
        # manifest, skip the rest: reading them all would delay the refusal of a large corpus.
        for subset in (slice(None, None, len(candidates) // SAMPLED_CLIPS + 1), slice(None)):
            headers = audio.scan(self.rows.select(candidates[subset]), self._disk)
            seconds[subset] = headers["seconds"]
            short = self._too_short(seconds, self._frames_needed[candidates])
            if short[subset].all():
                break
        given = self._output_frames(seconds[short]).tolist()
        unfit = dict(zip(candidates[short].tolist(), given, strict=True))
        return self.broken_rows | {i: self._infeasible_message(i, n) for i, n in unfit.items()}

    def load_in_epoch(self, index: int, epoch: int | None) -> dict[str, Any]:
        if index in self.broken_rows:
            raise BadSample(self.rows[index].problem)
        features = self._memory.get(index, partial(self._features, index))
        clip = self.rows[index]
        item = torch.from_numpy(features)
        if clip.text and not features.any():
            raise BadSample("the audio is silent, and its transcript is not empty")
        given = self.input_spec.output_frames(item)
        if self.augment and given < self._frames_needed[index]:
            raise Infeasible(self._infeasible_message(index, given))
        views = [item] if epoch is None else self._augmented(index, item, epoch)
        labels = torch.from_numpy(np.array(self.vocabulary.encode(clip.text), np.int64))
        return dict(zip(VIEWS, views, strict=False)) | {"text": clip.written, "labels": labels}

    def collate(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        views = (key for key in VIEWS if all(key in item for item in items))
        return {key: _padded([item[key].numpy() for item in items]) for key in views} | {
            "lengths": torch.tensor([len(item["features"]) for item in items]),
            "labels": torch.cat([item["labels"] for item in items]),
            "label_lengths": torch.tensor([item["labels"].shape[0] for item in items]),
            "texts": [item["text"] for item in items],
        }

    def preview(self, index: int) -> Preview:
        return Preview(Sound(self.waveform(index).numpy(), self.input_spec.frontend.sample_rate))

    def inspect(self, index: int) -> Inspection:
        clip, features = self.rows[index], self.load(index, augment=False)["features"]
        seconds, rate, channels = audio.header(clip)
        unknown, given = self.vocabulary.unknown(clip.text), self.input_spec.output_frames(features)
        marks = " ".join(sorted(unspoken(clip.written).difference(self.intended)))
        stray = " ".join(sorted(self._stray_letters.intersection(clip.text)))
        remarks = {
            f"these letters are of another script than the rest: {stray}": stray,
            "the transcript is empty": not clip.written.strip(),
            f"nobody speaks {marks} as written. Write out what is said": marks,
            "the audio is silent": not features.any(),
            f"unknown characters: {unknown}": unknown,
            self._infeasible_message(index, given): given < self._frames_needed[index],
            f"listed as {clip.duration_s:g} s, but {seconds:.2f} s long": (
                clip.duration_s and abs(clip.duration_s - seconds) > 0.5 + 0.1 * seconds
            ),
        }
        cancels = channels > 1 and self.channels_cancel(index)
        traits = {
            "resampled": rate != self.input_spec.frontend.sample_rate,
            "mixed down": channels > 1 and not cancels,
            ONE_CHANNEL: cancels,
        }
        return Inspection(
            digest_of(features.numpy()),
            [remark for remark, holds in remarks.items() if holds],
            [trait for trait, holds in traits.items() if holds],
            audio.sketch(self.waveform(index), self.input_spec.frontend.sample_rate),
        )

    def channels_cancel(self, index: int) -> bool:
        with suppress(BadSample, OSError):  # Loading the clip reports the error later.
            return audio.channels_cancel(audio.read_channels(self.rows[index], self.max_seconds)[0])
        return False

    def waveform(self, index: int) -> Tensor:
        rate = self.input_spec.frontend.sample_rate
        return audio.read_audio(self.rows[index], rate, self.max_seconds)

    def _features(self, index: int) -> np.ndarray:
        frontend = self.input_spec.frontend

        def compute() -> np.ndarray:
            return frontend(self.waveform(index)).numpy()

        if not isinstance(frontend, LogMel):  # A waveform is no quicker to read from a cache.
            return compute()
        settings = frontend.config, self.max_seconds, torch.__version__
        return self._disk.get(("log-mel 2", settings, audio.identity(self.rows[index])), compute)

    def _augmented(self, index: int, features: Tensor, epoch: int) -> list[Tensor]:
        frontend = self.input_spec.frontend
        if self.surroundings:
            heard = self.surroundings.applied(partial(self.waveform, index), frontend.sample_rate)
            features = features if heard is None else frontend(heard)
        if not (self.augment and isinstance(frontend, LogMel)):
            return [features]
        changed = partial(
            augment, features, self.augment, frontend.config.hop_ms, views=self._views
        )
        timing: Any = random
        if self.augment.by_length:
            timing = random.Random(derive_seed(epoch, int(bucket_of(self.sizes[index]))))
        views = changed(min_frames=1, timing=timing)
        is_too_short = self.input_spec.output_frames(views[0]) < self._frames_needed[index]
        return changed(min_frames=len(features)) if is_too_short else views

    def _output_frames(self, seconds: np.ndarray) -> np.ndarray:
        frontend = self.input_spec.frontend
        lengths = torch.from_numpy(seconds.clip(max=self.max_seconds) * frontend.sample_rate)
        frames = frontend.num_frames(lengths.round().long()).numpy()
        return self.input_spec.shortest.searchsorted(frames, "right")

    def _too_short(self, seconds: np.ndarray, needed: np.ndarray) -> np.ndarray:
        known = (seconds > 0) & (seconds <= self.max_seconds)
        return known & (self._output_frames(seconds) < needed)

    def _infeasible_message(self, index: int, given: int) -> str:
        return (
            f"{Infeasible.PREFIX} for CTC: the transcript needs {self._frames_needed[index]} "
            f"output frames and the model gives {given}. "
            "Lower model.stride, or correct the transcript"
        )
