"""`harness.Guard`: our step inside the user's own loop, on the batches of their own loader."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from harness.distributed import DistContext
from harness.errors import InputError
from harness.loops.block import Block, require_supported
from harness.loops.driver import loop_settings
from harness.loops.indexed_loader import IndexedLoader, generators_of, has_indices
from harness.loops.recorded_settings import RecordedSettings
from harness.loops.recorded_source import RecordedSource
from harness.loops.reloader import Reloader
from harness.loops.version_2_guard import move_schedulers, place_in_its_epoch
from harness.process.restart import is_a_script
from harness.state.found.program import Program
from harness.state.found.search import Search
from harness.state.found.walk import STEP, Found, callers_variables
from harness.state.generators import RandomState
from harness.state.objects import ExtraState
from harness.state.parts import move_to
from harness.step.loss_module import LossModule
from harness.step.task_passes import TaskPasses
from harness.tasks.recipe import FunctionTask, Loss
from harness.trainer.options import (
    Clip,
    Heal,
    check_model,
    clip_of,
    config_to_continue,
    folder_for,
)

log = logging.getLogger(__name__)


class Guard(Block):
    """Takes over zero_grad, backward, clipping and the optimizer's step, and heals them.

        with harness.Guard(model, optimizer, loss_fn, loader) as guard:
            for epoch in range(guard.epoch, 10):
                for loss in guard:
                    scheduler.step()

    Its keywords mean what they do in `harness.fit`, but without a `seed` it leaves the random
    generators alone. docs/own-loop.md has its limits.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Loss],
        loader: Iterable[Any],
        *,
        run_dir: str | Path | None = None,
        heal: Heal = True,
        clip: Clip = ...,
        precision: str = "fp32",
        seed: int | None = None,
        resume: bool | str | Path | None = False,
        quiet: bool = False,
    ) -> None:
        check_model(model, optimizer)
        require_supported(model)
        self._loader = loader
        device = next(model.parameters()).device
        move_to(device, model, optimizer)
        clip = clip_of(clip, config_to_continue(*folder_for(run_dir, resume)))
        settings = loop_settings(heal, clip, seed or 0, device=device, precision=precision)
        self._indexed = IndexedLoader(loader) if has_indices(loader) else None
        reloader = Reloader(self._indexed.loader, None) if self._indexed else None
        dist = DistContext()
        source = RecordedSource("batch", dist, reloader, settings.heal.max_recorded_mb * 2**20)
        random = RandomState(device, generators_of(self._indexed.loader) if self._indexed else ())
        self.state: dict[str, Any] = {}  # For the loop's own values, which a resume brings back.
        named = {STEP: loss_fn, "model": model, "optimizer": optimizer, "guard.state": self.state}
        roots = [Found(*pair) for pair in named.items()]
        program = Program(Search(model, [optimizer], roots, callers_variables))
        recorded = RecordedSettings(program, random, ExtraState())
        passes = TaskPasses(FunctionTask(model, loss_fn), program, recorded, settings, dist)
        passes.seed = None if seed is None else settings.seed
        module = LossModule(passes, program, recorded)
        super().__init__("Guard", module, source, settings, run_dir, resume, quiet)
        self._driver.position = self._where_it_stands
        used = ["clip", "trainer.device", "trainer.precision", *["seed"] * (seed is not None)]
        self._run.info.config |= settings.only(*used)
        self._next_epoch = 0
        # The running epoch's number, and the generators at its start.
        self._epoch = -1, recorded.random.state_dict()
        self._epoch_steps = 0  # That the running epoch has taken.
        self._is_over = True  # Whether its loader has given all its batches.
        self._was_asked = False  # Whether the loop knows which epoch to begin with.
        self._position: dict[str, Any] = {}  # That of the checkpoint, in a resumed run.

    @property
    def epoch(self) -> int:
        """The number of the next pass over the loader. After a resume, it may be a part of one."""
        self._resume_if_asked()
        self._was_asked = True
        # A loop that reads `epoch` resumes at the right batch, so the script may be restarted.
        # Under `protect`, nothing shows whether the loop would do so.
        if self._run.may_rerun_script and is_a_script():
            self._run.loop.relief.allow_restarts()
        return self._next_epoch

    def __enter__(self) -> Self:
        if not (model := self._run.module.model).training:  # As `fit` does.
            model.train()
        super().__enter__()
        if not self._source.samples:
            log.warning(
                "This source of batches cannot rewind, so a bad sample is found anew each time it "
                "comes. With a DataLoader over a map-style data set, it is named by its index."
            )
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            super().__exit__(*exception)
        finally:
            if self._indexed:
                self._indexed.close()

    def __iter__(self) -> Iterator[float]:
        """One pass over the loader. Yields each step's loss, after its update."""
        self._require_open()
        if self._next_epoch and self._epoch[0] < 0 and not self._was_asked:
            self._refuse_to_start_over()
        self._next_epoch += 1
        with self._driver.reading():
            batches = self._batches(self._next_epoch - 1)
        while True:
            with self._driver.reading():
                loaded = next(batches, None)
            if loaded is None:
                break
            self._require_open()
            indices, batch = loaded
            self._source.add_loaded(indices, self._rejoin(batch) if self._resumed else batch)
            self._take_step()
            self._epoch_steps += 1
            yield self.losses[-1]
        self._is_over = True

    def _refuse_to_start_over(self) -> None:
        if self._resumed and self._resumed["user_loop"]["arrays"] is None:
            self.__exit__(None, None, None)  # A run that was complete stays so.
        raise InputError(
            f"The run resumes in epoch {self._next_epoch}, but your loop starts from its first. "
            "Write `for epoch in range(guard.epoch, epochs):`, and keep what else the loop has to "
            "remember, such as its best score, in `guard.state`."
        )

    def _batches(self, epoch: int) -> Iterator[tuple[Any, Any]]:
        """Each batch with its indices, if it has any. A resumed epoch skips those that are done."""
        random = self._recorded.random
        saved = self._resumed["user_loop"]["settings"] if self._resumed else None
        has_ended = bool(self._resumed and self._resumed["user_loop"]["arrays"] is None)
        if saved and (saved["epoch"][0] != epoch or (has_ended and not saved["epoch_steps"])):
            saved = None  # This epoch had not begun.
        if saved:
            random.load_state_dict(saved["epoch"][1])  # So that it is shuffled as it was.
        self._epoch = (epoch, random.state_dict())
        self._is_over = False
        self._epoch_steps = saved["epoch_steps"] if saved else 0
        batches: Iterator[tuple[Any, Any]]
        batches = (
            self._indexed.epoch() if self._indexed else zip(itertools.repeat([]), self._loader)
        )
        deque(itertools.islice(batches, self._epoch_steps), maxlen=0)
        if saved and has_ended:
            random.load_state_dict(saved["random"])  # The saved run ended here.
        return batches

    def _where_it_stands(self) -> dict[str, Any]:
        if self._epoch[0] < 0 and self._position:  # It was resumed, and has not trained since.
            return self._position
        if self._is_over:
            next_epoch = self._epoch[0] + 1, self._recorded.random.state_dict()
            return {"epoch": next_epoch, "epoch_steps": 0}
        return {"epoch": self._epoch, "epoch_steps": self._epoch_steps}

    def _after_restore(self, own: dict[str, Any]) -> None:
        assert self._resumed is not None
        saved = self._resumed["user_loop"]["settings"]
        # Without this flag, a scheduler warns that it was stepped before the optimizer.
        vars(self._run.module.optimizers[0])["_opt_called"] = True
        if saved["epoch_steps"] is None:
            place_in_its_epoch(saved, self.steps, self._loader)
            move_schedulers(self._recorded, own, counts=(saved["epoch"][0], self.steps))
        self._next_epoch = saved["epoch"][0]
        self._position = {key: saved[key] for key in ("epoch", "epoch_steps")}
