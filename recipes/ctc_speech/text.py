"""Transcripts: normalisation, scripts and error counts."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from harness.errors import require, require_choice

INVISIBLE = re.compile("[\ufeff\u00ad\u200b\u200e\u200f]")  # Joiners stay: some scripts need them.
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
EDITS = {"replace": "substitutions", "delete": "deletions", "insert": "insertions"}


@dataclass
class TextConfig:
    form: str = "NFC"  # Unicode's normal form, or "none". Combining marks are always kept.
    lowercase: bool = True
    punctuation: bool = True  # False drops it, apart from apostrophes within words.
    characters: str | None = None  # The alphabet. None: that of the training transcripts.
    subwords: int | None = None  # How many pieces to learn from them. None: characters.

    def __post_init__(self) -> None:
        require_choice("recipe.text.form", self.form, ("NFC", "NFD", "NFKC", "NFKD", "none"))
        count = self.subwords
        require(count is None or count > 0, "recipe.text.subwords", count, "positive, or null")

    def normalise(self, text: str) -> str:
        if not text.isascii():
            text = self._in_form(INVISIBLE.sub("", text))
        if self.lowercase:
            text = text.lower() if text.isascii() else self._in_form(text.lower())
        if not self.punctuation:
            text = re.sub(r"(?<!\w)'|'(?!\w)|[^\w\s']", _drop_mark, text.replace("\u2019", "'"))
        return " ".join(text.split())

    def _in_form(self, text: str) -> str:
        form = self.form
        return text if form == "none" else unicodedata.normalize(form, text)  # type: ignore[arg-type]


def _drop_mark(match: re.Match[str]) -> str:
    return " " if unicodedata.category(match[0]).startswith("P") else match[0]


def is_unspaced(text: str) -> bool:
    """Whether most of its letters are of a script that puts no spaces between words."""
    return 2 * len(UNSPACED.findall(text)) > sum(map(str.isalpha, text))


def characters_and_frames(texts: list[str]) -> tuple[set[str], np.ndarray]:
    """The characters in some transcripts, and the frames that CTC needs for each transcript."""
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    lengths = np.fromiter(map(len, texts), np.int32)
    ends = lengths.cumsum()
    repeats = np.flatnonzero(codes[1:] == codes[:-1])  # CTC needs a blank between repeats.
    inner = repeats.searchsorted(ends - 1) - repeats.searchsorted(ends - lengths)
    return set(map(chr, np.flatnonzero(np.bincount(codes)))), lengths + inner.clip(min=0)


def count_errors(reference: str, hypothesis: str) -> dict[str, int]:
    edits = Counter(op.tag for op in Levenshtein.editops(reference.split(), hypothesis.split()))
    return {
        "words": len(reference.split()),
        **{name: edits[tag] for tag, name in EDITS.items()},
        "characters": len(reference),
        "character_errors": Levenshtein.distance(reference, hypothesis),
    }
