"""The Python state that a user's step can reach: find it, notice its changes, and put it back.

A *look* compares places with their latest copies. A healthy step takes only a quick look, at the
places nearest to it and at those that have been seen to change. A thorough look at all of them
comes with each snapshot, and before any experiment.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from harness.state.found import opaque, places
from harness.state.found.held_output import is_a_writer
from harness.state.found.places import Place
from harness.state.found.walk import ATOMS, MAX_OBJECTS, OUTPUTS, Found, Walk, child, is_inside

NEW_PLACES = 64  # Every look includes this many of the places that are new since the last walk.
NEW_OBJECTS = 256  # The most that are followed after one change.
# Small tensors and arrays are copied up to these totals, the nearest first. The rest are data.
MAX_COPIES = 1024
MAX_COPIED_BYTES = 2**25
MAX_LARGE_TENSORS = 256  # Each costs a few microseconds in every step.
MAX_UNSEARCHED = 32  # Large containers, the nearest first.
SAMPLED_OBJECTS = 256  # Of each of those.


class Change(NamedTuple):
    place: Place
    before: Any  # None: the place is new.
    after: Any
    # Whether a quick look would have missed the change. If so, it may be several steps old.
    is_late: bool = False

    def added(self) -> Iterable[tuple[Any, Any]]:
        """The keys and values that it has brought in."""
        if self.before is None or not self.place.can_restore:
            return ()
        return self.place.added(self.before, self.after)

    def names(self) -> list[str]:
        """What the program calls the things that have changed."""
        if isinstance(self.place, places.Entries):
            return [child(self.place, key, value).path for key, value in self.added()]
        return [self.place.path]


class Heap:
    def __init__(
        self, is_known: Callable[[Any], bool], is_large: Callable[[Tensor], bool], nearest: int
    ) -> None:
        """Objects that `is_known` accepts and tensors that `is_large` accepts are saved elsewhere.

        `nearest` is how many places every step looks at, counted outwards from the step's function.
        """
        self._is_known = is_known
        self._is_large = is_large
        self._nearest = nearest
        self._uncopied: list[Found] = []  # The tensors and arrays beyond the totals.
        self.places: dict[tuple[type, int], Place] = {}
        self.large_tensors: list[Found] = []  # As of the last walk.
        self.has_new_tensors = False  # Whether `follow` has met a large one since then.
        self.new_bytes = 0  # Of the tensors and arrays that it has met since then.
        self.with_graphs: list[Found] = []  # New tensors that a backward pass could go through.
        self.outputs: list[Found] = []  # Open files, writers of tables, and functions that save.
        self._count_copies_anew()  # Also when a walk begins, and when it ends.
        self._watched: dict[Place, None] = {}
        self._new: deque[Place] = deque(maxlen=NEW_PLACES)

    def walk(self, roots: Iterable[Found], further_objects: int) -> dict[int, Any]:
        """Find the places anew, and forget those that are out of reach. Returns all it met."""
        old = self.places
        self.places = {}
        self.large_tensors = []
        self.new_bytes = 0
        self.outputs = []
        self._uncopied = []
        self._count_copies_anew()
        walk = Walk(self._is_known, MAX_OBJECTS + further_objects)
        nearest, data_sets = [], []
        for found, own in self._visit(walk, roots):
            if issubclass(type(found.value), Dataset):
                data_sets.append(found.path)
            for place in own:
                known = old.get(place.key) or self._first_seen(place)
                if any(is_inside(place.path, path) for path in data_sets[:MAX_UNSEARCHED]):
                    known.may_move_between_steps = True  # Loading may fill a cache.
                known.path = place.path
                self.places[place.key] = known
                if not _is_a_stock_layer(found.value):
                    nearest.append(known)
            if places.is_dense(found.value) and self._is_large(found.value):
                has_room = len(self.large_tensors) < MAX_LARGE_TENSORS + further_objects
                (self.large_tensors if has_room else self._uncopied).append(found)
        self._sample_the_rest(walk, old)
        changing = (place for place in self.places.values() if place.has_changed)
        self._watched = dict.fromkeys([*nearest[: self._nearest], *changing])
        self.watch_as_new([place for place in self._new if self.places.get(place.key) is place])
        self._count_copies_anew()
        return walk.visited

    def follow(self, roots: Iterable[Found]) -> list[Change]:
        """Start tracking new objects. Repeating a returned change restores one's present value."""
        born = []
        for found, own in self._visit(Walk(self._is_known, NEW_OBJECTS), roots, only_new=True):
            self.new_bytes += places.bytes_of(found.value)
            for place in own:
                if isinstance(found.holder, Place):
                    place.origin = found.holder, found.key
                self.places[place.key] = self._first_seen(place)
                self._new.append(place)
                born.append(Change(place, None, place.seen))
        return born

    def changes(self, is_thorough: bool) -> list[Change]:
        """Since the last look."""
        watched = self._watched | dict.fromkeys(self._new)
        found: list[Change] = []
        for place in list(self.places.values()) if is_thorough else watched:
            compare = place.holds if is_thorough or place.hides_changes else place.seems_to_hold
            if not compare(place.seen):
                found.append(self._note(place, is_late=place not in watched))
        return found + self.follow(_added(found)) if found else found

    def newest(self) -> list[Place]:
        """The places of the objects that were made lately. The next step may fill them."""
        return list(self._new)

    def watch_as_new(self, newest: list[Place]) -> None:
        self._new = deque(newest, NEW_PLACES)

    def start_afresh(self) -> None:
        """What has changed so far was the program's set-up, which a resumed one does again."""
        for place in list(self.places.values()):
            if not place.holds(place.seen):
                place.seen = place.read()

    def obstacle_in(self, place: Place) -> Place | None:
        """A step has changed this place. Returns what of it cannot be put back, if anything."""
        if not place.can_restore:
            return place
        # An object that changes, and holds an extension's object, is taken to change that too.
        values = place.seen.values() if type(place) is places.Entries else ()
        inner = (self.places.get((opaque.Extension, id(value))) for value in values)
        return next((each for each in inner if getattr(each, "is_unreadable", False)), None)

    def copies(self) -> dict[Place, Any]:
        """The copy of each place that can be put back, as of the last look."""
        return {place: place.seen for place in self.places.values() if place.can_restore}

    def write(self, copies: Iterable[tuple[Place, Any]]) -> None:
        """The last look has to have been just before."""
        for place, copy in copies:
            is_tracked = self.places.get(place.key) is place
            if place.can_restore and not (is_tracked and place.seen is copy):
                place.write(copy)
                self._take_up(place, copy)

    def repeat(self, changes: Iterable[Change]) -> list[Change]:
        """Returns what that has changed this time."""
        made = []
        own = [
            c if c.before is None or c.is_late else c._replace(place=self._now(c.place))
            for c in changes
        ]
        for place, before, after, is_late in (c for c in own if c.place.can_restore):
            was = place.seen
            if before is None or is_late:
                self.write([(place, after)])
            else:
                place.repeat(before, after)
                self._take_up(place, place.read())
            made.append(Change(place, was, place.seen))
        return made

    def _sample_the_rest(self, walk: Walk, old: dict[tuple[type, int], Place]) -> None:
        """No step may change what the search has left out, so watch a sample of that."""

        def is_known(value: Any) -> bool:
            return id(value) in walk.visited or self._is_known(value)

        samples = [
            (found, _fingerprints(Walk(is_known, SAMPLED_OBJECTS), contents))
            for found, contents in walk.passed_by[:MAX_UNSEARCHED]
        ]
        if uncopied := self._uncopied:
            spread = uncopied[:: len(uncopied) // MAX_COPIES + 1]
            values: list[Place] = [opaque.Values(each.path, each.value) for each in spread]
            samples.append((Found(uncopied[0].path, self), values))
        for found, sample in samples:
            if sample:
                place = opaque.Unsearched(found.path, found.value, sample)
                if known := old.get(place.key):
                    place.has_changed = known.has_changed
                    place.hides_changes = known.hides_changes
                self.places[place.key] = self._first_seen(place)

    def _now(self, place: Place) -> Place:
        """The place that now has this place's role, found through the holder that it was put in.

        If a step makes an object, such as an empty list, its replay makes a different object. The
        recorded changes have to be applied to that new object.
        """
        if place.origin is None:
            return place
        holder, key = place.origin
        value = self._now(holder).get(key)
        owners = (value, vars(value)) if type(value).__dictoffset__ else (value,)
        found = (self.places.get((type(place), id(owner))) for owner in owners)
        return next((each for each in found if each and each.origin), place)

    def _note(self, place: Place, is_late: bool) -> Change:
        if not place.hides_changes and place.seems_to_hold(place.seen):
            place.hides_changes = is_late = True
        place.note_change()
        before, place.seen = place.seen, place.read()
        self._watched[place] = None
        if isinstance(place, places.Entries):
            place.changed_keys.update(key for key, _ in place.added(before, place.seen))
        return Change(place, before, place.seen, is_late)

    def _take_up(self, place: Place, copy: Any) -> None:
        place.seen = copy
        if self.places.get(place.key) is not place:  # A rollback has brought it back into reach.
            self.places[place.key] = place
            self._watched[place] = None

    def _visit(
        self, walk: Walk, roots: Iterable[Found], only_new: bool = False
    ) -> Iterator[tuple[Found, list[Place]]]:
        for found, own in walk.from_(roots):
            if issubclass(type(found.value), OUTPUTS) or is_a_writer(found.value):
                self.outputs = [*self.outputs[-NEW_PLACES:], found]
            elif issubclass(type(tensor := found.value), Tensor):
                if tensor.grad_fn is not None:
                    self.with_graphs = [*self.with_graphs[-3:], found]
                elif places.is_dense(tensor) and not self._is_large(tensor):
                    own.append(places.TensorValues(found.path, tensor))
                elif only_new and found.holder is not None:
                    self.has_new_tensors = True
            if only_new:  # The walk then passes by the contents of the known ones, too.
                own[:] = [place for place in own if place.key not in self.places]
            if own and isinstance(own[0], places.TensorValues | places.ArrayValues):
                self._copied.append((own[0], found.value.nbytes))
                self._copied_bytes += found.value.nbytes
                if only_new:
                    self._make_room()
                elif self._has_too_many_copies():
                    own.clear()
                    self._uncopied.append(found)
            yield found, own

    def _has_too_many_copies(self) -> bool:
        return len(self._copied) > MAX_COPIES or self._copied_bytes > MAX_COPIED_BYTES

    def _make_room(self) -> None:
        """Most new tensors are a step's results, which nothing writes to. The oldest of them go."""
        while self._has_too_many_copies():
            place, size = self._copied.popleft()
            self._copied_bytes -= size
            if not place.has_changed and self.places.get(place.key) is place:
                del self.places[place.key]

    def _count_copies_anew(self) -> None:
        self._copied: deque[tuple[Place, int]] = deque()  # With their bytes.
        self._copied_bytes = 0

    @staticmethod
    def _first_seen(place: Place) -> Place:
        place.seen = place.read()
        return place


def _fingerprints(walk: Walk, roots: list[Found]) -> list[Place]:
    """The places that these lead to, with none that would copy a tensor or an array."""
    sample: list[Place] = []
    for found, own in walk.from_(roots):
        if issubclass(type(found.value), Tensor) or (own and type(found.value) is np.ndarray):
            own = [opaque.Values(found.path, found.value)]
        sample += own
    return sample


def _added(changes: list[Change]) -> Iterator[Found]:
    for change in changes:
        for key, value in change.added():
            if not issubclass(type(value), ATOMS):
                yield child(change.place, key, value)


def _is_a_stock_layer(value: Any) -> bool:
    return type(value).__module__.startswith("torch.nn.")
