"""Decoded samples kept in memory, so that only the first epoch pays for decoding."""

from collections.abc import Callable

from torch import Tensor

LIMIT_BYTES = 256 * 2**20  # For each split, in each process.


class Cache:
    """It fills once and never evicts: under a shuffle, no sample is likelier than another."""

    def __init__(self) -> None:
        self.items: dict[int, Tensor] = {}
        self.room = LIMIT_BYTES

    def get(self, index: int, decode: Callable[[int], Tensor]) -> Tensor:
        if index in self.items:
            return self.items[index]
        item = decode(index)
        if item.nbytes <= self.room:
            self.room -= item.nbytes
            self.items[index] = item
        return item
