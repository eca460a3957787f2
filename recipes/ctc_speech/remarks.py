"""What a run says at its start about transcripts that are not simply the words spoken."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from harness.data.packed import Rows
from harness.process.output import plural

from ..listing import first_few
from .clip import Clip
from .samples import SpeechSamples
from .text import TAG, TextConfig, unspoken

MAX_SHOWN = 30


def describe_transcripts(train: SpeechSamples, text: TextConfig) -> Iterator[str]:
    tags, counts, marks = train.rows.derived("tags and marks", lambda: _tags_and_marks(train.rows))
    if len(tags):
        listed = first_few([f"{tag} ({n:,})" for tag, n in zip(tags, counts, strict=True)])
        yield (
            f"The model learns to spell these tags: {listed}. recipe.text.tags=false drops them."
            if text.tags
            else f"Nobody says these tags, so the model does not learn them: {listed}."
        )
    if unmeant := set("".join(marks)).difference(train.intended):
        count = sum(not unmeant.isdisjoint(own) for own in marks)
        yield (
            f"Nobody speaks these as written: {_some(unmeant)}. They are in "
            f"{plural(count, 'transcript')}, which `harness check` lists."
        )
    if rare := train.rare_characters - unmeant:
        yield f"These characters are too rare to be learned: {_some(rare)}."


def _tags_and_marks(clips: Rows[Clip]) -> tuple[np.ndarray, ...]:
    """The tags and their counts, and the unspoken marks of each transcript that has any."""
    tags: Counter[str] = Counter()
    marks: list[str] = []
    for chunk in clips.chunks():
        texts = [clip.written for clip in chunk if not clip.problem]
        tags.update(TAG.findall(joined := "\n".join(texts)))
        if unspoken(joined):
            marks += ("".join(own) for own in map(unspoken, texts) if own)
    names = [name for name, _ in tags.most_common()]
    return np.array(names, str), np.array([tags[name] for name in names], int), np.array(marks, str)


def _some(characters: set[str]) -> str:
    return " ".join(sorted(characters)[:MAX_SHOWN]) + " ..." * (len(characters) > MAX_SHOWN)
