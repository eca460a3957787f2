"""FSDP2 as the engine of our own loop.

FSDP2 needs all ranks to gather and reduce the same layers in the same order. A fault breaks that,
and so do a probe, a split batch and a validation. So each of its collectives is first asked for
(`DistContext.ask`), and a rank that is elsewhere takes part from there: with its shard in a
gather, and with zeros in a reduction.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.experimental import implicit_replication

from harness.config import Settings
from harness.distributed import DistContext
from harness.step import stats
from harness.step.parallel.gradients import GradientSync
from harness.step.result import StepResult
from harness.step.symptoms import Symptom
from harness.tensors.sharding import from_rows, is_sharded, local

# These update each element by itself, so a rank that raises in one leaves no other waiting.
ELEMENTWISE = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")


class FsdpSync(GradientSync):
    is_sharded = True

    def __init__(
        self,
        model: stats.ModelStats,
        dist: DistContext,
        params: list[Tensor],
        config: Settings,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        super().__init__(model, dist, params, config)
        self.overlaps = self._asks = True
        self.early = set(filter(is_sharded, params))
        self._units: list[Any] = [m for m in self.model.modules() if isinstance(m, FSDPModule)]
        self._members = [_members(unit) for unit in self._units]
        self._entries: dict[str, Any] = dict(self.model.named_parameters(remove_duplicate=False))
        self._updates_alone = type(optimizer) in [getattr(torch.optim, n) for n in ELEMENTWISE]
        self._reached: set[Tensor] = set()
        self._watched: set[Tensor] = set()
        self._hooks = ExitStack()
        self._is_running = self._in_attempt = self._has_gathered = False
        for index, unit in enumerate(self._units):
            unit.set_custom_all_gather(_Collective(partial(self._own_gather, index), self._begin))
            unit.set_custom_reduce_scatter(_Collective(partial(self._own_reduce, index)))
        dist.services |= {"gather": self._gather, "reduce": self._reduce, "whole": self._whole}
        dist.services["weight norms"] = self._weight_norms
        model.whole_norms = partial(dist.ask, "weight norms")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards the model is an ordinary one of FSDP2."""
        with super().running(), self._hooks:
            keep = self._hooks.enter_context
            keep(self.model.register_forward_pre_hook(self._before_model, prepend=True))
            keep(self.model.register_forward_hook(self._after_model, always_call=True))
            for index, unit in enumerate(self._units):
                keep(unit.register_forward_pre_hook(partial(self._watch, index)))
            keep(self._summing())
            yield

    @contextmanager
    def _summing(self) -> Iterator[None]:
        """FSDP2 must not divide by the ranks, since each gradient is weighted by its samples."""

        def switch(on: bool) -> None:
            self._is_running = on
            for unit in self._units:
                unit.set_gradient_divide_factor(1.0 if on else None)
                unit.set_force_sum_reduction_for_comms(on)
                unit.set_reduce_scatter_unused_params(on, recurse=False)

        switch(True)
        try:
            yield
        finally:
            switch(False)

    @contextmanager
    def attempt(self, together: bool, samples: int, loss_scale: float) -> Iterator[None]:
        self._reset()
        self._reached.clear()
        with super().attempt(together, samples, loss_scale):
            self._in_attempt = True
            self._exchanged = [p for p in self.params if p in self.early]
            try:
                yield
            finally:
                self._in_attempt = False
                self._reset()

    @contextmanager
    def updating(self) -> Iterator[None]:
        with (
            nullcontext() if self._updates_alone else self.dist.committed(),
            implicit_replication(),  # A fused optimizer may meet scalars among the shards.
        ):
            yield

    def rows(self, param: Tensor) -> Tensor:
        return self._rows(self.weights_in_use, param)

    def without_gradient(self) -> list[int]:
        def is_unused(param: Tensor) -> bool:
            return param not in self._reached if param in self.early else param.grad is None

        return [index for index, param in enumerate(self.params) if is_unused(param)]

    def compare(self, step: int, norms: dict[int, list[float]]) -> Symptom | None:
        return None  # Shards have no replicas.

    def _exchange(self, merged: StepResult, results: list[StepResult]) -> None:
        super()._exchange(merged, results)
        names = {"weights": list(self.stats.weights), "layers": 3 * self.stats.layers}
        for key, order in names.items():
            merged.readings[key] = self._join_norms(order, [o.readings[key] for o in results])

    def _exchanged_sizes(self, results: list[StepResult]) -> tuple[float, float]:
        norms = (norm for o in results for norm in o.readings["exchanged gradients"])
        largest = (size for o in results for size in o.readings["exchanged largest_gradient"])
        return math.hypot(*norms), max(largest, default=0)

    def _join_norms(self, names: list[str], by_rank: list[list[float]]) -> list[float]:
        pairs = zip(names, zip(*by_rank, strict=True), strict=False)
        return [math.hypot(*v) if is_sharded(self.stats.weights[n]) else v[0] for n, v in pairs]

    def _weight_norms(self, own: None) -> list[float]:
        norms = stats.read({"weights": self.stats.weight_norms()})["weights"]
        return self._join_norms(list(self.stats.weights), self.dist.all_gather(norms))

    def _whole(self, name: str, own: bool | None) -> Tensor | None:
        whole = self._entries[name].detach().full_tensor()
        return whole.cpu() if own else None

    def _before_model(self, *_: Any) -> None:
        if not self._in_attempt:  # A backward pass may have raised since the last call.
            self._reset()

    def _after_model(self, model: nn.Module, inputs: Any, output: Any) -> None:
        if not self._in_attempt and (output is None or not torch.is_grad_enabled()):
            self._reset()

    def _watch(self, index: int, *_: Any) -> None:
        """Note which parameters get a gradient. FSDP2 makes their whole forms at first use."""
        for member in self._members[index]:
            whole, param = member.unsharded_param, member.sharded_param
            if whole.requires_grad and param not in self._watched:
                self._watched.add(param)
                note = partial(self._note_gradient, param)
                self._hooks.enter_context(whole.register_post_accumulate_grad_hook(note))

    def _note_gradient(self, param: Tensor, whole: Tensor) -> None:
        self._reached.add(param)

    def _begin(self) -> None:
        self._has_gathered = True

    def _reset(self) -> None:
        """Back to shards, from wherever a pass has ended."""
        if self._has_gathered:
            self._has_gathered = False
            gradients = [param.grad for param in self.params]
            self._units[0].reset_iter_state()  # Since torch 2.16 it drops finished gradients too.
            for param, gradient in zip(self.params, gradients, strict=True):
                param.grad = gradient
            for member in (m for members in self._members for m in members):
                if member.sharded_param in self._watched:
                    member.unsharded_param.grad = None

    def _own_gather(
        self, index: int, output_tensor: Tensor, input_tensor: Tensor, **more: Any
    ) -> Any:
        own = output_tensor, input_tensor
        if not self._is_running:
            return dist.all_gather_single(*own, group=more["group"])
        self.dist.ask("gather", index, input_tensor.dtype, self.weights_in_use, own=own)
        return None

    def _gather(self, index: int, dtype: torch.dtype, weights: str | None, own: Any) -> None:
        with self._alone_on_the_device() if own is None else nullcontext():
            if own and not weights:
                part = own[1]
            else:
                params = [member.sharded_param for member in self._members[index]]
                part = torch.cat([self._padded(self._rows(weights, p), p, dtype) for p in params])
            output = own[0] if own else part.new_empty(len(part) * self.dist.world_size)
            self.dist.collective(dist.all_gather_single, output, part, group=self.dist.tensors)

    def _rows(self, weights: str | None, param: Tensor) -> Tensor:
        return self.other_weights[weights](param) if weights else local(param)

    def _padded(self, rows: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
        flat = rows.detach().to(self.dist.device).flatten()
        flat = nn.functional.pad(flat, (0, self._share_of(param) - len(flat)))
        return flat.view(dtype) if dtype == torch.uint8 else flat.to(dtype)  # Bytes: mixed types.

    def _share_of(self, param: Tensor) -> int:
        """The elements that each rank has in a flat buffer, with the padding."""
        return -(-len(param) // self.dist.world_size) * math.prod(param.shape[1:])

    def _own_reduce(
        self, index: int, output_tensor: Tensor, input_tensor: Tensor, **more: Any
    ) -> Any:
        if not self._is_running:
            return dist.reduce_scatter_single(output_tensor, input_tensor, **more)
        members, ranks = self._members[index], self.dist.world_size
        self._sent += stats.norms([input_tensor])
        if not self.together:  # A probe only asks whether the gradients are finite.
            torch.sum(input_tensor.view(ranks, -1), 0, out=output_tensor)
            return None
        input_tensor.mul_(self._weight)
        places = tuple(i for i, each in enumerate(members) if each.unsharded_param.requires_grad)
        own = output_tensor, input_tensor
        self.dist.ask("reduce", index, places, input_tensor.dtype, own=own)
        return None

    def _reduce(self, index: int, places: Sequence[int], dtype: torch.dtype, own: Any) -> None:
        if own:
            self.dist.reduce_scatter(*own)
            return
        params = [self._members[index][place].sharded_param for place in places]
        shares = list(map(self._share_of, params))
        with self._alone_on_the_device():
            output = torch.empty(sum(shares), dtype=dtype, device=self.dist.device)
            self.dist.reduce_scatter(output, output.new_zeros(len(output) * self.dist.world_size))
            for param, flat in zip(params, output.split(shares), strict=True):
                rows = flat[: local(param).numel()].view(local(param).shape).to(param.dtype)
                if param.grad is None:
                    param.grad = from_rows(rows, param.shape, param.device_mesh)
                else:
                    local(param.grad).add_(rows)

    @contextmanager
    def _alone_on_the_device(self) -> Iterator[None]:
        """Synchronize the device before and after serving another rank's collective.

        FSDP2 orders its own work across several streams, and knows nothing of the tensors used
        here.
        """
        backend = torch.get_device_module(self.dist.device)
        backend.synchronize()
        yield
        backend.synchronize()


class _Collective:
    """What FSDP2 takes in place of its own all-gather or reduce-scatter."""

    def __init__(self, call: Callable[..., Any], before: Callable[[], None] = lambda: None) -> None:
        self._call = call
        self._before = before

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._before()
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, **arguments: Any) -> Any:
        return self._call(**arguments)


def _members(unit: Any) -> list[Any]:
    """FSDP2's records of a unit's parameters, in the order of its flat buffers."""
    groups = unit._get_fsdp_state()._fsdp_param_groups
    return [member for group in groups for member in group.fsdp_params]
