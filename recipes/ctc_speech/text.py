"""Transcripts: normalisation, scripts and error counts."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from string import ascii_letters

import numpy as np
from rapidfuzz.distance import Levenshtein

from harness.errors import require, require_choice

INVISIBLE = re.compile("[\ufeff\u00ad\u200b\u200e\u200f]")  # Joiners stay: some scripts need them.
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
SPACE_IN_UNSPACED = re.compile(f"(?<={UNSPACED.pattern}) | (?={UNSPACED.pattern})")
EDITS = {"replace": "substitutions", "delete": "deletions", "insert": "insertions"}
# An event or an unknown word, in up to three words. Words in round brackets are often read out.
TAG = re.compile(
    "|".join(
        rf"{start}[^\W\d][^\s{end}]{{0,60}}(?: [^\s{end}]{{1,60}}){{0,2}}{end}"
        for start, end in [(r"\[", r"\]"), ("</?", ">"), (r"\{", r"\}")]
    )
    + r"|\+\+\w+\+\+"
)
SPOKEN_MARKS = "%\u2030&#@\u00a7/\\"  # Unicode counts these as punctuation.


@dataclass
class TextRules:
    form: str = "NFC"  # Unicode's normal form, or "none". Combining marks are always kept.
    lowercase: bool = True
    punctuation: bool = False  # False drops it, apart from apostrophes within words.
    tags: bool = False  # False drops tags such as [noise] and <unk>, since nobody says them.

    def require_valid(self, key: str) -> None:
        require_choice(f"{key}.form", self.form, ("NFC", "NFD", "NFKC", "NFKD", "none"))

    def normalise(self, text: str) -> str:
        if not text.isascii():
            text = self._in_form(INVISIBLE.sub("", text))
        if not self.tags:
            text = TAG.sub(" ", text)
        if self.lowercase:
            text = text.lower() if text.isascii() else self._in_form(text.lower())
        if not self.punctuation:
            text = re.sub(r"(?<!\w)'|'(?!\w)|[^\w\s']", _drop_mark, text.replace("\u2019", "'"))
        return " ".join(text.split())

    def _in_form(self, text: str) -> str:
        form = self.form
        return text if form == "none" else unicodedata.normalize(form, text)  # type: ignore[arg-type]


@dataclass
class TextConfig(TextRules):
    """What the model learns to write."""

    punctuation: bool = True
    characters: str | None = None  # The alphabet. None: that of the training transcripts.
    subwords: int | None = None  # How many pieces to learn from them. None: characters.

    def __post_init__(self) -> None:
        self.require_valid("recipe.text")
        count = self.subwords
        require(count is None or count > 0, "recipe.text.subwords", count, "positive, or null")


@dataclass
class ScoringConfig(TextRules):
    """What counts as an error. The rules apply to the transcript as written, and to the answer."""

    spaces: bool = False  # Whether CER counts those in a script that needs none, such as Chinese.

    def __post_init__(self) -> None:
        self.require_valid("recipe.scoring")

    def errors(self, written: str, answer: str) -> dict[str, int]:
        """The counts under these rules, and with `raw_` before their names those under none."""
        raw = count_errors(" ".join(written.split()), answer)
        return count_errors(self.normalise(written), self.normalise(answer), self.spaces) | {
            "raw_words": raw["words"],
            "raw_word_errors": sum(raw[edit] for edit in EDITS.values()),
            "raw_characters": raw["characters"],
            "raw_character_errors": raw["character_errors"],
        }


def _drop_mark(match: re.Match[str]) -> str:
    return " " if unicodedata.category(match[0]).startswith("P") else match[0]


def is_unspaced(text: str) -> bool:
    """Whether most of its letters are of a script that puts no spaces between words."""
    return 2 * len(UNSPACED.findall(text)) > sum(map(str.isalpha, text))


def unspoken(written: str) -> set[str]:
    """The digits and symbols in a transcript. Whoever reads those out says words."""
    marks = set(TAG.sub("", written)).difference(ascii_letters, " ")
    return {
        mark
        for mark in marks
        if mark in SPOKEN_MARKS or unicodedata.category(mark) in ("Nd", "No", "Sc", "Sm", "So")
    }


def script_of(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]


def characters_and_frames(texts: list[str]) -> tuple[Counter[str], np.ndarray]:
    """The characters in some transcripts, and the frames that CTC needs for each transcript."""
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    lengths = np.fromiter(map(len, texts), np.int32)
    ends = lengths.cumsum()
    repeats = np.flatnonzero(codes[1:] == codes[:-1])  # CTC needs a blank between repeats.
    inner = repeats.searchsorted(ends - 1) - repeats.searchsorted(ends - lengths)
    counts = np.bincount(codes)
    characters = Counter({chr(code): int(counts[code]) for code in np.flatnonzero(counts)})
    return characters, lengths + inner.clip(min=0)


def count_errors(reference: str, hypothesis: str, all_spaces: bool = True) -> dict[str, int]:
    words = reference.split()
    edits = Counter(op.tag for op in Levenshtein.editops(words, hypothesis.split()))
    if not all_spaces:
        reference, hypothesis = (SPACE_IN_UNSPACED.sub("", t) for t in (reference, hypothesis))
    return {
        "words": len(words),
        **{name: edits[tag] for tag, name in EDITS.items()},
        "characters": len(reference),
        "character_errors": Levenshtein.distance(reference, hypothesis),
    }
