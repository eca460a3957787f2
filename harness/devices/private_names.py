"""The private names of torch that every run comes across, each with what holds without it.

A later torch may remove one. That must cost only the feature that needs it, so no module imports
such a name directly. A feature that is only used on request, such as export, looks its own up
when it is used. tests/test_private_names.py fails once any of them has gone.
"""

import pkgutil
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def find(name: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return default


def has(*names: str) -> bool:
    return all(find(name) is not None for name in names)


# Without it a subclass sees no operator, so the tracer finds nothing.
DispatchMode: Any = find("torch.utils._python_dispatch:TorchDispatchMode", nullcontext)
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
SCRIPT_MODULE: Any = find("torch.jit:ScriptModule", ())  # TorchScript is on its way out of torch.


def foreach(
    operation: str, tensors: Sequence[Tensor], *arguments: Any, **options: Any
) -> Sequence[Tensor]:
    """A tensor's method for many at once. An argument that is a list has an entry for each."""
    if fused := getattr(torch, f"_foreach_{operation}", None):
        return fused(tensors, *arguments, **options)
    columns = (each if isinstance(each, list) else [each] * len(tensors) for each in arguments)
    return [
        getattr(own, operation)(*rest, **options)
        for own, *rest in zip(tensors, *columns, strict=True)
    ]
