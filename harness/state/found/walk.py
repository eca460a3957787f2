"""Find what a user's code can reach: through closures, globals, attributes and containers.

The walk is bounded in the objects that it visits and in the items that it takes from each. It
reads attributes only from an object's own dict and slots, so it runs none of the user's code.
"""

import csv
import dis
import functools
import inspect
import io
import itertools
import queue
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from harness.process.code_owners import owner_of
from harness.state.found import opaque, places
from harness.state.found.places import Place
from harness.state.generators import GENERATOR_TYPES

STEP = "the step"  # The path of the function that a walk begins with.
MAX_OBJECTS = 20_000
MAX_CHILDREN = 256  # A container with more holds data, unless it begins with a tensor or a module.
MAX_TENSORS = 4096
ATOMS = (int, float, complex, str, bytes, type(None), range, np.generic, np.dtype)
OUTPUTS = (io.IOBase, csv.DictWriter, type(csv.writer(io.StringIO())))
# These packages hold no state of the training: they load, log, compile or run the loop.
MACHINERY = (
    *("harness.", "torch.utils.", "torch.distributed.", "torch.fx.", "torch.cuda.", "torch._"),
    *("lightning.pytorch.trainer.", "lightning.pytorch.loggers.", "lightning.fabric.loggers."),
    *("pytorch_lightning.trainer.", "pytorch_lightning.loggers.", "transformers.trainer."),
    *("accelerate.tracking.", "accelerate.logging.", "datasets.", "pandas.", "pyarrow."),
    *("tqdm.", "rich.", "wandb.", "mlflow.", "tensorboard.", "tensorboardX.", "matplotlib."),
    *("PIL.", "h5py.", "tokenizers.", "transformers.tokenization", "IPython.", "_pytest."),
)
PLAIN_OBJECTS = ("argparse", "types", "collections", "abc", "typing", "contextlib", "builtins")
HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)
MEMBERS = frozenset({"_parameters", "_buffers", "_modules"})
OF_A_MODULE = HOOKS | MEMBERS | {"_non_persistent_buffers_set", "training"}
# The registry holds an optimizer's state and groups. The loop's scheduler keeps `_opt_called`.
OF_AN_OPTIMIZER = frozenset(vars(torch.optim.SGD([torch.zeros(1)]))) | {"_opt_called", "step"}


class Found(NamedTuple):
    path: str
    value: Any
    holder: Any = None  # If `holder.get(key)` gives the value, or whatever has replaced it.
    key: Any = None
    container: "Found | None" = None  # If the value is an item of a dict or a list.


class _Frame:
    """The holder of a running function's variables."""

    def __init__(self, frame: types.FrameType) -> None:
        self.frame = frame

    def get(self, name: str) -> Any:
        return self.frame.f_locals.get(name, self.frame.f_globals.get(name))


class Walk:
    """Yields each object once, the nearest first, with its places."""

    def __init__(self, is_known: Callable[[Any], bool], limit: int = MAX_OBJECTS) -> None:
        """The walk does not enter what `is_known`."""
        self.is_known = is_known
        self.limit = limit
        self.visited: dict[int, Any] = {}
        self.passed_by: list[tuple[Found, list[Found]]] = []  # Each with a sample of its contents.

    def from_(self, roots: Iterable[Found]) -> Iterator[tuple[Found, list[Place]]]:
        waiting = deque(roots)
        while waiting and len(self.visited) < self.limit:
            found = waiting.popleft()
            value = found.value
            if id(value) in self.visited or issubclass(type(value), ATOMS) or self.is_known(value):
                continue
            self.visited[id(value)] = value
            own, children = _open(found.path, value)
            yield found, own
            waiting += children
            for place in own:
                container = found if place.owner is value else None
                waiting += (each._replace(container=container) for each in _contents(place))
            if sample := _sample_of_the_rest(value):
                self.passed_by.append((found, [Found(found.path, each) for each in sample]))
        if waiting:
            self.passed_by.insert(0, (Found(waiting[0].path, Walk), _spread(list(waiting))))


