import os
import signal
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import harness
from harness.state.checkpoints import load_checkpoint
from tests import helpers
from tests.helpers import Blobs, accuracy, fit, log_of, loss_fn, make_model, on_calls, summary_of

EVERYTHING = {"schedule": "cosine", "clip": "adaptive", "average_decay": 0.9, "accumulate": 2}


def ctrl_c(model, batch):
    os.kill(os.getpid(), signal.SIGINT)
    return loss_fn(model, batch)


def test_a_run_learns_and_leaves_its_folder():
    model = make_model()
    run = fit(model=model, valid=Blobs(101, seed=1), metrics_fn=accuracy)
    assert (run.status, run.steps, run.extra_steps, run.warnings) == ("completed", 120, 0, [])
    assert run.metrics["accuracy"] > 0.75
    assert summary_of(run.run_dir) == asdict(run)
    assert {path.name for path in Path(run.run_dir).iterdir()} == {
        *("summary.json", "metrics.jsonl", "incidents.jsonl", "quarantine.jsonl"),
        *("config.yaml", "checkpoints", "tensorboard", ".lock"),
        *("report.html", "previews.json", "record.json", "spreads.json"),
    }
    valid = [row for row in log_of(run, "metrics") if row["split"] == "valid"]
    assert [row["step"] for row in valid] == [20, 40, 60, 80, 100, 120]
    best = load_checkpoint(Path(run.run_dir, "checkpoints", "best.pt"))
    assert best["step"] == run.best["step"] == min(valid, key=lambda row: row["loss"])["step"]
    assert best["weights"].keys() == model.state_dict().keys()


@pytest.mark.further
@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_healing_validation_and_workers_do_not_change_the_weights(options):
    variants = {}, {"heal": False}, {"valid": Blobs(40)}, {"workers": 2}
    assert len({fit(**options, **variant).weights_sha256 for variant in variants}) == 1
    assert fit(**options, seed=1).weights_sha256 != fit(**options).weights_sha256


@pytest.mark.further
@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 2), (0, 2)])
def test_a_run_stopped_mid_epoch_resumes_to_the_same_weights(before, after):
    with pytest.raises(KeyboardInterrupt):
        fit(on_calls({66}, ctrl_c), run_dir="run", workers=before, **EVERYTHING)
    assert (summary_of("run")["status"], summary_of("run")["steps"]) == ("interrupted", 34)
    resumed = fit(resume="run", workers=after, **EVERYTHING)
    assert (resumed.status, resumed.extra_steps) == ("completed", 0)
    assert resumed.weights_sha256 == fit(**EVERYTHING).weights_sha256


@pytest.mark.further
def test_quarantine_and_backoff_survive_a_resume():
    def run(**options):
        return fit(data=Blobs(spoil={5: helpers.nan_input}), lr=10.0, **options)

    first = run(max_steps=90, run_dir="run")
    assert first.lr_scale < 1
    resumed, unbroken = run(max_steps=150, resume="run"), run(max_steps=150)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.incidents == {"bad_sample": 1, "divergence": 1}
    assert len(log_of(resumed, "incidents")) == 2


@pytest.mark.further
def test_a_new_lr_on_resume_wins_over_the_backoff():
    fit(lr=10.0, max_steps=90, run_dir="run")
    resumed = fit(lr=0.002, resume="run")
    assert (resumed.lr_scale, log_of(resumed, "metrics")[-1]["lr"]) == (1, 0.002)


@pytest.mark.further
def test_a_rollback_just_after_a_resume_reaches_back_beyond_it():
    fit(max_steps=105, run_dir="run")
    resumed = fit(on_calls({2}, helpers.nan_weight), resume="run")
    assert log_of(resumed, "incidents")[0]["evidence"]["rolled_back_to"] == 50
    assert resumed.weights_sha256 == fit().weights_sha256


