"""The recipes, their drills and the commands, on the device."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.cli import main
from tests.cli.test_drills import CAUSES
from tests.helpers import (
    NARROW_SPEECH,
    TINY_SPEECH,
    TINY_VISION,
    class_folders,
    clip,
    log_of,
    strict_json,
    train,
)

EXACT = "trainer.deterministic=true", "data.workers=0"
RECIPES = {
    "ctc_speech": ["recipe=ctc_speech", *TINY_SPEECH, *EXACT],
    "vision": ["recipe=vision", *TINY_VISION, "data.batch_size=16", *EXACT],
    "vision_multilabel": ["recipe=vision_multilabel", *TINY_VISION, "data.batch_size=16", *EXACT],
}
IN_FP16 = "overflow", "half_precision"
UNDONE = "nan_gradient", "nan_weight", "blown_layer", "oom_once"
_peaks = {}


def options(recipe, precision):
    length = "trainer.max_steps=30", "data.valid_share=0.02"
    return *RECIPES[recipe], *length, f"trainer.precision={precision}"


@functools.cache
def clean_run(device, recipe, precision):
    return train(*options(recipe, precision), folder="clean", device=device)


def cases():
    """Every drill in each recipe, and in each precision."""
    for number, drill in enumerate(CAUSES):
        for shift, recipe in enumerate(RECIPES):
            precision = ("fp32", "bf16", "fp16")[(number + shift) % 3]
            yield drill, recipe, "fp16" if drill in IN_FP16 else precision


@pytest.mark.one_in(50)
@pytest.mark.parametrize(("drill", "recipe", "precision"), sorted(cases(), key=lambda c: c[1:]))
def test_a_drill_heals_in_the_memory_of_a_healthy_step(drill, recipe, precision, device, request):
    memory = request.getfixturevalue("memory") if device != "mps" else None
    before = memory and memory.held()
    clean = clean_run(device, recipe, precision)
    assert clean["status"] == "completed"
    if memory:
        peak = _peaks.setdefault((recipe, precision), memory.peak() - before)
        memory.restart()
        memory.limit(memory.held() + round(1.1 * peak))
    run = train(*options(recipe, precision), f"drill={drill}", device=device)
    assert set(run["incidents"]) == CAUSES[drill]
    assert (run["lr_scale"] < 1) == (drill == "unstable")
    assert (run["overflows"] > clean["overflows"]) or drill != "overflow"
    if drill in UNDONE:
        assert run["weights_sha256"] == clean["weights_sha256"]
    if drill == "fragile_op":
        assert log_of("run", "incidents")[0]["evidence"]["operation"]["pattern"] == "domain_edge"


@pytest.mark.one_in(3)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_resumes_exactly_and_scores_as_on_the_cpu(recipe, device):
    arguments = *options(recipe, "fp32"), "trainer.checkpoint_every_steps=10"
    whole = train(*arguments, "trainer.average_decay=0.9", device=device)
    Path("run/checkpoints/step-00000030.pt").unlink()
    assert train("resume=run", device=device)["weights_sha256"] == whole["weights_sha256"]
    for each in (device, "cpu"):
        assert main(["evaluate", "run", "--device", each, "--output", each]) == 0
        metrics = strict_json(Path(each, "metrics.json").read_text())["metrics"]
        assert metrics["loss"] == pytest.approx(whole["metrics"]["loss"], rel=1e-2)


@pytest.mark.further
@pytest.mark.parametrize("recipe", RECIPES)
def test_predictions_are_those_of_the_cpu(recipe, device):
    train(*RECIPES[recipe], "trainer.max_steps=3", "trainer.precision=fp32", device=device)
    class_folders("photos", 1)
    file = clip("a.wav")["audio_filepath"] if recipe == "ctc_speech" else "photos/red/0.JPG"
    for each in (device, "cpu"):
        assert main(["predict", "run", file, "--device", each, "--log-probs", each]) == 0
    ours, theirs = (np.load(next(Path(each).glob("*.npy"))) for each in (device, "cpu"))
    np.testing.assert_allclose(ours, theirs, atol=1e-2)
    assert main(["export", "run"]) == 0


def test_a_post_mortem_replays_on_the_device_and_on_the_cpu(device, capsys):
    arguments = *options("vision", "fp32"), "drill=nan_sample", "heal.enabled=false"
    train(*arguments, code=1, device=device)
    bundle = strict_json(Path("run/postmortem/bundle.json").read_text())
    assert (bundle["finding"]["pattern"], bundle["missing"]) == ("non_finite_input", [])
    assert torch.device(bundle["device"]).type == device
    for each in (device, "cpu"):
        assert main(["replay", "run", "--device", each]) == 0


@pytest.mark.further
@pytest.mark.parametrize("model", ["conv_bilstm", "conformer"])
def test_harness_check_tries_the_model_there(model, device, capsys, monkeypatch):
    monkeypatch.setattr("harness.checks.dry_run.OVERFIT_STEPS", 10)
    monkeypatch.setattr("harness.checks.dry_run.STILL_FALLING", 2)
    arguments = f"model={model}", *NARROW_SPEECH, "trainer.max_steps=6", f"trainer.device={device}"
    main(["check", *arguments])
    lines = capsys.readouterr().out.splitlines()
    assert "Checked 6 steps" in lines[-1]
    assert not [line for line in lines if line.startswith(("mistake", "note"))]
