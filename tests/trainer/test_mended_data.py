"""What a user does next with a quarantined sample: delete it, or repair it."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    TINY_SPEECH,
    TINY_VISION,
    Blobs,
    built,
    class_folders,
    clip,
    fit,
    log_of,
    nan_weight,
    on_calls,
    train,
    write_manifest,
)

STEADY = (
    "schedule=constant",
    "schedule.warmup_steps=0",
    "data.batch_size=8",
    "heal.max_bad_share=0.3",
)


@pytest.mark.further
@pytest.mark.parametrize("more", [[], ["recipe.balance=sampling"], ["data.train=[other,photos]"]])
def test_deleting_quarantined_images_changes_neither_the_split_nor_the_weights(more):
    class_folders("photos", 16)
    class_folders("other", 5)
    options = "recipe=vision", *TINY_VISION, *STEADY, "data.train=photos", *more
    samples = built(*options)[0].train
    files = [file for file in map(samples.file, range(len(samples))) if "photos" in str(file)]
    for file in (bad := [*files[:2], files[-1]]):
        file.write_text("not an image")
    whole = train(*options, "trainer.max_steps=20", folder="whole")
    assert train(*options, "trainer.max_steps=10")["quarantined"] == 3
    for steps, file in zip((13, 16, 20), bad, strict=True):
        file.unlink()
        run = train("resume=run", f"trainer.max_steps={steps}", "readmit=true")
    assert (run["weights_sha256"], run["metrics"]) == (whole["weights_sha256"], whole["metrics"])
    files[4].unlink()
    train("resume=run", "trainer.max_steps=21", code=2)


def speech_run(*more):
    rows = [clip(f"{n}.wav", seconds=0.4 + n / 40) for n in range(16)]
    rows[3]["text"] = "abc" * 19  # Too long for its clip, and the only one with a c.
    rows[9]["text"] = "abb" * 19
    write_manifest("m.jsonl", rows)
    write_manifest("valid.jsonl", rows[:2])
    options = *TINY_SPEECH, *STEADY, "data.train=m.jsonl", "data.valid=valid.jsonl", *more
    assert train(*options, "trainer.max_steps=4")["quarantined"] == 2
    return rows, train(*options, "trainer.max_steps=8", folder="whole")["weights_sha256"]


def test_deleting_a_quarantined_clips_row_changes_nothing():
    rows, whole = speech_run()
    write_manifest("m.jsonl", rows[:3] + rows[4:])
    assert train("resume=run", "trainer.max_steps=8")["weights_sha256"] == whole


@pytest.mark.further
@pytest.mark.parametrize("asked", [False, True])
def test_a_corrected_transcript_comes_back_if_the_user_asks(asked):
    rows, whole = speech_run()
    rows[9]["text"] = "ab"
    write_manifest("m.jsonl", rows)
    run = train("resume=run", "trainer.max_steps=8", f"readmit={asked}")
    assert [row["id"] for row in log_of("run", "quarantine")] == ["3.wav", "9.wav"][: 2 - asked]
    assert (run["weights_sha256"] != whole) == asked
    assert "readmit" not in Path("run/config.yaml").read_text()


@pytest.mark.further
@pytest.mark.parametrize("more", [[], ["recipe.text.subwords=6"]])
def test_a_correction_leaves_the_vocabulary_as_it_is(more):
    rows, _ = speech_run(*more)
    rows[3]["text"] = rows[9]["text"] = "ba"
    write_manifest("m.jsonl", rows)
    assert train("resume=run", "trainer.max_steps=8", "readmit=true")["quarantined"] == 0


@pytest.mark.further
def test_a_file_that_was_quarantined_after_the_last_checkpoint_may_be_deleted_too():
    class_folders("photos")
    Path("photos/red/4.JPG").write_text("not an image")
    options = "recipe=vision", *TINY_VISION, *STEADY, "data.train=photos", "data.valid=photos"
    whole = train(*options, "trainer.max_steps=9")
    Path("run/checkpoints/step-00000009.pt").unlink()
    Path("photos/red/4.JPG").unlink()
    assert train("resume=run")["weights_sha256"] == whole["weights_sha256"]


def test_a_sample_that_crashes_its_loader_is_not_tried_in_the_run_itself():
    def nan(x, y):
        return x * float("nan"), y

    def crash(x, y):
        os.kill(os.getpid(), signal.SIGKILL)

    fit(data=Blobs(spoil={7: crash, 9: nan}), run_dir="run", max_steps=20, workers=1)
    run = fit(data=Blobs(spoil={7: crash}), resume="run", max_steps=22, workers=1, readmit=True)
    assert [row["id"] for row in log_of(run, "quarantine")] == [7]


@pytest.mark.further
def test_a_stored_row_never_names_a_command_to_run():
    rows, _ = speech_run()
    saved = torch.load(path := "run/checkpoints/step-00000004.pt")
    entry = json.loads(saved["set_aside"][0])
    entry["entry"]["row"] |= {"file": "touch ran", "part": ["command", "."]}
    saved["set_aside"][0] = json.dumps(entry)
    torch.save(saved, path)
    write_manifest("m.jsonl", rows[:3] + rows[4:])
    train("resume=run", "trainer.max_steps=5", "readmit=true")
    assert not Path("ran").exists()


@pytest.mark.further
def test_a_rollback_to_before_a_samples_return_replays_without_it():
    def nan(x, y):
        return x * float("nan"), y

    fit(data=Blobs(spoil={7: nan, 9: nan}), run_dir="run", max_steps=60)
    shutil.copytree("run", "calm")
    options = {"data": Blobs(spoil={9: nan}), "readmit": True}
    healed, calm = (
        fit(on_calls({3}, nan_weight), resume="run", **options),
        fit(resume="calm", **options),
    )
    assert log_of("run", "incidents")[-1]["evidence"]["rolled_back_to"] < 60
    assert (healed.weights_sha256, healed.quarantined) == (calm.weights_sha256, 1)
    assert calm.weights_sha256 != fit(data=Blobs(spoil={7: nan, 9: nan})).weights_sha256
