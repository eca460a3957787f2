"""Tell whether a tensor has changed anywhere, without a copy of it."""

import torch
from torch import Tensor

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By size.


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bits as integers, which any one flipped bit changes."""
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    kind = INTEGERS[values.element_size()]
    total = values.view(kind).sum(dtype=kind)  # It wraps around. A wider sum would take a copy.
    return (
        total[None].view(torch.int32).sum(dtype=torch.int32) if kind.itemsize > 4 else total.int()
    )
