"""Between compute and commit: make one step out of what each process has computed.

This stands in for DistributedDataParallel, whose collectives start inside the backward pass. A
process that raises there never joins them, and the others cannot be called back.
"""

import math
from dataclasses import replace

import torch

from harness.engine import gauges
from harness.engine.outcome import Outcome
from harness.engine.step import Engine
from harness.engine.symptoms import Kind, Symptom
from harness.errors import InputError

REPLICA_TOLERANCE = 1e-3  # Unlike machines may round the same norm differently.


class Agreement:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._last_norms: list[float] = []

    def merge(self, outcomes: list[Outcome]) -> Outcome | Symptom:
        """Every process has voted for its outcome. Afterwards all hold the same gradients."""
        engine, team = self.engine, self.engine.team
        active = {rank: outcome for rank, outcome in enumerate(outcomes) if outcome.samples}
        if team.size == 1 or not active:
            return outcomes[0]
        first = active[min(active)]
        if split := self.compare(first.step, {r: o.readings["weights"] for r, o in active.items()}):
            return split
        total = sum(outcome.num_samples for outcome in active.values())
        unused = set.intersection(*(set(o.without_gradient) for o in active.values()))
        for place, param in enumerate(engine.optimized):
            if param.grad is None and place not in unused:
                param.grad = torch.zeros_like(param)
        if any(grad.is_sparse for grad in engine.grads()):
            raise InputError("Sparse gradients need a single process. Set sparse=False.")
        if grads := engine.grads():
            torch._foreach_mul_(grads, outcomes[team.rank].num_samples / total)
        team.add_up(grads)
        team.copy_from(min(active), list(engine.model.buffers()))
        readings = first.readings | gauges.read(engine.gradient_gauges())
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
        """Whether the weights, by their norms, have come apart between processes."""
        for place, values in enumerate(zip(*norms.values(), strict=True)):
            if not all(math.isclose(v, values[0], rel_tol=REPLICA_TOLERANCE) for v in values):
                was = self._last_norms[place] if self._last_norms else values[0]
                moved = {r: abs(own[place] - was) for r, own in norms.items()}
                rank = max(moved, key=lambda r: (math.isnan(moved[r]), moved[r]))
                text = (
                    f"{list(self.engine.gauges.weights)[place]} differs from the other processes'"
                )
                return Symptom(Kind.REPLICAS, step, text, rank=rank)
        self._last_norms = next(iter(norms.values())) or self._last_norms
        return None
