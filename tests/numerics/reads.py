"""Count what would be syncs on a GPU, on any machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from harness.tensors import nest

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}


class DeviceReads:
    """A tensor counts as being on the device if it was computed from the model's own."""

    def __init__(self) -> None:
        self.count = 0
        self._on_device = WeakIdKeyDictionary()

    def _mark(self, tensors: Any) -> None:
        for _, tensor in nest.tensors(tensors):
            self._on_device[tensor.untyped_storage()] = True

    def _is_marked(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._on_device

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        reads = self

        class Follow(TorchDispatchMode):
            def __torch_dispatch__(
                self, op: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                result = op(*args, **(kwargs or {}))
                to_host = (kwargs or {}).get("device") is not None
                if not to_host and any(reads._is_marked(t) for _, t in nest.tensors(args)):
                    reads._mark(result)
                return result

        class Count(TorchFunctionMode):
            def __torch_function__(
                self, op: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if getattr(op, "__name__", "") in READS and reads._is_marked(args[0]):
                    reads.count += 1
                return op(*args, **(kwargs or {}))

        self._mark(model.state_dict())
        with Follow(), Count():
            yield
