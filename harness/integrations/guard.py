"""`harness.Guard`: our step inside the user's own loop, on the batches of their own loader."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from harness.api import check_model, make_settings
from harness.data.indexed_loader import has_indices
from harness.data.loader_source import LoaderSource
from harness.data.recorded_source import RecordedSource
from harness.distributed import DistContext
from harness.integrations.other_modules import OtherModules
from harness.integrations.user_loop import UserLoop, require_supported
from harness.recipe import FunctionTask, Loss
from harness.state.generators import RandomState
from harness.state.objects import ExtraState
from harness.state.parts import optimized_parameters
from harness.state.savepoint import Savepoint
from harness.step.loss_module import LossModule
from harness.step.recorded_settings import RecordedSettings

log = logging.getLogger(__name__)


class Guard(UserLoop):
    """Takes over zero_grad, backward, clipping and the optimizer's step, and heals them.

        with harness.Guard(model, optimizer, loss_fn, loader) as guard:
            for epoch in range(10):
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
        heal: bool | str | Mapping[str, Any] = True,
        clip: float | str | Mapping[str, Any] | None = 1.0,
        precision: str = "fp32",
        seed: int | None = None,
        resume: bool | str | Path | None = False,
        quiet: bool = False,
    ) -> None:
        check_model(model, optimizer)
        require_supported(model)
        self._loader: Any = loader
        trainer = {"device": (device := next(model.parameters()).device), "precision": precision}
        settings = make_settings(seed or 0, {}, None, clip, trainer, heal)
        source, random = RecordedSource("batch"), RandomState(device)
        if has_indices(loader):
            source = LoaderSource(loader, settings.heal.max_recorded_mb * 2**20)
            random = RandomState(device, source.generators)
        recorded = RecordedSettings(model, [optimizer], random, ExtraState())
        others = OtherModules(loss_fn, model)
        task = FunctionTask(model, others.watched_loss() if others.modules else loss_fn)
        module = LossModule(task, optimizer, recorded, settings, DistContext())
        module.guards_recurrent_layers = False
        module.seed = None if seed is None else settings.seed
        # In the model's order, as in a call of `clip_grad_norm_(model.parameters())`.
        order: dict[Any, int] = {p: index for index, p in enumerate(model.parameters())}
        optimized = optimized_parameters(optimizer)
        module.clipper.params = sorted(optimized, key=lambda p: order.get(p, len(order)))
        if others.modules:
            module.state.register(other_modules=others)
            module.savepoint = Savepoint(nn.ModuleList([model, others.modules]))
        super().__init__("Guard", module, source, recorded, settings, run_dir, heal, resume, quiet)
        self._epochs = itertools.count()
        # The running epoch's number, and the generators at its start.
        self._epoch = -1, recorded.random.state_dict()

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

    def __iter__(self) -> Iterator[float]:
        """One pass over the loader. Yields each step's loss, after its update."""
        self._require_open()
        for indices, batch in self._noting_errors(next(self._epochs)):
            self._require_open()
            done = self._resumed["user_loop"]["losses"] if self._resumed else []
            if self.steps < len(done):
                self.losses.append(done[self.steps])
            else:
                batch = self._rejoin(batch) if self._resumed else batch
                if isinstance(self._source, LoaderSource):
                    self._source.add_indexed(indices, batch)
                else:
                    self._source.add(batch, batch)
                self._take_step()
            yield self.losses[-1]
            self._take_up_generators()

    def _noting_errors(self, epoch: int) -> Iterator[tuple[Any, Any]]:
        """The loop may catch a loader's error and go on. If it does not, the run has failed."""
        try:
            with self._reading():
                batches = self._batches(epoch)
            while True:
                with self._reading():
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch
        except Exception as error:
            self._read_error = error
            raise

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self._run.watchdog.watching(), self._source.waiting():
            yield

    def _batches(self, epoch: int) -> Iterator[tuple[Any, Any]]:
        """Each batch with its indices, if it has any. After a resume, also those that are done."""
        source, random = self._source, self._recorded.random
        saved_epoch, saved_random = self._saved("epoch") or (-1, {})
        self._take_up_generators()
        if epoch == saved_epoch:
            random.load_state_dict(saved_random)  # So that it is shuffled as it was.
        self._epoch = epoch, random.state_dict()
        if not isinstance(source, LoaderSource):
            return zip(itertools.repeat(None), self._loader)
        if epoch < saved_epoch:  # Its batches are all done, so there is no need to load them.
            return zip(self._loader.batch_sampler, itertools.repeat(None))
        return source.indexed.epoch()

    def _take_up_generators(self) -> None:
        """Where the saved run ended, go on with the generators that it ended with."""
        saved = self._resumed and self._resumed["user_loop"]
        if saved and saved["arrays"] is None and self.steps == len(saved["losses"]):
            self._recorded.random.load_state_dict(self._saved("random"))

    def _saved(self, name: str) -> Any:
        return self._resumed and self._resumed["user_loop"]["settings"][name]

    def _capture(self) -> dict[str, Any]:
        return super()._capture() | {"epoch": self._epoch}

    def _after_restore(self, own: dict[str, Any]) -> None:
        """The loop starts over, so that its scheduler and its epochs arrive where they were."""
        self._recorded.load_state_dict(own)
        self.losses = []
        # Without this flag, a scheduler warns that it was stepped before the optimizer.
        vars(self._run.module.optimizers[0])["_opt_called"] = True
