"""The five founding cases reach their right outcome."""

import json
import sys
from importlib import resources
from pathlib import Path

import pytest

from examples import own_loop, wrong_labels
from tests.helpers import ROOT, log_of, summary_of, train
from tests.scripts.launch import harness_run, python

EXAMPLES = ROOT / "examples"


def run(name, *arguments, code=0):
    process = harness_run("--run-dir", "run", EXAMPLES / name, *arguments)
    assert process.returncode == code, process.stderr
    return summary_of("run"), process.stdout


def test_wrong_labels():
    assert "out of memory" in python(EXAMPLES / "wrong_labels.py").stderr
    summary, _ = run("wrong_labels.py")
    assert (summary["status"], summary["lr_scale"]) == ("healed", 1)
    assert set(summary["incidents"]) == {"bad_sample", "out_of_memory"}
    assert sorted(row["id"] for row in log_of("run", "quarantine")) == list(wrong_labels.WRONG)


def test_infeasible_ctc():
    summary, _ = run("infeasible_ctc.py")
    assert summary["incidents"] == {"bad_sample": 8, "transient": 1}
    assert sorted(row["id"] for row in log_of("run", "quarantine")) == [40, 170]
    assert log_of("run", "incidents")[0]["evidence"]["operation"]["pattern"] == "infeasible_ctc"


@pytest.mark.further
def test_in_the_recipe_such_clips_never_reach_a_kernel(capsys):
    sample = resources.files("harness.recipes.ctc_speech") / "sample"
    for split in ("train", "valid"):
        rows = list(map(json.loads, (sample / f"{split}.jsonl").read_text().splitlines()))
        for number, row in enumerate(rows):
            row["audio_filepath"] = str(sample / row["audio_filepath"])
            if number % 100 == 0:  # 20 letters a second, for a model that gives 25 frames.
                row["text"] = "e" * round(20 * row["duration"])
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = "data.train=train.jsonl", "data.valid=valid.jsonl"
    summary = train("recipe=ctc_speech", *data, "drill=nan_gradient", "trainer.max_steps=150")
    assert (summary["quarantined"], summary["metrics"]["infeasible"]) == (4, 1)
    assert summary["incidents"] == {"transient": 1}
    assert capsys.readouterr().out.count("CTC kernel: ") == 1


def test_masked_softmax():
    run("masked_softmax.py", code=1)
    report = Path("run/postmortem/report.md").read_text()
    verdict = report.splitlines()[:5]
    assert "softmax (forward) in pool, at" in verdict[2]
    assert all(int(i) % 5 == 0 for i in verdict[3].split(": ")[1].split(" and")[0].split(", "))
    assert "weights = F.softmax(scores, dim=-1)" in report
    assert "rows all -inf" in report
    faulty = harness_run("--replay", "run", EXAMPLES / "masked_softmax.py")
    assert (faulty.returncode, "softmax (forward) in pool" in faulty.stdout) == (1, True)
    source = (EXAMPLES / "masked_softmax.py").read_text()
    Path("masked_softmax.py").write_text(source.replace("-torch.inf", "-1e4"))
    assert harness_run("--replay", "run", "masked_softmax.py").returncode == 0


def test_growing_weights():
    summary, _ = run("growing_weights.py", code=1)
    report = Path("run/postmortem/report.md").read_text()
    reason = report.splitlines()[1]
    assert "Weights change outside the optimizer step" in reason
    assert "0.weight x" in reason
    assert "2.weight x" in reason
    assert "layer.weight.data.mul_" in report
    assert summary["steps"] < 50


@pytest.mark.further
def test_bce_assertion_from_a_high_rate():
    summary, printed = run("bce_assertion.py", "--lr", "10")
    assert "between 0 and 1" in log_of("run", "incidents")[0]["symptom"]
    assert summary["incidents"] == {"divergence": 1}
    assert float(printed.split()[-1]) < 0.1


def test_bce_assertion_from_a_glitch():
    summary, printed = run("bce_assertion.py", "--glitch")
    assert (summary["incidents"], summary["lr_scale"]) == ({"transient": 1}, 1)
    assert printed == python(EXAMPLES / "bce_assertion.py").stdout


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
