"""torch.compile for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """Only `forward` is replaced, so the weights keep their names and hooks cause no recompile."""
    own = vars(model).get("forward")
    model.forward = torch.compile(model.forward)
    try:
        yield
    finally:
        del model.forward
        if own:
            model.forward = own


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code as it was written, operator by operator."""
    with torch.compiler.set_stance("force_eager"):
        yield
