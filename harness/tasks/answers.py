"""How a model's answer differs from a label. Several classes in one have "; " between them."""

from collections.abc import Iterator

from rapidfuzz.distance import Levenshtein


def differs(label: str, answer: object) -> bool:
    return sorted(label.split("; ")) != sorted(str(answer).split("; "))


def confusions(label: str, answer: str, is_speech: bool) -> Iterator[tuple[str, str]]:
    """Each word or class, with what the model gave in its place. Either may be nothing."""
    if is_speech:
        said, heard = label.split(), answer.split()
        for edit in Levenshtein.editops(said, heard):
            word = "" if edit.tag == "insert" else said[edit.src_pos]
            yield word, "" if edit.tag == "delete" else heard[edit.dest_pos]
        return
    actual, given = ({*text.split("; ")} - {""} for text in (label, answer))
    missed, extra = sorted(actual - given), sorted(given - actual)
    if len(missed) == len(extra) == 1:
        yield missed[0], extra[0]
    else:
        yield from [*((name, "") for name in missed), *(("", name) for name in extra)]
