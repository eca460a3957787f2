"""The gradients of our own loop: what an engine sends during the passes, and the rest after them.

Each rank's gradient counts by its samples. Their total is known only from the vote, so an engine
weights by the usual total, and a step with another one is corrected afterwards.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from harness.config import Settings
from harness.devices.private_names import foreach
from harness.distributed import DistContext
from harness.errors import release_frames
from harness.step import stats
from harness.step.parallel.batch_norm import SyncNorms
from harness.step.parallel.replicas import ReplicaSync, first_with_samples
from harness.step.result import StepResult
from harness.step.symptoms import NON_FINITE, Kind
from harness.tensors.checksums import checksum
from harness.tensors.sharding import local


class GradientSync(ReplicaSync):
    """By itself it exchanges everything after the vote. A subclass fills `early`."""

    votes_once = True

    def __init__(
        self, model: stats.ModelStats, dist: DistContext, params: list[Tensor], config: Settings
    ) -> None:
        super().__init__(model, dist)
        self.model = model.network
        self.params = params
        self.early: set[Tensor] = set()  # Their gradients are exchanged in the backward pass.
        self.together = False  # Whether the running passes are those of all ranks.
        everywhere = config.trainer.sync_batchnorm
        self._norms = SyncNorms(self.model, everywhere, dist, lambda: self.together * self._weight)
        self.overlaps = self._asks = bool(self._norms.layers)  # In its passes, with `dist.ask`.
        self.contagious = {*NON_FINITE, Kind.STATISTICS} if self._norms.layers else ()
        self._by_value = config.clip.mode == "value"
        processes = config.processes or dist.world_size
        self._usual_total = config.data.batch_size * config.trainer.accumulate * processes
        # These are of the latest attempt.
        self._weight = 0.0
        self._exchanged: list[Tensor] = []  # Parameters whose gradients are no longer this rank's.
        self._sent: list[Tensor] = []  # The norms of the gradients that they had.
        self._checksums: list[Tensor] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._norms.running():
            yield

    @contextmanager
    def attempt(self, together: bool, samples: int, loss_scale: float) -> Iterator[None]:
        """This also unscales the gradients."""
        with self._passes(together, samples / loss_scale):
            yield
        if together:
            self.dist.raise_shortage()
        if loss_scale != 1 and (
            grads := [local(p.grad) for p in self._late() if p.grad is not None]
        ):
            foreach("mul_", grads, 1 / loss_scale)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()

    def rows(self, param: Tensor) -> Tensor:
        """This rank's rows of a weight, as its passes now get them."""
        return param

    def withdraw(self) -> None:
        with self._passes(together=True, samples=0):
            pass

    def measure(self, params: list[Tensor]) -> dict[str, list[Tensor]]:
        if self.dist.world_size == 1:
            return self._sizes(self.params)
        late = self._late()
        checksums = self._checksums + list(map(checksum, stats.gradient_values(late)))
        # As two int16s: `stats.read` goes through float32, which would round an int32.
        halves = [checksum(torch.stack(checksums))[None].view(torch.int16)] if checksums else []
        sizes = {f"exchanged {name}": each for name, each in self._sizes(self._exchanged).items()}
        return self._sizes(late) | sizes | {"sent": self._sent, "fingerprint": halves}

    def own_norm(self, readings: dict[str, list[float]], loss_scale: float) -> float:
        """This also shortens `readings`, for the vote."""
        for name in readings.keys() & {"gradients", "exchanged gradients"}:
            readings[name] = [math.hypot(*readings[name])]
        return math.hypot(
            *readings["gradients"], math.hypot(*readings.pop("sent", ())) / loss_scale
        )

    def without_gradient(self) -> list[int]:
        return [index for index, param in enumerate(self.params) if param.grad is None]

    @contextmanager
    def _passes(self, together: bool, samples: float) -> Iterator[None]:
        self._weight = samples / self._usual_total
        self._exchanged = []
        self._sent = []
        self._checksums = []
        with self._joint() if together and self.overlaps else nullcontext():
            self.together = together and self.overlaps
            try:
                yield
            except Exception as error:
                release_frames(error)  # What follows may need the memory.
                raise
            finally:
                self.together = False

    def _joint(self) -> AbstractContextManager:
        """Wraps passes that all ranks run. A rank that ends early keeps serving the others."""
        return self.dist.planned() if self._asks else nullcontext()

    def _late(self) -> list[Tensor]:
        exchanged = set(self._exchanged)
        return [param for param in self.params if param not in exchanged]

    def _sizes(self, params: list[Tensor]) -> dict[str, list[Tensor]]:
        values = stats.gradient_values(params)
        largest = [v.abs().max() for v in values if v.numel()] if self._by_value else []
        return {"gradients": stats.norms(values), "largest_gradient": largest}

    def _exchange(self, merged: StepResult, results: list[StepResult]) -> None:
        unused = set.intersection(*(set(o.without_gradient) for o in results if o.num_samples))
        for index in unused:  # An engine has sent zeros, which would still move the weight.
            self.params[index].grad = None
        late = [p for i, p in enumerate(self.params) if i not in unused and p not in self.early]
        correction = self._usual_total / merged.num_samples
        if correction != 1 and (early := stats.gradient_values(self.early)):
            foreach("mul_", early, correction)
        with self.dist.committed():
            self._average(late, results[self.dist.rank].num_samples / merged.num_samples)
            self.dist.broadcast(first_with_samples(results), list(self.model.buffers()))
        norm, largest = self._exchanged_sizes(results)
        sizes = stats.read(self._sizes(late))
        merged.grad_norm = math.hypot(correction * norm, *sizes["gradients"])
        largest = max([correction * largest, *sizes["largest_gradient"]])
        merged.readings = merged.readings | {"largest_gradient": [largest]}
        merged.without_gradient = sorted(unused)

    def _exchanged_sizes(self, results: list[StepResult]) -> tuple[float, float]:
        """The norm and the largest element of the `early` gradients, the same on every rank."""
        readings = results[first_with_samples(results)].readings
        largest = max(readings["exchanged largest_gradient"], default=0)
        return readings["exchanged gradients"][0], largest

    def _average(self, params: list[Tensor], weight: float) -> None:
        if not params:
            return
        # A rank without a gradient cannot know whether the others' is sparse.
        grads = {index: p.grad for index, p in enumerate(params) if p.grad is not None}
        sparse = {i: (g.coalesce() * weight).cpu() for i, g in grads.items() if g.is_sparse}
        parts: dict[int, list[Any]] = {}
        for each in self.dist.all_gather(sparse):
            for index, grad in each.items():
                parts.setdefault(index, []).append(grad)
        dense = set().union(*self.dist.all_gather(grads.keys() - sparse.keys())) if parts else set()
        for index, param in enumerate(params):
            if index in parts and index not in dense:
                param.grad = sum(parts[index][1:], parts[index][0]).coalesce().to(param.device)
            else:
                param.grad = (
                    torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                )
        tensors = [p.grad for p in params if p.grad is not None and not p.grad.is_sparse]
        if tensors:
            foreach("mul_", tensors, weight)
        self.dist.all_reduce(tensors)
