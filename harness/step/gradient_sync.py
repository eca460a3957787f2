"""Between compute and commit: make one step out of what each process has computed.

This stands in for DistributedDataParallel, whose collectives start inside the backward pass. A
process that raises there never joins them, and the others cannot be called back.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from harness.distributed import DistContext
from harness.errors import InputError
from harness.step import stats
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom

REPLICA_TOLERANCE = 1e-3  # Different hardware may round the same norm differently.


class GradientSync:
    def __init__(
        self, model: nn.Module, params: list[Tensor], dist: DistContext, measure: Callable[[], Any]
    ) -> None:
        """`measure` gives the gradients' norms, ready for `stats.read`."""
        self.model, self.params, self.dist, self.measure = model, params, dist, measure
        self._names = [name for name, p in model.named_parameters() if p.is_floating_point()]
        self._last_norms: list[float] = []

    def merge(self, results: list[StepResult]) -> StepResult | Symptom:
        """Average the gradients of all ranks. `results` is by rank."""
        dist = self.dist
        active = {rank: result for rank, result in enumerate(results) if result.samples}
        if dist.world_size == 1 or not active:
            return results[0]
        first = active[min(active)]
        if split := self.compare(first.step, {r: o.readings["weights"] for r, o in active.items()}):
            return split
        total = sum(result.num_samples for result in active.values())
        unused = set.intersection(*(set(o.without_gradient) for o in active.values()))
        for index, param in enumerate(self.params):
            if param.grad is None and index not in unused:
                param.grad = torch.zeros_like(param)
        grads = [param.grad for param in self.params if param.grad is not None]
        if any(grad.is_sparse for grad in grads):
            raise InputError("Sparse gradients need a single process. Set sparse=False.")
        if grads:
            torch._foreach_mul_(grads, results[dist.rank].num_samples / total)
        dist.all_reduce(grads)
        dist.broadcast(min(active), list(self.model.buffers()))
        readings = first.readings | stats.read(self.measure())
        return replace(
            first,
            samples=[sample for o in active.values() for sample in o.samples],
            sample_losses=[loss for o in active.values() for loss in o.sample_losses],
            loss=sum(o.loss * o.num_samples for o in active.values()) / total,
            terms={
                name: sum(o.terms.get(name, 0) * o.num_samples for o in active.values()) / total
                for name in first.terms
            },
            grad_norm=math.hypot(*readings["gradients"]),
            without_gradient=sorted(unused),
            readings=readings,
        )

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
