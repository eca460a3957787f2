"""Beam search with flashlight's decoders, and with an ARPA language model through its KenLM."""

import itertools
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.data.lines import opener
from harness.errors import InputError, describe, import_extra
from harness.step.transcriber import Search

from .text import EDITS, count_errors, is_unspaced
from .vocabulary import BLANK, Vocabulary

TOKENS_PER_FRAME = 30  # Only a frame's likeliest tokens are tried.
PRUNED_BELOW = 25.0  # A hypothesis this far behind the best one is dropped. In natural logs.
LM_WEIGHTS = (0.1, 0.2, 0.3, 0.5, 0.8, 1.2)
WORD_BONUSES = (-0.5, 0.5, 1.5, 2.5, 4.0)
UNKNOWN = "<unk>"
NOT_WORDS = ("<s>", "</s>", "<unk>")
HEADER_LINES = 1000  # An ARPA file's unigrams begin within these.


class BeamSearch:
    """From log-probabilities [frames, outputs] to the best hypothesis's label at each frame."""

    def __init__(
        self, search: Search, vocabulary: Vocabulary, normalise: Callable[[str], str]
    ) -> None:
        self._library = import_extra("flashlight.lib.text.decoder", "beam")
        self.search, self.vocabulary = search, vocabulary
        self._gap = vocabulary.gap
        self._words_end_in_a_gap = True
        if search.lm:
            self._load(search.lm, normalise)

    def __call__(self, log_probs: Tensor) -> list[int]:
        frames, repeats = self._for_the_lexicon(log_probs.float())
        frames, decoder = frames.contiguous(), self._decoder()
        results = decoder.decode(frames.data_ptr(), *frames.shape)
        if not results:  # No word fits at all.
            return [BLANK] * len(log_probs)
        best = max(results, key=lambda result: result.score)
        path = torch.tensor(best.tokens[1:-1])  # The decoder adds a label at each end.
        return path.repeat_interleave(repeats).tolist()

    def tune(self, clips: list[tuple[str, Tensor]]) -> Search:
        """Take on the weights with the fewest errors on these transcripts and log-probabilities."""
        by_character = is_unspaced("".join(text for text, _ in clips))
        kinds = ["character_errors"] if by_character else EDITS.values()
        pairs = itertools.product(LM_WEIGHTS, WORD_BONUSES)
        grid = [replace(self.search, lm_weight=w, word_bonus=b) for w, b in pairs]
        errors = torch.zeros(len(grid))
        for number, search in enumerate(grid):
            self.search = search
            for text, log_probs in clips:
                counts = count_errors(text, self.vocabulary.decode(self(log_probs)))
                errors[number] += sum(counts[kind] for kind in kinds)
        # Among equals, take the one with the best neighbours.
        table = errors.view(1, len(LM_WEIGHTS), -1)
        around = F.avg_pool2d(table, 3, 1, 1, count_include_pad=False).flatten()
        self.search = grid[int(around.where(errors == errors.min(), math.inf).argmin())]
        return self.search

    def _for_the_lexicon(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """The frames to search, and how many of the model's own each one stands for."""
        repeats = torch.ones(len(log_probs), dtype=torch.long)
        if not self._words_end_in_a_gap:
            # The decoder does not let a word's last token go on for a second frame, so join those.
            best = log_probs.argmax(1)
            groups = ((best.diff(prepend=best[:1] - 1) != 0) | (best == BLANK)).cumsum(0) - 1
            repeats = groups.bincount()
            joined = log_probs.new_zeros(len(repeats), log_probs.shape[1])
            log_probs = joined.index_add(0, groups, log_probs)
        if self.search.lm and self._gap != BLANK:  # A transcript does not end in a space.
            log_probs = F.pad(log_probs, (0, 0, 0, 1), value=-math.inf)
            log_probs[-1, [self._gap, BLANK]] = 0
            repeats = F.pad(repeats, (0, 1))
        return log_probs, repeats

    def _decoder(self) -> Any:
        library, search = self._library, self.search
        options = {
            "beam_size": search.beam,
            "beam_size_token": min(TOKENS_PER_FRAME, len(self.vocabulary)),
            "beam_threshold": PRUNED_BELOW,
            "lm_weight": search.lm_weight * math.log(10),  # KenLM's logarithms are decimal.
            "sil_score": 0.0,
            "log_add": True,
            "criterion_type": library.CriterionType.CTC,
        }
        if not search.lm:
            free = library.LexiconFreeDecoderOptions(**options)
            return library.LexiconFreeDecoder(free, library.ZeroLM(), self._gap, BLANK, [])
        bound = library.LexiconDecoderOptions(
            **options, word_score=search.word_bonus, unk_score=-math.inf
        )
        return library.LexiconDecoder(bound, self._trie, self._lm, self._gap, BLANK, 0, [], False)

    def _load(self, path: Path, normalise: Callable[[str], str]) -> None:
        """The lexicon is the language model's own words, spelled as the transcripts were."""
        from flashlight.lib.text.decoder.kenlm import KenLM
        from flashlight.lib.text.dictionary import Dictionary

        vocabulary, words = self.vocabulary, [UNKNOWN, *dict.fromkeys(read_unigrams(path))]
        try:
            with _without_stderr():
                self._lm = KenLM(str(path), Dictionary(words))
        except (RuntimeError, ValueError) as error:
            why = " ".join(str(error).split("\n")[1:] or [str(error)])[:200]
            raise InputError(f"KenLM cannot read {path}: {why}. Make the file again.") from None
        self._trie, start = self._library.Trie(len(vocabulary), self._gap), self._lm.start(False)
        spelled = {n: normalise(word) for n, word in enumerate(words) if n}
        known = {n: word for n, word in spelled.items() if word and not vocabulary.unknown(word)}
        if not known:
            raise InputError(
                f"The model's alphabet spells none of the words in {path}. "
                "Make the language model from text like its transcripts."
            )
        for number, word in known.items():
            for labels in filter(None, vocabulary.spellings(word)):
                self._words_end_in_a_gap &= labels[-1] == self._gap
                self._trie.insert(labels, number, self._lm.score(start, number)[1])
        self._trie.smear(self._library.SmearingMode.MAX)


def read_unigrams(path: Path) -> list[str]:
    try:
        with opener(path)(path, "rt", encoding="utf-8") as file:
            lines = map(str.strip, file)
            if "\\1-grams:" not in itertools.islice(lines, HEADER_LINES):
                raise ValueError("it has no section of 1-grams")
            entries = itertools.takewhile(lambda line: not line.startswith("\\"), lines)
            words = [fields[1] for fields in map(str.split, entries) if len(fields) > 1]
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} as a language model ({describe(error)}). "
            "Give an ARPA file in UTF-8, and not KenLM's binary one."
        ) from None
    return [word for word in words if word.lower() not in NOT_WORDS]


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Silence KenLM, which draws a progress bar and recommends its binary format.

    That advice would mislead: we need the ARPA file's word list for the lexicon.
    """
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
