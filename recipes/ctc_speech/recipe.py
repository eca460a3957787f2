"""The `ctc_speech` recipe: from manifests to a corpus, and from a model to a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from harness.config import DataConfig
from harness.data.packed import Packed, Rows
from harness.data.splits import hold_out
from harness.errors import InputError, require, require_choice
from harness.numerics.ctc import BACKENDS
from harness.process.output import plural
from harness.tasks.recipe import Corpus, Labels, Published, Recipe, Task

from .. import mixing
from ..deleted import with_deleted
from ..listing import evenly_spaced
from .clip import Clip
from .exported import ExportedRecogniser
from .features import AugmentConfig, FeatureConfig, LogMel
from .manifest import find_splits, read_clips, read_untranscribed
from .pace import fitting_stride
from .remarks import describe_transcripts
from .samples import ONE_CHANNEL, SpeechSamples
from .task import SpeechTask
from .text import ScoringConfig, TextConfig, is_unspaced
from .vocabulary import Vocabulary, labels_of, learn_pieces
from .wav2vec2 import Wav2Vec2

SAMPLE = Path(__file__).parent / "sample"
HEARD_CLIPS = 20  # These are decoded at the start, if any clip has several channels.
TEXTS_FOR_SUBWORDS = 200_000  # Spread evenly over a larger corpus.
TEXTS_FOR_THE_SCRIPT = 200
NAMED_SPEAKERS = 20


@dataclass
class SpeechRecipe(Recipe):
    mixes = lists_inputs = True

    ctc_backend: str
    features: FeatureConfig
    augment: AugmentConfig
    consistency: float  # The weight of CR-CTC's loss between two views. 0: one view.
    text: TextConfig = field(default_factory=TextConfig)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    max_seconds: float = 600.0  # A longer clip is refused by its header.

    def __post_init__(self) -> None:
        require_choice("recipe.ctc_backend", self.ctc_backend, BACKENDS)
        require(self.max_seconds > 0, "recipe.max_seconds", self.max_seconds, "positive")
        require(self.consistency >= 0, "recipe.consistency", self.consistency, "0 or more")

    def read(self, data: DataConfig) -> Corpus:
        held_out: list[Rows[Clip]] = []
        train_clips, valid_clips = mixing.read_splits(
            data, partial(self._splits, held_out=held_out), self.set_aside
        )
        views = 2 if self.consistency else 1
        train = SpeechSamples(train_clips, data, self.max_seconds, self.augment, views)
        train.weights = mixing.in_shares(train_clips, data)
        valid = SpeechSamples(valid_clips, data, self.max_seconds)
        labels = self._labels(train, data)
        vocabulary = Vocabulary.of(labels)
        train.set_vocabulary(vocabulary)
        valid.set_vocabulary(vocabulary)
        train.intended = valid.intended = self.text.characters or ""
        pieces = f" in {len(labels['pieces']):,} subwords" if "pieces" in labels else ""
        source = mixing.describe_data(train_clips, data) or "the built-in synthetic speech sample"
        lines = [
            f"Data: {source}; {_size(train)} to train, {_size(valid)} to validate, "
            f"{len(vocabulary.characters)} characters{pieces}.",
            *map(_describe_held_out, held_out),
            *describe_transcripts(train, self.text),
            *(train.surroundings.describe() if train.surroundings else ()),
        ]
        if torn := train.torn_shards(train.broken_rows):
            lines.append(torn)
        if unknown := vocabulary.unknown(filter(self.scoring.normalise, valid.characters)):
            lines.append(f"Only in validation, and so always errors: {unknown}")
        other_rate = int((train.headers["rate"] != self.features.sample_rate).sum())
        if (multichannel := int((train.headers["channels"] > 1).sum())) or other_rate:
            lines.append(
                f"Of {plural(len(train.headers), 'clip')} looked at, {other_rate} will be "
                f"resampled and {multichannel} mixed down."
            )
        heard = evenly_spaced(len(train), HEARD_CLIPS) if multichannel else ()
        if cancelling := sum(map(train.channels_cancel, heard)):
            lines.append(f"Of {plural(len(heard), 'clip')}, {cancelling} will be {ONE_CHANNEL}.")
        unspaced = is_unspaced("".join(_some_texts(train_clips, TEXTS_FOR_THE_SCRIPT)))
        best_metric = "cer" if unspaced else "wer"
        corpus = Corpus(train, valid, labels, "\n".join(lines), best_metric=best_metric)
        corpus.model_settings["stride"] = partial(fitting_stride, train, self.features)
        return corpus

    def read_test(self, data: DataConfig, labels: Labels) -> SpeechSamples:
        given = data.valid and self._valid(Path(data.valid), data)
        clips = given or mixing.read_splits(data, self._splits)[1]
        return self._eval_samples(clips, data, labels)

    def read_files(self, files: list[Path], data: DataConfig, labels: Labels) -> SpeechSamples:
        clips = (clip for path in files for clip in read_untranscribed(path, data))
        return self._eval_samples(Packed(Clip, clips), data, labels)

    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task:
        vocabulary = Vocabulary.of(labels)
        model: Any = make_model(
            num_features=self.features.mel_bands,
            num_classes=len(vocabulary),
            characters=vocabulary.tokens[1:],
        )
        if not hasattr(model, "output_lengths"):
            raise InputError(
                f"{type(model).__name__} does not fit this recipe: it has no output_lengths method."
            )
        frontend = model.frontend() if hasattr(model, "frontend") else LogMel(self.features)
        return SpeechTask(
            model, frontend, vocabulary, self.text, self.scoring, self.ctc_backend, self.consistency
        )

    def open(self, model: Published) -> tuple[Task, Labels] | None:
        net: nn.Module
        if model.program and "sample_rate" in model.about:
            net = ExportedRecogniser(model.program, model.about["sample_rate"])
            tokens = model.about["outputs"][1:]
        elif any(name.endswith("ForCTC") for name in model.about.get("architectures") or ()):
            known = Vocabulary.of(model.labels).tokens[1:] if model.labels else None
            net = Wav2Vec2(known, name=model.name)
            tokens = net.characters
        else:
            return None
        labels = model.labels or labels_of(tokens)
        return self.build(lambda **offered: net, labels), labels

    def _valid(self, path: Path, data: DataConfig) -> Rows[Clip]:
        train, valid = find_splits(path, data)
        return read_clips(valid or train, data, self.text)

    def _eval_samples(self, clips: Rows[Clip], data: DataConfig, labels: Labels) -> SpeechSamples:
        samples = SpeechSamples(clips, data, self.max_seconds)
        samples.set_vocabulary(Vocabulary.of(labels))
        return samples

    def _splits(
        self, data: DataConfig, set_aside: Sequence[Any], held_out: list[Rows[Clip]] | None = None
    ) -> tuple[Rows[Clip], Rows[Clip]]:
        """Validation clips that are taken from the training set are added to `held_out` too."""
        train, valid = find_splits(Path(data.train or SAMPLE), data)
        if not train:
            raise InputError(f"{data.train} has no training split. Give its manifest or folder.")
        clips = with_deleted(read_clips(train, data, self.text), set_aside)
        if data.valid:
            return clips, self._valid(Path(data.valid), data)
        if valid:
            return clips, read_clips(valid, data, self.text)
        (held,) = clips.derived(
            ("held out", data.valid_share),
            lambda: (hold_out(map(_group_key(clips), clips), data.valid_share),),
        )
        if held_out is not None:
            held_out.append(clips.select(held))
        return clips.select(~held), clips.select(held)

    def _labels(self, train: SpeechSamples, data: DataConfig) -> Labels:
        if not train.characters.keys() - {" "}:
            first = next(iter(train.broken_rows.values()), "Check data.columns.text")
            raise InputError(f"{data.train} has no usable transcript. {first}.")
        if self.resumed_labels and set(train.characters) <= set(self.resumed_labels["characters"]):
            return self.resumed_labels
        given = self.text.characters
        vocabulary = Vocabulary(sorted(set(f" {given}") if given else train.characters))
        if unknown := vocabulary.unknown(train.characters):
            raise InputError(
                f"The transcripts have characters that recipe.text.characters lacks: {unknown}. "
                "Add them, or see recipe.text.lowercase and recipe.text.punctuation."
            )
        characters, count = vocabulary.characters, self.text.subwords
        if not count:
            return {"characters": characters}

        def learn() -> tuple[np.ndarray]:
            texts = _some_texts(train.rows, TEXTS_FOR_SUBWORDS)
            return (np.array(learn_pieces(texts, characters, count)),)

        (pieces,) = train.rows.derived(("pieces", characters, count), learn)
        return {"characters": characters, "pieces": pieces.tolist()}


def _some_texts(clips: Rows[Clip], count: int) -> list[str]:
    chosen = (clips[index] for index in evenly_spaced(len(clips), count))
    return [clip.text for clip in chosen if not clip.problem]


def _describe_held_out(clips: Rows[Clip]) -> str:
    (speakers,) = clips.derived(
        "speakers", lambda: (np.array(sorted({c.speaker for c in clips} - {""}), str),)
    )
    if not len(speakers):
        return (
            "No speakers are listed, so one may be both in training and in validation. "
            "See data.columns.group and data.group_pattern."
        )
    names = ", ".join([*speakers[:NAMED_SPEAKERS], *["..."] * (len(speakers) > NAMED_SPEAKERS)])
    return f"Held out for validation: {plural(len(speakers), 'speaker')} ({names})."


def _group_key(clips: Rows[Clip]) -> Callable[[Clip], str]:
    """Split by speaker if there are several, else by recording, else by clip."""
    for unit in map(attrgetter, ("speaker", "source")):
        values = filter(None, map(unit, clips))
        first = next(values, None)
        if any(value != first for value in values):
            return lambda clip: unit(clip) or clip.source
    return lambda clip: clip.id


def _size(samples: SpeechSamples) -> str:
    return f"{plural(len(samples), 'clip')} ({samples.seconds.sum() / 60:,.1f} min)"
