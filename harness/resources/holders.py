"""What holds the memory? Measure all that the program can reach twice, and weigh what has grown."""

import functools
import gc
import inspect
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from harness.process.code_owners import owner_of
from harness.state.found.places import is_dense
from harness.state.found.search import TENSOR_HOOKS
from harness.state.found.walk import attributes_of

MAX_OBJECTS = 100_000  # Of a walk, of one item, and of a graph.
MAX_ITEMS = 16  # That are entered or weighed, of a container that holds data.
MAX_NAMES = 1024  # Of a dict.
LIBRARY_DEPTH = 3  # A module's variable, its attribute, and that one's attribute.
CONTAINERS = list, deque, dict, set
LRU_CACHE = type(functools.cache(len))
PLAIN = frozenset({int, float, bool, complex, type(None), types.BuiltinFunctionType})
OURS_WITH_USERS_DATA = (
    *("harness.recipes", "harness.tasks", "harness.data.samples", "harness.doctor"),
    *("harness.loops.trainers.lightning.trainer", "harness.loops.trainers.transformers.trainer"),
)


class Variable(NamedTuple):
    path: str
    value: Any
    read: Callable[[], Any] | None = None  # Gives whatever has replaced the value.
    frame: types.FrameType | None = None  # The running function from which the path starts.
    depth: int = sys.maxsize  # How much further the walk goes from here.


@dataclass
class Holder:
    variable: Variable
    count: int  # Its items, the nodes of its graph, or its bytes.
    added: int  # Since the first census.
    weight: float  # Of what was added, in bytes, as far as Python can tell.
    example: Any  # An item that was added, or the value itself.
    has_graphs: bool = False
    has_extensions: bool = False  # Whether the items hold objects of native code, as a figure does.

    @property
    def is_container(self) -> bool:
        return issubclass(type(self.variable.value), (*CONTAINERS, LRU_CACHE))


def census(roots: list[Variable], with_libraries: bool) -> dict[str, int]:
    return {each.path: n for each in walk(roots, with_libraries) if (n := _measure(each.value))}


def grown(
    before: dict[str, int], roots: list[Variable], with_libraries: bool, device: str
) -> list[Holder]:
    """What has grown since a census. Only memory on this type of device has a weight."""
    holders = []
    for each in walk(roots, with_libraries):
        if each.path in before and (count := _measure(each.value)) > before[each.path]:
            holders.append(_weighed(each, count, count - before[each.path], device))
    return holders


def walk(
    roots: list[Variable], with_libraries: bool = False, only_these: bool = False
) -> Iterator[Variable]:
    """Each object once, under the user's shortest name for it. It runs none of their code."""
    starts: list[Iterable[Variable]] = [roots]
    if not only_these:
        starts = [[*_running(), *roots], itertools.chain(*_modules(of_the_user=True))]
    visited: set[int] = set()
    for start in itertools.chain(starts, _modules(of_the_user=False) if with_libraries else ()):
        waiting, limit = deque(start), len(visited) + MAX_OBJECTS
        while waiting and len(visited) < limit:
            each = waiting.popleft()
            if id(each.value) not in visited:
                visited.add(id(each.value))
                yield each
                with suppress(
                    Exception
                ):  # Any object may be met, and another thread may change it.
                    waiting += _children(each) if each.depth and len(waiting) < MAX_OBJECTS else ()


