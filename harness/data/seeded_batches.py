"""The batches of `load_batch`, bit for bit, with as little seeding as the data set allows.

Seeding Python's and NumPy's generators takes longer than loading a small sample, and most data
sets use at most one of them. So each is seeded only once the data set has been seen to use it.
"""

import random
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from harness.data import storage
from harness.data.samples import Batch, Draw, Layout, Samples, position_of
from harness.seeding import SEEDERS, derive_seed, seed_host

CANARY_SEED = 0x5EED  # An unused generator gives this seed's numbers in order. A draw shifts them.


class SeededBatches:
    def __init__(self, samples: Samples, seed: int) -> None:
        self.samples, self.seed = samples, seed
        self._unused = set(SEEDERS)

    def __call__(self, layout: Layout) -> Batch:
        return Batch(layout, [self._part(draws) for draws in layout])

    def _part(self, draws: list[Draw]) -> Any:
        if (whole := self.samples.load_at_once([draw.sample for draw in draws])) is not None:
            if draws[-1].epoch is None:  # A validation's loss may draw. A step seeds for itself.
                seed_host(*position_of(self.seed, draws[-1]))
            return whole
        items: list[Any] = []
        while len(items) < len(draws) - 1:
            self._load_until_a_surprise(draws[len(items) : -1], items)
        # Collating may draw from any generator, and goes on from where the last sample left it.
        items.append(storage.read(partial(self._load, draws[-1], SEEDERS.values())))
        return self.samples.collate_deferred(items)

    def _load_until_a_surprise(self, draws: list[Draw], items: list[Any]) -> None:
        """Add to `items`, and stop at a sample that has used a generator which was not seeded."""
        seeders = [seed for name, seed in SEEDERS.items() if name not in self._unused]
        canaries = [(name, *_canary(name, len(draws))) for name in self._unused]
        for place, draw in enumerate(draws):
            failure = None
            try:
                item = storage.read(partial(self._load, draw, seeders))
            except Exception as error:
                failure = error
            for name, next_number, expected in canaries:
                if next_number() != expected[place]:
                    self._unused.remove(name)
                    return
            if failure:
                raise failure
            items.append(item)

    def _load(self, draw: Draw, seeders: Iterable[Callable[[int], None]]) -> Any:
        seed = derive_seed(*position_of(self.seed, draw))
        # Always: a data set may read this seed with `torch.initial_seed`, which draws nothing.
        torch.default_generator.manual_seed(seed)
        for seeder in seeders:
            seeder(seed)
        return self.samples.load_deferred(draw.sample, draw.epoch)


def _canary(name: str, count: int) -> tuple[Callable[[], float], list[float]]:
    """Set a global generator to a known state. Returns how to draw, and what it will give."""
    generator: Any = {"python": random, "numpy": np.random}[name]
    generator.seed(CANARY_SEED)
    return generator.random, _first_numbers(name, 1 << count.bit_length())


@cache
def _first_numbers(name: str, count: int) -> list[float]:
    twin = random.Random(CANARY_SEED) if name == "python" else np.random.RandomState(CANARY_SEED)
    return [twin.random() for _ in range(count)]