def is_inside(path: str, owner: str) -> bool:
    return path.startswith((f"{owner}.", f"{owner}["))


def attributes_of(value: Any) -> dict[str, Any]:
    has_some = type(value).__dictoffset__ and not issubclass(type(value), Tensor | type)
    try:
        return object.__getattribute__(value, "__dict__") if has_some else {}
    except AttributeError:  # An extension's type may keep its dict to itself, as cffi's does.
        return {}


def callers_variables() -> list[Found]:
    """The variables of the user's functions that are running now, the innermost first."""
    found: dict[str, Found] = {}
    frame: types.FrameType | None = inspect.currentframe()
    while frame:
        if owner_of(frame.f_code.co_filename) == "user":
            used = {n: frame.f_globals[n] for n in frame.f_code.co_names if n in frame.f_globals}
            for name, value in (used | dict(frame.f_locals)).items():
                # A variable that holds a tensor is mostly a loop's, and soon holds another.
                holder = None if issubclass(type(value), Tensor) else _Frame(frame)
                found.setdefault(name, Found(name, value, holder, name))
        frame = frame.f_back
    return [each for name, each in found.items() if not name.startswith("__")]


def child(place: Place, key: Any, value: Any) -> Found:
    if isinstance(place, places.Variables):
        path = f"{place.path}.{key}" if inspect.ismodule(place.owner) else key
    elif isinstance(key, str) and key.isidentifier():
        path = f"{place.path}.{key}"
    else:
        path = f"{place.path}[{key if isinstance(key, int | str) else '...'}]"
    return Found(path, value, place, key)


def _contents(place: Place) -> Iterator[Found]:
    pairs: Collection[tuple[Any, Any]]
    if isinstance(place, places.Entries):
        pairs = place.read().items()
    elif isinstance(place.owner, list | deque) and len(place.owner) <= MAX_TENSORS:
        pairs = list(enumerate(place.owner))
    else:
        return
    if len(pairs) <= MAX_CHILDREN or _may_be_weights(pairs) or type(place) is places.Variables:
        for key, value in pairs:
            if not issubclass(type(value), ATOMS):
                yield child(place, key, value)
            if inspect.ismodule(value) and isinstance(place, places.Variables):
                yield from _used_from(value, key, place.owner)


def _sample_of_the_rest(value: Any) -> list[Any]:
    """Some of the contents of a container that is too large to enter."""
    kind = type(value)
    items: Iterable[Any] = ()
    if issubclass(kind, dict) and dict.__len__(value) > MAX_CHILDREN:
        items = _spread(list(itertools.islice(dict.values(value), places.MAX_ITEMS)))
    elif kind in (list, tuple) and len(value) > MAX_CHILDREN:
        items = _spread(value)
    elif kind is deque and len(value) > MAX_CHILDREN:
        items = _spread(list(itertools.islice(value, places.MAX_ITEMS)))
    return [each for each in items if not issubclass(type(each), ATOMS)]


