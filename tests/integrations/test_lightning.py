"""What is particular to Lightning."""

import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import harness
from harness.errors import InputError
from harness.integrations.lightning import Trainer
from harness.state.parts import weights_sha256
from tests.helpers import (
    Blobs,
    loss_fn,
    nan_input,
    nan_weight,
    on_calls,
    plain_mlp,
    raising,
)
from tests.integrations.trainers import Gan, Job, Module, lightning_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(module, data=None, healed=True, **options):
    pl.seed_everything(0, verbose=False)
    trainer = lightning_trainer(healed, **{"max_epochs": 3} | options)
    if isinstance(data, pl.LightningDataModule):
        trainer.fit(module, datamodule=data)
    else:
        trainer.fit(module, data or DataLoader(Blobs(), 16, shuffle=True))
    return trainer


class Measured(Module):
    """With a metric, a list of outputs, validation, and a loss that depends on the epoch."""

    def __init__(self, **options):
        super().__init__(**options)
        self.mean = torchmetrics.MeanMetric()
        self.outputs, self.epochs = [], []

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.model, batch) * (1 + self.current_epoch + self.global_step / 100)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_epoch=True)
        self.outputs.append((batch_idx, loss.item()))
        return {"loss": loss, "size": len(batch[0])}

    def on_train_epoch_end(self):
        self.epochs.append(self.outputs.copy())
        self.outputs.clear()

    def validation_step(self, batch, batch_idx):
        self.log("valid", loss_fn(self.model, batch))


class Data(pl.LightningDataModule):
    def __init__(self, spoil=None):
        super().__init__()
        self.spoil = spoil

    def train_dataloader(self):
        return DataLoader(Blobs(spoil=self.spoil), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Blobs(32, seed=1), 16)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return (x + 0.05 * x.roll(1, 0) if self.trainer.training else x), y  # As mixup does.


@pytest.mark.one_in(2)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_metrics_lists_and_validation_see_a_healed_run_as_a_clean_one(accumulate):
    options = {"accumulate_grad_batches": accumulate, "val_check_interval": 7}
    stock = fit(clean := Measured(), Data(), healed=False, **options)
    trainer = fit(module := Measured(loss=on_calls({43}, nan_weight)), Data(), **options)
    assert trainer.summary.incidents == {"corrupt_state": 1}
    assert (weights_sha256(module), module.epochs) == (weights_sha256(clean), clean.epochs)

    def logged(trainer, key):
        return [(row["step"], row[key]) for row in trainer.logger.rows if key in row]

    for key in ("mean_epoch", "valid"):
        assert logged(trainer, key) == logged(stock, key) != []


def test_a_sample_that_spoils_its_neighbour_after_the_transfer_is_named_alone():
    trainer = fit(Measured(), Data({5: nan_input}))
    assert '"id": 5,' in Path(trainer.summary.run_dir, "quarantine.jsonl").read_text()
    assert trainer.summary.quarantined == 1


@pytest.mark.one_in(3)
@pytest.mark.parametrize("fault", [(), {50}, {51}])  # Before its first update, or between its two.
def test_manual_optimisation_with_two_optimizers(fault):
    stock = fit(clean := Gan(), healed=False)
    trainer = fit(gan := Gan(fault), profiler="simple")
    assert (weights_sha256(gan), trainer.global_step) == (weights_sha256(clean), stock.global_step)
    assert trainer.summary.incidents == ({"transient": 1} if fault else {})
    assert [r for r in trainer.logger.rows if "critic" in r] == stock.logger.rows
    assert trainer.summary.warnings == []


def test_manual_optimisation_names_a_bad_sample():
    trainer = fit(Gan(), DataLoader(Blobs(spoil={9: nan_input}), 16, shuffle=True))
    assert (trainer.summary.incidents, trainer.global_step) == ({"bad_sample": 1}, 120)
    assert '"id": 9,' in Path(trainer.summary.run_dir, "quarantine.jsonl").read_text()


