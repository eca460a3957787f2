"""Under the two trainers, too, healing leaves no trace in a program's own state."""

import copy
import math
from collections import defaultdict, deque

import lightning.pytorch as pl
import pytest
import torchmetrics
import transformers
from torch.utils.data import DataLoader

from harness.integrations.transformers import Trainer
from tests.helpers import Blobs, nan_input, unseen
from tests.integrations import strict
from tests.integrations.patterns import outcome
from tests.integrations.test_found_state import assert_same
from tests.integrations.trainers import Module, Wrapped, arguments, collate, lightning_trainer


class Learner(Module):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
        self.played, self.ended, self.recent, self.scores = 0, 0, deque(maxlen=9), []

    def training_step(self, batch, batch_idx):
        self.played += 1
        self.recent.append(self.ended / 1000)
        logits = self.model(batch[0] + sum(self.recent))
        self.accuracy(logits, batch[1])
        distance = (logits - self.teacher(batch[0])).square().mean()
        distance *= self.trainer.callback_metrics.get("score", 1)
        return super().training_step(batch, batch_idx) + distance / self.played

    def on_train_batch_end(self, *arguments):
        self.ended += 1
        for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            old.data.mul_(0.9).add_(new.data, alpha=0.1)

    def on_train_epoch_end(self):
        self.scores.append(self.accuracy.compute().item())
        self.log("score", self.scores[-1])
        self.accuracy.reset()


class AveragesInTheStep(pl.Callback):
    def on_train_start(self, trainer, module):
        self.weights, self.updates = copy.deepcopy(module.model.state_dict()), 0

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.updates += 1
        for name, weight in module.model.named_parameters():
            self.weights[name].lerp_(weight.detach(), 0.1)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("accumulate", [3, 1])
def test_a_lightning_module_with_counters_a_teacher_and_an_average(accumulate):
    def run(healed, **options):
        pl.seed_everything(0)
        module, average = Learner(), pl.callbacks.EMAWeightAveraging(decay=0.9)
        callbacks = [average, inside := AveragesInTheStep()]
        options |= {"max_epochs": 6, "accumulate_grad_batches": accumulate, "callbacks": callbacks}
        (trainer := lightning_trainer(healed, **options)).fit(module, DataLoader(Blobs(), 16))
        return trainer, outcome(
            [module, module.played, module.ended, module.scores, inside.weights, inside.updates]
        )

    with strict.strictly(rollback_every=11):
        trainer, healed = run(True, **strict.OPTIONS)
    assert_same(healed, run(False)[1], tolerance=1e-6)
    assert set(trainer.summary.incidents) == {"transient", "corrupt_state"}


class KeepsMetrics(transformers.Trainer):
    """As the trainers of TRL do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._metrics, self._samples = {"train": defaultdict(list)}, 0

    def compute_loss(self, model, inputs, **kwargs):
        self._samples += len(inputs["x"])
        self._metrics["train"]["size"].append(inputs["x"].abs().mean().item())
        return super().compute_loss(model, inputs, **kwargs)

    def log(self, logs, *args):
        logs |= {"sizes": self._metrics["train"]["size"], "samples": self._samples}
        self._metrics["train"].clear()
        super().log(logs, *args)


def test_a_trainer_that_keeps_running_metrics():
    class Healed(Trainer, KeepsMetrics):
        pass

    def run(kind, **options):
        args = arguments(max_steps=40, gradient_accumulation_steps=2, logging_steps=4)
        (trainer := kind(Wrapped(), args, collate, Blobs(), **options)).train()
        rows = [
            (row["sizes"], row["samples"]) for row in trainer.state.log_history if "sizes" in row
        ]
        return trainer, outcome([trainer.model, rows])

    with strict.strictly(rollback_every=11):
        trainer, healed = run(Healed, **strict.OPTIONS)
    assert_same(healed, run(KeepsMetrics)[1])
    assert set(trainer.summary.incidents) == {"transient", "corrupt_state"}


def test_a_callbacks_average_survives_a_weight_that_breaks_just_before_it():
    class Averages(pl.Callback):
        def __init__(self, strike):
            self.strike = strike

        def on_train_start(self, trainer, module):
            self.weights = {name: w.detach().clone() for name, w in module.named_parameters()}

        def on_train_batch_end(self, trainer, module, *arguments):
            module.model[0].weight.data[0, 0] *= self.strike if trainer.global_step == 33 else 1
            pairs = module.named_parameters()
            self.weights = {name: self.weights[name].lerp(w.detach(), 0.1) for name, w in pairs}

    def run(healed, strike):
        pl.seed_everything(0)
        trainer = lightning_trainer(healed, max_epochs=3, callbacks=[average := Averages(strike)])
        trainer.fit(module := Module(), DataLoader(Blobs(), 16))
        return outcome([module, average.weights])

    assert_same(run(True, math.nan), run(False, 1), tolerance=1e-6)


def test_a_callback_that_changes_the_modules_state_is_a_part_of_the_step():
    class Scores(pl.Callback):
        def on_after_backward(self, trainer, module):
            module.importance.append(module.model[0].weight.grad.norm().item())

    class Scored(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + sum(self.importance) / 100)

    def run(healed, **options):
        pl.seed_everything(0)
        (module := Scored()).importance = []
        trainer = lightning_trainer(healed, max_epochs=2, callbacks=[Scores()], **options)
        trainer.fit(module, DataLoader(Blobs(), 16))
        return outcome([module, module.importance])

    with strict.strictly(rollback_every=11):
        healed = run(True, **strict.OPTIONS)
    assert_same(healed, run(False))


def test_a_batch_without_its_bad_sample_still_gets_the_changes_of_on_train_batch_start():
    class Shifts(Module):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].add_(100)

        def training_step(self, batch, batch_idx):
            lowest().append(batch[0].nan_to_num(100).min().item())
            return super().training_step([batch[0] - 100, batch[1]], batch_idx)

    lowest, trainer = unseen([]), lightning_trainer(True, max_epochs=1)
    trainer.fit(Shifts(), DataLoader(Blobs(spoil={70: nan_input}), 16))
    assert (trainer.summary.quarantined, min(lowest()) > 90) == (1, True)
