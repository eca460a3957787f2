"""Run folders from the release e2b39bb still work, and give the results that they gave there."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.cli import main
from tests.distributed.conftest import skip_without_sharding
from tests.distributed.launching import torchrun
from tests.released import scenarios
from tests.released.comparing import FORMER_TRAINING, RECIPES, RECIPES_TO_TRAIN, assert_matches
from tests.released.scenarios import V1, copy, new_model, read_json, read_log, read_table, run

EXPECTED = read_json(V1 / "expected.json")


def stored_summary(name):
    return read_json(V1 / name / "summary.json")


def assert_history_is_kept(name):
    for log in ("incidents", "quarantine", "metrics"):
        stored = read_log(V1 / name, log)
        assert stored
        assert_matches(read_log(name, log)[: len(stored)], stored, log)


def test_an_interrupted_run_resumes_with_all_that_healing_had_decided():
    assert_matches(scenarios.resume(), EXPECTED["resume"])
    assert_history_is_kept("interrupted")
    summary = read_json("interrupted/summary.json")
    assert (summary["status"], summary["steps"], summary["quarantined"]) == ("healed", 140, 12)
    causes = {"bad_sample": 11, "fragile_op": 1, "out_of_memory": 3, "divergence": 1}
    assert summary["incidents"] == causes
    assert summary["lr_scale"] == pytest.approx(1 / 9)


@pytest.mark.further
def test_a_rollback_right_after_the_resume_reads_an_older_checkpoint():
    # A replay from step 0 would give the same losses, but many more `extra_steps`.
    result = scenarios.resume_into_a_rollback()
    assert_matches(result, EXPECTED["resume_into_a_rollback"])
    assert result["incidents"][-1] == {"step": 115, "cause": "corrupt_state", "rolled_back_to": 90}
    assert_history_is_kept("interrupted")


def test_a_fit_run_resumes_with_its_average_its_clipping_and_its_sample_losses():
    model = new_model(seed=1)  # Not the weights that the run began with.
    assert_matches(scenarios.resume_fit(model), EXPECTED["resume_fit"])
    assert_history_is_kept("fit")
    summary, stored = read_json("fit/summary.json"), stored_summary("fit")
    assert summary["incidents"] == {"bad_sample": 1, "fragile_op": 1}
    assert summary["false_alarms"][0]["symptom"] == stored["false_alarms"][0]["symptom"]
    assert stored["warnings"][0] in summary["warnings"]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_a_finished_run_trains_on(recipe):
    assert_matches(scenarios.extend(recipe), EXPECTED["extend"][recipe])


@pytest.mark.one_in(3)
@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_a_new_run_starts_from_a_finished_ones_weights(recipe):
    rate = ["optim.lr=2e-2"] if "vision" in recipe else []  # The speech run has its own.
    found = scenarios.start_from(
        recipe, *FORMER_TRAINING[recipe], *rate, "trainer.validate_first=false"
    )
    assert_matches(found, EXPECTED["start_from"][recipe])


@pytest.mark.further
def test_check_takes_the_model_of_the_run_to_start_from(capsys):
    main(["check", *scenarios.FINISHED["ctc_speech"], f"init_from={copy('ctc_speech')}"])
    assert "Starting from the weights of" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", RECIPES)
def test_evaluate_gives_the_stored_metrics(recipe):
    scenarios.write_photos()
    moved = ["data.train=photos/labels.csv"] if recipe == "vision_multilabel" else []
    run("evaluate", str(copy(recipe)), *moved, "--device", "cpu")
    stored = {"step": 20, "metrics": stored_summary(recipe)["metrics"]}
    assert_matches(read_json(f"{recipe}/evaluations/1/metrics.json"), stored)


def test_evaluate_gives_the_stored_metrics_of_the_best_checkpoint():
    run("evaluate", str(copy("interrupted")), "--best", "--device", "cpu")
    best = stored_summary("interrupted")["best"]
    assert_matches(read_json("interrupted/evaluations/1/metrics.json"), best)


@pytest.mark.parametrize("recipe", RECIPES)
def test_predict_gives_the_same_log_probabilities(recipe):
    assert_matches(scenarios.predict(recipe), EXPECTED["predict"][recipe])


@pytest.mark.further
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_loads_and_predicts_the_same(recipe):
    run("export", str(copy(recipe)))
    model = torch.export.load(f"{recipe}/export/model.pt2").module()
    log_probs = model(scenarios.write_input(recipe)[1]).squeeze(0).detach()
    expected = EXPECTED["predict"][recipe]
    np.testing.assert_allclose(log_probs, expected["log_probs"], atol=1e-3)
    assert read_json(f"{recipe}/export/model.json")["outputs"] == expected["outputs"]


@pytest.mark.further
@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_its_first_command_continues_a_run_with_the_presets_of_its_own_release(recipe):
    scenarios.write_photos()
    again = (
        "resume=auto",
        f"hydra.run.dir={copy(recipe)}",
        "trainer.max_steps=30",
        "trainer.validate_every_steps=10",
    )
    scenarios.run("train", *scenarios.FINISHED[recipe], *again)
    assert_matches(scenarios.outcome(recipe), EXPECTED["extend"][recipe])
    config = Path(recipe, "config.yaml").read_text()
    scenarios.run("train", *scenarios.FINISHED[recipe], *again, "trainer.max_steps=31")
    now = Path(recipe, "config.yaml").read_text().replace("max_steps: 31", "max_steps: 30")
    assert now.splitlines()[1:] == config.splitlines()[1:]


def test_report_shows_each_job_of_a_sweep(capsys):
    run("report", str(copy("sweep")))
    table = capsys.readouterr().out
    assert re.search(r"0 +0\.03 +completed +0\.39 ", table)
    assert re.search(r"1 +0\.1 +interrupted ", table)


@pytest.mark.further
def test_a_sweep_skips_its_finished_job_and_continues_the_other():
    assert_matches(scenarios.continue_sweep(), EXPECTED["continue_sweep"])
    for name in ("0/summary.json", "0/metrics.jsonl"):
        assert Path("sweep", name).read_bytes() == (V1 / "sweep" / name).read_bytes()
    # Its speed shows that this row is the stored one, so the job has not started afresh.
    assert_matches(read_log("sweep/1", "metrics")[0], read_log(V1 / "sweep/1", "metrics")[0])
    rows = [(row["optim.lr"], row["status"]) for row in read_table("sweep/sweep.csv")]
    assert rows == [("0.03", "completed"), ("0.1", "completed")]


def test_the_command_replays_a_bundle(capsys):
    run("replay", str(copy("failed")))
    printed = capsys.readouterr().out
    assert "Reproduced: loss nan" in printed
    assert "Samples: synthetic/train/433\n" in printed


def test_a_program_replays_the_bundle_of_a_fit_run():
    folder, model = copy("failed_fit"), new_model(seed=1)
    result = harness.replay(folder, model, scenarios.broken_loss)
    assert result.reproduced
    assert "log (forward)" in str(result)
    stored = torch.load(V1 / "failed_fit/postmortem/state.pt", weights_only=True)
    assert torch.equal(model.layers[0].weight, stored["model"]["weights"]["layers.0.weight"])
    assert not harness.replay(folder, model, scenarios.plain_loss).reproduced


def test_a_guards_folder_opens(capsys):
    run("report", str(copy("guard")))
    assert re.search(r"healed +1 bad_sample ", capsys.readouterr().out)
    saved = torch.load("guard/checkpoints/step-00000020.pt", weights_only=True)
    model = new_model()
    model.load_state_dict(saved["state"]["model"]["weights"])
    assert model.step == 19


@pytest.mark.further
@pytest.mark.parametrize("options", [[], ["shard"]])
def test_a_run_of_two_processes_resumes_under_either_engine(options):
    if options:
        skip_without_sharding()
    shutil.copytree(V1 / "two/fit", "fit")
    assert torchrun(V1.with_name("two_processes.py"), "resume", *options) == [0]
    assert_matches(read_json("outcome.json"), read_json(V1 / "two/expected.json"))
