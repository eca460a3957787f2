"""Beam search, word times and subtitles, on log-probabilities whose meaning is known."""

import gzip
import itertools
import math
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness.recipes.ctc_speech.beam import BeamSearch, read_unigrams
from harness.recipes.ctc_speech.text import TextConfig
from harness.recipes.ctc_speech.timing import timed_words
from harness.recipes.ctc_speech.vocabulary import Subwords, Vocabulary

from harness import InputError
from harness.reporting.subtitles import to_srt
from harness.step.transcriber import Search, Word, text_of
from tests.recipes.speaking import write_arpa

LETTERS = Vocabulary(" abc")
PIECES = Subwords(" abc", ["▁ab", "▁c", "▁a", "▁", "a", "b", "c"])


def frames(vocabulary, *each):
    """Each frame is a token, or its tokens' probabilities."""
    chances = [frame if isinstance(frame, dict) else {frame: 1} for frame in each]
    table = [[frame.get(token, 1e-6) for token in vocabulary.tokens] for frame in chances]
    return torch.tensor(table).log().log_softmax(1)


def heard(vocabulary, log_probs, **search):
    path = BeamSearch(Search(**search), vocabulary, TextConfig().normalise)(log_probs)
    assert len(path) == len(log_probs)
    return vocabulary.decode(path)


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_beam_finds_a_text_at_least_as_likely_as_the_greedy_one(seed):
    vocabulary, sums = Vocabulary("ab"), Counter()
    log_probs = torch.randn(5, 3, generator=torch.manual_seed(seed)).log_softmax(1)
    for path in itertools.product(range(3), repeat=5):
        sums[vocabulary.decode(path)] += math.exp(log_probs[range(5), path].sum())
    assert (
        sums[heard(vocabulary, log_probs, beam=500)]
        >= sums[vocabulary.decode(log_probs.argmax(1).tolist())]
    )


def test_the_beam_sums_over_paths():
    log_probs = frames(LETTERS, *[{"": 0.6, "a": 0.4}] * 3)
    assert (LETTERS.decode(log_probs.argmax(1).tolist()), heard(LETTERS, log_probs)) == ("", "a")


@pytest.mark.parametrize(
    ("vocabulary", "said"),
    [
        (LETTERS, ["c", "c", " ", "", "a", {"b": 0.4, "c": 0.6}]),
        (PIECES, [" c", " c", "", {" ab": 0.4, " a": 0.6}, {"": 0.4, "c": 0.6}]),
    ],
)
def test_the_language_model_settles_a_doubt_by_its_weight(vocabulary, said):
    lm = write_arpa({"C": -1, "AB": -1, "AC": -1, "XY": -1}, {"C AB": -0.01})
    log_probs = frames(vocabulary, *said)
    assert heard(vocabulary, log_probs, lm=lm, lm_weight=0) == "c ac"
    assert heard(vocabulary, log_probs, lm=lm, lm_weight=1) == "c ab"


def test_the_weight_is_on_natural_logarithms():
    lm, log_probs = write_arpa({"a": -2, "b": -1}), frames(LETTERS, {"a": 10 / 11, "b": 1 / 11})
    assert [heard(LETTERS, log_probs, lm=lm, lm_weight=w) for w in (0.9, 1.1)] == ["a", "b"]


def test_the_bonus_buys_words():
    lm, log_probs = write_arpa({"a": -1}), frames(LETTERS, "a", " ", {"a": 0.5, "": 0.5})
    assert [heard(LETTERS, log_probs, lm=lm, word_bonus=b) for b in (-1, 4)] == ["a", "a a"]


@pytest.mark.parametrize("pieces", [False, True])
def test_a_script_without_spaces_gets_none(pieces):
    vocabulary = Subwords("你好号", ["▁", "你", "好", "号"]) if pieces else Vocabulary("你好号")
    log_probs = frames(vocabulary, *[" "] * pieces, "你", "", {"好": 0.4, "号": 0.6})
    lm = write_arpa({"你": -1, "好": -1, "号": -1}, {"你 好": -0.01})
    assert heard(vocabulary, log_probs, lm=lm) == "你好"


@pytest.mark.parametrize("name", ["crlf.arpa", "lm.arpa.gz"])
def test_an_arpa_file_as_people_keep_it_reads_like_a_plain_one(name, capfd):
    text = write_arpa({"ab": -1}).read_bytes()
    Path(name).write_bytes(gzip.compress(text) if "gz" in name else text.replace(b"\n", b"\r\n"))
    assert heard(LETTERS, frames(LETTERS, "a", {"b": 0.1, "c": 0.9}), lm=Path(name)) == "ab"
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: b"mmap lm \xff", "Give an ARPA file"),
        (lambda text: b"one two three", "no section of 1-grams"),
        (lambda text: text[: text.index(b"\\2-grams")], "KenLM cannot read"),
        (lambda text: text.replace(b"\tab", b"\txy"), "spells none of the words"),
    ],
)
def test_a_file_that_is_no_fitting_language_model_is_named(change, message):
    lm = write_arpa({"ab": -1})
    lm.write_bytes(change(lm.read_bytes()))
    with pytest.raises(InputError, match=message):
        heard(LETTERS, frames(LETTERS, "a"), lm=lm)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashlight.lib.text.decoder", None)
    with pytest.raises(InputError, match=r"healing-harness\[beam\]"):
        heard(LETTERS, frames(LETTERS, "a"))


@pytest.mark.parametrize(
    ("vocabulary", "said", "words"),
    [
        (
            LETTERS,
            ["", "a", "a", "", {"b": 0.7, "": 0.3}, " ", "", " ", "c"],
            [(" ab", 10.5, 12.5, 0.7), (" c", 14, 14.5, 1)],
        ),
        (
            PIECES,
            [" a", "c", " ", "b", " ab"],
            [(" ac", 10, 11, 1), (" b", 11.5, 12, 1), (" ab", 12, 12.5, 1)],
        ),
        (
            Vocabulary("你ok"),
            ["你", "o", "k", "你"],
            [("你", 10, 10.5, 1), ("ok", 10.5, 11.5, 1), ("你", 11.5, 12, 1)],
        ),
    ],
)
def test_words_have_their_frames_times_and_their_weakest_tokens_confidence(vocabulary, said, words):
    log_probs = frames(vocabulary, *said)
    path = log_probs.argmax(1).tolist()
    found = timed_words(path, log_probs, vocabulary.tokens, 10, 0.5)
    assert [(*word[:3], round(word.confidence, 3)) for word in found] == words
    assert text_of(found) == vocabulary.decode(path)


def test_subtitles_break_at_pauses_and_at_a_full_line_and_never_overlap():
    times = [(" one", 0.5), (" two", 1.0), (" " + "x" * 40, 1.3), (" late", 3659.9996)]
    assert to_srt([Word(text, start, start + 0.2, 1) for text, start in times]) == (
        "1\n00:00:00,500 --> 00:00:01,300\none two\n\n"
        f"2\n00:00:01,300 --> 00:00:02,000\n{'x' * 40}\n\n"
        "3\n01:01:00,000 --> 01:01:00,700\nlate\n\n"
    )


def test_a_damaged_gzip_is_named():
    packed = gzip.compress(write_arpa({"ab": -1}).read_bytes())
    Path("lm.arpa.gz").write_bytes(packed[:10] + b"\xff" * 20 + packed[30:])
    with pytest.raises(InputError, match=r"Cannot read lm\.arpa\.gz"):
        read_unigrams(Path("lm.arpa.gz"))
