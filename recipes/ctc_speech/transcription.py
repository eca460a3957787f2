"""Recordings of any length to timed words, with a few windows in memory at a time."""

from collections.abc import Iterator
from itertools import groupby, islice

import torch

from harness.data.storage import is_storage_error
from harness.errors import BadSample, describe
from harness.recipe import Row
from harness.step.scoring import Scorer
from harness.transcriber import Word, text_of

from . import audio
from .samples import SpeechSamples
from .timing import timed_words
from .windows import Window, windows_of

WINDOWS_AT_ONCE = 128


def transcribe(
    samples: SpeechSamples, scorer: Scorer, frame_s: float, with_log_probs: bool
) -> Iterator[Row]:
    for _, results in groupby(_predictions(samples, scorer), lambda result: result[0]):
        words: list[Word] = []
        frames, problem = [], None
        for _, window, row in results:
            if problem := problem or row.get("problem"):
                continue
            _, start_s, own_from_s, own_until_s = window
            log_probs = row["log_probs"]
            heard = timed_words(row["path"], log_probs, samples.vocabulary.tokens, start_s, frame_s)
            words += [w for w in heard if own_from_s <= (w.start_s + w.end_s) / 2 < own_until_s]
            if with_log_probs:
                # By their numbers in the whole recording, so that no frame is lost or doubled.
                numbers = round(start_s / frame_s) + torch.arange(len(log_probs))
                own = (own_from_s / frame_s <= numbers) & (numbers < own_until_s / frame_s)
                frames.append(log_probs[own])
        if problem:
            yield {"problem": problem}
        else:
            kept = {"log_probs": torch.cat(frames)} if frames else {}
            yield {"prediction": text_of(words), "words": words} | kept


def _predictions(samples: SpeechSamples, scorer: Scorer) -> Iterator[tuple[int, Window, Row]]:
    """Each window, with its recording's index and what the model makes of it."""
    everything = ((i, window) for i in range(len(samples)) for window in _windows(samples, i))
    while chunk := list(islice(everything, WINDOWS_AT_ONCE)):
        rows = scorer.predict(samples.of_other_clips([window.clip for _, window in chunk]))
        yield from ((*each, row) for each, row in zip(chunk, rows, strict=True))


def _windows(samples: SpeechSamples, index: int) -> list[Window]:
    clip = samples.rows[index]
    try:
        return [Window(clip)] if clip.problem else windows_of(clip, audio.read_header(clip)[0])
    except (BadSample, OSError) as error:
        if is_storage_error(error):
            raise
        return [Window(clip._replace(problem=describe(error)))]
