"""Run a step under the tracer: in the user's own loop, in ours, or from a bundle."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from harness import nest
from harness.data.samples import Batch
from harness.engine.passes import Conditions, run_passes
from harness.engine.step import Engine
from harness.errors import is_dead_device
from harness.recipe import Task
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
    task: Task,
    batch: Batch,
    ids: list[list[int | str]],
    device: torch.device,
    conditions: Conditions,
    break_at: int | None = None,
) -> Tracer:
    """Trace the forward and backward passes. An exception in them is evidence, and not raised."""
    tracer = Tracer(task.model, break_at)
    passes = run_passes(task, batch, device, conditions)
    try:
        with tracer.watching():
            for part in ids:
                tracer.samples = part
                next(passes)
    except Exception as error:
        if is_dead_device(error):
            raise
    return tracer


def trace_step(engine: Engine) -> Finding | None:
    """Trace the engine's next step, and leave no trace of having done so."""
    model_state = engine.state.parts["model"]
    before = nest.host_copy(model_state.state_dict())
    restore_buffers = engine.state.remember_buffers()
    engine.zero_grad()
    try:
        batch = engine.feed.load(engine.layout(engine.state.step))
        ids = [[engine.samples.id(draw.sample) for draw in part] for part in batch.layout]
        return conclude(trace_passes(engine.task, batch, ids, engine.device, engine.conditions()))
    except Exception as error:  # No finding is better than a failure of the diagnosis itself.
        if is_dead_device(error):
            raise
        return None
    finally:
        engine.zero_grad()
        restore_buffers()
        model_state.load_state_dict(before)
