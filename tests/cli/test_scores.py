"""Scores with their rules, intervals and comparisons, from the command line."""

import json
import shutil
from pathlib import Path

import jiwer
import pytest
import torch

from harness.cli import main
from tests.helpers import (
    ROOT,
    TINY_SPEECH,
    TINY_VISION,
    class_folders,
    clip,
    log_of,
    table_of,
    train,
    write_manifest,
)

VISION = ["recipe=vision", *TINY_VISION, "data.train=photos", "data.valid=photos"]
SPEECH = [*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl", "trainer.max_steps=2"]
TEXTS = ["A b!", "[noise] ba", "b, ab a"]


def speech_data():
    rows = (clip(f"{n}.wav", TEXTS[n % 3], 0.6 + n / 9, speaker=f"s{n % 4}") for n in range(9))
    write_manifest("m.jsonl", rows)


def evaluate(*arguments):
    shutil.rmtree("out", ignore_errors=True)
    assert main(["evaluate", *arguments, "--output", "out"]) == 0
    return json.loads(Path("out/metrics.json").read_text())


def test_speech_is_scored_by_speaker_and_again_under_other_rules(capsys):
    speech_data()
    summary, first = train(*SPEECH), evaluate("run")
    assert all(summary[key] == first[key] for key in ("intervals", "intervals_by", "scoring"))
    assert (first["intervals_by"], first["scoring"]["punctuation"]) == ("4 speakers", False)
    assert "Raw text" in capsys.readouterr().out
    rows = table_of("out/samples.csv")
    heard, written = [row["prediction"] for row in rows], TEXTS * 3
    assert first["metrics"]["cer"] == jiwer.cer(["a b", "ba", "b ab a"] * 3, heard)
    assert first["metrics"]["cer/raw"] == jiwer.cer(written, heard)
    assert Path("out/ref.trn").read_text().splitlines()[:2] == ["a b (s0_1)", "ba (s1_2)"]
    groups = {row["group"]: row for row in table_of("out/groups.csv")}
    assert float(groups["s1"]["cer"]) == jiwer.cer(["ba", "b ab a"], heard[1::4])

    rules = "lowercase=false", "punctuation=true", "tags=true"
    again = evaluate("run", *(f"recipe.scoring.{rule}" for rule in rules))
    assert again["metrics"]["cer"] == first["metrics"]["cer/raw"] != first["metrics"]["cer"]
    assert again["scoring"]["tags"] is True
    assert main(["evaluate", "run", "recipe.scoring.case=true"]) == 2


def test_a_run_of_a_release_keeps_the_rules_that_it_was_scored_by():
    speech_data()
    run = next((ROOT / "tests/released").rglob("ctc_speech/checkpoints")).parent
    assert evaluate(str(run), "m.jsonl")["scoring"]["punctuation"] is True


def test_a_fine_tune_says_what_it_has_gained_or_lost(capsys):
    class_folders("photos")
    first = train(*VISION, "trainer.max_steps=60", folder="first")
    assert first["start"] == first["gain"] == {}
    Path("photos/red").rename("photos/was_red")
    Path("photos/blue").rename("photos/red")
    Path("photos/was_red").rename("photos/blue")
    gained = train(*VISION, "init_from=first", "trainer.max_steps=80", folder="gained")
    assert (gained["start"]["accuracy"], gained["gain"]["accuracy"]) == (0, 1)

    class_folders("as_before")
    options = "init_from=first", "trainer.max_steps=80", "data.valid=as_before"
    lost = train(*VISION, *options, "trainer.validate_every_steps=20")
    assert (lost["best"]["step"], lost["gain"]["accuracy"]) == (0, -1)
    assert any("made accuracy worse: it was 1 before" in text for text in lost["warnings"])
    assert not any("overfits" in text for text in lost["warnings"])
    assert "Gain        accuracy -1" in capsys.readouterr().out
    assert "Before training" in Path("run/report.html").read_text()
    assert evaluate("run", "--best")["metrics"]["accuracy"] == 1

    unscored = train(*VISION, *options, "trainer.validate_first=false", folder="unscored")
    assert unscored["weights_sha256"] == lost["weights_sha256"]
    resumed = train("resume=run", "trainer.max_steps=84")
    assert resumed["start"] == lost["start"]
    assert [row["step"] for row in log_of("run", "metrics")].count(0) == 1


def test_two_runs_are_compared_and_a_sweep_says_which_jobs_tie(capsys):
    class_folders("photos")
    options = [*VISION, "trainer.max_steps=100", "hydra.sweep.dir=sweep"]
    assert main(["train", "-m", *options, "optim.lr=2e-2,3e-2,1e-9"]) == 0
    standings = [row["standing"] for row in table_of("sweep/sweep.csv")]
    assert standings == ["best", "cannot be told from the best", "worse"]
    assert "1 other job cannot be told from it" in Path("sweep/report.html").read_text()

    capsys.readouterr()
    found = evaluate("sweep/2", "--against", "sweep/0")["against"]["differences"]["accuracy"]
    assert found["low"] < found["value"] < found["high"] < 0 < found["p"] < 0.05
    assert "): worse" in capsys.readouterr().out
    found = evaluate("sweep/0", "--against", "sweep/0")["against"]["differences"]["loss"]
    assert (found["value"], found["p"]) == (0, 1)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("flags", [[], ["--onnx"]])
@pytest.mark.parametrize("recipe", ["ctc_speech", "vision", "vision_multilabel"])
def test_an_export_scores_and_predicts_as_its_run_does(recipe, flags, capsys):
    if recipe == "ctc_speech":
        speech_data()
        data, options, extra = "m.jsonl", SPEECH, ["--timestamps"]
    else:
        class_folders("photos")
        data, options, extra = "photos", [*VISION, f"recipe={recipe}", "trainer.max_steps=20"], []
    wanted = train(*options)["metrics"]
    assert main(["export", "run", "exported", *flags]) == 0
    assert evaluate("exported", data)["metrics"] == pytest.approx(wanted, rel=1e-3)
    Path("exported/recipe.json").unlink()  # As a release wrote it.
    assert evaluate("exported", data)["metrics"] == pytest.approx(wanted, rel=1e-3)
    answers = []
    for model in "run", "exported":
        capsys.readouterr()
        assert main(["predict", model, data, *extra]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]
    assert main(["evaluate", "exported"]) == main(["export", "exported"]) == 2


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_a_program_from_elsewhere_is_not_loaded_without_trust(capsys):
    Path("theirs").mkdir()
    Path("theirs/model.json").write_text('{"format": 1, "size": 8, "outputs": ["a", "b"]}')
    torch.save(Trap(), "theirs/model.pt2")
    assert main(["predict", "theirs", "a.png"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert not Path("sprung").exists()
