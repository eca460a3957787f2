"""`harness.Guard`: the trainer's loop, taken one step at a time by the user's own."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import nn

from harness.api import check_model, folder_for, make_settings
from harness.engine.symptoms import Kind, Symptom
from harness.errors import InputError, Interrupted
from harness.guard.recording import KeptBatches, RecordedEngine, RecordedOrder
from harness.recipe import FunctionTask, Loss
from harness.reporting.summary import Summary
from harness.trainer.archive import Provenance
from harness.trainer.loop import Loop
from harness.trainer.run import Run

log = logging.getLogger(__name__)

# A trial looks beyond its alarm, at steps that the user's loop has yet to choose. So alarms wait.
ALARM_WAIT_STEPS = 40
FIRST_TRIAL_STEP = 120
KEEP_SNAPSHOTS = 5  # Enough to reach back past that wait.


class _OpenLoop(Loop):
    """A loop that does not know when it will end."""

    closing = False
    waiting: Symptom | None = None

    def finished(self) -> bool:
        return self.closing and super().finished()

    def recover(self, symptom: Symptom) -> None:
        if symptom.is_fault or symptom.kind in (Kind.JOLT, Kind.STATISTICS) or self.closing:
            self._heal(symptom)
        else:
            self.waiting = self.waiting or symptom

    def catch_up(self) -> None:
        engine = self.engine
        while True:
            ripe_at = self.waiting and max(self.waiting.step + ALARM_WAIT_STEPS, FIRST_TRIAL_STEP)
            if self.waiting and (self.closing or engine.state.step >= (ripe_at or 0)):
                self._heal(self.waiting)
            elif engine.state.step < engine.total_steps:
                self.step()
            else:
                return
            self.attend()

    def _heal(self, symptom: Symptom) -> None:
        plan = self.engine.plan
        super().recover(symptom)
        if symptom is self.waiting or self.engine.plan is not plan:  # Rolled back.
            self.waiting = None


class Guard:
    """Takes over zero_grad, backward, clipping and the optimizer's step, and heals them.

        with harness.Guard(model, optimizer, loss_fn, loader) as guard:
            for epoch in range(10):
                for loss in guard:
                    scheduler.step()

    Its keywords mean what they do in `harness.fit`. docs/python.md has its limits.
    """

    summary: Summary  # After the block.

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Loss],
        loader: Iterable[Any],
        *,
        run_dir: str | Path | None = None,
        heal: bool | str | Mapping[str, Any] = True,
        clip: float | str | Mapping[str, Any] | None = 1.0,
        precision: str = "fp32",
        seed: int = 0,
        quiet: bool = False,
    ) -> None:
        check_model(model, optimizer)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise InputError("A guard runs in one process. For several, use harness.fit.")
        self._order = order = RecordedOrder(loader)
        self._rewinds = not isinstance(order.samples, KeptBatches)
        data = {"workers": order.loader.num_workers if self._rewinds else 0}
        trainer = {"device": next(model.parameters()).device, "precision": precision}
        settings = make_settings(seed, data, None, clip, trainer, heal)
        if not (isinstance(heal, Mapping) and "keep_snapshots" in heal):
            settings.heal.keep_snapshots = KEEP_SNAPSHOTS
        task = FunctionTask(model, loss_fn)
        self._engine = RecordedEngine(task, optimizer, order.samples, settings, order=order)
        provenance, folder = Provenance(asdict(settings)), folder_for(run_dir)
        self._run = Run(self._engine, None, settings, folder, provenance, quiet, loop=_OpenLoop)
        self._loop: Any = self._run.loop
        self._open: ExitStack | None = None

    def __enter__(self) -> "Guard":
        self._open = ExitStack()
        self._open.enter_context(self._run.attempt())
        if not self._rewinds:
            log.warning(
                "This source of batches cannot rewind. A bad sample costs its whole batch, a batch "
                "that runs out of memory cannot be split, and a rollback reaches back only as far "
                "as the snapshots. A DataLoader over a map-style data set has none of these limits."
            )
        return self

    def __iter__(self) -> Iterator[float]:
        """One pass over the loader. Yields each step's loss, after its update."""
        if self._open is None:
            raise InputError("Use the guard in a `with` block, which opens and closes its run.")
        engine, history, snapshots = self._engine, self._run.reporter.history, self._run.snapshots
        for _ in self._order.epoch(engine.total_steps):
            with self._driving():
                engine.extend()
                self._loop.catch_up()
            if not self._rewinds:
                heals = self._run.settings.heal.enabled
                snapshots.earliest = min(snapshots.held) if heals else engine.state.step - 1
                self._order.forget_before(snapshots.earliest)
            # A batch that was set aside repeats the loss before it, so that means stay finite.
            yield history[-1].loss if history else 0.0

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._open is None:  # Healing has failed, and closed the run.
            return
        with self._driving():
            if error is not None:  # The user's own, which is theirs to see unchanged.
                raise Interrupted
            self._loop.closing = True
            self._loop.catch_up()
            self._loop.attend()
            self._loop.catch_up()
        if self._open is not None:
            self._open.close()
        self._open, self.summary = None, self._run.summary

    @contextmanager
    def _driving(self) -> Iterator[None]:
        """Within the block the run is ours, and an exception ends it."""
        assert self._open is not None
        stack, self._open, engine = self._open, None, self._engine
        own = engine.setting()
        try:
            with stack:
                yield
                self._open = stack.pop_all()
        finally:
            # A scheduler computes from what it last set, so it must never see the backoff.
            engine.adopt(own)
