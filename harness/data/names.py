"""Short names for several corpora, and one set of metrics for several validation sets."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def short_names(paths: Sequence[str]) -> list[str]:
    """The last part of each path, with as many folders before it as it takes to tell all apart."""
    parts = [Path(path).absolute().parts for path in paths]
    bare = [
        (*own[:-1], re.sub(r"(?i)\.(jsonl?|[ct]sv|txt|tar|parquet)(\.gz)?$", "", own[-1]))
        for own in parts
    ]
    for count in range(1, max(map(len, parts)) + 1):
        for spelling in (bare, parts):
            names = [re.sub(r"[^\w.]+", "-", "-".join(own[-count:])).strip("-") for own in spelling]
            if all(names) and len(set(names)) == len(names):
                return names
    return [str(number) for number in range(1, len(paths) + 1)]


def by_set(metrics: Mapping[str, dict[str, T]]) -> dict[str, T]:
    """The first set's under their own keys. With several, each set's also under `NAME/key`."""
    return next(iter(metrics.values())) | under_set_names(metrics)


def under_set_names(metrics: Mapping[str, dict[str, T]]) -> dict[str, T]:
    """Each set's under `NAME/key`. A single set's keep their own keys."""
    if len(metrics) == 1:
        return next(iter(metrics.values()))
    return {f"{name}/{key}": value for name, own in metrics.items() for key, value in own.items()}
