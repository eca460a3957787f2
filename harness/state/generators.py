"""The states of the random generators, for loops in which the harness does not seed them."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from harness.devices.seeding import numpy_state_bytes

GENERATOR_TYPES = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


class RandomState:
    """The global generators of Python, NumPy, torch and the device, and any `others`."""

    def __init__(self, device: torch.device, others: Sequence[Any] = ()) -> None:
        self.device = device
        self.generators = [random, np.random, torch.default_generator, *others]
        self._numpy: tuple[bytes, Any] = b"", None

    def state_dict(self) -> dict[str, Any]:
        state = {
            "host": [
                self._numpy_state() if g is np.random else get_state(g) for g in self.generators
            ]
        }
        if self.device.type != "cpu":
            state["device"] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._numpy = b"", None
        for generator, saved in zip(self.generators, state["host"], strict=False):
            set_state(generator, saved)
        if self.device.type != "cpu" and "device" in state:
            backend = torch.get_device_module(self.device)
            # Setting it also starts cuDNN's dropout between recurrent layers afresh.
            if not torch.equal(backend.get_rng_state(self.device), state["device"]):
                backend.set_rng_state(state["device"], self.device)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(before)

    def _numpy_state(self) -> Any:
        """Most steps draw nothing from NumPy."""
        seen, state = self._numpy
        now = numpy_state_bytes()
        # A normal draw may use up a cached value, and change nothing else.
        if now != seen or type(state) is dict or state[3]:
            self._numpy = now, np.random.get_state()
        return self._numpy[1]


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
