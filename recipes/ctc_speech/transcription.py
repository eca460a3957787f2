"""Recordings of any length to timed words, with a few windows in memory at a time."""

import tempfile
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import soundfile
import torch

from harness.data.storage import is_storage_error
from harness.errors import BadSample, InputError, describe
from harness.step.scoring import Scorer
from harness.step.transcriber import Word, text_of
from harness.tasks.recipe import Row

from .clip import Clip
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
            _, start_s, own_from_s, own_until_s, is_steady = window
            log_probs = row["log_probs"]
            heard = timed_words(row["path"], log_probs, samples.vocabulary.tokens, start_s, frame_s)
            if not is_steady:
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
    with tempfile.TemporaryDirectory() as scratch:
        copies = (Path(scratch, str(index)) for index in range(len(samples)))
        everything = (
            (i, w) for i, copy in enumerate(copies) for w in _windows(samples.rows[i], copy)
        )
        while chunk := list(islice(everything, WINDOWS_AT_ONCE)):
            rows = scorer.predict(samples.of_other_clips([window.clip for _, window in chunk]))
            yield from ((*each, row) for each, row in zip(chunk, rows, strict=True))
            for copy in Path(scratch).iterdir():
                if int(copy.name) < chunk[-1][0]:
                    copy.unlink()


def _windows(clip: Clip, copy: Path) -> list[Window]:
    try:
        return [Window(clip)] if clip.problem else windows_of(clip, copy)
    except (BadSample, OSError) as error:
        if is_storage_error(error):
            raise
        return [Window(clip._replace(problem=describe(error)))]
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"Cannot write {copy} ({describe(error)}). Make room, or set TMPDIR."
        ) from None
