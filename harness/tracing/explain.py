"""Run a step under the tracer: in the user's own loop, in ours, or from a bundle."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from harness.errors import is_dead_device
from harness.tracing.finding import Finding, conclude
from harness.tracing.tracer import Tracer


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
    run_passes: Callable[[Callable[[int], None]], object],
    ids: list[list[int | str]],
    break_at: int | None = None,
) -> Tracer:
    """Trace a step whose micro-batches hold the samples `ids`. Its exception is only evidence."""
    tracer = Tracer(model, break_at)

    def on_part(index: int) -> None:
        tracer.samples = ids[index]

    try:
        with tracer.watching():
            run_passes(on_part)
    except Exception as error:
        if is_dead_device(error):
            raise
    return tracer
