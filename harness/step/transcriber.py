"""What `evaluate` and `predict` can ask of a speech task, and of no other."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import require
from harness.step.scoring import Scorer
from harness.tasks.recipe import Row, Task


@dataclass(frozen=True)
class Search:
    """A beam search. A hypothesis scores log P(audio) + lm_weight log P(words) + its bonuses."""

    beam: int = 50
    lm: Path | None = None  # An ARPA file.
    lm_weight: float = 0.3  # On natural logarithms.
    word_bonus: float = 1.5  # For each word.

    def __post_init__(self) -> None:
        require(1 <= self.beam <= 10_000, "--beam", self.beam, "1 to 10000")
        require(0 <= self.lm_weight < math.inf, "--lm-weight", self.lm_weight, "0 or more")
        require(math.isfinite(self.word_bonus), "--word-bonus", self.word_bonus, "a number")


class Word(NamedTuple):
    text: str  # With a space before it, if there is one.
    start_s: float
    end_s: float
    confidence: float  # The probability of its least likely token.


def text_of(words: list[Word]) -> str:
    return "".join(word.text for word in words).strip()


class Transcriber(Task):
    @abstractmethod
    def decode_with(self, search: Search) -> None:
        """From now on, in place of greedy decoding."""

    @abstractmethod
    def tune(self, samples: Any, scorer: Scorer) -> Search:
        """Take on the weights that give the search the fewest errors here, and return them."""

    @abstractmethod
    def transcribe(self, samples: Any, scorer: Scorer, with_log_probs: bool) -> Iterator[Row]:
        """A row for each recording, however long: a `problem`, or `prediction` and `words`."""
