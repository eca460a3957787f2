"""A host's own DistributedDataParallel, made to survive a rank that raises.

DDP's collectives start inside the passes, where a rank that has raised would leave the others
waiting. So the passes run under `no_sync`, and the reducer is armed only once all ranks have
agreed to go into a backward pass. A rank that raises within that pass finishes it with zeros.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from harness.distributed import DistContext
from harness.errors import InputError, is_dead_device, release_frames
from harness.step.gradient_sync import Abandoned, ReplicaSync
from harness.step.result import StepResult
from harness.step.stats import ModelStats

WITHDRAWN = "withdrawn"


class DdpSync(ReplicaSync):
    """Without a `ddp`, there is one rank, and every method does nothing."""

    def __init__(
        self, model: ModelStats, dist: DistContext, ddp: DistributedDataParallel | None
    ) -> None:
        super().__init__(model, dist)
        self.ddp: Any = ddp
        self.overlaps = ddp is not None
        self.together = False  # Whether the other ranks wait for this one in the running attempt.
        self._params: list[Tensor] = []
        self._reached: set[Tensor] = set()  # By a backward pass, since the last exchange.
        if ddp is not None:
            _require_supported(ddp)
            ddp.require_forward_param_sync = True
            self._shares_buffers = ddp.will_sync_module_buffers()
            ddp.require_forward_param_sync = False  # `_exchange` does it instead.
            named, ignored = ddp.module.named_parameters(), ddp.parameters_to_ignore
            self._params = [p for name, p in named if p.requires_grad and name not in ignored]

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for param in self._params:
                hooks.enter_context(param.register_post_accumulate_grad_hook(self._reached.add))
            yield

    @contextmanager
    def attempt(self, together: bool) -> Iterator[None]:
        """An exception in this block makes the others abandon theirs at the next `agree`."""
        self.together = together and self.overlaps
        try:
            yield
        except Exception as error:
            if not is_dead_device(error):
                self.fail()
            raise
        finally:
            self.together = False

    def agree(self, value: Any = None) -> list[Any]:
        """Wait for the others, and return every rank's value. Raises if one has withdrawn."""
        if not self.together:
            return [value]
        self.together = False  # No rank sends anything further once this has failed.
        values = self.dist.all_gather(value)
        if WITHDRAWN in values:
            raise Abandoned
        self.together = True
        return values

    def fail(self) -> None:
        """This rank's part of the running attempt has."""
        if self.together:
            self.together = False
            self.withdraw()

    def withdraw(self) -> None:
        self.dist.all_gather(WITHDRAWN)

    @contextmanager
    def exchanging(self, loss: Tensor) -> Iterator[None]:
        """The backward pass of `loss` in this block exchanges the gradients."""
        if not self.together:
            yield
            return
        self.agree()
        reducer, searches = self.ddp.reducer, self.ddp.find_unused_parameters
        for param in self._reached if searches else ():
            if param.grad is None:  # The reducer takes it for used, from a rejected attempt.
                param.grad = torch.zeros_like(param)
        self._reached.clear()
        reducer.prepare_for_backward([loss])
        try:
            yield
        except Exception as error:
            if is_dead_device(error):
                raise
            release_frames(error)
            expected = _leaves(loss) if searches else self._params
            if pending := [param for param in expected if param not in self._reached]:
                _zero_from(pending).backward()
            self._after_exchange()
            raise
        self._after_exchange()

    def exchange_as_they_are(self) -> None:
        """For a rank that has no backward pass left to make."""
        loss = _zero_from(self._params[:1] if self.ddp.find_unused_parameters else self._params)
        with self.exchanging(loss):
            loss.backward()

    def _after_exchange(self) -> None:
        self._reached.clear()
        # A collective, once. Left to DDP, it would run in the next forward pass, such as a probe's.
        self.ddp.reducer._rebuild_buckets()

    def _exchange(self, merged: StepResult, active: dict[int, StepResult]) -> None:
        if self._shares_buffers:
            named, ignored = self.ddp.module.named_buffers(), self.ddp.parameters_to_ignore
            self.dist.broadcast(min(active), [b for name, b in named if name not in ignored])


def _require_supported(ddp: DistributedDataParallel) -> None:
    if ddp.static_graph:
        raise InputError("Healing cannot redo a step under DDP's static_graph. Turn it off.")
    if any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in ddp.modules()):
        raise InputError("Healing does not work with SyncBatchNorm. Use plain BatchNorm.")


@torch.enable_grad()
def _zero_from(params: list[Tensor]) -> Tensor:
    """A loss that gives each a gradient of zero."""
    return torch.stack([param.flatten()[:0].sum().float() for param in params]).sum()


def _leaves(loss: Tensor) -> list[Tensor]:
    """The parameters that a loss depends on. DDP counts the others as done."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
