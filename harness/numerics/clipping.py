"""Gradient clipping. The step has unscaled and measured the gradients, and found them finite."""

import math

import torch
from torch import Tensor

from harness.config import ClipConfig
from harness.devices.private_names import foreach

ADAPTIVE_WINDOW_STEPS = 100
ADAPTIVE_MIN_STEPS = 10  # A quantile of fewer norms means little, so these go unclipped.


class Clipper:
    def __init__(self, config: ClipConfig) -> None:
        self.config = config
        self.recent_norms: list[float] = []
        # If these are set, torch clips them: that rounds as a user's own loop would, but it
        # measures the norm a second time.
        self.params: list[Tensor] = []

    def clip(self, grads: list[Tensor], norm: float, largest: float) -> bool:
        """Clip in place, given the total norm and the largest element. True if anything changed."""
        limit = self.config.limit
        if self.config.mode == "none":
            return False
        if self.config.mode == "value":
            if largest > limit:
                for grad in grads:
                    values = grad.copy_(grad.coalesce())._values() if grad.is_sparse else grad
                    values.clamp_(-limit, limit)
            return largest > limit
        if self.config.mode == "adaptive":
            limit = self._adaptive_limit()
            if norm > 0:  # A limit of zero would stop training for good.
                self.recent_norms = [*self.recent_norms, norm][-ADAPTIVE_WINDOW_STEPS:]
        if self.params and norm > 0.999 * limit and not any(grad.is_sparse for grad in grads):
            torch.nn.utils.clip_grad_norm_(self.params, limit)
        elif norm > limit:
            _scale(grads, limit / (norm + 1e-6))
        return norm > limit

    def _adaptive_limit(self) -> float:
        if len(self.recent_norms) < ADAPTIVE_MIN_STEPS:
            return math.inf
        return sorted(self.recent_norms)[int(self.config.quantile * len(self.recent_norms))]

    def state_dict(self) -> dict[str, list[float]]:
        return {"recent_norms": list(self.recent_norms)}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.recent_norms = list(state["recent_norms"])


def _scale(grads: list[Tensor], factor: float) -> None:
    if all(grad.is_cpu and grad.dtype == torch.float32 for grad in grads):
        # Given a number, the CPU's kernel would make this tensor anew for each gradient.
        foreach("mul_", grads, torch.tensor(factor, dtype=torch.float32, device="cpu"))
    else:
        foreach("mul_", grads, factor)
