"""A data set may keep random generators of its own, as albumentations' transforms do.

Left alone, each worker would draw the same numbers from its copy, and a resumed run would draw them
again. So they are seeded for each sample, like the global ones.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.data.samples import DatasetSamples, Draw, position_of
from harness.devices.seeding import derive_seed
from harness.state.found.walk import Found, Walk
from harness.state.generators import GENERATOR_TYPES


class SeededDataset(DatasetSamples):
    def __init__(
        self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, seed: int
    ) -> None:
        super().__init__(dataset, collate_fn)
        self.seed = seed

    def load_in_epoch(self, index: int, epoch: int | None) -> Any:
        for path, generator in self._generators:
            _seed(generator, derive_seed(*position_of(self.seed, Draw(index, epoch)), path))
        return super().load_in_epoch(index, epoch)

    @cached_property
    def _generators(self) -> list[tuple[str, Any]]:
        walk = Walk(is_known=lambda _: False).from_([Found("dataset", self.dataset)])
        return [(f.path, f.value) for f, _ in walk if issubclass(type(f.value), GENERATOR_TYPES)]


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
