"""Find the samples that a fault follows.

Every probe keeps the batch's shape, with known-good samples in the places of those not under
test: a batch of one breaks BatchNorm, and one NaN spreads through a BatchNorm batch.
"""

import itertools
import random
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator

from harness.data.samples import Draw, Layout, flatten
from harness.devices.seeding import derive_seed
from harness.healing.runner import StepRunner
from harness.healing.scales import BRIEF_STEPS, RECENT_STEPS
from harness.step.result import StepResult

Probe = Callable[[Layout], StepResult]

MAX_GUESSES = 6  # Random pools of each size to try, if no step has trained yet.
LARGE_COMPANY = 16  # A collator that masks at random is all but sure to find a target in so many.


def good_samples(
    runner: StepRunner, suspects: list[Draw], singles: bool = False
) -> Iterator[list[Draw]]:
    """Pools of samples that are likely to be good, the likeliest first."""
    source, step, size = runner.source, runner.state.step, len(suspects)
    taken = ChainMap({draw.sample: (step, "") for draw in suspects}, runner.overrides.quarantine)
    trained = [
        draw
        for layout in recent_layouts(runner).values()
        if source.can_replace(step, layout[0][0])
        for draw in flatten(layout)
        if draw.sample not in taken
    ]
    if trained:
        yield from filter(None, (trained[:size], trained[size : 2 * size]))
    elif candidates := source.candidates(step):
        rng = random.Random(derive_seed(runner.module.seed, "guess", step))
        chosen = rng.sample(candidates, min(len(candidates), 64 * size))
        others = [s for s in chosen if s not in taken] or [draw.sample for draw in suspects]
        # A few samples, repeated, are clean more often than a whole batch is.
        for count in [size] + [4] * MAX_GUESSES + [1] * MAX_GUESSES * singles:
            yield [Draw(sample, 0) for sample in rng.sample(others, min(count, len(others)))]


def recent_layouts(runner: StepRunner) -> dict[int, Layout]:
    """The layouts of the last steps that trained on anything, the latest first."""
    step = runner.state.step
    layouts = ((s, runner.layout(s)) for s in reversed(range(max(0, step - RECENT_STEPS), step)))
    return dict(itertools.islice((pair for pair in layouts if pair[1]), BRIEF_STEPS))


def among(suspects: list[Draw], good: list[Draw], like: Layout) -> Layout:
    """A micro-batch of the size of `like`'s first. Each suspect is in it twice, if there is room.

    A loss that looks for pairs may fail on a sample just because it is the only one of its class.
    """
    size = len(like[0])
    first = suspects * 2 if size >= 4 * len(suspects) else suspects
    return [first + list(itertools.islice(itertools.cycle(good), size - len(first)))]


class SampleSearch:
    """Experiments on one failing layout. Samples are named by their place in it."""

    def __init__(self, layout: Layout, good: list[Draw], probe: Probe) -> None:
        self.layout = layout
        self.draws = flatten(layout)
        self.good = list(itertools.islice(itertools.cycle(good), len(self.draws)))
        self.probe = probe

    def with_only(self, places: Collection[int], augment: bool = True) -> StepResult:
        draws = iter(
            (draw if augment else Draw(draw.sample, None)) if place in places else good
            for place, (draw, good) in enumerate(zip(self.draws, self.good, strict=True))
        )
        return self.probe([[next(draws) for _ in part] for part in self.layout])

    def fails(self, places: Collection[int]) -> bool:
        return self.with_only(places).symptom is not None

    def is_clean_elsewhere(self, place: int, may_lack_targets: bool) -> bool:
        """Whether the sample passes in any of a few batches of good ones."""
        draw, good = self.draws[place], self.good[: len(self.layout[0])]
        # The second batch adds the sample to all the good ones instead of replacing any, since the
        # loss may need a replaced sample, such as the only one with a target.
        companies: list[Layout] = [among([draw], good[::-1], self.layout), [[draw, draw, *good]]]
        if may_lack_targets and len(good) < LARGE_COMPANY:
            companies.append([[draw, *itertools.islice(itertools.cycle(good), LARGE_COMPANY)]])
        return not self.fails([place]) or any(not self.probe(c).symptom for c in companies)

    def culprits(self, hints: list[int]) -> Iterator[int]:
        """Places without which the batch is clean, as they are found. `hints` are tried first."""
        rest = list(range(len(self.draws)))
        for place in hints:
            if self.fails([place]):
                rest.remove(place)
                yield place
        while rest and self.fails(rest):
            rest.remove(place := self._bisect(rest))
            yield place

    def _bisect(self, places: list[int]) -> int:
        """The last place of the shortest prefix that fails."""
        clean, failing = 0, len(places)
        while failing - clean > 1:
            middle = (clean + failing) // 2
            clean, failing = (clean, middle) if self.fails(places[:middle]) else (middle, failing)
        return places[failing - 1]
