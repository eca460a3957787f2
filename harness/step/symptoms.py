"""What can be seen to be wrong, before anyone knows why."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from harness.distributed import DistContext
from harness.errors import describe, release_frames
from harness.step import stats
from harness.tensors import nest


class Kind(StrEnum):
    # Faults: the run cannot go on as it is.
    LOSS = "non_finite_loss"
    GRADIENT = "non_finite_gradient"
    STATE = "non_finite_state"
    EXCEPTION = "exception"
    LOAD = "load_error"
    MEMORY = "out_of_memory"
    REPLICAS = "replicas_differ"
    CRASH = "crash_loop"
    HANG = "hang"
    EVALUATION = "non_finite_evaluation"
    # Alarms: everything is finite, and the run may be healthy.
    STATISTICS = "statistics_jump"
    SPIKE = "loss_spike"
    CLIMB = "loss_climb"
    UNTRAINED = "loss_above_untrained"
    RUNAWAY = "runaway_weights"
    ABRUPT_CHANGE = "state_jolt"
    COLLAPSE = "output_collapse"


STUCK_STEPS = 3  # When this many fail in a row, their batches are unlikely to be the cause.
NON_FINITE = frozenset({Kind.LOSS, Kind.GRADIENT, Kind.STATE})
FAULTS = NON_FINITE | {
    *(Kind.EXCEPTION, Kind.LOAD, Kind.MEMORY, Kind.REPLICAS, Kind.CRASH, Kind.EVALUATION),
    Kind.HANG,
}


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    step: int
    text: str  # Such as "NaN loss".
    error: Exception | None = None
    onset: int | None = None  # When it began, if that was before `step`.
    part: int | None = None  # The micro-batch that raised.
    rank: int | None = None  # The process that saw it, if there are several and not all did.
    tried: tuple[str, ...] = ()  # The experiments that have failed to explain it.
    is_handled: bool = False  # The user's step has kept it from the weights by itself.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"error": None}  # An exception may not be picklable.

    def seen_in(self, dist: DistContext) -> "Symptom":
        """With this process's rank, if there are several."""
        return replace(self, rank=dist.rank) if dist.world_size > 1 else self

    @property
    def start(self) -> int:
        return self.step if self.onset is None else self.onset

    @property
    def place(self) -> str:
        return f"step {self.step}" + ("" if self.rank is None else f", rank {self.rank}")

    @property
    def is_fault(self) -> bool:
        return self.kind in FAULTS


def check_loss(step: int, loss: float) -> Symptom | None:
    if math.isfinite(loss):
        return None
    return Symptom(Kind.LOSS, step, "NaN loss" if math.isnan(loss) else "infinite loss")


def check_gradients(step: int, norm: float, params: Iterable[Tensor]) -> Symptom | None:
    """`norm` is that of the gradients of `params`, which are read only if it is not finite."""
    if math.isfinite(norm):
        return None
    text = "NaN gradient" if math.isnan(norm) else "infinite gradient"
    if largest := overflowing_gradient(params):
        text = f"gradients so large ({largest:.2g}) that their norm overflows"
    return Symptom(Kind.GRADIENT, step, text)


def overflowing_gradient(params: Iterable[Tensor]) -> float | None:
    """The largest element, if every gradient is finite and yet a norm of them is not."""
    grads = [grad for grad in stats.gradient_values(params) if grad.numel()]
    if nest.non_finite(grads) or not nest.non_finite(stats.norms(grads)):
        return None
    return max(float(grad.abs().max()) for grad in grads)


def is_out_of_memory(error: BaseException) -> bool:
    host, mps = ("can't allocate memory", "bad_alloc"), "Invalid buffer size"
    libraries = "_ALLOC_FAILED", "_ALLOCATION_FAILED"  # cuBLAS, cuFFT and cuDNN.
    # A loader worker's error arrives as an OSError that quotes it.
    phrases = "out of memory", "MemoryError: ", *libraries, *host, mps
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(each in str(error) for each in phrases)
    )


def error_symptom(error: Exception, step: int, part: int | None = None) -> Symptom:
    release_frames(error)
    if is_out_of_memory(error):
        return Symptom(Kind.MEMORY, step, "out of memory", error, part=part)
    return Symptom(Kind.EXCEPTION, step, describe(error), error, part=part)
