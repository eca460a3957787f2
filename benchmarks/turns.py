"""Time several trainers under the same conditions: as threads that take turns."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

TURN_STEPS = 2

Trainer = Callable[[Callable[[], None]], None]  # It calls its argument once in each step.


def take_turns(trainers: Mapping[str, Trainer]) -> dict[str, list[float]]:
    """Each trainer's seconds from step to step, counting only its own turns."""
    turns = _Turns(list(trainers))

    def take_part(name: str) -> None:
        turns.wait(name)
        try:
            trainers[name](partial(turns.step, name))
        finally:
            turns.pass_on(returning=False)

    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(take_part, trainers))
    return turns.seconds


class _Turns:
    def __init__(self, names: list[str]) -> None:
        self.seconds: dict[str, list[float]] = {name: [] for name in names}
        self.round, self.next_round = list(names), list[str]()
        self.rng = random.Random(0)
        self.changed = threading.Condition()
        self.since = 0.0

    def wait(self, name: str) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.round[0] == name)
        self.since = time.perf_counter()

    def step(self, name: str) -> None:
        self.seconds[name].append(time.perf_counter() - self.since)
        if len(self.seconds[name]) % TURN_STEPS == 0:
            self.pass_on(returning=True)
        self.wait(name)

    def pass_on(self, returning: bool) -> None:
        with self.changed:
            self.next_round += [self.round.pop(0)] * returning
            if not self.round:
                # Whoever meets a batch first warms the caches for the others, so the order varies.
                self.rng.shuffle(self.next_round)
                self.round, self.next_round = self.next_round, []
            self.changed.notify_all()
