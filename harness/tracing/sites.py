"""Where in the user's code an operation was called."""

import linecache
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from harness.numerics import CHECKED_LOSSES
from harness.process.code_owners import owner_of

_TORCH = Path(torch.__file__).parent
_SHARDING = tuple(str(_TORCH / "distributed" / name) for name in ("fsdp", "tensor/_sharding_prop"))


@dataclass(frozen=True)
class Site:
    file: str = ""
    line: int = 0
    module: str = ""  # The path of the innermost nn.Module.
    called_from: str = ""  # The user's own line, when `file` belongs to a library.
    in_optimizer: bool = False
    in_loss: str = ""  # The name of the checked loss that made the call, if one did.

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@cache
def _owner(file: str) -> str:
    path = Path(file)
    if path.is_relative_to(_TORCH):
        return "optimizer" if path.is_relative_to(_TORCH / "optim") else "framework"
    if (owner := owner_of(file)) in ("user", "library"):
        return owner
    return next((loss.name for loss in CHECKED_LOSSES if loss.file == file), "framework")


def current_site(module: str) -> Site:
    passed: set[str] = set()
    found: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        owner = _owner(frame.f_code.co_filename)
        passed.add(owner)
        if owner == "user" or (owner == "library" and not found):
            found.append(frame)
        frame = None if owner == "user" else frame.f_back
    if not found:
        return Site(module=module, in_optimizer="optimizer" in passed)
    caller = f"{found[1].f_code.co_filename}:{found[1].f_lineno}" if len(found) > 1 else ""
    file, line = found[0].f_code.co_filename, found[0].f_lineno
    in_loss = next((loss.name for loss in CHECKED_LOSSES if loss.name in passed), "")
    return Site(file, line, module, caller, "optimizer" in passed, in_loss)


def is_sharding_itself() -> bool:
    """Whether FSDP2 is filling its buffers, or DTensor is working out a shape from fake tensors."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(file.startswith(_SHARDING) for file in files)


def raised_at(error: BaseException | None) -> str:
    """The innermost line of the user's code in an exception's traceback."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [frame for frame in frames if _owner(frame.filename) == "user"]
    return f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
