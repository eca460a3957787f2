"""Find the samples that a fault follows.

Every probe keeps the batch's shape, with known-good samples in the places of those not under
test: a batch of one breaks BatchNorm, and one NaN spreads through a BatchNorm batch.
"""

import itertools
import random
from collections.abc import Callable, Collection, Iterator

from harness.data.samples import Draw, Layout, flatten
from harness.engine.outcome import Outcome
from harness.engine.step import Engine
from harness.seeding import derive_seed

Probe = Callable[[Layout], Outcome]

MAX_GUESSES = 6  # Of each size, when no step has yet shown which samples are good.


def good_samples(
    engine: Engine, suspects: list[Draw], singles: bool = False
) -> Iterator[list[Draw]]:
    """Pools of samples that are likely to be good, the likeliest first."""
    step, size = engine.state.step, len(suspects)
    taken = {draw.sample for draw in suspects} | set(engine.plan.quarantine)
    trained = [
        draw
        for earlier in range(step - 1, max(-1, step - 5), -1)
        for draw in flatten(engine.layout(earlier))
        if draw.sample not in taken
    ]
    if trained:
        yield from filter(None, (trained[:size], trained[size : 2 * size]))
        return
    rng = random.Random(derive_seed(engine.seed, "guess", step))
    everyone = rng.sample(range(len(engine.samples)), min(len(engine.samples), 64 * size))
    others = [s for s in everyone if s not in taken] or [draw.sample for draw in suspects]
    # A few samples, repeated, are clean more often than a whole batch is.
    for count in [size] + [4] * MAX_GUESSES + [1] * MAX_GUESSES * singles:
        yield [Draw(sample, 0) for sample in rng.sample(others, min(count, len(others)))]


class SampleSearch:
    """Experiments on one failing layout. Samples are named by their place in it."""

    def __init__(self, layout: Layout, good: list[Draw], probe: Probe) -> None:
        self.layout = layout
        self.draws = flatten(layout)
        self.good = list(itertools.islice(itertools.cycle(good), len(self.draws)))
        self.probe = probe

    def with_only(self, places: Collection[int], augment: bool = True) -> Outcome:
        draws = iter(
            (draw if augment else Draw(draw.sample, None)) if place in places else good
            for place, (draw, good) in enumerate(zip(self.draws, self.good, strict=True))
        )
        return self.probe([[next(draws) for _ in part] for part in self.layout])

    def fails(self, places: Collection[int]) -> bool:
        return self.with_only(places).symptom is not None

    def culprits(self, hints: list[int]) -> list[int]:
        """Places without which the batch is clean. `hints` are tried first."""
        found = [place for place in hints if self.fails([place])]
        rest = [place for place in range(len(self.draws)) if place not in found]
        while rest and self.fails(rest):
            found.append(self._bisect(rest))
            rest.remove(found[-1])
        return found

    def _bisect(self, places: list[int]) -> int:
        """The place that turns the shortest failing prefix bad, alone or with one before it."""
        clean, failing = 0, len(places)
        while failing - clean > 1:
            middle = (clean + failing) // 2
            clean, failing = (clean, middle) if self.fails(places[:middle]) else (middle, failing)
        return places[failing - 1]