@pytest.mark.parametrize(
    ("change", "message"),
    [({"data": Blobs(300)}, "training data"), ({"model": nn.Linear(8, 4)}, "the model")],
)
def test_resume_says_what_differs_and_overwrites_nothing(change, message):
    first = fit(max_steps=5, run_dir="run")
    with pytest.raises(harness.InputError, match=message):
        fit(resume="run", **change)
    assert summary_of("run") == asdict(first)


def test_early_stopping():
    scores = iter([0.1, 0.5, 0.4, 0.5, 0.9])
    run = fit(
        valid=Blobs(8),
        metrics_fn=lambda model, batch: {"f1": next(scores)},
        best_metric="f1",
        patience=2,
        validate_every_steps=7,
    )
    assert (run.status, run.steps, run.best["step"]) == ("completed", 28, 14)


def test_a_bad_validation_sample_is_reported():
    run = fit(valid=Blobs(40, {7: helpers.unreadable}), max_steps=10)
    assert run.warnings == [
        "1 validation sample(s) could not be scored, and count as errors: "
        "7 (OSError: image file is truncated)"
    ]


def test_a_nan_validation_sample_does_not_spoil_the_score():
    run = fit(valid=Blobs(40, {7: helpers.nan_input}), max_steps=10)
    assert run.metrics["loss"] < 2
    assert "7 (its loss is NaN)" in run.warnings[0]


def test_samples_can_be_excluded_on_resume():
    fit(max_steps=10, run_dir="run")
    Path("more.jsonl").write_text('{"id": 3}')
    resumed = fit(resume="run", exclude="more.jsonl")
    assert log_of(resumed, "quarantine") == [{"id": 3, "reason": "excluded", "step": 10}]


def test_layers_frozen_by_the_user_stay_frozen():
    model = make_model()
    model[1].eval()
    fit(model=model, valid=Blobs(16), max_steps=30)
    assert model[1].num_batches_tracked == 0


def test_tensorboard_keeps_the_curve_that_led_to_a_rollback():
    run = fit(on_calls({91}, helpers.nan_weight), valid=Blobs(16), validate_every_steps=50)
    board = EventAccumulator(f"{run.run_dir}/tensorboard").Reload()
    names = "train/loss", "train/lr", "health/grad_norm", "health/lr_scale", "layer_update/0.weight"
    wanted = {*names, "valid/loss", "incidents/corrupt_state"}
    assert wanted <= set(board.Tags()["scalars"])
    points = board.Scalars("train/step")
    assert [p.step for p in points] == list(range(10, 170, 10))
    assert [p.value for p in points] == [*range(10, 100, 10), *range(60, 130, 10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"max_step": 5}, "no setting 'max_step'"),
        ({"precision": "half"}, "one of auto, fp32"),
        ({"heal": "always"}, "heal.policy"),
        ({"device": "abacus"}, "not available"),
        ({"data": 5}, "map-style"),
        ({"resume": "nowhere"}, "no run in"),
        ({"optimizer": torch.optim.SGD(make_model().parameters())}, "none of this model's"),
        ({"patience": 2}, "need validation data"),
        ({"valid": Blobs(4), "metrics_fn": lambda model, batch: 0.5}, "a dict by metric name"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(harness.InputError, match=message):
        fit(**options)


def test_the_optimizer_keeps_its_own_lr():
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fit(model=model, optimizer=optimizer, schedule="cosine", max_steps=10)
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("workers", [0, 2])
def test_without_shuffling_every_epoch_has_every_sample_in_order(workers):
    seen = []

    def loss(model, batch):
        seen.append(batch.tolist())
        return model(batch[:, None].float()).mean()

    options = {"data": range(9), "batch_size": 4, "workers": workers, "run_dir": "run"}
    fit(loss, model=nn.Linear(1, 1), max_steps=6, shuffle=False, **options)
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8]] * 2
    with pytest.raises(harness.InputError, match="shuffling changed"):
        fit(loss, model=nn.Linear(1, 1), resume=True, **options)
