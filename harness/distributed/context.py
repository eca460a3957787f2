"""How the ranks talk to each other.

Every decision travels by one collective, `all_gather`. A rank that fails can therefore join
whichever one the others are waiting in, and tell them. A rank that needs the others for something,
such as their shards of a layer, asks through that same collective. They serve it wherever they
are, so a probe on one rank, or a pass that another has given up, leaves no rank waiting.
"""

import os
import pickle
import socket
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from harness.devices.transfers import release_cached_memory
from harness.distributed.mailbox import Mailbox
from harness.distributed.rendezvous import connect
from harness.distributed.staging import Staging
from harness.errors import CannotRejoin, ProcessLost, describe, is_dead_device, release_frames

T = TypeVar("T")


@dataclass
class PeerFailed(Exception):
    """Another process has given up. `notice` is what it passed to `abort`."""

    notice: Any


@dataclass
class _Abort:
    notice: Any


class _Request(NamedTuple):
    service: str
    arguments: tuple[Any, ...]


@dataclass
class DistContext:
    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    timeout_s: float = 0.0
    votes: Any = None  # A group, always gloo: a vote must get through when a GPU is dead or full.
    tensors: Any = None  # The group for weights and gradients.
    machines: list[str] = field(default_factory=list)  # Each rank's host and device.
    # What a rank may `ask` for. All are called with its arguments, and with `own` if they asked.
    services: dict[str, Callable[..., Any]] = field(default_factory=dict)
    waited_s: float = 0.0  # For other ranks.
    lost: ProcessLost | None = None  # Once set, every collective raises it at once.

    def __post_init__(self) -> None:
        self._status: Callable[[], Any] = lambda: None
        self._statuses: list[Any] = []
        self._shortage: Exception | None = None
        self._plan: deque[_Request] = deque()
        self._asked: list[_Request] | None = None  # So far, within `planned`.
        self._last_asked: list[_Request] = []
        self._mailbox: Mailbox
        self._staging: Staging

    @classmethod
    def join(cls, device: torch.device, timeout_s: float) -> "DistContext":
        joined = cls(device=device, timeout_s=timeout_s)
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return joined
            with joined.waiting():
                connect(timeout_s)
        joined.rank, joined.world_size = dist.get_rank(), dist.get_world_size()
        nccl = device.type == "cuda" and dist.is_nccl_available()
        joined.votes, joined.tensors = joined.new_group(), joined.new_group(nccl)
        joined._mailbox = Mailbox(joined.votes)
        joined._staging = Staging(device if nccl else torch.device("cpu"))
        joined.machines = joined.all_gather(f"{socket.gethostname()}, {device}")
        # NCCL allocates its buffers at first use. Later, the model may have filled the device.
        first = [joined._staging.buffer if nccl else torch.zeros(1)]
        joined.all_reduce(first)
        joined.broadcast(0, first)
        return joined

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

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, by rank. This one's own comes back as it is."""
        values = self._when_all_have_come(value)
        for other in values:
            if isinstance(other, _Abort):
                raise PeerFailed(other.notice)
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def first(self, value: T | None) -> T | None:
        """The lowest rank's value that is not None."""
        return next((found for found in self.all_gather(value) if found is not None), None)

    def abort(self, notice: T) -> T:
        """Make the others raise PeerFailed. Of several notices, all get the lowest rank's."""
        values = self._when_all_have_come(_Abort(notice))
        return next(value.notice for value in values if isinstance(value, _Abort))

    def leave(self) -> None:
        """This rank ends the run by itself. The others learn of it when its process exits."""
        if self.world_size > 1:
            self.lost = self.lost or ProcessLost("This process has left the run.")

    def tell(self, status: Callable[[], Any]) -> None:
        """From now on, what this gives travels with each of this rank's messages."""
        self._status, self._statuses = status, []

    def statuses(self) -> list[Any]:
        """What the ranks `tell`. It costs no collective if one has run since the last call."""
        if not self._statuses:
            self.barrier()
        statuses, self._statuses = self._statuses, []
        return statuses or [self._status()]

    def ask(self, service: str, *arguments: Any, own: Any = None) -> Any:
        """Have all ranks call a service. Those that ask alike in one round share one call."""
        request = _Request(service, arguments)
        with _disable_current_modes():  # A tracer is to see the model's operations alone.
            if self._asked is not None:
                self._asked.append(request)
            while self._plan:
                planned = self._plan.popleft()
                answer = self._serve([planned], request, own)
                if planned == request:
                    return answer
            return self._serve(self._exchange(request), request, own)

    @contextmanager
    def planned(self) -> Iterator[None]:
        """All ranks enter this block, and leave it once no rank asks for more in it.

        If they all asked alike last time, those requests are the plan, which saves the rounds of
        asking. Every rank serves the whole plan, whatever it turns out to need itself.
        """
        self.barrier()
        asked: list[_Request] = []
        self._plan, self._asked = deque(self._last_asked), asked
        try:
            yield
        finally:
            self._asked = None
            while self._plan and not self.lost:
                self._serve([self._plan.popleft()], None, None)
            are_alike = len(set(self.all_gather(zlib.crc32(repr(asked).encode())))) == 1
            self._last_asked = asked if are_alike else []

    def from_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone. All get its result, or its exception."""
        if self.world_size == 1:
            return function()
        box: list[Any] = [None, None]
        try:
            box[0] = function() if self.is_main else None
        except Exception as error:
            box[1] = error
        self.barrier()
        received = list(box)
        with self.waiting():
            dist.broadcast_object_list(received, 0, self.votes)
        result, failure = box if self.is_main else received
        if failure:
            raise failure
        return result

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
        parts = torch.empty_like(whole)  # gloo's own all-reduces the whole, and so sends it twice.
        self.collective(dist.all_to_all_single, parts, whole, group=self.tensors)
        torch.sum(parts.view(self.world_size, -1), 0, out=output)

    def collective(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call one of torch's. The others are in it already, so this rank has to get through."""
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
        """The others wait in a collective of this block, where nothing can tell them of a fault."""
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
        # NCCL's `wait` only holds back the stream. Block here, or the wait would pass for work.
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

    def _when_all_have_come(self, value: Any) -> list[Any]:
        while True:
            values = self._exchange(value)
            if not any(isinstance(each, _Request) for each in values):
                return values
            self._serve(values, None, None)

    def _serve(self, messages: list[Any], request: _Request | None, own: Any) -> Any:
        """Every rank serves the same requests in the same order. Returns this one's answer."""
        answer = None
        with self.committed(), torch.no_grad():
            for each in dict.fromkeys(m for m in messages if isinstance(m, _Request)):
                if each == request:
                    answer = self.services[each.service](*each.arguments, own=own)
                else:
                    self.services[each.service](*each.arguments, own=None)
        return answer

    def _exchange(self, value: Any) -> list[Any]:
        if self.world_size == 1:
            return [value]
        own = value, self._status()
        with self.waiting():
            messages = self._mailbox.exchange(pickle.dumps(own))
        pairs = [own if r == self.rank else pickle.loads(m) for r, m in enumerate(messages)]
        # A request reaches the ranks at different places, so only other rounds count as shared.
        if not any(isinstance(each, _Request) for each, _ in pairs):
            self._statuses = [status for _, status in pairs]
        return [each for each, _ in pairs]