def test_a_loss_scalers_overflows_stay_its_own_affair():
    def run(healed, spoil=None):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=10)
        plugin = pl.plugins.precision.MixedPrecision("16-mixed", "cpu", scaler)
        job = Job("lightning", data=Blobs(spoil=spoil), healed=healed, options={"plugins": plugin})
        return job.run()

    job = run(True)
    assert (job.sha, job.summary.status) == (run(False).sha, "completed")
    assert job.summary.overflows > 3
    assert run(True, {3: nan_input}).quarantined == {3}


def test_a_warm_up_in_the_optimizer_step_hook_is_replayed():
    class Warming(Module):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.param_groups[0]["lr"] = 1e-2 * min(1, (self.trainer.global_step + 1) / 40)
            optimizer.step(closure)

    fit(clean := Warming(), healed=False)
    fit(module := Warming(loss=on_calls({30}, nan_weight)))
    assert weights_sha256(module) == weights_sha256(clean)


def test_a_callback_may_unfreeze_layers_into_a_new_group():
    class Tuned(Module):
        def __init__(self, **options):
            super().__init__(plain_mlp(), **options)
            self.backbone = self.model[0]

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-2)

    def run(healed, **options):
        callbacks = [pl.callbacks.BackboneFinetuning(1)]
        return fit(module := Tuned(**options), healed=healed, callbacks=callbacks), module

    trainer, module = run(True, loss=on_calls({45}, nan_weight))
    assert weights_sha256(module) == weights_sha256(run(False)[1])
    assert (trainer.summary.incidents, trainer.summary.warnings) == ({"corrupt_state": 1}, [])


@pytest.mark.further
def test_an_lr_finder_runs_unhealed_before_the_run():
    trainer = lightning_trainer(max_epochs=1)
    module, loader = Module(plain_mlp()), DataLoader(Blobs(1600), 16)
    pl.tuner.Tuner(trainer).lr_find(module, loader, max_lr=1e3, num_training=30)
    assert trainer.summary is None and not Path("harness").exists()
    trainer.fit(module, loader)
    assert trainer.summary.steps == 100


@pytest.mark.further
@pytest.mark.parametrize("epoch", [0, 1])
def test_an_lr_finder_in_mid_training_changes_nothing(epoch):
    class Later(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *args):
            return

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == epoch:
                self.lr_find(trainer, module)

    def run(healed):
        pl.seed_everything(0)
        finder = Later(max_lr=1e3, num_training_steps=30, update_attr=False)
        trainer = lightning_trainer(healed, max_epochs=3, callbacks=[finder])
        trainer.fit(module := Module(plain_mlp()), DataLoader(Blobs(640), 16))
        return trainer, weights_sha256(module)

    trainer, weights = run(True)
    assert (weights, trainer.summary.incidents) == (run(False)[1], {})


def test_several_loaders_are_healed_as_a_stream():
    class Two(Module):
        def training_step(self, batch, batch_idx):
            return sum(loss_fn(self.model, each) for each in batch.values())

    loaders = {"a": DataLoader(Blobs(), 16), "b": DataLoader(Blobs(spoil={35: nan_input}), 16)}
    trainer = fit(Two(), loaders, max_epochs=1)
    assert "batch 2, row 3" in Path(trainer.summary.run_dir, "quarantine.jsonl").read_text()


