"""Updates that go wrong: gradients that pile up, and weights that stand still."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.checks.finding import Finding
from harness.checks.weights import sample
from harness.state.parts import optimized_parameters
from harness.step import stats

STALE_UPDATES = 3  # In a row.
COLLAPSED_LR = 1e-4  # Of its peak.
NEGLIGIBLE_LR = 1e-9
EARLY_STEPS = 1000  # Later on, a low rate may be the end of a schedule. Then only zero counts.
STILL = 1e-4  # The weights' change in a span, over their norm.
MOSTLY = 0.5


class CarryOver:
    """Whether an optimizer's gradients are ever empty between two of its updates."""

    def __init__(self, optimizer: Optimizer, name: str) -> None:
        self.name = name
        self._optimizer = optimizer
        self._param: Tensor | None = None  # The one that is watched.
        self._hooks = ExitStack()
        self._was_empty = False
        self._passes: list[bool] = []  # Since the last update: whether each began from nothing.
        self._stale_updates = 0
        self._is_settled = False

    def after_update(self) -> None:
        if self._is_settled:
            return
        if self._param is None:
            self._watch()
        elif self._passes:
            self._stale_updates = 0 if any(self._passes) else self._stale_updates + 1
            self._passes = []
            if self._stale_updates in (0, STALE_UPDATES):
                self.close()

    def findings(self) -> Iterator[Finding]:
        if self._stale_updates == STALE_UPDATES:
            yield Finding(
                "zero_grad",
                f"The gradients of {self.name} carry over past optimizer.step: in {STALE_UPDATES} "
                "updates in a row, backward added to those of the update before. Call its "
                "zero_grad() before each backward pass, or after each step.",
            )

    def close(self) -> None:
        self._is_settled = True
        self._hooks.close()

    def _watch(self) -> None:
        trained = (p for p in optimized_parameters(self._optimizer) if p.requires_grad)
        self._param = param = next((p for p in trained if not _is_empty(p)), None)
        if param is None:
            return

        def before_accumulating(incoming: Tensor) -> None:
            self._was_empty = _is_empty(param)

        # `autograd.grad` calls the first hook too. Only the second shows a write to `.grad`.
        self._hooks.enter_context(param.register_hook(before_accumulating))
        self._hooks.enter_context(
            param.register_post_accumulate_grad_hook(lambda _: self._passes.append(self._was_empty))
        )


def _is_empty(param: Tensor) -> bool:
    return not any(values.any() for values in stats.gradient_values([param]))


@dataclass
class Span:
    """A few consecutive steps, and how far the weights move in them."""

    start: int
    lrs: list[float] = field(default_factory=list)  # The highest of each update.
    compensates: bool = False  # An optimizer from elsewhere may keep what rounding loses.
    # For each weight: its sampled values, and which of them had a gradient.
    before: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def after_update(self, optimizer: Optimizer) -> None:
        groups = [group for group in optimizer.param_groups if group.get("lr") is not None]
        lrs = [float(group["lr"]) for group in groups]
        self.lrs += [max(lrs)] if lrs else []
        self.compensates |= not type(optimizer).__module__.startswith("torch.")
        for group, lr in zip(groups, lrs, strict=True):
            # A group with an LR of zero is frozen on purpose, unless every group's LR is zero.
            for param in group["params"] if lr or not any(lrs) else ():
                if param not in self.before and param.grad is not None and not param.grad.is_sparse:
                    self.before[param] = sample(param), sample(param.grad) != 0

    def findings(self, end: int, peak_lr: float) -> Iterator[Finding]:
        if len(self.lrs) < 4 or not self.before or max(self.lrs[-2:]) > max(self.lrs[:2]):
            return  # A warm-up is judged once it has ended.
        lr, steps = max(self.lrs), f"steps {self.start} to {end}"
        low_precision = [p for p in self.before if p.dtype in (torch.bfloat16, torch.float16)]
        is_low = lr <= max(COLLAPSED_LR * peak_lr, NEGLIGIBLE_LR) and self.start < EARLY_STEPS
        if is_low or not lr:
            old, new = self._values(list(self.before))
            if (change := ((new - old).norm() / old.norm()).item()) < STILL:
                was = f", after a peak of {peak_lr:.3g}" if peak_lr > lr else ""
                yield Finding(
                    "stalled_weights",
                    f"The weights do not move: in {steps} they changed by {change:.1g} of their "
                    f"size. The learning rate is {self.lrs[-1]:.3g}{was}. Check the schedule's "
                    "length, and whether it counts steps or epochs.",
                )
        elif len(low_precision) > MOSTLY * len(self.before) and lr > MOSTLY * peak_lr:
            old, new = self._values(low_precision)
            if (share := (new == old).float().mean().item()) > MOSTLY:
                yield Finding(
                    "stalled_weights",
                    f"{share:.0%} of the weights that had gradients did not move in {steps}. They "
                    f"are {low_precision[0].dtype}, where updates at a learning rate of {lr:.3g} "
                    "are lost to rounding. Keep fp32 weights, and get the speed from autocast or "
                    "the precision setting.",
                    is_mistake=not self.compensates,
                )

    def _values(self, params: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The sampled values that had a gradient: then, and now."""
        old, live = (torch.cat([self.before[p][part] for p in params]) for part in (0, 1))
        return old[live], torch.cat([sample(param) for param in params])[live]
