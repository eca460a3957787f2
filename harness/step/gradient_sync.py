"""Between compute and commit: make one step out of what each process has computed."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.distributed import DistContext
from harness.errors import InputError
from harness.step import stats
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom

REPLICA_TOLERANCE = 1e-3  # Different hardware may round the same norm differently.


class Abandoned(BaseException):
    """Another rank's attempt has failed. Not an Exception, so that no handler keeps it."""


class ReplicaSync:
    """What every way of exchanging gradients shares. By itself, it serves a single rank."""

    overlaps = False  # Whether the exchange runs inside the backward pass, before any vote.

    def __init__(self, model: stats.ModelStats, dist: DistContext) -> None:
        self.dist = dist
        self._names = list(model.weights)
        self._last_norms: list[float] = []

    def merge(self, results: list[StepResult]) -> StepResult | Symptom:
        """The step of all ranks together. `results` is by rank."""
        active = {rank: result for rank, result in enumerate(results) if result.samples}
        if self.dist.world_size == 1 or not active:
            return results[self.dist.rank]
        first = active[min(active)]
        if split := self.compare(first.step, {r: o.readings["weights"] for r, o in active.items()}):
            return split
        total = sum(result.num_samples for result in active.values())
        merged = replace(
            first,
            samples=[sample for o in active.values() for sample in o.samples],
            sample_losses=[loss for o in active.values() for loss in o.sample_losses],
            loss=sum(o.loss * o.num_samples for o in active.values()) / total,
            terms={
                name: sum(o.terms.get(name, 0) * o.num_samples for o in active.values()) / total
                for name in first.terms
            },
        )
        self._exchange(merged, active)
        return merged

    def withdraw(self) -> None:
        """This rank cannot take part in the attempt that the others are making."""

    def compare(self, step: int, norms: dict[int, list[float]]) -> Symptom | None:
        """Whether the replicas' weights differ. The rank whose norm moved most is named."""
        for index, values in enumerate(zip(*norms.values(), strict=True)):
            if not all(math.isclose(v, values[0], rel_tol=REPLICA_TOLERANCE) for v in values):
                was = self._last_norms[index] if self._last_norms else values[0]
                moved = {r: abs(own[index] - was) for r, own in norms.items()}
                rank = max(moved, key=lambda r: (math.isnan(moved[r]), moved[r]))
                text = f"{self._names[index]} differs from the other processes'"
                return Symptom(Kind.REPLICAS, step, text, rank=rank)
        self._last_norms = next(iter(norms.values())) or self._last_norms
        return None

    def _exchange(self, merged: StepResult, active: dict[int, StepResult]) -> None:
        """Bring the ranks' tensors together. `active` has those with samples in this step."""
        raise NotImplementedError


class GradientSync(ReplicaSync):
    """Averages the gradients after the vote, so that a rank which raises leaves none waiting."""

    def __init__(
        self,
        model: stats.ModelStats,
        dist: DistContext,
        params: list[Tensor],
        measure: Callable[[], Any],
    ) -> None:
        """`measure` gives the gradients' norms, ready for `stats.read`."""
        super().__init__(model, dist)
        self.model, self.params, self.measure = model.network, params, measure

    def _exchange(self, merged: StepResult, active: dict[int, StepResult]) -> None:
        dist = self.dist
        unused = set.intersection(*(set(o.without_gradient) for o in active.values()))
        for index, param in enumerate(self.params):
            if param.grad is None and index not in unused:
                param.grad = torch.zeros_like(param)
        grads = [param.grad for param in self.params if param.grad is not None]
        if any(grad.is_sparse for grad in grads):
            raise InputError("Sparse gradients need a single process. Set sparse=False.")
        if grads:
            own = active[dist.rank].num_samples if dist.rank in active else 0
            torch._foreach_mul_(grads, own / merged.num_samples)
        dist.all_reduce(grads)
        dist.broadcast(min(active), list(self.model.buffers()))
        merged.readings = merged.readings | stats.read(self.measure())
        merged.grad_norm = math.hypot(*merged.readings["gradients"])
        merged.without_gradient = sorted(unused)
