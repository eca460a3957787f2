import json
import shutil
import subprocess
import sys
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from harness.cli import main
from tests.helpers import (
    TINY_SPEECH,
    TINY_VISION,
    class_folders,
    clip,
    table_of,
    train,
    write_manifest,
)

VISION = ["recipe=vision", *TINY_VISION, "data.train=photos", "data.valid=photos"]
SPEECH = [*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl"]


def speech_data(texts=("a b", "ba", "b ab")):
    write_manifest("m.jsonl", [clip(f"{n}.wav", texts[n % 3], 0.6 + n / 10) for n in range(9)])


def evaluated(number=1):
    folder = Path(f"run/evaluations/{number}")
    return json.loads((folder / "metrics.json").read_text())["metrics"], table_of(
        folder / "samples.csv"
    )


def test_evaluate_reproduces_the_runs_figures_and_jiwers():
    options = "trainer.max_steps=4", "trainer.validate_every_steps=1", "trainer.average_decay=0.9"
    run = train(*TINY_SPEECH, *options)
    assert main(["evaluate", "run"]) == main(["evaluate", "run", "--best"]) == 0
    metrics, rows = evaluated()
    assert (metrics, evaluated(2)[0]) == (run["metrics"], run["best"]["metrics"])
    said, heard = ([row[key] for row in rows] for key in ("label", "prediction"))
    assert (metrics["wer"], metrics["cer"]) == (jiwer.wer(said, heard), jiwer.cer(said, heard))


def test_evaluate_on_new_data_needs_no_training_data_and_counts_what_is_unusable():
    class_folders("photos")
    train(*VISION, "trainer.max_steps=60")
    shutil.move("photos", "new = photos")
    Path("new = photos/red/0.JPG").write_text("")
    assert main(["evaluate", "run", "new = photos"]) == 0
    metrics, rows = evaluated()
    assert (metrics["accuracy"], metrics["recall/red"]) == (0.95, 0.9)
    assert [row["id"] for row in rows if row["problem"]] == ["red/0.JPG"]
    assert main(["evaluate", "run", "new = photos", "--output", "run/evaluations/1"]) == 2


@pytest.mark.parametrize("recipe", ["conv_bilstm", "conformer", "vision", "vision_multilabel"])
def test_predict_and_an_export_that_torch_alone_loads_agree(recipe, capsys):
    if recipe.startswith("vision"):
        class_folders("photos")
        file, options = "photos/red/2.JPG", [*VISION, f"recipe={recipe}"]
        value = torch.tensor(np.asarray(Image.open(file))).permute(2, 0, 1)[None] / 255
    else:
        speech_data()
        file, options = "7.wav", [*SPEECH, f"model={recipe}"]
        value = torch.from_numpy(soundfile.read(file, dtype="float32")[0])
    train(*options, f"trainer.max_steps={80 if 'vision' in recipe else 10}")
    capsys.readouterr()
    assert main(["predict", "run", file, "missing", "--log-probs", "out"]) == 1
    printed = capsys.readouterr()
    assert printed.out.startswith(f"{file}\t{'red' if 'vision' in recipe else ''}")
    assert "missing" in printed.err
    index = json.loads(Path("out/index.json").read_text())
    log_probs = torch.from_numpy(np.load(f"out/{index['files'][file]}"))
    assert log_probs.shape[-1] == len(index["outputs"])

    assert main(["export", "run"]) == 0
    if recipe == "conv_bilstm":
        torch.save(value, "in.pt")
        script = (
            "import sys, torch; sys.modules.update(harness=None, torchaudio=None);"
            "model = torch.export.load('run/export/model.pt2').module();"
            "torch.save(model(torch.load('in.pt')), 'o.pt')"
        )
        subprocess.run([sys.executable, "-c", script], check=True)
        exported = torch.load("o.pt")
    else:
        exported = torch.export.load("run/export/model.pt2").module()(value)
    tolerance = 0.2 if recipe == "conformer" else 1e-4  # Its convolutions see a batch's padding.
    torch.testing.assert_close(exported.squeeze(0), log_probs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("recipe", ["speech", "vision"])
def test_a_new_run_starts_from_the_weights_with_other_outputs(recipe, capsys):
    speech_data()
    class_folders("photos")
    options = SPEECH if recipe == "speech" else VISION
    train(*options, "trainer.max_steps=5")
    speech_data(("b c", "cd", "b"))
    Path("photos/blue").rename("photos/sky")
    train(*options, "init_from=run", "trainer.max_steps=1", folder="next")
    old = torch.load("run/checkpoints/step-00000005.pt")
    new = torch.load("next/checkpoints/step-00000000.pt")
    before, after = (saved["state"]["model"]["weights"] for saved in (old, new))
    assert all(torch.equal(before[k], after[k]) for k in before if not k.startswith("head"))
    kept = "b" if recipe == "speech" else "red"
    rows = old["outputs"].index(kept), new["outputs"].index(kept)
    assert rows[0] != rows[1]
    assert torch.equal(before["head.weight"][rows[0]], after["head.weight"][rows[1]])
    wider = "model.width=32" if recipe == "speech" else "model.widths=[4,16]"
    train(*options, wider, "init_from=run", folder="other", code=2)
    assert "is another model" in capsys.readouterr().err
