"""Start torch's default process group, also after torchrun has restarted the processes."""

import atexit
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def connect(timeout_s: float) -> None:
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
