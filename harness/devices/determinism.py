"""`trainer.deterministic`: kernels that give the same bits each time, wherever torch has them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

REFUSAL = re.compile(r"(.*) does not have a deterministic implementation")
COST = (
    "trainer.deterministic is on. That costs speed on a GPU: cuDNN cannot try out its kernels, "
    "scatters sort instead of adding atomically, and a loss with no exact kernel runs on the CPU."
)


class Determinism:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.inexact: str | None = None  # The first operation that has no deterministic kernel.
        if is_on:  # Older builds of torch insist on this. cuBLAS reads it at its first use.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the run. Outside `passes`, an inexact operation only warns."""
        cudnn: Any = torch.backends.cudnn
        memory: Any = torch.utils.deterministic
        before = cudnn.benchmark, memory.fill_uninitialized_memory
        if self.is_on:  # Filling new tensors with NaN takes time, and correct code never sees it.
            cudnn.benchmark = memory.fill_uninitialized_memory = False
        try:
            with self._mode("warn"):
                yield
        finally:
            if self.is_on:
                cudnn.benchmark, memory.fill_uninitialized_memory = before

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Surrounds the forward and backward passes, where nondeterministic operations raise.

        Fused attention chooses its deterministic kernel only in that mode, and not if they just
        warn.
        """
        with self._mode("warn" if self.inexact else "error"):
            yield

    def gives_way_to(self, error: Exception) -> bool:
        """Whether `error` is torch refusing a nondeterministic operation.

        If so, such operations only warn from now on, and the caller can try again.
        """
        refusal = REFUSAL.match(str(error)) if self.is_on and not self.inexact else None
        if refusal:
            self.inexact = refusal[1]
        return bool(refusal)

    def warning(self) -> str | None:
        return self.inexact and (
            f"{self.inexact} has no deterministic kernel, so replays are close and not exact, "
            "despite trainer.deterministic. Replace that operation to make them exact."
        )

    @contextmanager
    def _mode(self, mode: str) -> Iterator[None]:
        before = torch.get_deterministic_debug_mode()
        if self.is_on:
            torch.set_deterministic_debug_mode(mode)
        try:
            yield
        finally:
            if self.is_on:
                torch.set_deterministic_debug_mode(before)
