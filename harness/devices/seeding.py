"""Randomness as a function of position, so that no generator state has to be saved."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*position: object) -> int:
    """A 32-bit seed from a position such as (seed, "sample", epoch, index)."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest())


def seed_host(*position: object, numpy: bool = True) -> None:
    """Seed Python's, NumPy's and torch's CPU generators."""
    seed = derive_seed(*position)
    random.seed(seed)
    if numpy:
        np.random.seed(derive_seed(seed))  # With torch's seed it would draw torch's numbers.
    torch.default_generator.manual_seed(seed)


def seed_all(device: torch.device, *position: object) -> None:
    seed_host(*position)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(derive_seed(*position))
