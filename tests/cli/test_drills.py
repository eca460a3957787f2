import functools

import pytest

from tests.helpers import ROOT, TINY_SPEECH, TINY_VISION, train

RECIPES = {
    "ctc_speech": [*TINY_SPEECH, "trainer.max_steps=50"],
    "vision": [*TINY_VISION, "data.batch_size=16", "trainer.max_steps=50"],
    "vision_multilabel": [*TINY_VISION, "data.batch_size=16", "trainer.max_steps=50"],
}
CAUSES = {
    "nan_sample": {"bad_sample"},
    "bad_label": {"bad_sample"},
    "unreadable": {"bad_sample"},
    "outlier": {"bad_sample"},
    "nan_gradient": {"transient"},
    "fragile_op": {"fragile_op"},
    "nan_weight": {"corrupt_state"},
    "blown_layer": {"corrupt_state"},
    "unstable": {"divergence"},
    "oom_once": {"out_of_memory"},
    "memory_limit": {"out_of_memory"},
    "overflow": set(),
    "half_precision": {"precision"},
    "three_faults": {"bad_sample", "corrupt_state", "out_of_memory"},
}


@functools.cache
def clean_weights(recipe):
    return train(f"recipe={recipe}", *RECIPES[recipe], folder="clean")["weights_sha256"]


def test_every_drill_is_tested():
    assert {path.stem for path in (ROOT / "conf" / "drill").iterdir()} == set(CAUSES)


@pytest.mark.one_in(12)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("drill", CAUSES)
def test_a_drill_records_its_true_cause(drill, recipe):
    length = ["trainer.max_steps=8"] if drill in ("overflow", "half_precision") else []
    if drill == "outlier" and recipe != "ctc_speech":
        length = ["trainer.max_steps=125"]  # A whole epoch, so that it meets the one sample.
    run = train(f"recipe={recipe}", *RECIPES[recipe], *length, f"drill={drill}")
    assert set(run["incidents"]) == CAUSES[drill]
    assert (run["lr_scale"] < 1) == (drill == "unstable")
    if drill == "overflow":
        assert run["overflows"] > 0
    if drill in ("nan_gradient", "nan_weight", "blown_layer", "oom_once"):
        assert run["weights_sha256"] == clean_weights(recipe)


def test_only_the_command_line_knows_the_drills_and_the_recipes():
    for path in (ROOT / "harness").rglob("*.py"):
        imports = [line for line in path.read_text().splitlines() if "import " in line]
        if path.parent.name != "cli":
            assert not [line for line in imports if "drills" in line or "recipes" in line], path
