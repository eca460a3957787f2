"""How the ranks talk to each other.

Every decision travels by one collective, `all_gather`. A rank that fails can therefore join
whichever one the others are waiting in, and tell them. A rank that needs the others for something,
such as their shards of a layer, asks through that same collective. They serve it wherever they
are, so a probe on one rank, or a pass that another has given up, leaves no rank waiting.
"""

import os
import pickle
import socket
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from harness.devices.private_names import without_dispatch_modes
from harness.distributed.collectives import Collectives
from harness.distributed.mailbox import Mailbox
from harness.distributed.rendezvous import connect
from harness.distributed.staging import Staging
from harness.errors import InputError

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
class DistContext(Collectives):
    # The functions that a rank may `ask` for, by name. Every rank calls the function with the
    # request's arguments. Only the ranks that asked pass their `own` value, and the others None.
    services: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        # True if we started the process group, in which case restarted processes can start it
        # again.
        self.has_made_the_group = False
        self._status: Callable[[], Any] = lambda: None
        self._statuses: list[Any] = []
        self._plan: deque[_Request] = deque()
        self._asked: list[_Request] | None = None  # So far, within `planned`.
        self._last_asked: list[_Request] = []
        self._mailbox: Mailbox

    @classmethod
    def join(cls, device: torch.device, timeout_s: float) -> "DistContext":
        joined = cls(device=device, timeout_s=timeout_s)
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return joined
            with joined.waiting():
                connect(timeout_s)
            joined.has_made_the_group = True
        joined.rank, joined.world_size = dist.get_rank(), dist.get_world_size()
        joined.votes = joined.new_group()
        joined._mailbox = Mailbox(joined.votes)
        own = f"{socket.gethostname()}, {device}", device.type
        joined.machines, kinds = map(list, zip(*joined.all_gather(own), strict=True))
        if len(set(kinds)) > 1:
            raise InputError(
                f"The processes have different kinds of device ({'; '.join(joined.machines[:8])}). "
                "Give each a GPU, or run all on the CPU."
            )
        nccl = device.type == "cuda" and dist.is_nccl_available()
        joined.tensors = joined.new_group(nccl)
        joined._staging = Staging(device if nccl else torch.device("cpu"))
        # NCCL allocates its buffers at first use. Later, the model may have filled the device.
        first = [joined._staging.buffer if nccl else torch.zeros(1)]
        joined.all_reduce(first)
        joined.broadcast(0, first)
        return joined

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
        with without_dispatch_modes():  # A tracer is to see the model's operations alone.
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
        """A block that all ranks enter together, and leave once no rank has further requests.

        If all ranks made the same requests last time, that sequence becomes the plan. They then
        serve it without announcing each request, which saves a collective for each. Every rank
        serves the whole plan, even the parts that it turns out not to need.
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
        # During a request the ranks may be at different points of the loop. So keep the statuses
        # only from rounds without one, which all ranks see at the same point.
        if not any(isinstance(each, _Request) for each, _ in pairs):
            self._statuses = [status for _, status in pairs]
        return [each for each, _ in pairs]
