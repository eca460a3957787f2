"""torch's collectives on tensors, and what it means for the run when one of them fails."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from harness.devices.transfers import release_cached_memory
from harness.distributed.staging import Staging
from harness.errors import CannotRejoin, ProcessLost, describe, is_dead_device, release_frames

T = TypeVar("T")


@dataclass
class Collectives:
    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    timeout_s: float = 0.0
    votes: Any = None  # A group, always gloo: a vote must get through when a GPU is dead or full.
    tensors: Any = None  # The group for weights and gradients.
    machines: list[str] = field(default_factory=list)  # Each rank's machine and device.
    waited_s: float = 0.0  # For other ranks.
    lost: ProcessLost | None = None  # Once set, every collective raises it at once.

    def __post_init__(self) -> None:
        self._shortage: Exception | None = None
        self._staging: Staging

    def new_group(self, nccl: bool = False) -> Any:
        with self.waiting():
            timeout = timedelta(seconds=self.timeout_s)
            return dist.new_group(backend="nccl" if nccl else "gloo", timeout=timeout)

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the run folder."""
        return self.rank == 0

    @property
    def reaches_the_device(self) -> bool:
        """Whether `tensors` takes the device's tensors as they are, without a copy to the host."""
        return self.world_size > 1 and self._staging.buffer.device.type == self.device.type

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self.machines[rank]})"

    def leave(self) -> None:
        """This rank ends the run by itself. The others learn of it when its process exits."""
        if self.world_size > 1:
            self.lost = self.lost or ProcessLost("This process has left the run.")

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """In place. Like `broadcast`, it must directly follow an `all_gather`."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            for flat in self._staging.flattened([t for t in tensors if t.dtype == dtype]):
                self.collective(dist.all_reduce, flat.view(dtype), group=self.tensors)

    def broadcast(self, rank: int, tensors: list[Tensor]) -> None:
        for flat in self._staging.flattened(tensors):
            self.collective(dist.broadcast, flat, rank, self.tensors)

    def reduce_scatter(self, output: Tensor, whole: Tensor) -> None:
        """This rank's part of the sum."""
        if self.device.type != "cpu":
            self.collective(dist.reduce_scatter_single, output, whole, group=self.tensors)
            return
        # gloo's reduce-scatter all-reduces the whole tensor, which sends twice the data.
        parts = torch.empty_like(whole)
        self.collective(dist.all_to_all_single, parts, whole, group=self.tensors)
        torch.sum(parts.view(self.world_size, -1), 0, out=output)

    def collective(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call a torch collective, and try once more if it runs out of memory.

        The other ranks are already waiting in it, so this rank cannot back out.
        """
        try:
            with self.waiting():
                return function(*arguments, **options)
        except (torch.OutOfMemoryError, MemoryError) as error:
            release_frames(error)
            self._shortage = error
        with self.committed(), self.waiting():
            release_cached_memory(self.device)
            return function(*arguments, **options)

    def raise_shortage(self) -> None:
        """If a collective has needed a second try for lack of memory, let the healer know."""
        error, self._shortage = self._shortage, None
        if error:
            raise error

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Mark a block whose collectives the other ranks will enter whatever happens here.

        They cannot be told of an error in the block, so any error ends this rank's part in the run.
        """
        try:
            yield
        except ProcessLost:
            raise
        except Exception as error:
            if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
                raise self._lose(error) from None
            self.lost = CannotRejoin(
                f"{self.name(self.rank).capitalize()} failed in an exchange, where it could not "
                f"rejoin the others ({describe(error)})"
            )
            raise self.lost from error

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the other ranks, in a collective."""
        if self.lost:
            raise self.lost
        start = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or is_dead_device(error):
                raise
            raise self._lose(error) from None
        finally:
            self.waited_s += time.perf_counter() - start

    def wait_for(self, works: list[Any]) -> None:
        """Those of collectives that were started with `async_op`."""
        # NCCL's `wait` blocks only the stream, and not the host. Synchronize before and after it,
        # so that time spent waiting for other ranks counts in `waited_s` and not as computation.
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        if stream:
            stream.synchronize()
        with self.waiting():
            while works:
                works.pop(0).wait()
            if stream:
                stream.synchronize()

    def _lose(self, error: Exception) -> ProcessLost:
        self.lost = ProcessLost(
            f"Another process died, or was silent for trainer.rank_timeout_s ({describe(error)})"
        )
        return self.lost
