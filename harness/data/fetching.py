"""Load the same batches as `load_batch`, bit for bit, but faster.

Seeding the global random generators takes longer than loading a small sample, and most data sets
use at most one of them. So the first batches are watched to see which generators the samples use.
Afterwards only those are seeded for each sample, and the others once for each batch.
"""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.data import storage
from harness.data.samples import Batch, Draw, Draws, Layout, Samples, position_of, samples_of
from harness.devices.seeding import HOST_GENERATORS, host_states, seed_host
from harness.process.shadowing import shadowed

WATCHED_BATCHES = 32
# A sample may save a generator's state, draw from it, and restore the state. Comparing states would
# miss that, so a call to one of these functions also counts as using the generator.
READERS: list[tuple[str, Any, str]] = [
    ("python", random, "getstate"),
    ("numpy", np.random, "get_state"),
    *(("torch", module, "get_rng_state") for module in (torch, torch.random)),
    *(("torch", module, "initial_seed") for module in (torch, torch.random)),
]


class Fetcher:
    def __init__(self, samples: Samples, seed: int) -> None:
        self.samples = samples
        self.seed = seed
        self._used: set[str] = set()  # The generators that a sample has been seen to use.
        self._watched = 0

    def __call__(self, layout: Layout) -> Batch:
        return Batch(layout, list(map(self._part, layout)))

    def _part(self, draws: Sequence[Draw]) -> Any:
        """Load and collate one micro-batch.

        Every path leaves the generators as loading the last sample would, because collation and the
        loss may draw from them next.
        """
        if (whole := self.samples.load_at_once(samples_of(draws))) is not None:
            seed_host(*position_of(self.seed, draws[-1]))
            return whole
        if self._watched < WATCHED_BATCHES:
            self._watched += 1
            items = [self._load(draw, HOST_GENERATORS) for draw in draws[:-1]]
            items.append(storage.read(partial(self._load_watched, draws[-1])))
        else:
            items = self._load_quickly(draws)
        return self.samples.collate_deferred(items)

    def _load(self, draw: Draw, seeded: Collection[str]) -> Any:
        def load() -> Any:
            if seeded:
                seed_host(*position_of(self.seed, draw), only=seeded)
            return self.samples.load_deferred(*draw)

        return storage.read(load)

    def _load_all(self, draws: Sequence[Draw], seeded: Collection[str]) -> list[Any]:
        if seeded or storage.is_patient() or not isinstance(draws, Draws):
            return [self._load(draw, seeded) for draw in draws]
        load, epoch = self.samples.load_deferred, draws.epoch
        return [load(sample, epoch) for sample in draws.samples]

    def _load_watched(self, draw: Draw) -> Any:
        def noting(name: str, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._used.add(name)
            return read(*args, **kwargs)

        with self._noting_draws(draw), ExitStack() as stack:
            for name, module, reader in READERS:
                own = partial(noting, name, getattr(module, reader))
                stack.enter_context(shadowed(module, **{reader: own}))
            return self.samples.load_deferred(*draw)

    def _load_quickly(self, draws: Sequence[Draw]) -> list[Any]:
        """Seed each sample only with the generators that are known to be used.

        If a sample turns out to use another generator, the batch is loaded again with that one
        seeded too.
        """
        seeded = frozenset(self._used)
        try:
            with self._noting_draws(draws[-1]):
                items = self._load_all(draws, seeded)
        except Exception:
            if self._used == seeded:
                raise
        return items if self._used == seeded else self._load_quickly(draws)

    @contextmanager
    def _noting_draws(self, draw: Draw) -> Iterator[None]:
        """Seed all generators for this draw, and note those that the block moves."""
        seed_host(*position_of(self.seed, draw))
        before = host_states(HOST_GENERATORS - self._used)
        try:
            yield
        finally:
            self._used |= {name for name, now in host_states(before).items() if now != before[name]}
