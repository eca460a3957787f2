"""Transcripts: normalisation, the character vocabulary, decoding and error counts."""

import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby

from torchaudio.functional import edit_distance

BLANK = 0


def normalise(text: str) -> str:
    """Lower case, composed characters (NFC), and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())


class Vocabulary:
    def __init__(self, characters: Sequence[str]) -> None:
        self.characters = list(characters)
        self._labels = {character: i for i, character in enumerate(characters, BLANK + 1)}

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Vocabulary":
        return cls(sorted({character for text in texts for character in text}))

    def __len__(self) -> int:
        return len(self.characters) + 1

    def encode(self, text: str) -> list[int]:
        """Characters outside the vocabulary have no label. Scoring still counts them as errors."""
        return [self._labels[character] for character in text if character in self._labels]

    def decode(self, frames: Iterable[int]) -> str:
        """Greedy CTC decoding of each frame's best label."""
        text = "".join(self.characters[label - 1] for label, _ in groupby(frames) if label != BLANK)
        return " ".join(text.split())


def count_errors(reference: str, hypothesis: str) -> dict[str, int]:
    return {
        "words": len(reference.split()),
        "word_errors": edit_distance(reference.split(), hypothesis.split()),
        "characters": len(reference),
        "character_errors": edit_distance(reference, hypothesis),
    }
