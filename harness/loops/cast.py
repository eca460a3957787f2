"""The models and optimizers of a user's step: those that `protect` is given, or finds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness.errors import InputError
from harness.state.found.search import unwrapped
from harness.state.found.walk import STEP, Found, Walk, callers_variables
from harness.state.generators import GENERATOR_TYPES
from harness.state.parts import optimized_parameters
from harness.state.tensor_files import is_storable

NOTHING_TO_TRAIN = (
    "protect finds neither an optimizer nor a weight that the step can reach. Make them before it, "
    "or pass them after the function."
)


class Cast:
    def __init__(
        self, function: Callable[..., Any], objects: Sequence[Any], stored: Mapping[str, Any]
    ) -> None:
        """`stored` is the identity of the run that may be resumed, whose choices still hold."""
        self._stored = stored
        given = list({id(each): each for each in objects}.values())
        for number, each in enumerate(given, 1):
            _check(each, f"Object {number} of protect ({type(each).__name__})")
        self.roots = [
            Found(STEP, function),
            *(Found(f"object {n}", o) for n, o in enumerate(given, 1)),
        ]
        found = _walk(self.roots[:1]) + _walk(self.roots[1:])
        if not _of_kind(found, Optimizer):  # The step may get them as arguments.
            found += _used_with(found, _walk(callers_variables()))
        self.generators = [each for each in given if isinstance(each, GENERATOR_TYPES)]
        known = nn.Module | Optimizer | GENERATOR_TYPES
        self.others = [each for each in given if not isinstance(each, known)]
        self.scalers = [s for s in _of_kind(found, torch.amp.GradScaler) if s.is_enabled()]
        self.wrappers = _of_kind(found, DistributedDataParallel)
        self._choose_optimizers(given, found)
        self._choose_model(given, found)
        self.roots += [Found("model", self.model), Found("optimizers", tuple(self.optimizers))]

    def _choose_optimizers(self, given: list[Any], found: list[Found]) -> None:
        self._listed = [each for each in given if isinstance(each, Optimizer)]
        by_inner: dict[Optimizer, Optimizer] = {}
        listed_types = ", ".join(type(each).__name__ for each in self._listed)
        has_all = self._stored.get("the optimizer", {}).get("type") == listed_types
        for each in (*self._listed, *([] if has_all else _of_kind(found, Optimizer))):
            by_inner.setdefault(unwrapped(each), each)
        self.optimizers = list(by_inner)
        self.optimizer_types = [type(each).__name__ for each in by_inner.values()]
        self.updates_by_hand = not self.optimizers
        if self.updates_by_hand:  # This one never steps. It only says which weights train.
            if not (weights := _weights(found)):
                raise InputError(NOTHING_TO_TRAIN)
            self.optimizers = [torch.optim.SGD(weights, 0.0)]
            self.optimizer_types = ["none"]

    def _choose_model(self, given: list[Any], found: list[Found]) -> None:
        """The modules that were given, and the outermost others whose weights train."""
        numbered = [(n, each) for n, each in enumerate(given, 1) if isinstance(each, nn.Module)]
        left = set(optimized_parameters(*self.optimizers))
        if numbered:  # What the given optimizers train besides them is saved as it is.
            left -= set(optimized_parameters(*self._listed))
            left -= {weight for _, module in numbered for weight in module.parameters()}
        candidates = sorted(_of_kind(found, nn.Module), key=lambda m: -len(list(m.modules())))
        for module in candidates:
            if not left.isdisjoint(module.parameters()):
                numbered.append((len(given) + len(numbered) + 1, module))
                left -= set(module.parameters())
        names = {id(each.value): each.path for each in reversed(found)}
        earlier = dict.fromkeys(key.partition(".")[0] for key in self._stored.get("the model", ()))
        weighted = [id(module) for _, module in numbered if any(True for _ in module.parameters())]
        if len(earlier) == len(weighted):
            names |= zip(weighted, earlier, strict=True)
        modules = nn.ModuleDict()
        for number, module in numbered:
            name = names.get(id(module), "").rpartition(".")[2]
            is_usable = name.isidentifier() and not hasattr(modules, name)
            own = module.module if isinstance(module, DistributedDataParallel) else module
            modules[name if is_usable else f"module_{number}"] = own
        self.model = next(iter(modules.values())) if len(modules) == 1 else modules


def _check(given: Any, about: str) -> None:
    if isinstance(given, nn.Module | Optimizer | Tensor | GENERATOR_TYPES):
        return
    if not all(hasattr(type(given), name) for name in ("state_dict", "load_state_dict")):
        raise InputError(f"{about} has no state_dict and load_state_dict. Leave it out.")
    if not is_storable(given.state_dict()):
        raise InputError(
            f"{about} has a state_dict that no checkpoint could load without running code. "
            "Put only tensors, arrays, numbers, texts, lists and dicts in it."
        )


def _walk(roots: Iterable[Found]) -> list[Found]:
    return [found for found, _ in Walk(lambda value: False).from_(roots)]


def _of_kind(found: list[Found], kind: type) -> list[Any]:
    return list({id(f.value): f.value for f in found if issubclass(type(f.value), kind)}.values())


def _weights(found: list[Found]) -> list[Tensor]:
    return [each for each in _of_kind(found, Tensor) if each.requires_grad and each.is_leaf]


def _used_with(inside: list[Found], around: list[Found]) -> list[Found]:
    """The loop's objects that belong to the step.

    If the step reaches weights itself, only their optimizers do. Otherwise all of `around` does.
    """
    if not (weights := set(_weights(inside))):
        return around
    optimizers = (found for found in around if issubclass(type(found.value), Optimizer))
    return [f for f in optimizers if not weights.isdisjoint(optimized_parameters(f.value))]