def _running() -> Iterator[Variable]:
    """The variables of the user's running functions, the outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame:
        frames += [frame] * (owner_of(frame.f_code.co_filename) == "user")
        frame = frame.f_back
    for frame in reversed(frames):
        for name, value in list(frame.f_locals.items()):
            if not name.startswith("__"):
                yield Variable(name, value, functools.partial(_local, frame, name), frame)


def _local(frame: types.FrameType, name: str) -> Any:
    return frame.f_locals.get(name)


def _modules(of_the_user: bool) -> Iterator[Iterator[Variable]]:
    """The variables of each."""
    for name, module in list(sys.modules.items()):
        names = attributes_of(module)
        owner = owner_of(str(names.get("__file__") or "<frozen>"))
        if owner != "harness" and (owner == "user") == of_the_user:
            depth = sys.maxsize if of_the_user else LIBRARY_DEPTH
            yield _entries(Variable("" if of_the_user else name, None, depth=depth), names)


def _children(parent: Variable) -> Iterator[Variable]:
    value, kind = parent.value, type(parent.value)
    if issubclass(kind, dict):
        yield from _entries(parent, value)
    elif issubclass(kind, list | tuple | deque):
        base: Any = next(each for each in (list, tuple, deque) if issubclass(kind, each))
        first = itertools.islice(base.__iter__(value), MAX_ITEMS)
        yield from _entries(parent, dict(enumerate(first)))
    elif kind is types.FunctionType:
        if owner_of(value.__code__.co_filename) == "user":
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                read = functools.partial(_contents, cell)
                yield Variable(name, read(), read)
            yield from _entries(parent, dict(enumerate(value.__defaults__ or ())))
    elif issubclass(kind, Tensor):
        yield from _entries(parent, {name: getattr(value, name) for name in TENSOR_HOOKS})
    elif kind is types.MethodType:
        yield from (parent._replace(value=each) for each in (value.__self__, value.__func__))
    elif kind is functools.partial:
        yield from _entries(parent, dict(enumerate((value.func, *value.args))) | value.keywords)
    elif kind is types.GeneratorType and value.gi_frame:
        yield from _entries(parent, dict(value.gi_frame.f_locals))
    elif issubclass(kind, type) and parent.depth <= LIBRARY_DEPTH:
        yield from _entries(parent, dict(vars(value)))
    elif issubclass(kind, type) and _is_users(value):
        yield from _entries(Variable(value.__name__, value), dict(vars(value)))
    if not (issubclass(kind, types.ModuleType) or _is_ours(kind)):
        yield from _entries(parent, attributes_of(value))
        if parent.depth > LIBRARY_DEPTH and _is_users(kind):
            yield Variable(kind.__name__, kind)


def _entries(parent: Variable, entries: dict[Any, Any]) -> Iterator[Variable]:
    for place, (key, value) in enumerate(list(itertools.islice(dict.items(entries), MAX_NAMES))):
        is_a_name = type(key) is str and key.isidentifier()
        if type(value) in PLAIN or (is_a_name and key.startswith("__")):
            continue
        if parent.depth <= LIBRARY_DEPTH and not _may_hold_much(value):
            continue
        if is_a_name:
            path = (
                parent.path
                if key in ("_modules", "_parameters")
                else f"{parent.path}.{key}".lstrip(".")
            )
        elif place < MAX_ITEMS:
            path = f"{parent.path}[{key if type(key) in (int, str) else place!r}]"
        else:
            return
        read = functools.partial(dict.get, entries, key)
        yield Variable(path, value, read, parent.frame, parent.depth - 1)


def _may_hold_much(value: Any) -> bool:
    """Libraries have a million objects, nearly all of which are code or constants."""
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        return length(value) > 1
    return issubclass(kind, (type, LRU_CACHE)) or (
        not callable(value) and bool(attributes_of(value))
    )


def _contents(cell: types.CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return None


def _is_users(kind: type) -> bool:
    file = attributes_of(sys.modules.get(kind.__module__)).get("__file__")
    return kind.__module__ == "__main__" or (bool(file) and owner_of(str(file)) == "user")


def _is_ours(kind: type) -> bool:
    """The harness's own records are bounded by its budget."""
    module = str(kind.__module__)
    return module.startswith("harness.") and not module.startswith(OURS_WITH_USERS_DATA)


def length(container: Any) -> int:
    if type(container) is LRU_CACHE:
        return container.cache_info().currsize
    return next(each for each in CONTAINERS if issubclass(type(container), each)).__len__(container)


