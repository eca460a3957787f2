"""What the name of a file or a folder says about its split."""

import os
import re

from .. import listing

TRAIN, VALID, EVAL, TEST, OTHER = "train", "valid", "eval", "test", "other"
SPLITS = {
    **dict.fromkeys((*listing.TRAIN_NAMES, "trainval", "tr", "trnid"), TRAIN),
    **dict.fromkeys(("valid", "val", "validation", "dev", "development", "dt"), VALID),
    **dict.fromkeys(("test", "testing", "tstid"), TEST),
    EVAL: EVAL,
}


def words_of(path: str) -> set[str]:
    """Also those of `trainLabels`. A split is given by our name for it."""
    words = re.split(r"[\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower())
    return {SPLITS.get(word, word) for word in words if word}


def split_in(path: str) -> str | None:
    """By the last part of a path that names any. One such as `train_test` names none."""
    for part in reversed(os.path.splitext(path)[0].split("/")):
        if found := words_of(part) & SPLITS.keys():
            return found.pop() if len(found) == 1 else None
    return None
