"""The processes of one run, as torchrun starts them. Most runs have a single one.

Every decision travels by one collective, `all_gather`. A rank that fails can therefore join
whichever one the others are waiting in, and tell them.
"""

import atexit
import os
import pickle
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from harness.errors import ProcessLost, describe, is_dead_device

T = TypeVar("T")

MESSAGE_BYTES = 2048  # A longer message takes a second round.
BUCKET_BYTES = 32 * 2**20


@dataclass
class PeerFailed(Exception):
    """Another process has given up. `notice` is what it passed to `abort`."""

    notice: Any


@dataclass
class _Abort:
    notice: Any


@dataclass
class DistContext:
    rank: int = 0
    world_size: int = 1
    _votes: Any = None  # Always gloo: a vote must get through when a GPU is dead or full.
    _tensors: Any = None

    @classmethod
    def join(cls, device: torch.device, timeout_s: float) -> "DistContext":
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return cls()
            with _peer_errors():
                _connect(timeout_s)
        timeout = timedelta(seconds=timeout_s)
        with _peer_errors():
            votes = dist.new_group(backend="gloo", timeout=timeout)
            nccl = device.type == "cuda" and dist.is_nccl_available()
            tensors = dist.new_group(backend="nccl", timeout=timeout) if nccl else votes
        joined = cls(dist.get_rank(), dist.get_world_size(), votes, tensors)
        # NCCL allocates its buffers at first use. Later, the model may have filled the device.
        first = [torch.zeros(BUCKET_BYTES // 4 if nccl else 1, device=device)]
        joined.all_reduce(first)
        joined.broadcast(0, first)
        return joined

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the run folder."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, by rank. This one's own comes back as it is."""
        values = self._exchange(value)
        for other in values:
            if isinstance(other, _Abort):
                raise PeerFailed(other.notice)
        return values

    def first(self, value: T | None) -> T | None:
        """The lowest rank's value that is not None."""
        return next((found for found in self.all_gather(value) if found is not None), None)

    def abort(self, notice: T) -> T:
        """Make the others raise PeerFailed. Of several notices, all get the lowest rank's."""
        return next(v.notice for v in self._exchange(_Abort(notice)) if isinstance(v, _Abort))

    def from_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone. All get its result, or its exception."""
        if self.world_size == 1:
            return function()
        box: list[Any] = [None, None]
        try:
            box[0] = function() if self.is_main else None
        except Exception as error:
            box[1] = error
        self.all_gather(None)
        received = list(box)
        with _peer_errors():
            dist.broadcast_object_list(received, 0, self._votes)
        result, failure = box if self.is_main else received
        if failure:
            raise failure
        return result

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """In place. Like `broadcast`, it must directly follow an `all_gather`."""
        self._in_buckets(tensors, lambda flat: dist.all_reduce(flat, group=self._tensors))

    def broadcast(self, rank: int, tensors: list[Tensor]) -> None:
        self._in_buckets(
            tensors, lambda flat: dist.broadcast(flat.view(torch.uint8), rank, self._tensors)
        )

    @torch.no_grad()
    def _in_buckets(self, tensors: list[Tensor], collective: Callable[[Tensor], Any]) -> None:
        buckets: dict[Any, list[Tensor]] = defaultdict(list)
        filled = 0
        for tensor in tensors:
            filled += tensor.nbytes
            buckets[tensor.dtype, tensor.device, filled // BUCKET_BYTES].append(tensor)
        for bucket in buckets.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            sent = flat.cpu() if self._tensors is self._votes else flat  # For gloo.
            with _peer_errors():
                collective(sent)
            parts = sent.to(flat.device).split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(
                bucket, [p.view(t.shape) for p, t in zip(parts, bucket, strict=True)]
            )

    def _exchange(self, value: Any) -> list[Any]:
        """Like `all_gather_object`, which takes two collectives where this usually takes one."""
        if self.world_size == 1:
            return [value]
        body = pickle.dumps(value)
        message, room = len(body).to_bytes(8) + body, MESSAGE_BYTES
        while True:
            mine = torch.frombuffer(bytearray(message[:room].ljust(room)), dtype=torch.uint8)
            everyone = [torch.empty_like(mine) for _ in range(self.world_size)]
            with _peer_errors():
                dist.all_gather(everyone, mine, self._votes)
            messages = [tensor.numpy().tobytes() for tensor in everyone]
            if (longest := 8 + max(int.from_bytes(m[:8]) for m in messages)) <= room:
                return [
                    value if r == self.rank else pickle.loads(m[8:]) for r, m in enumerate(messages)
                ]
            room = longest


@contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if is_dead_device(error):
            raise
        raise ProcessLost(
            f"Another process died, or was silent for trainer.rank_timeout_s ({describe(error)})"
        ) from None


def _connect(timeout_s: float) -> None:
    timeout = timedelta(seconds=timeout_s)
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    fresh = dist.PrefixStore(_attempt_name(store, rank, size, timeout_s), store)
    dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size, timeout=timeout)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _attempt_name(store: Any, rank: int, size: int, timeout_s: float) -> str:
    """A name that the processes of this attempt share, and no earlier attempt has used.

    torchrun's store keeps a failed attempt's addresses, and its nodes count restarts differently.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"harness/asks/{rank}", name)
        name = store.get(f"harness/answer/{name}").decode()
        store.add(f"harness/joined/{name}", 1)
        return name
    deadline = time.monotonic() + timeout_s
    while store.add(f"harness/joined/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not every process joined")
        for other in range(1, size):
            store.set(f"harness/answer/{store.get(f'harness/asks/{other}').decode()}", name)
        time.sleep(0.05)
    return name
