"""Tell whether a tensor has changed anywhere, without a copy of it."""

from collections.abc import Iterable

import torch
from torch import Tensor

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By size.
MAX_JOINED_BYTES = 2**27  # Tensors are copied to be summed together.


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bits as integers, which any one flipped bit changes."""
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    kind = INTEGERS[values.element_size()]
    total = values.view(kind).sum(dtype=kind)  # It wraps around. A wider sum would take a copy.
    return (
        total[None].view(torch.int32).sum(dtype=torch.int32) if kind.itemsize > 4 else total.int()
    )


class JointChecksums:
    """Checksums of many tensors in few kernel calls. The tensors must keep their storage."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._groups: list[list[Tensor]] = []
        sizes: dict[torch.dtype, tuple[list[Tensor], int]] = {}  # The latest group of each type.
        for bits in map(bits_of, tensors):
            if bits.ndim != 1:
                self._groups.append([bits])
                continue
            group, size = sizes.get(bits.dtype, ([], 0))
            if not group or size + bits.nbytes > MAX_JOINED_BYTES:
                group, size = [], 0
                self._groups.append(group)
            group.append(bits)
            sizes[bits.dtype] = group, size + bits.nbytes

    def take(self) -> list[Tensor]:
        return list(map(_sum_together, self._groups))


def _sum_together(group: list[Tensor]) -> Tensor:
    try:
        joined = torch.cat(group) if group[1:] else group[0]
    except torch.OutOfMemoryError:  # The sum of their sums is the same.
        joined = torch.stack([each.sum(dtype=each.dtype) for each in group])
    return joined.sum(dtype=joined.dtype)


def read_sums(bits: Iterable[Tensor]) -> list[int]:
    """The checksum of each, with one wait."""
    sums = [each.sum(dtype=each.dtype) for each in bits]
    if len({each.device for each in sums}) > 1:
        return list(map(int, sums))
    return torch.stack(sums).tolist() if sums else []


def bits_of(tensor: Tensor) -> Tensor:
    """A view of its elements as integers. It is flat, unless they have gaps between them."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    values = tensor.detach().resolve_conj()
    if span == tensor.numel():
        return values.as_strided([span], [1]).view(INTEGERS[min(tensor.itemsize, 4)])
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.view(INTEGERS[values.itemsize])
