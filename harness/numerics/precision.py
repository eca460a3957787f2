"""The precision, and the loss scale that fp16 needs."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INITIAL_SCALE = 2.0**16
MAX_SCALE = 2.0**24
GROWTH_INTERVAL_STEPS = 2000


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    """Wrap the forward pass only: autocast caches weights, and would miss a rollback."""
    if precision == "fp32":
        is_on = torch.is_autocast_enabled(device.type)
        return torch.autocast(device.type, enabled=False) if is_on else nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


@dataclass
class LossScale:
    """A dynamic loss scale with a floor.

    torch's GradScaler has no floor, and skips the step that overflows. Here that step is redone
    at a scale that fits, so no batch is lost.
    """

    floor: float
    value: float = INITIAL_SCALE
    clean_steps: int = 0

    def lower_to(self, value: float) -> None:
        self.value = max(value, self.floor)
        self.clean_steps = 0

    def count_clean_step(self) -> None:
        self.clean_steps += 1
        if self.clean_steps >= GROWTH_INTERVAL_STEPS:
            self.value = max(min(2 * self.value, MAX_SCALE), self.floor)
            self.clean_steps = 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value = max(state["value"], self.floor)
        self.clean_steps = int(state["clean_steps"])
