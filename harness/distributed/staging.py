"""Many tensors as a few flat ones, for a collective that must not run out of memory."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

STAGING_BYTES = 16 * 2**20


class Staging:
    """A buffer, allocated once, on the device that the backend reads."""

    def __init__(self, device: torch.device) -> None:
        self.buffer = torch.zeros(STAGING_BYTES // 4, device=device)

    def flattened(self, tensors: list[Tensor]) -> Iterator[Tensor]:
        """Flat tensors with all these values. Changes to one are copied back before the next."""
        by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            by_type[tensor.dtype] += _pieces(tensor.detach())
        for dtype, pieces in by_type.items():
            room, bucket, filled = self.buffer.view(dtype), list[Tensor](), 0
            for piece in pieces:
                if filled + piece.numel() > len(room):
                    yield from _through(room[:filled], bucket)
                    bucket, filled = [], 0
                bucket.append(piece)
                filled += piece.numel()
            yield from _through(room[:filled], bucket)


def _pieces(tensor: Tensor) -> list[Tensor]:
    """Views that each fit the buffer."""
    if tensor.nbytes <= STAGING_BYTES:
        return [tensor]
    halves = tensor.chunk(2) if len(tensor) > 1 else [tensor[0]]
    return [piece for half in halves for piece in _pieces(half)]


def _through(flat: Tensor, bucket: list[Tensor]) -> Iterator[Tensor]:
    parts = flat.split([tensor.numel() for tensor in bucket])
    views = [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)]
    torch._foreach_copy_(views, bucket)
    yield flat
    torch._foreach_copy_(bucket, views)