def _measure(value: Any) -> int:
    kind = type(value)
    if issubclass(kind, Tensor) and kind not in (Tensor, nn.Parameter):  # It may run any code.
        return 0
    if kind is list and len(value) < 10 * MAX_OBJECTS:  # A cache may begin as a list of None.
        return sum(map(operator.is_not, value, itertools.repeat(None)))
    if issubclass(kind, (*CONTAINERS, LRU_CACHE)):
        return length(value)
    if issubclass(kind, Tensor) and value.grad_fn:
        return _nodes(value.grad_fn)
    if is_dense(value) or kind is np.ndarray:
        return value.nbytes
    return len(value) if kind in (str, bytes, bytearray) else 0


def _nodes(root: Any) -> int:
    seen, waiting = {root}, [root]
    while waiting and len(seen) < MAX_OBJECTS:
        new = {node for node, _ in waiting.pop().next_functions if node} - seen
        seen |= new
        waiting += new
    return len(seen)


def _weighed(variable: Variable, count: int, added: int, device: str) -> Holder:
    value = variable.value
    holder = Holder(variable, count, added, 0, value)
    if not holder.is_container:
        holder.has_graphs = getattr(value, "grad_fn", None) is not None
        is_there = (value.device.type if is_dense(value) else "cpu") == device
        holder.weight = added * (is_there and not holder.has_graphs)
        return holder
    # Walk an older item first. That marks what the items share, such as a model or a data set, as
    # seen, so it does not count towards the size of the new items.
    *newest, oldest = _latest_items(value, min(added, MAX_ITEMS) + 1)
    seen: dict[Any, Any] = {}
    list(_reachable(oldest, seen))
    parts = [part for item in newest for part in _reachable(item, seen)]
    holder.weight = sum(_bytes(part, device, seen) for part in parts) * added / max(len(newest), 1)
    holder.has_graphs = any(issubclass(type(part), Tensor) and part.grad_fn for part in parts)
    holder.has_extensions = device == "cpu" and any(map(_is_an_extensions, parts))
    holder.example = (newest or [oldest])[0]
    return holder


def _is_an_extensions(value: Any) -> bool:
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    is_known = package in sys.stdlib_module_names or package in ("numpy", "torch")
    # Pillow's pixels are in a type that names no module.
    return not gc.is_tracked(value) and (not is_known or kind.__name__ == "ImagingCore")


def _latest_items(container: Any, count: int) -> list[Any]:
    items: Iterable[Any]
    if type(container) is LRU_CACHE:
        held = gc.get_referents(container)
        cache = next(each for each in held if type(each) is dict and each is not vars(container))
        is_bounded = container.cache_info().maxsize is not None
        results = (each for each in held if not (callable(each) or type(each) is dict))
        items = list(results)[1::2] if is_bounded else reversed(cache.values())
    elif isinstance(container, dict):
        items = (key if value is None else value for key, value in reversed(dict.items(container)))
    else:
        items = container if isinstance(container, set) else reversed(container)
    return list(itertools.islice((each for each in items if each is not None), count)) or [None]


def _reachable(item: Any, seen: dict[Any, Any]) -> Iterator[Any]:
    waiting, limit = [item], len(seen) + MAX_OBJECTS
    while waiting and len(seen) < limit:
        value = waiting.pop()
        if id(value) in seen or issubclass(type(value), type | types.ModuleType):
            continue
        seen[id(value)] = value
        yield value
        if type(value) is types.FunctionType:
            waiting += (*(value.__closure__ or ()), value.__defaults__)
        elif type(value) is np.ndarray:
            waiting.append(value.base)
        elif not (issubclass(type(value), Tensor) or _is_ours(type(value))):
            waiting += gc.get_referents(value)


def _bytes(value: Any, device: str, seen: dict[Any, Any]) -> int:
    """A view keeps its whole storage alive, which counts once."""
    if is_dense(value) and value.device.type == device:
        storage = value.untyped_storage()
        is_new = seen.setdefault(("storage", storage.data_ptr()), value) is value
        return storage.nbytes() * is_new
    return sys.getsizeof(value, 0) if device == "cpu" and not is_dense(value) else 0
