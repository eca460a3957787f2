"""Words and their times, from the label of each frame."""

from itertools import groupby

from torch import Tensor

from harness.step.transcriber import Word

from .text import UNSPACED


def timed_words(
    path: list[int], log_probs: Tensor, tokens: list[str], start_s: float, frame_s: float
) -> list[Word]:
    """A word lasts from its first token's first frame to its last token's last one.

    In a script without spaces, each token is a word.
    """
    chances = log_probs[range(len(path)), path].exp().tolist()
    words: list[Word] = []
    end, space = 0, " "
    for label, run in groupby(path):
        start, end, token = end, end + len(list(run)), tokens[label]
        space = " " if token.startswith(" ") else space
        if not (text := token.strip()):
            continue
        times = start_s + start * frame_s, start_s + end * frame_s
        word = Word(space + text, *times, max(chances[start:end]))
        if not (space or UNSPACED.match(text) or UNSPACED.match(words[-1].text[-1])):
            begun = words.pop()
            word = Word(
                begun.text + text, begun.start_s, word.end_s, min(begun.confidence, word.confidence)
            )
        words.append(word)
        space = ""
    if words and UNSPACED.match(first := words[0].text.strip()):  # Windows join without a space.
        words[0] = words[0]._replace(text=first)
    return words
