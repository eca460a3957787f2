"""Between compute and commit: make one step out of what each process has computed."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from harness.distributed import DistContext
from harness.step import stats
from harness.step.result import StepResult
from harness.step.stats import ModelStats
from harness.step.symptoms import Kind, Symptom

REPLICA_TOLERANCE = 1e-3  # Different hardware may round the same norm differently.
# A rank is blamed only if its norm moved this many times as far as any other's. A smaller margin
# proves nothing, since training moves every norm and a fault may move one back.
BY_FAR = 10.0


class Abandoned(BaseException):
    """All ranks have to make this attempt again. Not an Exception, so no handler keeps it."""


class ReplicaSync:
    """What every way of exchanging gradients shares. By itself, it serves a single rank."""

    overlaps = False  # Whether the ranks exchange anything inside the passes, before the vote.
    contagious: Collection[Kind] = ()  # The symptoms that a rank may have from another's fault.
    is_sharded = False
    votes_once = False  # If so, the others learn of a failed update only at the next vote.

    def __init__(self, model: ModelStats, dist: DistContext) -> None:
        self.dist = dist
        self.stats = model
        # Experiments on a sharded model need every rank's rows of other weights. By name, these
        # give them for a parameter.
        self.other_weights: dict[str, Callable[[Tensor], Tensor]] = {}
        self.weights_in_use: str | None = None  # In this rank's passes. None: the model's own.
        self._names = list(model.weights)
        self._last_norms: list[float] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the whole run."""
        yield

    def attempt(self, together: bool, samples: int, loss_scale: float) -> AbstractContextManager:
        """Surrounds the passes. However they end, the other ranks are not left waiting."""
        return nullcontext()

    def measure(self, params: list[Tensor]) -> dict[str, list[Tensor]]:
        """The sizes of their gradients, ready for `stats.read`, and then for `own_norm`."""
        return {"gradients": stats.norms(stats.gradient_values(params))}

    def own_norm(self, readings: dict[str, list[float]], loss_scale: float) -> float:
        """Of the gradient of this rank's samples, without the loss scale."""
        return math.hypot(*readings["gradients"]) / loss_scale

    def without_gradient(self) -> list[int]:
        """The places of the parameters that this rank's passes did not reach, if that matters."""
        return []

    def merge(self, results: list[StepResult]) -> StepResult | Symptom:
        """The step of all ranks together. `results` is by rank."""
        active = {rank: result for rank, result in enumerate(results) if result.num_samples}
        if self.dist.world_size == 1 or not active:
            return results[self.dist.rank]
        first = active[min(active)]
        if split := self.compare(first.step, {r: o.readings["weights"] for r, o in active.items()}):
            return split
        total = sum(result.num_samples for result in active.values())
        merged = replace(
            first,
            num_samples=total,
            samples=[sample for o in active.values() for sample in o.samples],
            sample_losses=[loss for o in active.values() for loss in o.sample_losses],
            loss=sum(o.loss * o.num_samples for o in active.values()) / total,
            terms={
                name: sum(o.terms.get(name, 0) * o.num_samples for o in active.values()) / total
                for name in first.terms
            },
            output=results[self.dist.rank].output,
            held_output=results[self.dist.rank].held_output,
            fingerprints=[tuple(o.readings.get("fingerprint", ())) for o in results],
            seconds=[seconds for o in results for seconds in o.seconds],
        )
        self._exchange(merged, results)
        if not math.isfinite(merged.grad_norm) and math.isfinite(first.grad_norm):
            return Symptom(Kind.GRADIENT, merged.step, "non-finite gradient after the exchange")
        return merged

    def withdraw(self) -> None:
        """This rank cannot take part in the attempt that the others are making."""

    def reconsider(self, results: list[StepResult]) -> None:
        """The attempt that gave these results, by rank, is about to be made again."""

    @contextmanager
    def aborting(self, is_first: bool) -> Iterator[None]:
        """In this block the ranks learn that the run has failed. `is_first`: this one tells."""
        yield

    def updating(self) -> AbstractContextManager:
        """Surrounds the optimizer's step."""
        return nullcontext()

    def compare(self, step: int, norms: dict[int, list[float]]) -> Symptom | None:
        """Whether the replicas' weights differ. A rank is named if its norm moved by far most."""
        for index, values in enumerate(zip(*norms.values(), strict=True)):
            if not all(math.isclose(v, values[0], rel_tol=REPLICA_TOLERANCE) for v in values):
                was = self._last_norms[index] if self._last_norms else values[0]
                moved = {r: abs(own[index] - was) for r, own in norms.items()}
                *_, second, first = sorted(moved, key=lambda r: (math.isnan(moved[r]), moved[r]))
                rank = None if moved[first] < BY_FAR * moved[second] else first
                text = differs(self._names[index], self.dist, rank)
                return Symptom(Kind.REPLICAS, step, text, rank=rank)
        self._last_norms = next(iter(norms.values())) or self._last_norms
        return None

    def _exchange(self, merged: StepResult, results: list[StepResult]) -> None:
        """Bring together whichever of the ranks' tensors the passes have left apart."""
        raise NotImplementedError


def differs(name: str, dist: DistContext, rank: int | None) -> str:
    if rank is None:
        return f"{name} differs between the processes"
    return f"{name} differs from the other processes' on {dist.machines[rank]}"


def first_with_samples(results: list[StepResult]) -> int:
    return next(rank for rank, result in enumerate(results) if result.num_samples)
