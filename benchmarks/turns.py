"""Time several trainers under the same conditions, by letting them take turns.

They are greenlets, so that they share one thread, with its OpenMP team and its heap.
"""

import random
import time
from collections.abc import Callable, Mapping

from greenlet import getcurrent, greenlet

TURN_STEPS = 2

Trainer = Callable[[Callable[[], object]], None]  # It calls its argument once in each step.


def take_turns(trainers: Mapping[str, Trainer]) -> dict[str, list[float]]:
    """Each trainer's seconds from step to step, counting only its own turns."""
    running = {name: greenlet(trainer) for name, trainer in trainers.items()}
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    rng, hand_back = random.Random(0), getcurrent().switch
    while names := [name for name in running if not running[name].dead]:
        # Whoever meets a batch first warms the caches for the others, so the order varies.
        for name in rng.sample(names, len(names)):
            for _ in range(TURN_STEPS):
                start = time.perf_counter()
                running[name].switch(hand_back)
                seconds[name].append(time.perf_counter() - start)
    return seconds
