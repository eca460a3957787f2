"""A synthetic language of three tones, which a tiny model learns in seconds."""

import random
from pathlib import Path

import numpy as np
import soundfile

RATE = 16000
HERTZ = {"a": 400, "b": 1200, "c": 3000}
WORDS = "a", "b", "c", "ab", "ca"


def spoken(text, rng):
    """The waveform, and the span of each word."""
    pieces, spans = [np.zeros(RATE // 5)], []
    for word in text.split():
        start = sum(map(len, pieces)) / RATE
        for letter in word:
            seconds = np.arange(round(RATE * rng.uniform(0.12, 0.16))) / RATE
            pieces.append(0.3 * np.sin(2 * np.pi * HERTZ[letter] * seconds))
        spans.append((start, sum(map(len, pieces)) / RATE))
        pieces.append(np.zeros(RATE // 5))
    waveform = np.concatenate(pieces)
    return waveform + np.random.default_rng(rng.getrandbits(32)).normal(
        0, 2e-3, len(waveform)
    ), spans


def sentences(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        text = " ".join(rng.choices(WORDS, k=rng.randint(2, 4)))
        yield text, *spoken(text, rng)


def write_corpus(folder, count, seed):
    rows = []
    for number, (text, waveform, _) in enumerate(sentences(count, seed)):
        soundfile.write(Path(folder, name := f"{seed}-{number}.wav"), waveform, RATE)
        rows.append({"audio_filepath": name, "text": text})
    return rows


def write_arpa(unigrams, bigrams=None):
    """Each is a dict of decimal log-probabilities."""
    unigrams = {"<unk>": -5, "<s>": -99, "</s>": -1} | unigrams
    bigrams = {"<s> </s>": -1} | (bigrams or {})
    lines = ["\\data\\", f"ngram 1={len(unigrams)}", f"ngram 2={len(bigrams)}", "", "\\1-grams:"]
    lines += [f"{value}\t{word}\t0" for word, value in unigrams.items()]
    lines += ["", "\\2-grams:", *(f"{value}\t{words}" for words, value in bigrams.items())]
    Path("lm.arpa").write_text("\n".join([*lines, "", "\\end\\", ""]), encoding="utf-8")
    return Path("lm.arpa")