def test_a_step_that_returns_nothing_is_skipped_as_ever():
    class Skipping(Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 4 == 1 else loss_fn(self.model, batch)

    fit(clean := Skipping(), healed=False)
    assert fit(module := Skipping()).summary.status == "completed"
    assert weights_sha256(module) == weights_sha256(clean)


def test_a_callback_can_read_the_loader_in_mid_epoch():
    class Peeking(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            assert isinstance(trainer.train_dataloader, DataLoader)
            next(iter(trainer.train_dataloader))

    job = Job("lightning", data=Blobs(spoil={3: nan_input}), callbacks=[Peeking()], steps=25)
    assert job.run().quarantined == {3}


def test_a_failed_run_is_not_saved_on_its_exception():
    module = Module(loss=on_calls(range(10, 10**6), nan_weight))
    with pytest.raises(harness.TrainingFailed):
        fit(
            module,
            enable_checkpointing=True,
            callbacks=[pl.callbacks.OnExceptionCheckpoint("saved")],
        )
    assert not list(Path().glob("saved/*"))


def test_a_checkpoint_that_is_asked_for_in_mid_step_waits_for_its_end():
    class Saving(Module):
        def training_step(self, batch, batch_idx):
            if self.global_step == 7:
                self.trainer.save_checkpoint("now.ckpt")
                assert not os.path.exists("now.ckpt")
            return super().training_step(batch, batch_idx)

    fit(Saving(), max_epochs=1)
    saved = torch.load("now.ckpt", weights_only=True)
    assert saved["global_step"] == saved["harness"]["state"]["step"] == 8


@pytest.mark.further
def test_the_last_checkpoint_has_the_weights_of_a_late_rollback():
    trainer = fit(module := Module(plain_mlp(), lr=10), max_epochs=5, enable_checkpointing=True)
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert trainer.summary.lr_scale < 1
    torch.testing.assert_close(saved["state_dict"], module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "fsdp"])
def test_sharding_is_refused_in_one_line(strategy):
    with pytest.raises(InputError, match=f"^Healing does not work with {strategy}[^\n]*$"):
        Trainer(strategy=strategy)


def test_other_steps_that_cannot_be_redone_are_refused():
    class Iterating(Module):
        def training_step(self, dataloader_iter):
            raise AssertionError

    class SecondOrder(Module):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    for module, reason in (Iterating(), "iterator"), (SecondOrder(), "LBFGS"):
        with pytest.raises(InputError, match=reason):
            fit(module)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "make",
    [
        lambda: pl.callbacks.StochasticWeightAveraging(1e-2, 2, annealing_epochs=1, device="cpu"),
        lambda: pl.callbacks.ModelPruning("l1_unstructured", amount=0.1),
    ],
    ids=["SWA with BatchNorm", "pruning"],
)
def test_callbacks_that_rework_the_model_give_the_stock_weights(make):
    fit(clean := Module(), healed=False, callbacks=[make()])
    trainer = fit(module := Module(), callbacks=[make()])
    assert (weights_sha256(module), trainer.summary.status) == (weights_sha256(clean), "completed")


def test_after_ctrl_c_in_a_step_the_last_whole_step_can_be_saved():
    fit(clean := Module(), healed=False, max_steps=25)
    trainer = lightning_trainer(max_epochs=3)
    module = Module(loss=on_calls({25}, raising(KeyboardInterrupt())))
    pl.seed_everything(0, verbose=False)
    with pytest.raises(SystemExit):
        trainer.fit(module, DataLoader(Blobs(), 16, shuffle=True))
    trainer.save_checkpoint("now.ckpt")
    saved = torch.load("now.ckpt", weights_only=True)
    assert saved["global_step"] == saved["harness"]["state"]["step"] == 25
    torch.testing.assert_close(saved["state_dict"], clean.state_dict(), rtol=0, atol=0)


def test_a_second_fit_goes_on_from_the_first():
    loader = DataLoader(Blobs(spoil={3: nan_input}), 16, shuffle=True)
    trainer = fit(module := Module(), loader, max_epochs=1)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, loader)
    assert (trainer.summary.steps, trainer.summary.incidents) == (60, {"bad_sample": 1})


@pytest.mark.further
def test_a_loss_whose_weight_rises_is_not_taken_for_one_that_never_fell():
    class Annealed(Module):
        def training_step(self, batch, batch_idx):
            return self.loss(self.model, batch) * (0.1 + self.global_step / 60)

    assert not any("learned little" in text for text in fit(Annealed()).summary.warnings)
    assert any("learned little" in text for text in fit(Annealed(lr=1e-9)).summary.warnings)
