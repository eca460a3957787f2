"""Time several trainers under the same conditions, by letting them take turns.

They are greenlets, so that they share one thread, with its OpenMP team and its heap.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from greenlet import getcurrent, greenlet

TURN_STEPS = 2

OnStep = Callable[[], object]
Trainer = Callable[[OnStep], None]  # It calls its argument once in each step.


def take_turns(trainers: Mapping[str, Trainer], seed: int = 0) -> dict[str, list[float]]:
    """Each trainer's seconds from step to step, counting only its own turns."""
    running = {name: greenlet(trainer) for name, trainer in trainers.items()}
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    rng, hand_back = random.Random(seed), getcurrent().switch
    while names := [name for name in running if not running[name].dead]:
        # Whoever meets a batch first warms the caches for the others, so the order varies.
        for name in rng.sample(names, len(names)):
            for _ in range(TURN_STEPS):
                start = time.perf_counter()
                running[name].switch(hand_back)
                seconds[name].append(time.perf_counter() - start)
    return seconds


def timed_seconds(seconds: Mapping[str, list[float]], first: int, steps: int) -> dict[str, float]:
    """Each trainer's total over these steps. Its first reading is its start, and so no step."""
    return {name: sum(each[first + 1 : first + 1 + steps]) for name, each in seconds.items()}


def with_error(ratios: Sequence[float]) -> str:
    """Their mean, and its standard error."""
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    return f"{statistics.fmean(ratios):.3f} ± {error:.3f}"
