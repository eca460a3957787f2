"""Values of a program that are no longer finite, or have run away."""

import math
from typing import Any

import torch

from harness.state.found import places
from harness.state.found.heap import Change, Heap
from harness.state.found.places import Place

# A variable that has grown by this factor is only suspected. An experiment has to confirm it.
RUNAWAY_FACTOR = 1e6


def runaways(heap: Heap) -> list[Change]:
    """The changes that would reset runaway variables to their first values."""
    changes = []
    for place in (p for p in heap.places.values() if p.has_changed and p.can_restore):
        now, first = place.seen, place.first
        if isinstance(place, places.Entries):
            keys = place.changed_keys & now.keys() & first.keys()
            if grown := {key: first[key] for key in keys if _has_run_away(now[key], first[key])}:
                changes.append(Change(place, now, now | grown))
        elif isinstance(place, places.Items) and now.length == first.length:
            if any(map(_has_run_away, now.since(now.start), first.since(first.start))):
                changes.append(Change(place, now, first))
        elif isinstance(place, places.TensorValues) and _has_run_away(now[0], first[0]):
            changes.append(Change(place, now, first))
    return changes


def _has_run_away(now: Any, first: Any) -> bool:
    def size(value: Any) -> float:
        if places.is_dense(value) and value.is_floating_point() and value.numel():
            return float(torch.linalg.vector_norm(value.detach(), math.inf))
        return abs(value) if isinstance(value, float) else 0.0

    return not size(now) <= RUNAWAY_FACTOR * max(size(first), 1) and math.isfinite(size(first))


def finite_part(change: Change) -> Change | None:
    """What can be kept of a failed step's change without bringing in a NaN or an infinity."""
    place, before, after, _ = change
    if before is None:
        return change
    if isinstance(place, places.Entries):
        return change._replace(after=_with_earlier_values(after, before))
    added = [value for _, value in place.added(before, after)] or [after]
    return change if all(map(places.is_finite, added)) else None


def mend(heap: Heap, earlier: dict[Place, Any]) -> None:
    """Replace NaNs and infinities by restoring the `earlier` values that they have overwritten.

    Lists are left alone, since a list may be a log of what happened.
    """
    for place, copy in earlier.items():
        if place.seen is copy or not place.can_restore:
            continue
        if isinstance(place, places.Entries):
            heap.write([(place, _with_earlier_values(place.seen, copy))])
        elif isinstance(place, places.TensorValues | places.ArrayValues):
            heap.write([] if places.is_finite(place.seen) else [(place, copy)])


def _with_earlier_values(now: dict[Any, Any], earlier: dict[Any, Any]) -> dict[Any, Any]:
    spoiled = (key for key, value in now.items() if not places.is_finite(value))
    return now | {k: earlier[k] for k in spoiled if k in earlier and places.is_finite(earlier[k])}
