"""Stand in front of every `optimizer.step()` that a user's step function makes."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.state.objects import version
from harness.state.parts import optimized_parameters
from harness.step import stats


class AbandonCall(BaseException):
    """Ends the user's function early. Not an Exception, so that its own handlers let it pass."""


class UpdateHooks:
    """For one call: checks each optimizer's gradients, and applies the backoff to its update.

    The hooks are global, so they also cover optimizers that the run was not given.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        updating: Callable[[Optimizer], AbstractContextManager],
        before_first: Callable[[Optimizer], None],
        reaches: Callable[[int], None],
        may_abandon: Callable[[], bool],
    ) -> None:
        """A call that it may not abandon goes on to its end, with updates that do nothing."""
        self.may_abandon = may_abandon
        self.reaches = reaches  # Is told how many gradients have been checked, before each check.
        self.optimizers = optimizers
        self.updating = updating
        self.before_first = before_first
        self.updated: list[Optimizer] = []
        self.norms: list[float] = []  # Of each update's gradients.
        self.one_backward = True  # Whether all updates used the gradients that the first found.
        self._first_gradients: dict[Optimizer, tuple[Tensor, int] | None] = {}
        self._thread = threading.get_ident()
        self._depth = 0  # A wrapper's `step` calls that of the optimizer inside it.
        self._backoff = ExitStack()

    @property
    def grad_norm(self) -> float:
        return math.hypot(*self.norms)

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
            self._backoff,
        ):
            yield

    @torch.compiler.disable  # The user may have compiled their whole step.
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if threading.get_ident() != self._thread:
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._check(optimizer)
        self.updated.append(optimizer)
        self._backoff.enter_context(self.updating(optimizer))
        if not callable(closure):
            return None

        def checked() -> Any:  # The gradients only exist once the closure has run.
            loss = closure()
            self._check(optimizer)
            return loss

        return (args[:1] + args[2:]), kwargs | {"closure": checked}

    @torch.compiler.disable
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            self._depth -= 1
            if not self._depth:
                self._backoff.close()

    def _check(self, optimizer: Optimizer) -> None:
        self.reaches(len(self.norms))
        if not self._first_gradients:
            self.before_first(optimizer)
            self._first_gradients = {each: _a_gradient(each) for each in self.optimizers}
        was, now = self._first_gradients.get(optimizer), _a_gradient(optimizer)
        self.one_backward &= bool(was and now and was[0] is now[0] and was[1] == now[1])
        # A GradScaler hands a fused optimizer its overflow flag and its scale as attributes.
        given = {name: getattr(optimizer, name, None) for name in ("found_inf", "grad_scale")}
        groups = {name: [own] if isinstance(own, Tensor) else [] for name, own in given.items()}
        grads = stats.gradient_values(optimized_parameters(optimizer))
        readings = stats.read(groups | {"norms": stats.norms(grads)})
        if any(readings["found_inf"]):
            return
        norm = math.hypot(*readings["norms"])
        self.norms.append(norm / (math.prod(readings["grad_scale"]) or 1))
        if math.isfinite(norm):
            return
        if self.may_abandon():
            raise AbandonCall
        for param in optimized_parameters(optimizer):
            param.grad = None


def _a_gradient(optimizer: Optimizer) -> tuple[Tensor, int] | None:
    grads = (p.grad for group in optimizer.param_groups for p in group["params"])
    return next(((grad, version(grad)) for grad in grads if grad is not None), None)
