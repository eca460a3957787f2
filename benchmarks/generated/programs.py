"""A program is a set of traits. This module draws one from a seed, and shrinks one."""

import random
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal


@dataclass(frozen=True, repr=False)
class Program:
    """Each default is the simplest value of its trait."""

    way_in: Literal["protect", "guard", "fit", "lightning"] = "protect"
    fault: str = "none"  # One of FAULTS.
    reduction: Literal["mean", "sum", "tokens", "weighted", "contrastive"] = "mean"
    time_first: bool = False
    # An update takes two batches, either in one call of the step or in two.
    accumulation: Literal["none", "in_step", "across_calls"] = "none"
    clip: bool = False
    adam: bool = False
    two_optimizers: bool = False
    scheduler: bool = False
    average: Literal["none", "in_loop", "in_step"] = "none"
    counter: bool = False  # The step counts its batches, and warms up the loss by that count.
    baseline: bool = False  # The step scales its loss by a running mean of earlier losses.
    rare_class: bool = False
    curriculum: bool = False  # Half of the classes first appear a third of the way through.
    steps: int = 60
    fault_at: float = 0.5  # The share of the run that has passed when the fault strikes.
    seed: int = 0  # It decides the data and the first weights.

    def __repr__(self) -> str:
        """Gives a constructor call without the traits that have their default."""
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        call = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"Program({call})".replace("'", '"')

    @property
    def batches_per_step(self) -> int:
        return 1 if self.accumulation == "none" else 2

    def is_valid(self) -> bool:
        """Says whether the docs offer these traits together, and the fault can happen."""
        needs_protect = self.two_optimizers or self.accumulation == "across_calls"
        conflicts = (
            needs_protect and self.way_in != "protect",
            self.way_in == "guard" and self.accumulation != "none",
            self.way_in in ("fit", "lightning") and self.average == "in_loop",
            # Under `protect` the loader belongs to the user's loop, which the harness never sees.
            self.way_in == "protect" and self.fault == "outage",
            self.reduction == "contrastive" and self.fault in ("bad_label", "small_layer"),
        )
        return not any(conflicts)


FAULTS = (
    "nan_sample",  # One sample holds a NaN.
    "nan_gradient",  # One backward pass gives NaN.
    "nan_weight",  # One weight is overwritten once.
    "memory_limit",  # From some step on, only half a batch fits.
    "high_lr",  # The learning rate is far too high from the start.
    "outage",  # A few reads of the data set fail in a row.
    "bad_label",  # One sample's label lies beyond the last layer.
    "small_layer",  # The last layer has no row for the last class.
)
SELDOM = (False, False, True)
# A value that is listed several times is drawn that much more often.
CHOICES: dict[str, tuple[Any, ...]] = {
    "reduction": ("mean", "sum", "tokens", "weighted", "contrastive"),
    "time_first": SELDOM,
    "accumulation": ("none", "none", "none", "in_step", "across_calls"),
    "clip": SELDOM,
    "adam": (False, True),
    "two_optimizers": SELDOM,
    "scheduler": SELDOM,
    "average": ("none", "none", "in_loop", "in_step"),
    "counter": SELDOM,
    "baseline": SELDOM,
    "rare_class": SELDOM,
    "curriculum": SELDOM,
    "steps": (60, 60, 100, 140, 200),
    "fault_at": (0.1, 0.5, 0.9),
    "fault": ("none", "none", "none", *FAULTS),
}
WAYS_IN = (*["protect"] * 8, *["guard"] * 4, *["fit"] * 4, "lightning")


def draw(seed: int) -> Program:
    """The way in is drawn only once, so that those with few valid traits keep their share."""
    rng = random.Random(seed)
    way_in: Any = rng.choice(WAYS_IN)
    while True:
        traits = {name: rng.choice(values) for name, values in CHOICES.items()}
        program = Program(way_in=way_in, seed=seed, **traits)
        if program.is_valid():
            return program


def shrink(program: Program, is_harmful: Callable[[Program], bool]) -> Program:
    """Resets one trait at a time, until the reset of any other would end the harm."""
    tried = {program}
    while True:
        before = program
        for trait in fields(Program):
            reset: dict[str, Any] = {trait.name: trait.default}
            simpler = replace(program, **reset)
            if simpler not in tried and simpler.is_valid() and is_harmful(simpler):
                program = simpler
            tried.add(simpler)
        if program == before:
            return program