def _spread(items: Any) -> list[Any]:
    """Without the last of them, which a step may still be filling in."""
    return list(items[: -1 : len(items) // places.SAMPLES + 1])


def _may_be_weights(pairs: Collection[tuple[Any, Any]]) -> bool:
    _, first = next(iter(pairs))
    return len(pairs) <= MAX_TENSORS and issubclass(type(first), Tensor | nn.Module)


def _used_from(module: types.ModuleType, name: str, function: Any) -> Iterator[Found]:
    """What a function uses of another module of the user's, as in `state.count += 1`."""
    if inspect.isfunction(function) and _is_users(vars(module).get("__file__")):
        names = [each for each in _names(function.__code__)[1] if each in vars(module)]
        yield Found(name, ModuleUse(module, function, names))


class ModuleUse(NamedTuple):
    module: types.ModuleType
    function: Any
    names: list[str]


class _ModuleVariables(places.Variables):
    def __init__(self, path: str, use: ModuleUse) -> None:
        super().__init__(path, use.module, vars(use.module), use.names)
        self._user = use.function

    @property
    def key(self) -> tuple[type, int]:
        return type(self), hash((id(self.owner), id(self._user)))


def _open(path: str, value: Any) -> tuple[list[Place], list[Found]]:
    """An object's own places, and what it refers to besides their contents."""
    kind = type(value)
    if issubclass(kind, Place):  # A caller has chosen what counts of some object.
        return [value], []
    if kind is ModuleUse:
        return [_ModuleVariables(path, value)], []
    if issubclass(kind, Tensor):
        return [], []  # The caller of the walk decides how to keep a tensor.
    if issubclass(kind, np.ndarray):
        return _of_an_array(path, value), []
    if issubclass(kind, GENERATOR_TYPES):
        return [places.GeneratorState(path, value)], []
    if kind is types.FunctionType:
        return _of_a_function(path, value)
    if kind is types.MethodType:
        owner = "self" if path == STEP else f"{path}.__self__"
        return [], [Found(path, value.__func__), Found(owner, value.__self__)]
    if kind is types.BuiltinFunctionType:  # Such as a list's `append`.
        return [], [Found(path, value.__self__)]
    if kind is functools.partial:
        return [], _of_a_partial(path, value)
    if kind is weakref.ref:
        return [], [Found(path, value())]
    if issubclass(kind, type):
        return _of_a_class(value)
    if kind is types.ModuleType or issubclass(kind, OUTPUTS):
        return [], []
    if issubclass(kind, DataLoader):
        return [], [Found(f"{path}.dataset", attributes_of(value).get("dataset"))]
    if kind.__module__ == "sqlite3" and hasattr(kind, "executemany"):
        return [opaque.Database(path, getattr(value, "connection", value))], []
    if issubclass(kind, queue.Queue):
        return [opaque.Backlog(path, value)], []
    return _of_an_object(path, value)


def _of_a_partial(path: str, call: functools.partial[Any]) -> list[Found]:
    owner: Any = type(getattr(call.func, "__self__", None))
    if _is_machinery(owner):  # Such as a hook of ours.
        return []
    parts = call.func, *call.args, *call.keywords.values()
    return [Found(f"{path}[{index}]", part) for index, part in enumerate(parts)]


def _of_an_array(path: str, array: np.ndarray) -> list[Place]:
    if not array.flags.writeable or array.dtype.hasobject or not array.size:
        return []
    kind = opaque.LargeArray if array.nbytes > places.MAX_BYTES else places.ArrayValues
    return [kind(path, array)]


def _of_a_function(path: str, function: types.FunctionType) -> tuple[list[Place], list[Found]]:
    wrapped = [Found(path, vars(function).get("__wrapped__"))]
    is_the_step = path == STEP and wrapped[0].value is None  # It may be in an installed package.
    if not (is_the_step or _is_users(function.__code__.co_filename)):
        return [], wrapped
    variables = places.Variables(path, function, function.__globals__, _names(function.__code__)[0])
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    wrapped += [Found(f"{path}[{index}]", each) for index, each in enumerate(defaults)]
    attributes = [places.Entries(path, vars(function))] if vars(function) else []
    return [variables, *attributes], wrapped


def _of_a_class(kind: type) -> tuple[list[Place], list[Found]]:
    if not _is_users_class(kind):
        return [], []
    methods, data = [Found(base.__name__, base) for base in kind.__bases__], []
    for name, member in vars(kind).items():
        if isinstance(member, staticmethod | classmethod | property):
            methods.append(Found(name, getattr(member, "fget", None) or member.__func__))  # type: ignore[union-attr]
        elif inspect.isfunction(member):
            methods.append(Found(name, member))
        elif not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__")):
            data.append(name)
    return [places.Attributes(kind.__name__, kind, data)] if data else [], methods


def _of_an_object(path: str, value: Any) -> tuple[list[Place], list[Found]]:
    kind: Any = type(value)
    own: list[Place] = []
    others = [Found(kind.__name__, kind)]
    package = kind.__module__.partition(".")[0]
    is_written_in_c = not (kind.__dictoffset__ or _slots(kind))
    if issubclass(kind, Iterator) and (is_written_in_c or _is_machinery(kind)):
        return [opaque.Position(path, value)], []
    if package == "pandas" and hasattr(kind, "iloc"):
        return [opaque.Table(path, value)], []
    if _is_machinery(kind):
        return [], []
    if issubclass(kind, dict):
        is_large = dict.__len__(value) > places.MAX_ITEMS
        own.append(opaque.LargeDict(path, value) if is_large else places.Entries(path, value))
    elif issubclass(kind, list):
        own.append(places.Items(path, value))
    elif issubclass(kind, deque | set):
        own.append(places.Members(path, value))
    elif issubclass(kind, tuple):
        others += (Found(f"{path}[{i}]", each) for i, each in enumerate(value[:MAX_CHILDREN]))
    elif is_written_in_c and package not in ("torch", "numpy", *PLAIN_OBJECTS):
        own.append(opaque.Extension(path, value))
    if slots := _slots(kind):
        own.append(places.Attributes(path, value, slots))
    with suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        if issubclass(kind, nn.parallel.DistributedDataParallel):
            return [], [Found(path, value.module)]
        if issubclass(kind, nn.Module):
            others += _members(path, attributes)
        if issubclass(kind, nn.Module | Optimizer):
            others += _hooks(path, attributes)
        hidden = OF_A_MODULE if issubclass(kind, nn.Module) else ()
        hidden = OF_AN_OPTIMIZER if issubclass(kind, Optimizer) else hidden
        if attributes is not value and (attributes or not own):
            own.append(places.Entries(path, attributes, hidden))
    return own, others


def _members(path: str, attributes: dict[str, Any]) -> Iterator[Found]:
    for name in sorted(MEMBERS):
        members = attributes.get(name, {})
        holder = members if isinstance(members, dict) else None
        yield from (Found(f"{path}.{key}", each, holder, key) for key, each in members.items())
    if buffers := attributes.get("_buffers"):  # A module may give a buffer another tensor.
        yield Found(path, buffers)


def _hooks(path: str, attributes: dict[str, Any]) -> Iterator[Found]:
    for name, hooks in attributes.items():
        if name.endswith("_hooks") and isinstance(hooks, dict):
            yield from (Found(f"{path}.{name}", hook) for hook in hooks.values())


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals and the attributes that this code names, with the functions inside it."""
    instructions = list(dis.get_instructions(code))
    scopes = [each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "_NAME"))]
    attributes = list(code.co_names)
    for inner in filter(inspect.iscode, code.co_consts):
        scopes += _names(inner)[0]
        attributes += _names(inner)[1]
    return list(dict.fromkeys(scopes)), list(dict.fromkeys(attributes))


@functools.lru_cache(4096)
def _slots(kind: type) -> list[str]:
    classes = (each for each in kind.__mro__ if "__slots__" in vars(each))
    members = (pair for each in classes for pair in vars(each).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


@functools.lru_cache(4096)
def _is_machinery(kind: type) -> bool:
    if (
        issubclass(kind, nn.Module | Optimizer | Dataset)
        or kind.__module__ == "accelerate.data_loader"
    ):
        return False
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        is_ours = base.__module__.startswith(("harness.recipes", "harness.tasks"))
        if f"{base.__module__}.".startswith(MACHINERY) and not is_ours:
            return True
        if package in sys.stdlib_module_names and package not in PLAIN_OBJECTS:
            return not _is_users_class(base)
    return False


def _is_users(file: str | None) -> bool:
    return bool(file) and owner_of(str(file)) == "user"


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return kind.__module__ == "__main__" or module is None or _is_users(file)
