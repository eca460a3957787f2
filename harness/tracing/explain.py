"""Run a step under the tracer: in the user's own loop, in ours, or from a bundle."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from harness.errors import is_dead_device
from harness.step.module import OnPart
from harness.step.symptoms import overflowing_gradient
from harness.tracing.finding import Finding, conclude
from harness.tracing.tracer import Tracer

# If only a norm overflows, the blame goes to where values come within this factor of its largest.
HUGE_MARGIN = 1e3


@dataclass
class Explanation:
    finding: Finding | None = None  # Set when the block ends. None: the step was healthy.


@contextmanager
def explain(model: nn.Module) -> Iterator[Explanation]:
    """Trace the training step inside the block, and print its first bad operation, if any.

    The step runs unchanged, only slower, and its exceptions pass through.
    """
    tracer, explanation = Tracer(model), Explanation()
    try:
        with tracer.watching():
            yield explanation
    finally:
        explanation.finding = conclude(tracer)
        if explanation.finding:
            print(explanation.finding, file=sys.stderr)


def trace_passes(
    model: nn.Module,
    prepare: Callable[[], Callable[[OnPart], object]],
    ids: list[list[int | str]],
    break_at: int | None = None,
) -> Tracer:
    """Trace a step whose micro-batches hold the samples `ids`. Its exception is only evidence.

    `prepare` sets the step up, and gives the function that runs it. That may happen several times.
    """

    def trace(limit: float, stop: int | None = None, kept: int | None = None) -> Tracer:
        tracer, run = Tracer(model, stop, limit, lambda number: number == kept), prepare()
        try:
            with tracer.watching():
                run(lambda index: setattr(tracer, "samples", ids[index]))
        except Exception as error:
            if is_dead_device(error):
                raise
        return tracer

    tracer = trace(math.inf, break_at)
    if not tracer.culprit and (largest := overflowing_gradient(model.parameters())):
        tracer = trace(largest / HUGE_MARGIN)
    # Keeping every call's arguments would take far more memory than the step. So run it again.
    if tracer.culprit and (forward := tracer.culprit.call.forward) and not forward.args:
        again = trace(tracer.limit, kept=forward.number).forward_call(forward.number)
        forward.args = again.args if again and again.name == forward.name else []
    return tracer
