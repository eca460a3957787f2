"""Schedules as pure functions of the step, so that rollback and backoff compose with any of them.

Each step sets LR = the group's base LR x schedule(step) x backoff.
"""

import math
from collections.abc import Callable

from harness.config import ScheduleConfig

Schedule = Callable[[int], float]


def make_schedule(config: ScheduleConfig, total_steps: int) -> Schedule:
    warmup = config.warmup_steps
    if warmup is None:
        warmup = round(config.warmup_share * total_steps)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        progress = min(1.0, (step - warmup) / max(1, total_steps - warmup))
        left = {
            "constant": 1.0,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }[config.name]
        return config.final_factor + (1 - config.final_factor) * left

    return factor
