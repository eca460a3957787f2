"""When validation fails, the blame goes to the model, the metric or the samples, as is true."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.tasks.metric_names import known_mode
from tests import helpers
from tests.healing.test_innocence import ranking
from tests.helpers import Blobs, failure_of, fit, loss_fn, summary_of


class MaskedInEval(nn.Linear):
    """In eval mode, the rows whose first value is above `limit` are masked entirely."""

    def __init__(self, limit):
        super().__init__(8, 4)
        self.limit = limit

    def forward(self, x):
        logits = super().forward(x)
        if self.training:
            return logits
        return logits.masked_fill(x[:, :1] > self.limit, -math.inf).softmax(-1)


def test_a_model_that_gives_only_nan_in_eval_mode_has_failed():
    report, manifest = failure_of(model=MaskedInEval(-math.inf), valid=Blobs(40))
    assert (manifest["cause"], manifest["finding"]["operation"]) == ("evaluation", "softmax")
    assert "the model is at fault, in eval mode" in report
    assert (manifest["suspects"], summary_of("failed")["warnings"]) == ([], [])
    replayed = harness.replay("failed", MaskedInEval(-math.inf), loss_fn)
    assert (replayed.reproduced, replayed.finding.operation) == (True, "softmax")


def test_if_it_does_so_for_a_few_samples_the_warning_blames_the_model():
    (warning,) = fit(model=MaskedInEval(2.5), valid=Blobs(40), max_steps=20).warnings
    assert "the model is at fault, in eval mode. It arises in softmax" in warning


def test_validation_data_that_is_all_nan_is_not_held_against_the_model():
    report, manifest = failure_of(valid=Blobs(8, dict.fromkeys(range(8), helpers.nan_input)))
    assert manifest["cause"] is None
    assert "how the validation data is prepared" in report


def test_validation_data_in_the_order_of_its_classes_stops_no_run():
    blobs = Blobs(64)
    valid = sorted(zip(blobs.x, blobs.y, strict=True), key=lambda pair: int(pair[1]))
    (warning,) = fit(ranking, valid=valid, max_steps=5).warnings
    assert "the batches' make-up. Shuffle the validation data." in warning


def test_a_metric_that_is_nan_is_named():
    def metrics(model, batch):
        return {"recall": (batch[1] == 9).sum() / (batch[1] == 9).sum()}

    (warning,) = fit(valid=Blobs(40), metrics_fn=metrics, max_steps=20).warnings
    assert "recall is NaN for 40 of 40" in warning
    assert "It arises in div" in warning


def test_validation_leaves_no_trace_in_a_buffer():
    class Centre(nn.Linear):
        def forward(self, x):
            self.mean.lerp_(x.mean(0), 0.01)
            return super().forward(x - self.mean)

    def run(**options):
        torch.manual_seed(0)
        model = Centre(8, 4)
        model.register_buffer("mean", torch.zeros(8))
        return fit(model=model, max_steps=40, **options)

    validated = run(valid=Blobs(64, {20: helpers.nan_input}))
    assert validated.weights_sha256 == run().weights_sha256
    assert validated.warnings[0].startswith("1 validation sample")


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss wer val/CER rmse nll ppl mape fid top1_error mseloss bpc val_per"),
        ("max", "accuracy acc5 top1 f1 macro_f1 mAP auc miou dice bleu psnr r2 acc_per_class"),
        (None, "certainty quality neg_log_likelihood"),
    ],
)
def test_the_usual_names_say_which_way_is_better(mode, names):
    assert {name: known_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("name", "mode"), [("rmse", "auto"), ("misfit", "min")])
def test_the_best_checkpoint_has_the_lowest_error(name, mode):
    def metrics(model, batch):
        return {name: F.mse_loss(model(batch[0]).softmax(1), F.one_hot(batch[1], 4)).sqrt()}

    run = fit(valid=Blobs(64), metrics_fn=metrics, best_metric=name, best_mode=mode, lr=1e-3)
    assert run.best["step"] == run.steps


def test_an_unknown_name_is_refused_before_anything_is_written():
    with pytest.raises(harness.InputError, match=r"best_mode.*min or max.*'misfit'"):
        fit(valid=Blobs(8), best_metric="misfit", run_dir="run")
    assert not Path("run").exists()


def test_numpy_and_torch_draw_different_numbers_for_a_sample():
    pairs = []

    def note(x, y):
        pairs.append((np.random.randint(2**32, dtype=np.uint32) % 2**24, torch.rand(()) * 2**24))
        return x, y

    class Drawing:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return note(torch.ones(8) * index, index % 4)

    fit(data=Drawing(), max_steps=1)
    assert len(pairs) >= 16
    assert all(of_numpy != of_torch for of_numpy, of_torch in pairs)


def test_an_error_for_every_validation_sample_is_raised_as_it_is_with_its_cause():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(valid=Blobs(8, dict.fromkeys(range(8), helpers.wrong_shape)), run_dir="run")
    assert helpers.log_of("run", "incidents")[-1]["evidence"]["cause"] == "evaluation"


def test_while_no_word_is_right_the_characters_choose_the_best():
    scores = iter([(1.0, 1.0), (1.04, 0.7), (0.99, 0.8)])

    def metrics(model, batch):
        return dict(zip(("wer", "cer"), next(scores), strict=True))

    options = {"best_metric": "wer", "validate_every_steps": 2, "max_steps": 6}
    assert fit(valid=Blobs(8), metrics_fn=metrics, **options).best["step"] == 4
