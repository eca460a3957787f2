from pathlib import Path

import numpy as np
import torch.nn.functional as F

from harness.healing.suspects import likely_errors, standardise
from tests import helpers
from tests.helpers import TINY_SPEECH, TINY_VISION, Blobs, clip, fit, table_of, train


def each_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def test_wrong_labels_top_the_list_and_a_rollback_does_not_change_it():
    def flip(x, y):
        return x + 2 * F.one_hot(y, 8), (y + 1) % 4

    data = Blobs(spoil=dict.fromkeys([5, 77, 210], flip))
    rows = table_of(f"{fit(each_loss, data).run_dir}/suspects.csv")
    assert (next(iter(rows[0])), len(rows)) == ("id", 320)
    assert {row["id"] for row in rows[:4]} >= {"5", "77", "210"}
    # The third is no harder than the hardest right label, so it is not called an error.
    assert {row["id"] for row in rows if row["note"] == "likely error"} == {"5", "210"}
    healed = fit(helpers.on_calls({91}, helpers.nan_weight, each_loss), data)
    assert table_of(f"{healed.run_dir}/suspects.csv") == rows


def test_the_hard_end_of_right_labels_is_not_called_wrong_but_a_heap_beyond_it_is():
    rng = np.random.default_rng(0)
    right = dict(enumerate(rng.normal(0, 2.4, 10_000)))
    assert len(likely_errors(right, 10_000)) < 3 < 50 < sum(value > 6 for value in right.values())
    for count, mean in (200, 9), (1000, 6):
        wrong = dict(enumerate(rng.normal(mean, 1.5, count), 10_000))
        called = likely_errors(right | wrong, 10_000 + count)
        assert len(wrong.keys() & called) > max(0.7 * len(called), 0.4 * count)


def test_a_hard_stratum_does_not_flood_the_top():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(0, 1, 950), rng.normal(8, 3, 50)])
    values[:10] = 6
    top = np.argsort(-standardise(values, np.repeat([0, 1], [950, 50])))[:20]
    assert set(range(10)) <= set(top)
    assert (top >= 950).sum() <= 3


def test_a_misfiled_image_is_listed_with_its_label_and_prediction_and_can_be_excluded():
    helpers.class_folders("photos", 20)
    Path("photos/red/3.JPG").rename("photos/blue/misfiled.JPG")
    options = "recipe=vision", *TINY_VISION, "data.train=photos", "data.valid=photos"
    train(*options, "trainer.max_steps=20")
    first = table_of("run/suspects.csv")[0]
    assert (first["id"], first["label"]) == ("blue/misfiled.JPG", "blue")
    assert first["prediction"] in ("red", "blue")
    Path("bad.csv").write_text("\n".join(Path("run/suspects.csv").read_text().splitlines()[:2]))
    assert (
        train(*options, "trainer.max_steps=1", "data.exclude=bad.csv", folder="b")["quarantined"]
        == 1
    )


def test_a_transcript_that_cannot_fit_its_clip_comes_first():
    helpers.write_manifest(
        "m.jsonl", [*(clip(f"{n}.wav") for n in range(12)), clip("x.wav", "ab" * 20)]
    )
    train(*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl", "trainer.max_epochs=1")
    rows = table_of("run/suspects.csv")
    assert (rows[0]["id"], rows[0]["where"], len(rows)) == ("x.wav", "m.jsonl, line 13", 13)
