"""What nobody asked for is neither done nor stored."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import harness
from tests.helpers import fit, log_of, nan_loss
from tests.integrations.trainers import Job


def regression():
    """Its gradients have a norm of hundreds."""
    torch.manual_seed(0)
    x = torch.randn(640, 8)
    model = nn.Linear(8, 1)
    data = TensorDataset(x, x @ (30 * torch.randn(8)) + 200)
    return model, torch.optim.SGD(model.parameters(), 0.03), error, data


def error(model, batch):
    return F.mse_loss(model(batch[0])[:, 0], batch[1])


def with_fit(model, optimizer, loss_fn, data, **options):
    return harness.fit(model, optimizer, loss_fn, data, run_dir="run", quiet=True, **options)


def with_guard(model, optimizer, loss_fn, data, **options):
    parts = model, optimizer, loss_fn, DataLoader(data, 32)
    with harness.Guard(*parts, run_dir="run", quiet=True, **options) as guard:
        for _ in range(10):
            list(guard)
    return guard.summary


def stored(folder="run"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize("way", [with_fit, with_guard])
def test_a_regression_is_solved_as_the_plain_loop_solves_it(way):
    model, *_, data = parts = regression()
    assert way(*parts).status == "completed"
    assert error(model, data.tensors) < 1e-3
    assert (stored()["clip"]["mode"], stored()["trainer"]["precision"]) == ("none", "fp32")


@pytest.mark.parametrize("limit", [1.0, 5.0])  # The loss falls by under 5%, and by a fifth.
@pytest.mark.parametrize("way", [with_fit, with_guard])
def test_a_run_that_learns_little_while_every_step_is_clipped_says_so(way, limit):
    warning = way(*regression(), clip=limit).warnings[-1]
    assert "learned little" in warning and "each of the last 200 steps was clipped" in warning


def test_clipping_is_not_blamed_if_the_run_learns_all_the_same():
    run = fit(clip=1e-3)
    assert {row["clip_rate"] for row in log_of(run, "metrics")} == {1}
    assert not run.warnings


def test_a_resumed_run_goes_on_as_it_began_unless_it_is_told_otherwise():
    fit(run_dir="run", max_steps=2, clip=0.5, precision="bf16")
    fit(run_dir="run", max_steps=4, resume=True)
    assert (stored()["clip"]["limit"], stored()["trainer"]["precision"]) == (0.5, "bf16")
    fit(run_dir="run", max_steps=6, resume=True, clip=None, precision="fp32")
    assert (stored()["clip"]["mode"], stored()["trainer"]["precision"]) == ("none", "fp32")


def test_fit_and_a_guard_store_only_the_settings_that_they_use():
    fit(run_dir="fitted", max_steps=2, schedule=lambda step: 1 / (1 + step))
    assert "schedule" not in stored("fitted") and "valid_share" not in stored("fitted")["data"]
    with_guard(*regression())
    assert stored().keys() == {"format", "clip", "trainer", "heal"}
    assert stored()["trainer"] == {"device": "cpu", "precision": "fp32"}


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_another_trainers_run_stores_nothing_that_it_never_used(library):
    Job(library, steps=10, options={"run_dir": "run"}).run()
    assert all("clip_rate" not in row for row in log_of("run", "metrics"))
    with pytest.raises(harness.TrainingFailed):
        Job(library, nan_loss, options={"run_dir": "failed", "heal": False}).run()
    bundle = json.loads(Path("failed/postmortem/bundle.json").read_text())
    checkpoint = torch.load("run/checkpoints/step-00000000.pt")
    for config in (stored(), bundle["config"], checkpoint["config"]):
        assert config.keys() - {"format"} == {"trainer", "heal"}
        assert config["trainer"] == {"device": "cpu"}
    assert bundle["conditions"] is None
