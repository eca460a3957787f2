"""A user's whole step in several processes, through their own DistributedDataParallel."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.data.samples import Batch
from harness.distributed import DistContext
from harness.step.function_module import FunctionModule
from harness.step.module import Conditions, OnPart
from harness.step.parallel.users_ddp import UsersDdpSync
from harness.step.result import StepResult
from harness.step.shadowing import shadowed


class JointFunctionModule(FunctionModule):
    """The ranks' calls have to make the same backward passes and updates."""

    sync: UsersDdpSync

    def join(self, dist: DistContext, wrappers: list[Any]) -> None:
        self.sync = UsersDdpSync(self.stats, dist, wrappers)
        self.can_split = not wrappers

    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        with self.sync.attempt(conditions.together):
            # A rank without samples could not follow the others' updates, so none makes any.
            if not all(self.sync.agree(bool(batch.parts))):
                return StepResult(conditions.step)
            result = super()._measure(batch, conditions, on_part)
            self.sync.agree_on("the end")
        return result


class DdpFunctionModule(JointFunctionModule):
    """For `protect`, whose function calls its wrappers and `backward` by itself."""

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"the number of processes": self.sync.dist.world_size}

    def _call(self, part: Any) -> Any:
        self._syncs: dict[Any, bool] = {}  # Whether a wrapper's last call was outside `no_sync`.
        self._own_backward = torch.autograd.backward  # `Tensor.backward` goes through it too.
        with ExitStack() as stack:
            for ddp in self.sync.wrappers:
                stack.enter_context(shadowed(ddp, forward=partial(self._forward, ddp, ddp.forward)))
            stack.enter_context(shadowed(torch.autograd, backward=self._backward))
            return super()._call(part)

    def _forward(self, ddp: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._syncs[ddp] = ddp.require_backward_grad_sync
        ddp.require_forward_param_sync = False
        with ddp.no_sync():
            return own(*args, **kwargs)

    def _backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        wrappers = self.sync.reached_by(losses) if self.sync.together else []
        reached = list(filter(self._syncs.get, wrappers))
        with ExitStack() as stack:
            # A reentrant checkpoint calls it again, from within this pass.
            stack.enter_context(shadowed(torch.autograd, backward=self._own_backward))
            if reached:
                stack.enter_context(self.sync.exchanging(*losses, wrappers=reached))
            self._own_backward(losses, *args, **kwargs)
