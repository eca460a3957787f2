"""The arguments and the return value of a user's step function."""

import math
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.state.objects import version
from harness.state.stash import Stash, arrays_in, stash, unstash, with_arrays
from harness.tensors import nest

Arguments = dict[int | str, Any]  # Positional ones by their number, and keywords by their name.
CUDA_GRAPHS = "torch._inductor.cudagraph_trees"  # torch imports it once they are asked for.


class TensorRef(NamedTuple):
    """In recorded arguments, a tensor that must be looked up again at each replay."""

    kind: str  # "output": of the call before, such as a recurrent state. Or "parameter".
    place: int


class TensorRefs:
    """Replaces parameters and the last call's outputs by references in recorded arguments.

    The outputs are a part of the registry. A replay at another LR therefore passes on its own
    recurrent state, and not the one that was recorded in the diverged run.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self.outputs: list[Tensor] = []
        self._places = {param: place for place, param in enumerate(params)}
        self._returned: list[tuple[Tensor, int]] = []
        self.carried: set[int] = set()  # The places of the outputs that come back as arguments.

    def state_dict(self) -> Stash:
        return stash(self.outputs)

    def load_state_dict(self, state: Stash) -> None:
        self.outputs = unstash(state)

    def computed(self, output: Any) -> None:
        self.outputs = [tensor.detach() for _, tensor in nest.tensors(lasting(output))]

    def returned(self, output: Any) -> None:
        """What the user's loop holds. After a restore, `outputs` has copies of these."""
        self._returned = [(tensor.detach(), version(tensor)) for _, tensor in nest.tensors(output)]

    def replace_tensors(self, arguments: Arguments) -> Arguments:
        def to_ref(tensor: Tensor) -> Tensor | TensorRef:
            if tensor in self._places:
                return TensorRef("parameter", self._places[tensor])
            for place, (output, writes) in enumerate(self._returned):
                dense = tensor.layout == output.layout == torch.strided
                alike = dense and (tensor.device, tensor.shape) == (output.device, output.shape)
                if alike and tensor.is_set_to(output) and version(output) == writes:
                    self.carried.add(place)
                    return TensorRef("output", place)
            return tensor

        return nest.map_tensors(to_ref, arguments)

    def resolve(self, arguments: Arguments) -> Arguments:
        def resolve(ref: TensorRef) -> Tensor:
            is_output = ref.kind == "output"
            return self.outputs[ref.place].clone() if is_output else self.params[ref.place]

        # The other arguments stay the very objects that the user passed.
        return arguments | nest.map_leaves(resolve, with_refs(arguments), _is_ref)


def lasting(output: Any) -> Any:
    """Under torch.compile's CUDA graphs, the next call overwrites what this one has returned."""
    if CUDA_GRAPHS not in sys.modules:
        return output
    return nest.map_tensors(lambda tensor: tensor.detach().clone(), output)


def stand_in(last_good: Any, own: Any, carried: Collection[int], rows: tuple[int, int]) -> Any:
    """The return value for a call that was passed over.

    Scalars and the `carried` outputs, such as a recurrent state, come from `last_good`. Other
    tensors come from `own`, which is what the call returned without an update, with zeros for what
    is missing or not finite. `rows` has the batch sizes of the last good call and of this one.
    """
    goods, owns = arrays_in(last_good), arrays_in(own)
    tensors = [tensor for _, tensor in nest.tensors(last_good)]
    kept = {id(tensors[place]) for place in carried if place < len(tensors)}

    def choose(good: Any, mine: Any) -> Any:
        if math.prod(good.shape) <= 1 or id(good) in kept:
            return good
        if mine is None:
            shape = (rows[1] or rows[0] if len(good) == rows[0] else len(good), *good.shape[1:])
            return good.new_zeros(shape) if torch.is_tensor(good) else np.zeros(shape, good.dtype)
        return mine.detach().nan_to_num(0, 0, 0) if torch.is_tensor(mine) else np.nan_to_num(mine)

    if last_good is None:
        return own
    pairs = zip(goods, owns if len(owns) == len(goods) else [None] * len(goods), strict=True)
    return with_arrays(last_good, [choose(*pair) for pair in pairs])


def with_refs(arguments: Arguments) -> Arguments:
    """The arguments that hold a `TensorRef`."""
    return {key: value for key, value in arguments.items() if nest.leaves(value, _is_ref)}


def _is_ref(value: Any) -> bool:
    return isinstance(value, TensorRef)
