"""The arguments and the return value of a user's step function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness import nest
from harness.state.objects import version
from harness.state.stash import Stash, stash, unstash

Arguments = dict[int | str, Any]  # Positional ones by their number, and keywords by their name.


class TensorRef(NamedTuple):
    """In recorded arguments, a tensor that must be looked up again at each replay."""

    kind: str  # "output": of the call before, such as a recurrent state. Or "parameter".
    place: int


class TensorRefs:
    """Replaces tensors by references, and back. The last call's outputs are a part of the registry.

    A replay at another LR then carries its own recurrent state, and not the diverged run's.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self.outputs: list[Tensor] = []
        self._places = {param: place for place, param in enumerate(params)}
        self._returned: list[tuple[Tensor, int]] = []

    def state_dict(self) -> Stash:
        return stash(self.outputs)

    def load_state_dict(self, state: Stash) -> None:
        self.outputs = unstash(state)

    def computed(self, output: Any) -> None:
        self.outputs = [tensor.detach() for _, tensor in nest.tensors(output)]

    def returned(self, output: Any) -> None:
        """What the user's loop holds. After a restore, `outputs` has copies of these."""
        self._returned = [(tensor.detach(), version(tensor)) for _, tensor in nest.tensors(output)]

    def replace_tensors(self, arguments: Arguments) -> Arguments:
        def to_ref(tensor: Tensor) -> Tensor | TensorRef:
            if tensor in self._places:
                return TensorRef("parameter", self._places[tensor])
            for place, (output, writes) in enumerate(self._returned):
                dense = tensor.layout == output.layout == torch.strided
                alike = dense and tensor.device == output.device
                if alike and tensor.is_set_to(output) and version(output) == writes:
                    return TensorRef("output", place)
            return tensor

        return nest.map_tensors(to_ref, arguments)

    def resolve(self, arguments: Arguments) -> Arguments:
        def resolve(ref: TensorRef) -> Tensor:
            is_output = ref.kind == "output"
            return self.outputs[ref.place].clone() if is_output else self.params[ref.place]

        # The other arguments stay the very objects that the user passed.
        return arguments | nest.map_leaves(resolve, with_refs(arguments), _is_ref)


def with_refs(arguments: Arguments) -> Arguments:
    """Those that hold a reference."""
    return {key: value for key, value in arguments.items() if nest.leaves(value, _is_ref)}


def _is_ref(value: Any) -> bool:
    return isinstance(value, TensorRef)


def losses_in(output: Any) -> dict[str, Tensor | float]:
    """The named losses in what a step returned. A single one is named "loss"."""
    if isinstance(output, tuple | list):
        return losses_in(output[0]) if output else {}
    named = output if isinstance(output, Mapping) else {"loss": output}
    losses: dict[str, Tensor | float] = {}
    for name, value in named.items():
        if isinstance(value, (float, np.floating)):
            losses[str(name)] = float(value)
        elif not (isinstance(value, Tensor) and value.is_floating_point()):
            continue
        elif name == "loss" or value.numel() == 1:
            loss = value.detach()
            losses[str(name)] = loss.float().mean() if loss.ndim else loss
    return losses


def total_of(losses: Mapping[str, float]) -> float:
    """The one named "loss"; else the sum of those with "loss" in their name; else of all."""
    named = [value for name, value in losses.items() if "loss" in name.lower()]
    return losses.get("loss", sum(named or losses.values()))


def is_single_loss(output: Any) -> bool:
    if isinstance(output, tuple | list):
        return sum(bool(losses_in({"term": value})) for value in output) == 1
    return "loss" in losses_in(output)
