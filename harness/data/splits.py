"""A validation split that depends on the samples' names, and never on the run's seed."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from harness.errors import InputError


def hold_out(groups: Iterable[str], share: float, strata: np.ndarray | None = None) -> np.ndarray:
    """Which samples go to validation, given each one's group and its stratum's number.

    A group is never split. The held-out part of each stratum is as near to `share` as its groups
    allow, and is never the whole stratum.
    """
    keys = np.fromiter(map(_key, groups), np.int64)
    strata = np.zeros(len(keys), int) if strata is None else strata
    left = np.bincount(strata).tolist()
    targets = [max(1, round(share * count)) for count in left]
    wanted = [target * (count > 1) for target, count in zip(targets, left, strict=True)]
    missing = sum(wanted)
    held, smallest = np.zeros(len(keys), bool), None
    for members in _groups(keys):
        counts = Counter(strata[members].tolist()).items()
        if any(n >= left[s] for s, n in counts):
            continue
        if smallest is None or len(members) < len(smallest):
            smallest = members
        if sum((abs(wanted[s]) - abs(wanted[s] - n)) / targets[s] for s, n in counts) > 0:
            held[members] = True
            for stratum, n in counts:
                missing -= min(n, max(0, wanted[stratum]))
                wanted[stratum] -= n
                left[stratum] -= n
            if not missing:
                break
    if smallest is None:
        raise InputError(
            "data.train has too few samples or groups to hold any out. Give data.valid too."
        )
    if not held.any():
        held[smallest] = True
    return held


@lru_cache(maxsize=4096)
def _key(group: str) -> int:
    return int.from_bytes(hashlib.blake2b(group.encode(errors="replace"), digest_size=7).digest())


def _groups(keys: np.ndarray) -> Iterator[np.ndarray]:
    order = np.argsort(keys, kind="stable")
    start = 0
    for end in map(int, np.flatnonzero(np.diff(keys[order], append=-1)) + 1):
        yield order[start:end]
        start = end
