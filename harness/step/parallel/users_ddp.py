"""A user's or another trainer's own DistributedDataParallel, made to survive a rank that raises.

DDP's collectives start inside the passes, where a rank that has raised would leave the others
waiting. So the passes run under `no_sync`, and a reducer is armed only once all ranks have
agreed to go into a backward pass. A rank that raises within that pass finishes it with zeros.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.distributed import DistContext, PeerFailed
from harness.errors import InputError, ProcessLost, is_dead_device, release_frames
from harness.process.shadowing import shadowed
from harness.step.parallel.ddp import zero_from
from harness.step.parallel.replicas import Abandoned, ReplicaSync, first_with_samples
from harness.step.result import StepResult
from harness.step.stats import ModelStats
from harness.step.symptoms import Kind

WITHDRAWN = "withdrawn"


class UsersDdpSync(ReplicaSync):
    """Without any wrapper there is one rank, and every method does nothing."""

    contagious = (Kind.GRADIENT,)

    def __init__(self, model: ModelStats, dist: DistContext, wrappers: Sequence[Any]) -> None:
        super().__init__(model, dist)
        self.wrappers = list(wrappers)
        self.overlaps = bool(wrappers)
        self.together = False  # Whether the other ranks wait for this one in the running attempt.
        self._params: dict[Any, list[Tensor]] = {}  # By wrapper.
        self._share_buffers = []
        self._reached: set[Tensor] = set()  # By a backward pass, since their last exchange.
        for ddp in wrappers:
            _require_supported(ddp)
            ddp.require_forward_param_sync = True
            self._share_buffers += [ddp] * ddp.will_sync_module_buffers()
            ddp.require_forward_param_sync = False  # `_exchange` does it instead.
            named, ignored = ddp.module.named_parameters(), ddp.parameters_to_ignore
            self._params[ddp] = [p for name, p in named if p.requires_grad and name not in ignored]

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for param in (param for params in self._params.values() for param in params):
                hooks.enter_context(param.register_post_accumulate_grad_hook(self._note_gradient))
            yield

    def _note_gradient(self, param: Tensor) -> None:
        """Not the set's own `add`: the search for a user's state would find the set through it."""
        self._reached.add(param)

    @contextmanager
    def attempt(self, together: bool, samples: int, loss_scale: float) -> Iterator[None]:
        """An exception in this block makes the others abandon theirs at the next `agree`."""
        self.together = together and self.overlaps
        try:
            yield
            self.agree_on("the end")
        except Exception as error:
            is_lost = is_dead_device(error) or isinstance(error, PeerFailed | ProcessLost)
            if self.together and not is_lost:
                self.withdraw()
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

    def agree_on(self, place: Any) -> None:
        """`agree`, where all ranks have to be at the same place in their step."""
        if any(each != place for each in self.agree(place)):
            self.together = False
            raise InputError(
                "The processes make different backward passes in this step. Call backward on all "
                "of them, even if a loss is not finite."
            )

    def withdraw(self) -> None:
        self.dist.all_gather(WITHDRAWN)

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """For a function that calls its wrappers and `backward` by itself."""
        syncs: dict[Any, bool] = {}  # Whether a wrapper's last call was outside `no_sync`.
        own_backward = torch.autograd.backward  # `Tensor.backward` goes through it too.

        def forward(ddp: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                syncs[ddp] = ddp.require_backward_grad_sync
            ddp.require_forward_param_sync = False
            with ddp.no_sync():
                return own(*args, **kwargs)

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
            leaves = set(_leaves(losses) if self.together else ())
            reached = [d for d in self.wrappers if syncs.get(d) and leaves & {*self._params[d]}]
            with (
                # A reentrant checkpoint calls it again, from within this pass.
                shadowed(torch.autograd, backward=own_backward),
                self.exchanging(*losses, wrappers=reached) if reached else nullcontext(),
            ):
                own_backward(losses, *args, **kwargs)

        with shadowed(torch.autograd, backward=backward), ExitStack() as stack:
            for ddp in self.wrappers:
                stack.enter_context(shadowed(ddp, forward=partial(forward, ddp, ddp.forward)))
            yield

    @contextmanager
    def exchanging(self, *losses: Tensor, wrappers: Sequence[Any] | None = None) -> Iterator[None]:
        """The backward pass in this block exchanges the gradients of these wrappers, or of all."""
        if not self.together:
            yield
            return
        wrappers = self.wrappers if wrappers is None else wrappers
        self.agree_on(list(map(self.wrappers.index, wrappers)))
        for ddp in wrappers:
            for param in self._params[ddp]:
                # A rejected attempt marked it as used, so the reducer expects a gradient.
                if ddp.find_unused_parameters and param in self._reached and param.grad is None:
                    param.grad = torch.zeros_like(param)
            self._reached.difference_update(self._params[ddp])
            ddp.reducer.prepare_for_backward(list(losses))
        try:
            yield
        except Exception as error:
            if is_dead_device(error):
                raise
            release_frames(error)
            with self.dist.committed():
                self._finish(wrappers, losses, has_failed=True)
            raise
        with self.dist.committed():
            self._finish(wrappers, losses, has_failed=False)

    def exchange_as_they_are(self) -> None:
        """For a rank that has no backward pass left to make."""
        enough = (
            own[:1] if ddp.find_unused_parameters else own for ddp, own in self._params.items()
        )
        loss = zero_from([param for params in enough for param in params])
        with self.exchanging(loss):
            loss.backward()

    def _finish(self, wrappers: Sequence[Any], losses: Sequence[Tensor], has_failed: bool) -> None:
        for ddp in wrappers:
            pending = [param for param in self._params[ddp] if param not in self._reached]
            if pending and ddp.find_unused_parameters:  # DDP counts the unused ones as done.
                used = set(_leaves(losses)) if has_failed else set()
                pending = [param for param in pending if param in used]
            if pending := [param for param in pending if param.requires_grad]:
                zero_from(pending).backward()
            self._reached.difference_update(self._params[ddp])
            # Rebuilding the buckets is a collective that happens once. DDP would start it in the
            # next forward pass, which may be a probe that only one rank runs.
            ddp.reducer._rebuild_buckets()

    def _exchange(self, merged: StepResult, results: list[StepResult]) -> None:
        for ddp in self._share_buffers:
            named, ignored = ddp.module.named_buffers(), ddp.parameters_to_ignore
            buffers = [buffer for name, buffer in named if name not in ignored]
            self.dist.broadcast(first_with_samples(results), buffers)


def timeout_of(ddp: Any, device: torch.device) -> float:
    """The user has chosen it for their loop, in which one rank may work alone for long."""
    return ddp.process_group._get_backend(device).options._timeout.total_seconds()


def _require_supported(ddp: Any) -> None:
    if ddp.static_graph:
        raise InputError("Healing cannot redo a step under DDP's static_graph. Turn it off.")
    if any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in ddp.modules()):
        raise InputError("SyncBatchNorm is healed only by harness.fit. Here, use plain BatchNorm.")


def _leaves(losses: Sequence[Tensor]) -> list[Tensor]:
    """The parameters that these depend on."""
    seen, stack = set(), [loss.grad_fn for loss in losses]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
