"""Name what a step function changes although `protect` was not given it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness import nest
from harness.integrations.reachable import fingerprint, is_stateful, reachable
from harness.step.function_io import Arguments
from harness.step.function_module import FunctionModule

WATCHED_CALLS = 8  # Looking costs time, so after these it happens only at powers of two.
WARNING = (
    "The step changes {}, which harness.protect was not given. A redo, a rollback or a resume "
    "cannot restore it, so alarms will only warn. Pass it to protect, or keep it in your loop and "
    "pass the step its values."
)


class NotGiven:
    def __init__(
        self, module: FunctionModule, given: list[Any], warn: Callable[[str, str], None]
    ) -> None:
        self.module, self.given, self.warn = module, given, warn
        self._calls = itertools.count()

    @contextmanager
    def watching(self, arguments: Arguments) -> Iterator[None]:
        """Around a call."""
        call = next(self._calls)
        looks = call < WATCHED_CALLS or call.bit_count() == 1
        before = self._fingerprints(arguments) if looks else {}
        yield
        after = self._fingerprints(arguments) if looks else {}
        names = [f"`{name}`" for name in before if after.get(name, before[name]) != before[name]]
        if not names and self.module.can_replay:
            names = [f"an optimizer ({kind})" for kind in self.module.other_optimizers]
        for name in names:
            self.module.can_replay = False
            self.warn(f"not given: {name}", WARNING.format(name))

    def _fingerprints(self, arguments: Arguments) -> dict[str, list[Any]]:
        """By name, of what the function can reach and no snapshot holds."""
        roots: dict[str, Any] = {"the step": self.module.function}
        for key, value in arguments.items():
            if isinstance(value, Iterator) or (is_stateful(value) and not torch.is_tensor(value)):
                roots[f"argument {key}"] = value
        known = {*map(id, self.given), *map(id, self.module.settings.random.generators)}
        states = [each.state_dict() for each in self.given if hasattr(each, "state_dict")]
        held = {_address(t) for _, t in nest.tensors([self.module.refs.params, self.given, states])}

        def is_held(value: Any) -> bool:
            if isinstance(value, nn.Module | Tensor):  # Also a layer, or a wrapper, of a model.
                own = value if isinstance(value, Tensor) else value.state_dict()
                return all(_address(tensor) in held for _, tensor in nest.tensors(own))
            return id(value) in known

        return {
            n: fingerprint(value) for n, value in reachable(roots).items() if not is_held(value)
        }


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
