import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from PIL import Image

from harness.cli import main
from tests.helpers import (
    NARROW_SPEECH,
    TINY_SPEECH,
    TINY_VISION,
    built,
    class_folders,
    clip,
    table_of,
    train,
    write_manifest,
)

VISION = ["recipe=vision", *TINY_VISION, "data.train=photos", "data.valid=photos"]
MANIFESTS = "data.train=m.jsonl", "data.valid=m.jsonl"
SPEECH = [*TINY_SPEECH, *MANIFESTS]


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
    cells = [list(row.values()) for row in table_of("run/evaluations/1/confusion.csv")]
    assert cells == [["blue", "blue", "10"], ["red", "red", "9"]]
    assert Image.open("run/evaluations/1/confusion.png").size == (840, 840)
    assert main(["evaluate", "run", "new = photos", "--output", "run/evaluations/1"]) == 2


@pytest.mark.one_in(4)
@pytest.mark.parametrize("recipe", ["vision", "vision_multilabel", "conv_bilstm", "conformer"])
def test_predict_and_an_export_that_torch_alone_loads_agree(recipe, capsys):
    if recipe.startswith("vision"):
        class_folders("photos")
        file, options = "photos/red/2.JPG", [*VISION, f"recipe={recipe}"]
        value = torch.tensor(np.asarray(Image.open(file))).permute(2, 0, 1)[None] / 255
    else:
        speech_data()
        file, options = "7.wav", [*NARROW_SPEECH, *MANIFESTS, f"model={recipe}"]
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
    if value.ndim == 1:
        model = torch.export.load("run/export/model.pt2").module()
        assert torch.allclose(model(value[None]), exported, atol=1e-5)
        assert [len(model(value[:count])) for count in (100, 400, 640)] == [1, 1, 2]
    if recipe != "vision_multilabel":
        assert main(["export", "run", "--onnx"]) == 0
        session = onnxruntime.InferenceSession("run/export-onnx/model.onnx")
        (found,) = session.run(["log_probs"], {session.get_inputs()[0].name: value.numpy()})
        np.testing.assert_allclose(found, exported, atol=1e-3)


@pytest.mark.further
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


def test_images_are_predicted_from_folders_and_tables_and_speechs_flags_are_refused(capsys):
    class_folders("photos", 2)
    train(*VISION, "trainer.max_steps=60")
    Path("photos/notes.txt").write_text("not an image")
    Path("photos/list.csv").write_text("image\nred/1.JPG\n")
    capsys.readouterr()
    assert main(["predict", "run", "photos", "photos/list.csv"]) == 0
    lines = [f"photos/{name}/{n}.JPG\t{name}" for name in ("blue", "red") for n in range(2)]
    assert capsys.readouterr().out.splitlines() == [*lines, "red/1.JPG\tred"]
    assert main(["predict", "run", "photos", "--timestamps"]) == 2
    assert main(["evaluate", "run", "--beam", "5"]) == 2
    assert capsys.readouterr().err.count("is for the speech recipe") == 2


def test_each_label_gets_its_precision_its_recall_and_its_best_threshold():
    class_folders("photos")
    _, task = built(*VISION, "recipe=vision_multilabel")
    blue = [(0.9, 1), (0.6, 0), (0.4, 1), (0.3, 1), (0.1, 0), (0.1, 0)]
    rows = [
        {"scores": [math.log(p), -9], "target": [has, 0], "chosen": [0] * (p > 0.5)}
        for p, has in blue
    ]
    task.write_analysis(Path(), rows)
    first, second = (list(row.values()) for row in table_of("labels.csv"))
    assert list(map(float, first[1:])) == pytest.approx([3, 1 / 2, 1 / 3, 2 / 5, 0.2, 6 / 7])
    assert second == ["red", "0", "", "", "", "", ""]


def test_patience_ends_a_recipes_run_early():
    class_folders("photos")
    run = train(
        *VISION, "trainer.max_steps=500", "trainer.validate_every_steps=10", "trainer.patience=2"
    )
    assert (run["status"], run["steps"]) == ("completed", run["best"]["step"] + 20)
