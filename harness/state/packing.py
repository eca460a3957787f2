"""Any batch as plain data that loads without running code, and back."""

import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.errors import InputError

MAX_DEPTH = 20


def pack(value: Any, depth: int = 0) -> Any:
    """Every container becomes a pair of a tag and its content."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True).as_subclass(Tensor)
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return ["array", torch.from_numpy(value.copy())]
    if isinstance(value, np.ndarray | np.generic):
        return pack(value.tolist(), depth)
    if isinstance(value, Enum):
        return pack(value.value, depth)
    if depth >= MAX_DEPTH or isinstance(value, PurePath) or callable(value):
        return str(value)
    kind = f"{type(value).__module__}:{type(value).__qualname__}"
    if isinstance(value, list | tuple):
        items = [pack(item, depth + 1) for item in value]
        if hasattr(value, "_fields"):
            return ["namedtuple", kind, items]
        return ["tuple" if isinstance(value, tuple) else "list", items]
    if isinstance(value, dict) or (isinstance(value, Mapping) and not hasattr(value, "__dict__")):
        return ["dict", [[pack(k, depth + 1), pack(v, depth + 1)] for k, v in value.items()]]
    names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
    fields = {name: pack(getattr(value, name, None), depth + 1) for name in names}
    return ["object", kind, fields] if fields else str(value)


def unpack(value: Any) -> Any:
    """Objects are filled in without calling them, and only from modules already imported."""
    match value:
        case ["array", tensor]:
            return tensor.numpy()
        case ["list", items]:
            return [unpack(item) for item in items]
        case ["tuple", items]:
            return tuple(map(unpack, items))
        case ["dict", pairs]:
            return {unpack(key): unpack(item) for key, item in pairs}
        case ["namedtuple", kind, items]:
            return tuple.__new__(_imported_class(kind), map(unpack, items))
        case ["object", kind, fields]:
            made: object = object.__new__(_imported_class(kind))
            for name, item in fields.items():
                object.__setattr__(made, name, unpack(item))
            return made
    return value


def _imported_class(kind: str) -> Any:
    module, _, name = kind.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or hasattr(found, "__del__"):
        raise InputError(f"The batch holds a {kind}. Import that class before the replay.")
    return found
