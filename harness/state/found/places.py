"""The mutable Python objects of a user's program, each with a way to copy it and to put it back.

A *place* wraps one such object. Its copy is shallow: it refers to the very objects that the place
held, and each mutable one among those is a place of its own. Putting a copy back writes into the
object, so the program's references to it stay valid.
"""

import gc
import inspect
import itertools
import math
import operator
import pickle
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from harness.state.generators import get_state, set_state
from harness.state.objects import version
from harness.tensors import nest

MAX_ITEMS = 10_000  # A larger container is not copied, unless it is a list that only grows.
QUICK_ITEMS = 256  # Of a longer list, a quick look sees only the length and the last items.
MAX_BYTES = 2**18  # A larger tensor or array is not copied at each change.
SAMPLES = 64
MISSING: Any = object()


def _are_identical(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor, whose elements can be copied and compared."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        return False
    if value.is_nested or value.is_quantized or value.is_meta:
        return False
    return bool(value.untyped_storage().nbytes() or not value.numel())  # Offloading frees it.


def bytes_of(value: Any) -> int:
    return value.nbytes if type(value) is np.ndarray or is_dense(value) else 0


def bytes_inside(value: Any, depth: int = 2) -> int:
    """Of a tensor or an array, or of those in a small container or object, such as a transition."""
    if size := bytes_of(value):
        return size
    inner = gc.get_referents(value) if depth and not callable(value) else []
    return sum(bytes_inside(each, depth - 1) for each in inner) if len(inner) <= SAMPLES else 0


def as_number(value: Any) -> float:
    """NaN for anything but a single real number."""
    is_single = is_dense(value) and value.numel() == 1 and not value.is_complex()
    if is_single or isinstance(value, int | float | np.integer | np.floating):
        return float(value.detach() if is_single else value)
    return math.nan


def is_finite(value: Any) -> bool:
    """For a number, an array or a tensor, or a tuple of them. Anything else counts as finite."""
    if type(value) is tuple:
        return all(map(is_finite, value[:SAMPLES]))
    if isinstance(value, float | np.floating | np.ndarray):
        return np.asarray(value).dtype.kind != "f" or bool(np.isfinite(value).all())
    return not (is_dense(value) and nest.non_finite(value))


class Place(ABC):
    can_restore = True
    may_move_between_steps = False  # Whether a replay holds even if the loop has changed it.

    def __init__(self, path: str, owner: Any) -> None:
        self.path = path  # The name that the program has for it.
        self.owner = owner
        self.seen: Any = None  # The latest copy.
        self.origin: tuple[Place, Any] | None = None  # Where a new object was put, and by what key.
        self.has_changed = False  # Ever.
        self.first: Any = None  # The copy from before its first change.
        self.hides_changes = False  # Whether `seems_to_hold` has ever missed a change.

    @property
    def key(self) -> tuple[type, int]:
        return type(self), id(self.owner)

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def holds(self, copy: Any) -> bool: ...

    @abstractmethod
    def write(self, copy: Any) -> None: ...

    def note_change(self) -> None:
        if not self.has_changed:
            self.has_changed = True
            self.first = self.seen

    def seems_to_hold(self, copy: Any) -> bool:
        """A quick look, for a healthy step."""
        return self.holds(copy)

    def repeat(self, before: Any, after: Any) -> None:
        """Make a change again, although the place may not hold `before` this time."""
        self.write(after)

    def get(self, key: Any) -> Any:
        """What the place holds under this key, if it has keys."""
        return None

    def added(self, before: Any, after: Any) -> Iterable[tuple[Any, Any]]:
        """The keys and values that a change has brought in."""
        return ()

    def values(self, copy: Any) -> Iterable[Any]:
        """The program's objects that a copy refers to."""
        return ()

    def bytes_dropped(self, before: Any, after: Any) -> int:
        kept = set(map(id, self.values(after)))
        return sum(bytes_inside(each) for each in self.values(before) if id(each) not in kept)


class Entries(Place):
    """A dict, or the attributes of an object. The `hidden` keys are none of the program's."""

    def __init__(self, path: str, owner: Any, hidden: Collection[Any] = ()) -> None:
        super().__init__(path, owner)
        self.hidden = hidden
        # A subclass may build or import its values when they are asked for, so go around it.
        self._kind: Any = OrderedDict if isinstance(owner, OrderedDict) else dict
        self.changed_keys: set[Any] = set()

    def read(self) -> dict[Any, Any]:
        pairs = self._kind.items(self.owner)
        if not self.hidden:
            return dict(pairs)
        return {key: value for key, value in pairs if key not in self.hidden}

    def holds(self, copy: dict[Any, Any]) -> bool:
        now = self.read()
        return _are_identical(now.values(), copy.values()) and _are_identical(now, copy)

    def write(self, copy: dict[Any, Any]) -> None:
        self.repeat(self.read(), copy)
        if not (self.hidden or _are_identical(self.read(), copy)):
            self._reorder(copy)

    def repeat(self, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        for key in (before.keys() - after.keys()) & self.read().keys():
            self.drop(key)
        for key, value in self.added(before, after):
            self.put(key, value)

    def added(self, before: dict[Any, Any], after: dict[Any, Any]) -> list[tuple[Any, Any]]:
        return [(key, v) for key, v in after.items() if before.get(key, MISSING) is not v]

    def values(self, copy: dict[Any, Any]) -> Iterable[Any]:
        return copy.values()

    def get(self, key: Any) -> Any:
        return dict.get(self.owner, key)

    def put(self, key: Any, value: Any) -> None:
        self._kind.__setitem__(self.owner, key, value)

    def drop(self, key: Any) -> None:
        self._kind.__delitem__(self.owner, key)

    def _reorder(self, copy: dict[Any, Any]) -> None:
        for key, value in copy.items():
            self.drop(key)
            self.put(key, value)


class Variables(Entries):
    """The globals that some code uses, and the cells of its closure."""

    def __init__(self, path: str, owner: Any, scope: dict[str, Any], names: list[str]) -> None:
        super().__init__(path, owner)
        self._scope = scope
        free = owner.__code__.co_freevars if inspect.isfunction(owner) else ()
        self._cells = dict(zip(free, getattr(owner, "__closure__", None) or (), strict=True))
        self._names = [name for name in names if name not in self._cells]

    def read(self) -> dict[Any, Any]:
        found = {name: self._scope[name] for name in self._names if name in self._scope}
        for name, cell in self._cells.items():
            try:
                found[name] = cell.cell_contents
            except ValueError:  # The variable has not been assigned yet.
                continue
        return found

    def get(self, key: Any) -> Any:
        return self.read().get(key) if key in self._cells else self._scope.get(key)

    def put(self, key: Any, value: Any) -> None:
        if key in self._cells:
            self._cells[key].cell_contents = value
        else:
            self._scope[key] = value

    def drop(self, key: Any) -> None:
        if key in self._cells:
            del self._cells[key].cell_contents
        else:
            del self._scope[key]

    def _reorder(self, copy: dict[Any, Any]) -> None:
        return


class Attributes(Entries):
    """A class's attributes, or an object's `__slots__`. Neither has a dict to write to."""

    def __init__(self, path: str, owner: Any, names: list[str]) -> None:
        super().__init__(path, owner)
        self._names = names

    def read(self) -> dict[Any, Any]:
        values = ((name, getattr(self.owner, name, MISSING)) for name in self._names)
        return {name: value for name, value in values if value is not MISSING}

    def get(self, key: Any) -> Any:
        return getattr(self.owner, key, None)

    def put(self, key: Any, value: Any) -> None:
        assign: Any = type.__setattr__ if isinstance(self.owner, type) else object.__setattr__
        assign(self.owner, key, value)

    def drop(self, key: Any) -> None:
        delattr(self.owner, key)

    def _reorder(self, copy: dict[Any, Any]) -> None:
        return


class Tail(NamedTuple):
    """A list's items from `start` up to `length`. Copies of a growing list share their `items`."""

    start: int
    length: int
    items: list[Any]
    lineage: object  # The same for two copies if the list has only grown between them.

    def since(self, index: int) -> list[Any]:
        return self.items[index - self.start : self.length - self.start]


class Items(Place):
    """A list. After an append, only the new items are copied. Of a long list, only the end is."""

    def read(self) -> Tail:
        now, last = self.owner, self.seen
        if last and self._extends(last):
            # If `last` does not reach the end of its shared items, it has been restored, and those
            # further items belong to later copies.
            is_the_longest = last.length - last.start == len(last.items)
            items = last.items if is_the_longest else last.since(last.start)
            items.extend(now[last.length :])
            return Tail(last.start, len(now), items, last.lineage)
        start = max(0, len(now) - MAX_ITEMS)
        self.can_restore &= not (last and (start or last.start))
        return Tail(start, len(now), now[start:], object())

    def holds(self, copy: Tail) -> bool:
        if len(self.owner) != copy.length:
            return False
        first = max(copy.start, copy.length - MAX_ITEMS)
        return _are_identical(self.owner[first:], copy.since(first))

    def seems_to_hold(self, copy: Tail) -> bool:
        return len(self.owner) == copy.length and self._extends(copy)

    def write(self, copy: Tail) -> None:
        self.owner[copy.start :] = copy.since(copy.start)

    def repeat(self, before: Tail, after: Tail) -> None:
        if before.lineage is after.lineage:
            self.owner.extend(after.since(before.length))
        else:
            self.write(after)

    def values(self, copy: Tail) -> Iterable[Any]:
        return copy.since(max(copy.start, copy.length - MAX_ITEMS))

    def bytes_dropped(self, before: Tail, after: Tail) -> int:
        return 0 if before.lineage is after.lineage else super().bytes_dropped(before, after)

    def get(self, key: int) -> Any:
        return self.owner[key] if key < len(self.owner) else None

    def added(self, before: Tail, after: Tail) -> Iterable[tuple[Any, Any]]:
        first = before.length if before.lineage is after.lineage else after.start
        first = max(first, after.length - QUICK_ITEMS)
        return enumerate(after.since(first), first)

    def _extends(self, copy: Tail) -> bool:
        compared = MAX_ITEMS if self.hides_changes else QUICK_ITEMS
        first = max(copy.start, copy.length - compared)
        is_as_long = len(self.owner) >= copy.length
        return is_as_long and _are_identical(self.owner[first : copy.length], copy.since(first))


class Members(Place):
    """A deque or a set."""

    def read(self) -> tuple[Any, ...]:
        self.can_restore &= len(self.owner) <= MAX_ITEMS
        return tuple(self.owner) if self.can_restore else _ends(self.owner)

    def holds(self, copy: tuple[Any, ...]) -> bool:
        if not self.can_restore:
            return _are_identical(_ends(self.owner)[1:], copy[1:]) and len(self.owner) == copy[0]
        if isinstance(self.owner, set):
            return len(self.owner) == len(copy) and self.owner.issuperset(copy)
        return _are_identical(self.owner, copy)

    def write(self, copy: tuple[Any, ...]) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(copy)

    def values(self, copy: tuple[Any, ...]) -> Iterable[Any]:
        return copy

    def added(self, before: Any, after: Any) -> Iterable[tuple[Any, Any]]:
        return [(-1, self.owner[-1])] if isinstance(self.owner, deque) and self.owner else ()


def _ends(container: Any) -> tuple[Any, ...]:
    last = () if isinstance(container, set) else itertools.islice(reversed(container), 1)
    return len(container), *itertools.islice(container, 1), *last


class WeightAttributes(Entries):
    """The attributes of a weight, where a quantised layer keeps its scales until its first pass.

    Checkpoints leave them out: a resumed run moves the scales again in its own first pass, whatever
    else has been loaded.
    """


class TensorValues(Place):
    _restored_at = -1  # The tensor's version at the last `write`, which does not raise it.

    def read(self) -> tuple[Tensor, int]:
        values = self.owner.detach() if self.owner.requires_grad else self.owner
        return values.clone(), version(self.owner)

    def holds(self, copy: tuple[Tensor, int]) -> bool:
        now, old = self.owner.detach(), copy[0]
        if (now.shape, now.dtype, now.device) != (old.shape, old.dtype, old.device):
            return False
        return torch.equal(now, old) or bool(((now == old) | (now.isnan() & old.isnan())).all())

    def seems_to_hold(self, copy: tuple[Tensor, int]) -> bool:
        """On a device any write counts as a change, since comparing values would force a sync."""
        now = version(self.owner)
        compares = self.owner.is_cpu or now == self._restored_at
        return now == copy[1] or (compares and self.holds(copy))

    def write(self, copy: tuple[Tensor, int]) -> None:
        self._restored_at = version(self.owner)
        with torch.inference_mode(self.owner.is_inference()):
            if self.owner.shape == copy[0].shape and 0 not in self.owner.stride():
                self.owner.data.copy_(copy[0])
            else:
                self.owner.data = copy[0].clone()


class ArrayValues(Place):
    def read(self) -> np.ndarray:
        return self.owner.copy()

    def holds(self, copy: np.ndarray) -> bool:
        return self.owner.tobytes() == copy.tobytes()

    def write(self, copy: np.ndarray) -> None:
        self.owner[...] = copy


class GeneratorState(Place):
    def read(self) -> Any:
        return get_state(self.owner)

    def holds(self, copy: Any) -> bool:
        now = self.read()
        return torch.equal(now, copy) if isinstance(now, Tensor) else _equal_states(now, copy)

    def write(self, copy: Any) -> None:
        set_state(self.owner, copy)


def _equal_states(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # It holds an array.
        return pickle.dumps(one) == pickle.dumps(other)
