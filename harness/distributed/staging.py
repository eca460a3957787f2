"""Many tensors as a few flat ones, for a collective that must not run out of memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from harness.devices.private_names import foreach

STAGING_BYTES = 16 * 2**20


class Staging:
    """A buffer, allocated once, on the device that the backend reads."""

    def __init__(self, device: torch.device) -> None:
        self.buffer = torch.zeros(STAGING_BYTES // 4, device=device)

    def flattened(self, tensors: list[Tensor]) -> Iterator[Tensor]:
        """Rows of bytes with all these values. Changes to one are copied back before the next."""
        room, bucket, filled = self.buffer.view(torch.uint8), list[Tensor](), 0
        # The widest type first, which keeps each tensor aligned.
        for tensor in sorted(tensors, key=lambda tensor: -tensor.element_size()):
            for piece in _pieces(tensor.detach()):
                if filled + piece.nbytes > len(room):
                    yield from _through(room[:filled], bucket)
                    bucket, filled = [], 0
                bucket.append(piece)
                filled += piece.nbytes
        if filled:
            yield from _through(room[:filled], bucket)


def _pieces(tensor: Tensor) -> list[Tensor]:
    """Views that each fit the buffer."""
    if tensor.nbytes <= STAGING_BYTES:
        return [tensor] if tensor.nbytes else []
    halves = tensor.chunk(2) if len(tensor) > 1 else [tensor[0]]
    return [piece for half in halves for piece in _pieces(half)]


def _through(flat: Tensor, bucket: list[Tensor]) -> Iterator[Tensor]:
    parts = flat.split([tensor.nbytes for tensor in bucket])
    views = [part.view(t.dtype).view(t.shape) for part, t in zip(parts, bucket, strict=True)]
    foreach("copy_", views, bucket)
    yield flat
    foreach("copy_", bucket, views)
