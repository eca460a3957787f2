"""A schedule of the learning rate that did not fit its run. Only the run's end shows that."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.checks.finding import Finding

MIN_STEPS = 50
FAR = 3  # A schedule misfits if its length and the steps that it took differ by this factor.
ALIKE = 2  # A number of steps within this factor of the run's length counts as matching the run.
# The LR is spent too early if it stays below the first share of its peak for the second share of
# the run.
SPENT, SPENT_SHARE = 0.005, 0.7
UNFINISHED = 0.5  # Of the rate that a warm-up leads to.


def misfits(schedulers: list[Any], steps: int) -> Iterator[Finding]:
    for scheduler in schedulers:
        taken, name = getattr(scheduler, "last_epoch", None), type(scheduler).__name__
        setting, length = _length_of(scheduler)
        if not length or taken is None or steps < MIN_STEPS:
            continue
        seen = f"The schedule ({name}, {setting}={length}) took {taken} of its steps"
        lr = scheduler.optimizer.param_groups[0]["lr"]
        if FAR * taken < min(length, steps) and steps / ALIKE <= length <= ALIKE * steps:
            yield Finding(
                "schedule",
                f"{seen} while the run took {steps}, and left the LR at {float(lr):.3g}. Its "
                "length counts batches, so step it after each update. In Lightning, set "
                '"interval": "step".',
            )
        elif taken > FAR * length and ALIKE * taken > steps and setting == "T_max":
            yield Finding(
                "schedule",
                f"{seen}, so the LR has swung up and down {taken // length} times. Its length "
                "seems to count epochs. Step it after each epoch, or give it the run's updates.",
            )


def _length_of(scheduler: Any) -> tuple[str, int | None]:
    """The schedules of Transformers keep their length in a partial function."""
    for name in "total_steps", "T_max":
        if type(length := getattr(scheduler, name, None)) is int:
            return name, length
    first = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    return "num_training_steps", getattr(first, "keywords", {}).get("num_training_steps")


def wasted(lrs: Sequence[float], intended: float) -> Iterator[Finding]:
    """`lrs` are by step, and `intended` is the optimizer's own."""
    if len(lrs) < MIN_STEPS or not (peak := max(lrs)):
        return
    live = max(step for step, lr in enumerate(lrs, 1) if lr > SPENT * peak)
    quarters = [lrs[n * (len(lrs) - 1) // 4] for n in range(5)]
    if live < (1 - SPENT_SHARE) * len(lrs):
        yield Finding(
            "schedule",
            f"The schedule had brought the LR below {SPENT:.1%} of its peak of {peak:.3g} by step "
            f"{live} of {len(lrs)}, so the rest of the run did little. Check its length, whether "
            "it counts steps or epochs, and the mode of a ReduceLROnPlateau.",
        )
    elif peak < UNFINISHED * intended and quarters == sorted(set(quarters)) and lrs[-1] == peak:
        yield Finding(
            "schedule",
            f"The run ended within its warm-up: after {len(lrs)} steps the LR was still rising, "
            f"and had reached {peak / intended:.0%} of its setting. Shorten the warm-up.",
        )
