"""DistributedDataParallel as the engine of our own loop: gradients travel while others are made.

Its reducer is armed for the last backward pass of an attempt that all ranks make together, and
for no probe. Whatever that pass leaves out, because a parameter is unused or the rank has raised,
is then sent as zeros. So every rank sends every bucket, and the vote can follow.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.config import Settings
from harness.distributed import DistContext
from harness.step import stats
from harness.step.parallel.gradients import GradientSync
from harness.step.parallel.replicas import Abandoned
from harness.step.result import StepResult
from harness.tensors import nest
from harness.tensors.checksums import checksum

# The network is idle until the first bucket is full, and the device is idle while the last one is
# sent, so more buckets overlap better. Aim for this many, within size limits: each collective has a
# fixed cost, and the upper limit is DDP's default.
BUCKETS = 8
MIN_BUCKET_MB, MAX_BUCKET_MB = 4, 25


class DdpSync(GradientSync):
    def __init__(
        self, model: stats.ModelStats, dist: DistContext, params: list[Tensor], config: Settings
    ) -> None:
        super().__init__(model, dist, params, config)
        self.overlaps = True
        sparse = {m.weight for m in self.model.modules() if getattr(m, "sparse", None) is True}
        # In the model's order, since DDP expects gradients in the reverse of it.
        ordered, optimized = dict.fromkeys([*self.model.parameters(), *params]), set(params)
        self._bucketed: list[Tensor] = [
            param
            for param in ordered
            if isinstance(param, nn.Parameter) and param.requires_grad
            if param in optimized and param not in sparse
        ]
        self._ddp: Any = None
        self._hooks = ExitStack()
        self._pending: set[Tensor] | None = None  # While the reducer is armed: what it still needs.
        self._unused: set[Tensor] = set()
        self._unfit: set[Tensor] = set()  # What the reducer turns out not to take.
        self._places: dict[Tensor, Any] = {}  # Each gradient's view of its bucket.
        self._works: list[Any] = []
        self._rounds = 0  # How often it has been armed.
        self._has_begun = False  # In the running attempt.

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self._hooks:
            self._wrap()
            yield

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if self.together and is_last:
            self._arm()
        loss.backward()

    def without_gradient(self) -> list[int]:
        unused = self._unused if self._exchanged else ()
        return [i for i, p in enumerate(self.params) if p.grad is None or p in unused]

    def reconsider(self, results: list[StepResult]) -> None:
        if any(result.abandoned for result in results):
            own = {index for index, param in enumerate(self._bucketed) if param in self._unfit}
            if unfit := set().union(*self.dist.all_gather(own)):
                self._bucketed = [p for i, p in enumerate(self._bucketed) if i not in unfit]
                self._wrap()

    @contextmanager
    def aborting(self, is_first: bool) -> Iterator[None]:
        """Match the other ranks' all-reduces while the run aborts, so that none of them hangs.

        The other ranks may already be in their next backward pass, or may never begin it.
        """
        if is_first:
            self._send_the_rest()
        yield
        if self._rounds < max(self.dist.all_gather(self._rounds)):
            self._send_the_rest()
        self.dist.wait_for(self._works)

    def _wrap(self) -> None:
        """DDP gets the bare parameters. The loss function may then call the model as it likes."""
        self._hooks.close()
        self._ddp, self._places, self.early = None, {}, set(self._bucketed)
        if not self._bucketed:
            return
        share_mb = nest.bytes_in(self._bucketed) // 2**20 // BUCKETS
        with _trainable(self._bucketed):
            self._ddp = DistributedDataParallel(
                nn.ParameterList(self._bucketed),
                process_group=self.dist.tensors,
                init_sync=False,
                gradient_as_bucket_view=True,
                # As a list, it holds from the first step. Otherwise DDP lays its buckets out anew
                # after that step, and a resumed run would add in another order.
                bucket_cap_mb_list=[min(max(share_mb, MIN_BUCKET_MB), MAX_BUCKET_MB)],
            )
            for param in self._bucketed:
                self._hooks.enter_context(param.register_post_accumulate_grad_hook(self._reached))
        self._ddp.register_comm_hook(None, self._send)
        self._hooks.callback(self._ddp.reducer._remove_autograd_hooks)

    def _arm(self) -> None:
        self._has_begun = True
        self._rounds = self._rounds + 1
        if self._ddp:
            self._pending = set(self._bucketed)
            self._ddp.reducer.prepare_for_backward([])

    def _reached(self, param: Tensor) -> None:
        """Runs before the reducer's own hook, which could not go on after an error of its own."""
        assert param.grad is not None
        is_armed = self._pending is not None
        again = is_armed and param not in (self._pending or ())  # Reentrant checkpoints do that.
        if self.together and (again or param.grad.is_sparse):
            self._unfit.add(param)
            raise Abandoned
        if self._pending:
            self._pending.remove(param)
        elif (place := self._places.get(param)) is not None and not param.grad.is_sparse:
            # Keep it in its bucket, or a probe would need more memory than the step that it tests.
            param.grad = place.copy_(param.grad)

    def _send(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Start the all-reduce, and tell DDP that it is done. `_joint` waits for it."""
        flat, context = bucket.buffer(), self.dist
        with context.committed(), torch.no_grad():
            self._sent += stats.norms(bucket.gradients())
            self._checksums.append(checksum(flat))
            flat.mul_(self._weight)
            options = {"group": context.tensors, "async_op": True}
            self._works.append(context.collective(dist.all_reduce, flat, **options))
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(flat)
        return done

    def _send_the_rest(self) -> None:
        with self.dist.committed():
            if not self._has_begun:
                self._arm()
            self._has_begun = False
            self._unused = {param for param in self._bucketed if param.grad is None}
            if pending := [param for param in self._bucketed if param in (self._pending or ())]:
                for param in pending:
                    if param.grad is not None and param.grad.is_sparse:
                        param.grad = None
                with _trainable(pending):
                    zero_from(pending).backward()
            self._pending = None
            self._places = self._places or {param: param.grad for param in self._bucketed}
            if self._ddp:  # A pass that raised after its last bucket has left it armed.
                self._ddp.reducer._reset_state()

    @contextmanager
    def _joint(self) -> Iterator[None]:
        # Wait last: until their passes end, the others may ask this rank for something.
        with ExitStack() as waiting, super()._joint():
            waiting.callback(self.dist.wait_for, self._works)
            try:
                yield
            finally:
                self._send_the_rest()
        self._exchanged = self._bucketed


@torch.enable_grad()
def zero_from(params: list[Any]) -> Tensor:
    """A loss that gives each a gradient of zero."""
    return torch.stack([param.flatten()[:0].sum().real.float() for param in params]).sum()


@contextmanager
def _trainable(params: list[Any]) -> Iterator[None]:
    """The user may have frozen some since the run began."""
    frozen = [param.requires_grad_() for param in params if not param.requires_grad]
    try:
        yield
    finally:
        for param in frozen:
            param.requires_grad_(False)
