"""Randomness as a function of position, so that no generator state has to be saved."""

import ctypes
import hashlib
import pickle
import random
from collections.abc import Callable, Collection, Iterable

import numpy as np
import torch

MT19937_BYTES = 625 * 4  # Its key, and its position in that.


def numpy_state_bytes() -> bytes:
    """`get_state` is slow. These bytes lack only a normal value that may be cached."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined,unused-ignore]
    if type(generator) is not np.random.MT19937:
        return pickle.dumps(generator.state)
    return ctypes.string_at(generator.ctypes.state_address, MT19937_BYTES)


_STATES: dict[str, Callable[[], object]] = {
    "python": random.getstate,
    "numpy": numpy_state_bytes,
    "torch": lambda: torch.default_generator.get_state().numpy().tobytes(),
}
HOST_GENERATORS = frozenset(_STATES)


def derive_seed(*position: object) -> int:
    """A 32-bit seed from a position such as (seed, "sample", epoch, index)."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest())


def seed_host(*position: object, only: Collection[str] = HOST_GENERATORS) -> None:
    """Seed Python's, NumPy's and torch's CPU generators."""
    seed = derive_seed(*position)
    if "python" in only:
        random.seed(seed)
    if "numpy" in only:
        np.random.seed(derive_seed(seed))  # With torch's seed it would draw torch's numbers.
    if "torch" in only:
        torch.default_generator.manual_seed(seed)


def host_states(names: Iterable[str]) -> dict[str, object]:
    """Values that differ once a generator has been drawn from, or seeded anew."""
    return {name: _STATES[name]() for name in names}


def seed_all(device: torch.device, *position: object) -> None:
    seed_host(*position)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(derive_seed(*position))
