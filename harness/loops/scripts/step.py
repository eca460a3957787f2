"""A script's step under `protect`. This module imports torch."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.healing.trials.replays import MIN_BRANCH_STEPS
from harness.loops.protect import ProtectedStep
from harness.loops.scripts.entry import Variables
from harness.loops.scripts.rewriting import Site
from harness.loops.scripts.session import tell
from harness.process.interrupts import deferring_handlers
from harness.process.shadowing import shadowed
from harness.state import schemas
from harness.state.found.search import unwrapped
from harness.state.found.walk import attributes_of

EXITS = "break", "continue", "return"


class ScriptStep(ProtectedStep):
    entry = "run"

    def __init__(
        self, site: Site, step: Callable[..., Variables], run_dir: Path, place: schemas.Place
    ) -> None:
        self.site = site
        self.born_at = 0  # When the script made the last of its optimizers.
        # Each call of the function around the loop has variables of its own, and so another step.
        # That is a change between steps like any other, which a replay repeats.
        self._script = SimpleNamespace(step=step)
        self._call = _Call(site)
        function = partial(_Call.__call__, self._call, self._script)
        super().__init__(function, (), run_dir, heal=True, resume=False, quiet=False)
        self._call.scalers = self._module.function.scalers
        self._run.info.place = place
        self.keeps_the_lr = False
        # The loop may compare the step's outputs with its own batch, row by row, and we cannot see
        # that. So a batch must keep its size, and a bad row is replaced by a repeat of another.
        self._module.declare(shrink_batches=False, return_nothing=True)
        self.optimizers = self._module.optimizers
        self._is_by_hand = self._module.function.updates_by_hand
        layers = filter(_has_weights, self._module.model.modules())
        self._owners = {id(e): e for e in (layers if self._is_by_hand else self.optimizers)}

    @property
    def is_open(self) -> bool:
        return self._driver.is_open

    def keep_the_lr(self) -> None:
        """The script compares rates, or meets a divergence itself. A backoff would mislead it."""
        self.keeps_the_lr = True
        self._run.settings.heal.policy = "keep_lr"

    def take(self, step: Callable[..., Variables], inputs: Variables) -> Variables | None:
        """None if the step was passed over, and nothing can stand in for its variables."""
        if list(map(id, _cells(step))) != list(map(id, _cells(self._script.step))):
            self._script.step = step
        self._call.expect(inputs)
        with deferring_handlers():
            output = self(**inputs) or self._without_an_update(self.steps - 1)
        if self.steps == 1:
            rung = self._module.program.ladder.rung.name.capitalize()
            tell(f"protecting {self.site}, on the {rung} rung.")
        if not output:
            return None
        variables = output[1] | self._call.measured
        if self._driver.has_trained:
            return variables
        return {name: value for name, value in variables.items() if name not in EXITS}

    def other_owners(self, step: Any, inputs: Variables) -> list[Any]:
        """The optimizers that this step names, unless one of them is this run's."""
        named = [*inputs.values(), *_variables_of(step)]
        if self._is_among(named):  # The usual case, which every step pays for.
            return []
        nearby = [*named, *(value for each in named for value in attributes_of(each).values())]
        owners: list[Any] = [unwrapped(each) for each in nearby if _is_a(each, Optimizer)]
        if self._is_by_hand:
            owners += filter(_has_weights, named)
        return [] if self._is_among(owners) else owners

    def end_an_epoch(self) -> None:
        """Settle a waiting alarm if the model is not learning, since the script may save it now."""
        healer = self._run.healer
        if healer.waiting and self.steps >= MIN_BRANCH_STEPS and not healer.monitor.is_learning():
            self._settle()

    def finish(self, error: BaseException | None) -> None:
        try:
            if self.is_open and not error and self._run.healer.waiting and self._settle():
                self._run.healer.log.warnings["late rollback"] = (
                    "The last rollback came when the loop had ended. What the loop itself has "
                    f"tested or saved since step {self.rolled_back_to} is the model before it."
                )
        finally:
            self.__exit__(type(error) if error else None, error, None)

    def _is_among(self, objects: list[Any]) -> bool:
        return not self._owners.keys().isdisjoint(map(id, objects))

    def _settle(self) -> bool:
        """Run the trial of the waiting alarm now. Returns whether it ended in a rollback."""
        self._driver.rolled_back_to = None
        with deferring_handlers():
            if self._driver.needs_healing(is_last=True):
                self._driver.heal(is_last=True)
        return self.rolled_back_to is not None


class _Call:
    """Gives the step's loss, which is all that it has called `backward` on, and its variables."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.names = [*sorted(site.outputs - site.measured), *EXITS]
        self.scalers: list[torch.amp.GradScaler] = []
        self.expect({})

    def expect(self, inputs: Variables) -> None:
        """Note the loop's inputs for the next call.

        The `site.measured` variables bypass `protect`, because a step that returns its batch could
        not be split. They are taken only from a call that had the loop's own inputs. Without such a
        call the loop keeps its old values, of which it needs only the length.
        """
        self._inputs = inputs
        self.measured: Variables = {}

    def __call__(self, script: Any, /, **inputs: Any) -> tuple[Tensor | None, Variables]:
        own_backward = torch.autograd.backward
        losses: list[Tensor] = []

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            roots = tensors if isinstance(tensors, list | tuple) else [tensors]
            losses.extend(self._unscaled(t) for t in roots if torch.is_tensor(t) and t.numel() == 1)
            with shadowed(torch.autograd, backward=own_backward):  # Checkpointing calls it again.
                own_backward(tensors, *args, **kwargs)

        with shadowed(torch.autograd, backward=backward):
            variables = script.step(**inputs)
        if all(inputs[name] is self._inputs.get(name) for name in self.site.measured):
            self.measured = {name: variables[name] for name in self.site.measured}
        loss = sum(losses[1:], losses[0]) if losses else None
        return loss, {name: variables[name] for name in self.names if name in variables}

    def _unscaled(self, root: Tensor) -> Tensor:
        loss = root.detach().reshape(())
        return loss / self.scalers[0].scale(torch.ones_like(loss)) if self.scalers else loss


def _is_a(value: Any, kind: type) -> bool:
    """`isinstance` would ask a lazy proxy for its class, and so run its code."""
    return issubclass(type(value), kind)


def _has_weights(value: Any) -> bool:
    return _is_a(value, nn.Module) and any(True for _ in value.parameters())


def _cells(step: Any) -> tuple[Any, ...]:
    return step.__closure__ or ()


def _variables_of(step: Any) -> Iterator[Any]:
    yield from map(step.__globals__.get, step.__code__.co_names)
    for cell in _cells(step):
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield cell.cell_contents
