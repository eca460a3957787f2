"""Where a user's program keeps its state: what its step can reach, and what its loop can."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Set
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.state.found import places
from harness.state.found.heap import Heap
from harness.state.found.tensor_watch import Copies, Slot, TensorWatch, is_small
from harness.state.found.walk import Found, Walk, attributes_of, is_inside
from harness.state.objects import version
from harness.state.parts import optimized_parameters
from harness.tensors import nest
from harness.tensors.sharding import is_sharded

NEAREST_PLACES = 128  # Every step of a user's loop looks at these.
MAX_TWINS = 8  # Copies of the model that are watched, such as averages.
CONTAINERS = dict, OrderedDict, list
RUNNING_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
TENSOR_HOOKS = [
    name for name in ("_backward_hooks", "_post_accumulate_grad_hooks") if hasattr(Tensor, name)
]


class Search:
    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        roots: list[Found],
        outside: Callable[[], Iterable[Found]] | None = None,
    ) -> None:
        """The step can reach the `roots`. If it is in a user's loop, that reaches `outside`."""
        self.model = model
        self.optimizers = optimizers
        self.roots = roots
        self.outside = outside
        self.has_a_loop = outside is not None  # If not, only the steps change the model.
        trained = {param for param in optimized_parameters(*optimizers) if param.requires_grad}
        frozen = {weight for weight in model.parameters() if weight not in trained}
        self.fixed: Set[Tensor] = frozen if self.has_a_loop else set()
        self.heap = Heap(self._is_known, self._is_large, NEAREST_PLACES * self.has_a_loop)
        self.tensors = TensorWatch()
        # By path: objects of the loop that a resumed run needs, such as a scheduler.
        self.kept_roots: dict[str, Any] = {}
        self.hooked: set[int] = set()  # The ids of the callbacks that have hooks inside a step.
        self.arguments: list[Found] = []
        self.num_objects = 0
        self._by_address: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        # By path: what only the loop reaches, and has attributes.
        self._around: dict[str, Any] = {}
        self.walk()

    def walk(self) -> None:
        own = list(self._own_tensors())
        self._note_the_model(own)
        inside = self.heap.walk(self._all_roots(), further_objects=4 * len(own))
        walk = Walk(lambda value: id(value) in inside or self._is_known(value))
        outside = list(self.outside()) if self.outside else []
        # Bare tensors come last. A tensor that is found through its container can be looked up
        # again after the program has replaced it.
        containers = (found for found in outside if not issubclass(type(found.value), Tensor))
        around = [found for roots in (containers, outside) for found, _ in walk.from_(roots)]
        self.num_objects = len(inside) + len(around)
        twins = self._twins_among(around)
        self.tensors.watch(own * self.has_a_loop, self.fixed, self.heap.large_tensors, twins)
        self._around = {found.path: found.value for found in around if attributes_of(found.value)}
        wanted = [
            path
            for path, each in self._around.items()
            if self._is_a_scheduler(each)
            or (id(each) in self.hooked and any(is_inside(twin.path, path) for twin in twins))
        ]
        self._holders = self._possible_holders(outside)
        self.heap.has_new_tensors = False
        if self.keep(wanted):
            self.walk()

    def has_new_objects(self) -> bool:
        """Whether the program has made something since the last walk that may hold weights."""
        outside = list(self.outside()) if self.outside else []
        return self.heap.has_new_tensors or self._possible_holders(outside) != self._holders

    def is_kept(self, identity: int) -> bool:
        return any(id(each) == identity for each in self.kept_roots.values())

    def wiring(self) -> list[Any]:
        """Differs once the loop has added or removed a hook, or has reset an optimizer."""
        marks: list[Any] = [sum(map(len, self._module_hooks))]
        for name in TENSOR_HOOKS:
            marks.append(sum(map(len, filter(None, map(attrgetter(name), self._trained)))))
        if not self.has_a_loop:  # A user's loop has this in each step's record.
            marks += (weight.requires_grad for weight in self._trained)
        for optimizer in self.optimizers:
            moments: dict[str, Any] = next(iter(optimizer.state.values()), {})
            tensors = [each for each in moments.values() if isinstance(each, Tensor)]
            marks += len(optimizer.state), *map(id, tensors), *map(version, tensors)
        return marks

    def keep(self, paths: Iterable[str]) -> bool:
        """Count these objects of the loop as the step's. Returns whether any was new."""
        new = {path: self._around.pop(path) for path in paths if path in self._around}
        self.kept_roots |= new
        return bool(new)

    def keep_the_owners_of(self, averages: list[Slot]) -> bool:
        """Keep the outermost object around each average, since it may count the average's updates.

        An object that holds an optimizer is passed over, because it stands for the whole loop.
        Returns whether any kept object is new.
        """
        owners = set()
        for slot in averages:
            enclosing = (p for p in self._around if is_inside(slot.found.path, p))
            owners |= {min(filter(self._is_a_part, enclosing), key=len, default="")}
        return self.keep(sorted(owners))

    def schedulers(self) -> list[Any]:
        return list(filter(self._is_a_scheduler, self.kept_roots.values()))

    def all_weights(self, saved: dict[str, Any], kept: Copies) -> dict[str, Any]:
        """The model's whole `state_dict` at the time of a snapshot, which has no frozen weights."""
        weights = self.model.state_dict()
        slots = {slot.tensor: slot for slot in self.tensors.own if slot.is_kept}
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if slot := slots.get(weight):
                earlier = kept.get(slot, slot.first_value)
                weights[name] = nest.host_copy(weight) if earlier is None else earlier
        weights.update(saved)
        return weights

    def load_tensors(self, stored: dict[str, Tensor]) -> None:
        """Load tensors by their paths. A name that begins with a dot matches the end of a path."""
        slots = [slot for slot in self.tensors.slots if not slot.is_own]
        small = (p for p in self.heap.places.values() if isinstance(p, places.TensorValues))
        free = {place.path: place.owner for place in small}
        free |= {slot.found.path: slot.look_up() for slot in slots}
        for name, value in stored.items():
            end = name[name.find(".", 1) :]
            paths = (p for p in free if p == name or (name.startswith(".") and p.endswith(end)))
            if path := next((p for p in paths if free[p].shape == value.shape), None):
                free.pop(path).data.copy_(value)
        for slot in slots:
            slot.is_kept |= slot.found.path not in free
        self.tensors.start_afresh()

    def _note_the_model(self, own: list[Found]) -> None:
        self._trained = optimized_parameters(*self.optimizers)
        self._is_sharded = any(map(is_sharded, self._trained))
        attributes = map(vars, self.model.modules())
        self._buffer_dicts = {id(module._buffers) for module in self.model.modules()}
        self._module_hooks = [each.get(name, ()) for each in attributes for name in RUNNING_HOOKS]
        held = [*self.model.parameters(), *self.model.buffers(), *self._trained]
        moments: list[Any] = [list(optimizer.state.values()) for optimizer in self.optimizers]
        self._by_address = WeakValueDictionary(
            {_address(each): each for _, each in nest.tensors([moments, held])}
        )
        # Gradients are recognised by identity and not by address, because their memory is soon
        # reused for other tensors.
        self._gradients = WeakValueDictionary(
            {id(p.grad): p.grad for p in self._trained if p.grad is not None}
        )
        self.tensors.shapes = {found.value.shape for found in own}
        self._max_twins = MAX_TWINS * len(own)

    def _all_roots(self) -> Iterator[Found]:
        yield from self.roots
        yield from self.arguments
        yield from (Found(path, value) for path, value in self.kept_roots.items())
        for name, weight in self.model.named_parameters():
            if not is_sharded(weight) and any(map(torch.is_tensor, vars(weight).values())):
                yield Found(name, places.WeightAttributes(name, vars(weight)))
        for trained, name in itertools.product(self._trained, TENSOR_HOOKS):
            yield from (Found("a hook", hook) for hook in (getattr(trained, name) or {}).values())

    def _possible_holders(self, outside: list[Found]) -> list[tuple[int, int]]:
        """The ids and sizes of the loop's objects. Short containers are mostly batches."""
        values = [found.value for found in outside]
        for each in self._around.values():
            if not type(each).__module__.startswith("torch."):
                values += attributes_of(each).values()
        long = (v for v in values if type(v) in CONTAINERS and 2 * len(v) >= len(self._trained))
        with_tensors = [each for each in long if any(map(torch.is_tensor, _first_item(each)))]
        objects = (each for each in values if attributes_of(each))
        return [(id(each), 0) for each in objects] + [(id(v), len(v)) for v in with_tensors]

    def _twins_among(self, found: list[Found]) -> list[Found]:
        dense = (each for each in found if places.is_dense(each.value))
        twins = (each for each in dense if self.tensors.is_like_a_weight(each.value))
        # Batches may have a weight's shape too. They are seldom parameters, and often in tuples.
        return sorted(twins, key=_unlikeliness)[: self._max_twins]

    def _own_tensors(self) -> Iterator[Found]:
        inside = set(self.model.parameters())
        for prefix, module in self.model.named_modules():
            for members in (module._parameters, module._buffers):
                holder = members if isinstance(members, dict) else None
                for key, tensor in members.items():
                    if tensor is not None:
                        yield Found(f"{prefix}.{key}".lstrip("."), tensor, holder, key)
        for index, param in enumerate(optimized_parameters(*self.optimizers)):
            if param not in inside:
                yield Found(f"parameter {index}", param)

    def _is_known(self, value: Any) -> bool:
        if not issubclass(type(value), Tensor):
            return id(value) in self._buffer_dicts
        if self._is_sharded and type(value) is nn.Parameter and value.requires_grad:
            return True  # A layer may keep its gathered weights, whose memory FSDP soon frees.
        # A rollback may have freed an optimizer's moments, and their memory then serves others.
        owner = self._by_address.get(address := _address(value))
        return (owner is not None and _address(owner) == address) or id(value) in self._gradients

    def _is_large(self, tensor: Tensor) -> bool:
        return not is_small(tensor) or self.tensors.is_like_a_weight(tensor)

    def _is_a_scheduler(self, value: Any) -> bool:
        optimizer = attributes_of(value).get("optimizer")
        is_ours = isinstance(optimizer, Optimizer) and unwrapped(optimizer) in self.optimizers
        return is_ours and all(hasattr(type(value), name) for name in ("step", "state_dict"))

    def _is_a_part(self, path: str) -> bool:
        members = attributes_of(self._around[path]).values()
        return not any(issubclass(type(each), Optimizer) for each in members)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Fabric put a wrapper around it, which has no state of its own."""
    for name in ("optimizer", "_optimizer"):
        inner = vars(optimizer).get(name)
        if isinstance(inner, Optimizer) and getattr(optimizer, "state", None) is inner.state:
            return unwrapped(inner)
    return optimizer


def _first_item(container: Any) -> Iterator[Any]:
    return itertools.islice(container.values() if isinstance(container, dict) else container, 1)


def _unlikeliness(twin: Found) -> tuple[bool, bool]:
    return not isinstance(twin.value, nn.Parameter), twin.holder is None


def _address(tensor: Tensor) -> int:
    """The storage's address, which a weight shares with its views, as in a `state_dict`."""
    is_stored = places.is_dense(tensor) and tensor.numel()
    return tensor.untyped_storage().data_ptr() if is_stored else id(tensor)
