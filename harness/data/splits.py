"""A validation split that depends on the samples' names, and never on the run's seed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from harness.errors import InputError
from harness.seeding import derive_seed

T = TypeVar("T")


def hold_out(
    items: Sequence[T],
    share: float,
    name: Callable[[T], str],
    stratum: Callable[[T], Hashable] = lambda item: None,
) -> tuple[list[T], list[T]]:
    """(train, valid). Items with one name stay together; each stratum gives the same share."""
    strata: dict[Hashable, set[str]] = defaultdict(set)
    for item in items:
        strata[stratum(item)].add(name(item))
    held: set[str] = set()
    for names in strata.values():
        count = min(max(1, round(share * len(names))), len(names) - 1)
        held.update(sorted(names, key=lambda n: (derive_seed("split", n), n))[:count])
    if not held:
        raise InputError("data.train has too few samples to hold any out. Give data.valid too.")
    return [i for i in items if name(i) not in held], [i for i in items if name(i) in held]
