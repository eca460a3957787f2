"""Replicas get the same updates, so they stay equal bit for bit. Checksums show if one has not."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from harness.distributed import DistContext
from harness.step.module import TrainModule
from harness.step.parallel.replicas import differs
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom
from harness.tensors import nest
from harness.tensors.checksums import checksum
from harness.tensors.sharding import is_sharded

Checksums = list[dict[str, int]]  # By rank, and by the tensor's name.


@dataclass(frozen=True)
class Mismatch:
    name: str  # Of the first tensor that differs.
    checksums: Checksums

    @property
    def outvoted(self) -> int | None:
        """The one rank that differs from all the others, if there are at least two of those."""
        values = [own.get(self.name) for own in self.checksums]
        (usual, count), *_ = Counter(values).most_common()
        is_alone = count == len(values) - 1 > 1
        return next(r for r, value in enumerate(values) if value != usual) if is_alone else None


class ReplicaCheck:
    """All ranks call its methods together."""

    def __init__(self, module: TrainModule, dist: DistContext) -> None:
        self.module = module
        self.dist = dist
        self.is_on = dist.world_size > 1  # Off once the replicas are known to differ by design.
        self.equal_at = 0  # The last step at which they were equal.

    def mismatch(self) -> Mismatch | None:
        if not self.is_on:
            return None
        first, *others = checksums = self.checksums()
        for name, value in first.items():
            if any(other.get(name, value) != value for other in others):
                return Mismatch(name, checksums)
        return None

    def symptom(self, found: Mismatch, rank: int | None) -> Symptom:
        text = differs(found.name, self.dist, rank)
        return Symptom(Kind.REPLICAS, self.module.state.step, text, rank=rank)

    def checksums(self) -> Checksums:
        """Of the weights and the optimizers' state. Buffers may be each rank's own."""
        module, names = self.module, {w: n for n, w in self.module.stats.weights.items()}
        tensors = {name: weight for weight, name in names.items()}
        for optimizer in module.optimizers:
            for weight, state in optimizer.state.items():
                found = nest.tensors(state) if weight in names else ()
                tensors |= {f"the optimizer's {key} of {names[weight]}": t for key, t in found}
        plain = {
            n: t for n, t in tensors.items() if t.layout == torch.strided and not is_sharded(t)
        }
        sums = [checksum(tensor).to(module.device) for tensor in plain.values()]
        values = torch.stack(sums).tolist() if sums else []
        return self.dist.all_gather(dict(zip(plain, values, strict=True)))


def first_to_differ(run: Iterable[StepResult], replay: Sequence[StepResult]) -> list[int]:
    """The ranks whose own gradient was the first to differ from a replay's.

    A wrong weight changes its own rank's gradient. The others' follow a step later, once that
    gradient has reached their weights.
    """
    earlier = {result.step: result.fingerprints for result in run}
    for result in replay:
        pairs = enumerate(zip(earlier.get(result.step, ()), result.fingerprints, strict=False))
        if ranks := [rank for rank, (was, now) in pairs if was != now]:
            return ranks
    return []
