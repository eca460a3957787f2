"""The five founding cases reach their right outcome."""

import sys
from pathlib import Path

import pytest

import harness
from examples import (
    bce_assertion,
    growing_weights,
    infeasible_ctc,
    masked_softmax,
    own_loop,
    wrong_labels,
)
from tests.helpers import ROOT, log_of, summary_of, train


def report_of(example):
    with pytest.raises(harness.TrainingFailed) as caught:
        example.main()
    return caught.value.postmortem, (caught.value.postmortem / "report.md").read_text()


def test_wrong_labels():
    run = wrong_labels.main()
    assert (run.status, run.lr_scale) == ("healed", 1)
    assert run.incidents == {"bad_sample": 3, "out_of_memory": 1}
    assert sorted(row["id"] for row in log_of(run, "quarantine")) == list(wrong_labels.WRONG)


@pytest.mark.further
def test_infeasible_ctc(capsys):
    assert infeasible_ctc.main() == 0
    (folder,) = Path("runs/ctc_speech").iterdir()
    run = summary_of(folder)
    assert (run["quarantined"], run["metrics"]["infeasible"]) == (4, 1)
    assert run["incidents"] == {"transient": 1}
    assert capsys.readouterr().out.count("CTC kernel: ") == 1


def test_masked_softmax():
    folder, report = report_of(masked_softmax)
    verdict = report.splitlines()[:5]
    assert "softmax (forward) in pool, at" in verdict[2]
    assert all(int(i) % 5 == 0 for i in verdict[3].split(": ")[1].split(" and")[0].split(", "))
    assert "weights = F.softmax(scores, dim=-1)" in report
    assert "rows all -inf" in report
    assert harness.replay(folder, masked_softmax.Classifier(), masked_softmax.loss_fn).reproduced


def test_growing_weights():
    folder, report = report_of(growing_weights)
    reason = report.splitlines()[1]
    assert "Weights change outside the optimizer step" in reason
    assert "0.weight x" in reason
    assert "2.weight x" in reason
    assert "layer.weight.data.mul_" in report
    assert summary_of(folder.parent)["steps"] < 50


@pytest.mark.further
def test_bce_assertion():
    too_high, glitch = bce_assertion.main()
    assert "between 0 and 1" in log_of(too_high, "incidents")[0]["symptom"]
    assert too_high.incidents == {"divergence": 1}
    assert log_of(too_high, "metrics")[-1]["loss"] < 0.1
    assert (glitch.incidents, glitch.lr_scale) == ({"transient": 1}, 1)


def test_own_loop():
    assert own_loop.main().incidents == {"bad_sample": 1}


@pytest.mark.further
def test_own_model_and_recipe(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/own")
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    own = "--config-dir", str(ROOT / "examples/own/conf")
    assert train(*own, "recipe=curve", "drill=nan_sample")["metrics"]["loss"] < 0.01
    run = train(*own, "recipe=vision", "model=perceptron", "trainer.max_steps=2", folder="b")
    assert run["status"] == "completed"
    del sys.modules["mine"]
