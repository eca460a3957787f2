"""Timed words as SubRip (SRT) subtitles."""

from collections.abc import Iterator

from harness.step.transcriber import Word, text_of

# A cue ends at any of these limits.
MAX_CHARACTERS = 42
MAX_SECONDS = 6.0
MAX_PAUSE_S = 0.8
LINGER_S = 0.5  # It stays on the screen this long after its last word, unless the next one is due.


def to_srt(words: list[Word]) -> str:
    cues, blocks = list(_cues(words)), []
    for number, cue in enumerate(cues, 1):
        ends = [
            cue[-1].end_s + LINGER_S,
            *(after[0].start_s for after in cues[number : number + 1]),
        ]
        blocks.append(
            f"{number}\n{_clock(cue[0].start_s)} --> {_clock(min(ends))}\n{text_of(cue)}\n\n"
        )
    return "".join(blocks)


def _cues(words: list[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            len(text_of([*cue, word])) > MAX_CHARACTERS
            or word.end_s - cue[0].start_s > MAX_SECONDS
            or word.start_s - cue[-1].end_s > MAX_PAUSE_S
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clock(seconds: float) -> str:
    minutes, ms = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02},{ms % 1000:03}"
