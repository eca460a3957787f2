"""Resume a guard from a checkpoint of version 2, which has neither its place nor its schedulers.

A migration cannot supply those, since they depend on the program's loader and schedulers.
"""

import copy
import logging
import math
import warnings
from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Any

from harness.loops.recorded_settings import RecordedSettings

log = logging.getLogger(__name__)


def place_in_its_epoch(saved: dict[str, Any], steps: int, loader: Iterable[Any]) -> None:
    length = len(loader) if isinstance(loader, Sized) else sum(1 for _ in loader)
    epoch = max(saved["epoch"][0], 0)
    saved["epoch_steps"] = done = min(max(steps - epoch * length, 0), length)
    if done == length or not steps:
        saved |= {"epoch": (epoch + bool(steps), saved["random"]), "epoch_steps": 0}


def move_schedulers(
    recorded: RecordedSettings, at_the_start: dict[str, Any], counts: tuple[int, int]
) -> None:
    """Step them once for each epoch, or else once for each step: whichever gives the saved LR."""
    found = recorded.program.search.schedulers()
    chained = {id(inner) for each in found for inner in getattr(each, "_schedulers", ())}
    schedulers = [each for each in found if id(each) not in chained]
    first = copy.deepcopy([each.state_dict() for each in schedulers])
    saved = recorded.state_dict()

    def gives_the_saved_lr(count: int) -> bool:
        recorded.load_state_dict(at_the_start)
        for each, state in zip(schedulers, copy.deepcopy(first), strict=True):
            each.load_state_dict(state)
        with warnings.catch_warnings(action="ignore"), suppress(TypeError, ValueError):
            for each in schedulers * count:
                each.step()
        return math.isclose(recorded.groups[0]["lr"], saved["groups"][0]["lr"])

    fitting = [count for count in counts if gives_the_saved_lr(count)]
    gives_the_saved_lr(fitting[0] if fitting else 0)
    recorded.load_state_dict(saved)
    if schedulers and len(set(fitting)) != 1:
        log.warning("The checkpoint does not show where your scheduler stood. Check the LR.")
