"""What the release 74daf89 stored still works, and gives the results that it gave there."""

from pathlib import Path

import pytest

from tests.distributed.conftest import skip_without_sharding
from tests.distributed.launching import torchrun
from tests.helpers import ROOT
from tests.released import scenarios_v2
from tests.released.comparing import RECIPES_TO_TRAIN, assert_matches, needs_the_same_dropout
from tests.released.scenarios import loss_curve, outcome, read_json, read_log, run
from tests.released.scenarios_v2 import COMMANDS, PROGRAMS, V2, copy

EXPECTED = read_json(V2 / "expected.json")
# This model gets no word right. The release kept the first of such equals; now the CER decides.
EXPECTED["ctc_speech"]["best"] = {"step": 30, "metrics": EXPECTED["ctc_speech"]["metrics"]}


def assert_history_is_kept(name):
    for log in ("incidents", "quarantine"):
        stored = read_log(V2 / name, log)
        assert stored
        assert_matches(read_log(name, log)[:1], stored[:1], log)


@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_an_interrupted_recipe_resumes(recipe):
    assert_matches(scenarios_v2.resume_recipe(recipe), EXPECTED[recipe])
    assert_history_is_kept(recipe)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_its_first_command_continues_it_too(recipe):
    run("train", *COMMANDS[recipe], "resume=auto", f"hydra.run.dir={copy(recipe)}")
    assert_matches(outcome(recipe), EXPECTED[recipe])


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_resumes_with_its_clipping_and_all_that_healing_had_decided(name):
    assert_matches(scenarios_v2.resume_program(name), EXPECTED[name])
    assert_history_is_kept(f"{name}/run" if Path(name, "run").exists() else name)


@needs_the_same_dropout
def test_a_run_that_both_releases_have_trained_keeps_the_settings_of_the_first():
    assert_matches(scenarios_v2.extend("both_releases"), EXPECTED["both_releases"])


def test_a_model_of_ones_own_that_took_only_some_of_the_presets_arguments_trains_on():
    assert_matches(scenarios_v2.extend("own_model", "--trust"), EXPECTED["own_model"])
    run("evaluate", "own_model", "--trust", "--device", "cpu")
    found = read_json("own_model/evaluations/1/metrics.json")["metrics"]
    assert_matches(found, EXPECTED["own_model"]["metrics"])


def test_one_process_reads_the_weights_of_a_sharded_run():
    run("evaluate", str(copy("sharded")), "--device", "cpu")
    stored = read_json(V2 / "sharded/summary.json")["metrics"]
    assert_matches(read_json("sharded/evaluations/1/metrics.json")["metrics"], stored)


@pytest.mark.further
def test_a_sharded_run_trains_on():
    skip_without_sharding()
    resume = f"resume={copy('sharded')}", "trainer.max_steps=20"
    assert torchrun(ROOT / "train.py", *resume) == [0]
    assert_matches(outcome("sharded"), EXPECTED["sharded"])


def test_the_command_replays_a_bundle(capsys):
    run("replay", str(copy("failed")))
    assert "Reproduced: loss nan" in capsys.readouterr().out


@pytest.mark.one_in(3)
@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_a_new_run_learns_as_it_did_in_the_release(recipe):
    assert_matches(loss_curve(recipe), EXPECTED["loss_curves"][recipe])
