"""A record of the user's loop, from which its steps can be taken again.

The trainer computes a step's batch and LR from its number. Here both are looked up instead.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from harness import nest
from harness.data.order import Order
from harness.data.samples import DatasetSamples, Draw, Layout, Samples
from harness.engine.outcome import Outcome
from harness.engine.passes import Conditions
from harness.engine.step import Engine

READ_AHEAD_BATCHES = 4  # So that even the first batch has others to be compared with.


class KeptBatches(Samples):
    """The recent batches of a source that cannot rewind. Each counts as one sample."""

    def __init__(self) -> None:
        self.kept: dict[int, Any] = {}
        self.count = 0

    def __len__(self) -> int:
        return self.count

    def keep(self, batch: Any) -> int:
        self.kept[self.count] = nest.host_copy(batch)
        self.count += 1
        return self.count - 1

    def load(self, index: int, augment: bool) -> Any:
        return nest.host_copy(self.kept[index])  # The loss may change it in place.

    def collate(self, items: list[Any]) -> Any:
        return items[0]

    def id(self, index: int) -> str:
        return f"batch {index}"


class RecordedOrder(Order):
    """The batches that the user's loader has chosen."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.samples: Samples = KeptBatches()
        indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if indexed and self.loader.batch_sampler is not None:
            self.samples = DatasetSamples(self.loader.dataset, self.loader.collate_fn)
        self.batch_size = self.accumulate = self.processes = self.steps_per_epoch = 1
        self.samples_per_step = 1
        self.batches: list[tuple[int, list[int]]] = []  # By step: its epoch and its samples.
        self._epochs_begun = itertools.count()

    def layout(self, step: int) -> Layout:
        if not 0 <= step < len(self.batches):
            return []
        epoch, indices = self.batches[step]
        return [[Draw(index, epoch) for index in indices]]

    def deal(self, layout: Layout, rank: int, ranks: int) -> Layout:
        return layout  # A guard has one process.

    def epoch(self, step: int) -> Iterator[None]:
        """Go through the loader once from `step`, and yield whenever the next step is on record."""
        del self.batches[step:]  # What an earlier pass left untouched.
        epoch = next(self._epochs_begun)
        if isinstance(self.samples, KeptBatches):
            for count, batch in enumerate(self.loader):
                self.batches.append((epoch, [self.samples.keep(batch)]))
                if count >= READ_AHEAD_BATCHES:
                    step += 1
                    yield
        else:
            self.batches += [(epoch, list(map(int, batch))) for batch in self.loader.batch_sampler]
            self.samples_per_step = max((len(b) for _, b in self.batches[step:]), default=1)
        yield from itertools.repeat(None, len(self.batches) - step)

    def forget_before(self, step: int) -> None:
        if isinstance(self.samples, KeptBatches) and step < len(self.batches):
            first = self.batches[step][1][0] - READ_AHEAD_BATCHES
            self.samples.kept = {i: batch for i, batch in self.samples.kept.items() if i >= first}


class Setting(NamedTuple):
    """What the user's loop may change between steps."""

    groups: list[dict[str, Any]]  # The optimizer's hyperparameters.
    training: list[bool]  # By module.
    trainable: list[bool]  # By parameter.


class RecordedEngine(Engine):
    """Each step runs with the optimizer and the model set as the user's loop had them then."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.total_steps = 0  # The run is as long as the user's loop has made it so far.
        self.settings: list[Setting] = []
        self.schedule = lambda step: float(self.settings[step].groups[0]["lr"])
        self._modules = list(self.model.modules())

    def setting(self) -> Setting:
        return Setting(
            [{k: v for k, v in g.items() if k != "params"} for g in self.optimizer.param_groups],
            [module.training for module in self._modules],
            [param.requires_grad for param in self._params],
        )

    def adopt(self, setting: Setting) -> None:
        for group, values in zip(self.optimizer.param_groups, setting.groups, strict=False):
            group.update(values)
        for module, training in zip(self._modules, setting.training, strict=True):
            if module.training != training:
                module.training = training
        for param, trainable in zip(self._params, setting.trainable, strict=True):
            param.requires_grad_(trainable)

    def extend(self) -> None:
        """Admit one more step. What has not changed since the last one is stored once."""
        pairs = zip(now := self.setting(), self.settings[-1] if self.settings else now, strict=True)
        self.settings.append(Setting._make(old if old == new else new for new, old in pairs))
        self.base_lrs[0] = max(self.base_lrs[0], self.schedule(-1))
        self.total_steps += 1

    def compute(
        self, layout: Layout | None = None, conditions: Conditions | None = None
    ) -> Outcome:
        self.adopt(self.settings[self.state.step])
        return super().compute(layout, conditions)

    def set_lrs(self, step: int, backoff: float) -> None:
        for group, own in zip(self.optimizer.param_groups, self.settings[step].groups, strict=True):
            group.update(own, lr=own["lr"] * backoff)

    def restore_lrs(self) -> None:
        """The guard does that after every step."""
