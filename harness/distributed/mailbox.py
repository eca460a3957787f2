"""Send each rank's bytes to all ranks, in one collective on a small tensor.

`all_gather_object` needs two collectives, and gloo's all-gather passes each message around a ring.
gloo's all-to-all sends all messages at once, so that is used here.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

HEADER_BYTES = 8  # The message's length.
# A message that does not fit takes a second round. Later ones get that room, up to the limit.
FIRST_ROOM = 1024
MAX_ROOM = 2**15


class Mailbox:
    def __init__(self, group: Any) -> None:
        self.group = group
        self._reserve(FIRST_ROOM)

    def exchange(self, body: bytes) -> list[bytes]:
        """Every rank's `body`, by rank."""
        message = np.frombuffer(len(body).to_bytes(HEADER_BYTES) + body, np.uint8)
        head = message[: self._sent.shape[1]]
        self._sent.numpy()[:, : len(head)] = head
        dist.all_to_all_single(self._received, self._sent, group=self.group)
        rows = self._received.numpy()
        ends = [HEADER_BYTES + int.from_bytes(row[:HEADER_BYTES].tobytes()) for row in rows]
        if max(ends) > rows.shape[1]:
            rows = self._gather(message, max(ends)).numpy()
            if 2 * max(ends) <= MAX_ROOM:
                self._reserve(2 * max(ends))
        return [row[HEADER_BYTES:end].tobytes() for row, end in zip(rows, ends, strict=True)]

    def _reserve(self, room: int) -> None:
        self._sent = torch.zeros(self.group.size(), room, dtype=torch.uint8, device="cpu")
        self._received = torch.zeros_like(self._sent)

    def _gather(self, message: np.ndarray, room: int) -> Tensor:
        mine, everyone = self._sent.new_zeros(room), self._sent.new_empty(self.group.size(), room)
        mine.numpy()[: len(message)] = message
        dist.all_gather(list(everyone), mine, self.group)
        return everyone
