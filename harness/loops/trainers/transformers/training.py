"""One call of `train`: hand each window of the trainer's loop to the run."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from accelerate.data_loader import DataLoaderShard
from torch import Tensor

from harness.loops.trainers.link import TrainerLink
from harness.loops.trainers.tracked_loader import Tracker
from harness.loops.trainers.transformers.adapter import TransformersAdapter
from harness.process.shadowing import shadowed
from harness.trainer.options import Heal

TIMINGS = "_runtime", "_per_second", "_preparation_time"


class Training:
    def __init__(self, trainer: Any, run_dir: Path, heal: Heal, saved: Any) -> None:
        self.trainer = trainer
        self.run_dir = run_dir
        self.heal = heal
        self.saved = saved
        self.tracker = Tracker()
        self._loader: Any = None  # If the tracker knows the indices of its batches.
        self.run: TrainerLink | None = None  # From the first batch on.
        self._stack = ExitStack()
        self._fetched: deque[Any] = deque()  # For each batch of the window that is yet to come.
        self._window: list[tuple[Any, Any]] = []
        self._grad_norm: Any = None  # Of the last step that trained.
        self._losses: list[Tensor] = []  # Of that step's batches.

    @contextmanager
    def healing(self) -> Iterator[None]:
        trainer, skip = self.trainer, transformers.trainer.skip_first_batches
        load, fetch = trainer.get_train_dataloader, trainer.get_batch_samples
        observe, end = trainer._maybe_log_save_evaluate, trainer._finalize_training

        def get_batch_samples(*args: Any, **kwargs: Any) -> Any:
            run = self.run or self._open()
            with run.fetching():
                batches, num_items = fetch(*args, **kwargs)
            self._fetched = deque(run.fetched() for _ in batches)
            self._window = []
            return batches, num_items

        def check_first(*args: Any, **kwargs: Any) -> None:
            control = trainer.control
            if self.run and (control.should_evaluate or control.should_training_stop):
                self.run.check(is_last=control.should_training_stop)
            logged = len(trainer.state.log_history)
            observe(*args, **kwargs)
            if self.run:
                self.run.validated(_scores_in(trainer.state.log_history[logged:]))
                self.run.save_if_memory_is_short()

        def close_first(*args: Any, **kwargs: Any) -> Any:
            self._close(None)
            return end(*args, **kwargs)

        try:
            with (
                shadowed(
                    trainer,
                    get_train_dataloader=lambda: self._track(load()),
                    get_batch_samples=get_batch_samples,
                    _maybe_log_save_evaluate=check_first,
                    _finalize_training=close_first,
                ),
                # It makes another loader, for the rest of the epoch that a run resumes in.
                shadowed(transformers.trainer, skip_first_batches=lambda *a: self._track(skip(*a))),
            ):
                yield
        except BaseException as error:
            self._close(error)
            raise

    def _track(self, loader: Any) -> Any:
        tracker = self.tracker
        if type(loader) is DataLoaderShard:
            tracked = loader.base_dataloader = tracker.track(loader.base_dataloader)
        else:
            tracked = loader = tracker.track(loader)
        self._loader = self._loader or tracker.original(tracked)
        return loader

    def _open(self) -> TrainerLink:
        self.adapter = adapter = TransformersAdapter(self.trainer)
        self.run = TrainerLink(
            adapter, self.tracker, self._loader, self.run_dir, self.heal, self.saved
        )
        self._stack.enter_context(adapter.taking_over(lambda model, grad_norm: self._grad_norm))
        self._stack.enter_context(shadowed(self.trainer, training_step=self._training_step))
        return self.run

    def _close(self, error: BaseException | None) -> None:
        with self._stack:
            if self.run:
                self.run.close(error)

    def _training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The whole step runs at its last batch. The trainer adds up what these calls return."""
        assert self.run is not None
        device = self.trainer.args.device
        self._window.append((inputs, self._fetched.popleft()))
        if self._fetched:
            return torch.zeros((), device=device)
        self.adapter.num_items = num_items_in_batch
        while self._window:
            self.run.add(*self._window.pop(0))
        if attempt := self.run.finish_step():
            self._grad_norm, self._losses = attempt.update
        *earlier, last = self._losses or [torch.zeros((), device=device)]
        for loss in earlier:  # One by one, so that its sum is rounded as it would have been.
            self.trainer._tr_loss += loss.nan_to_num(0, 0, 0)
        return last


def _scores_in(entries: list[dict[str, Any]]) -> dict[str, Any]:
    pairs = (pair for entry in entries for pair in entry.items())
    return {k: v for k, v in pairs if k.startswith("eval_") and not k.endswith(TIMINGS)}
