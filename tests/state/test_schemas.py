"""What is written has the keys of its schema, so renaming an attribute cannot change a format."""

from dataclasses import fields
from pathlib import Path
from typing import get_type_hints, is_typeddict

import numpy as np
import pytest
import torch

import harness
from harness.state import schemas
from harness.state.checkpoints import load_checkpoint
from harness.state.migrations import MIGRATIONS
from harness.tracing.finding import Finding
from tests import helpers
from tests.helpers import ROOT, Blobs, fit, on_calls, strict_json
from tests.integrations.loops import SchedulerInside


def check(content, schema, also=()):
    hints = get_type_hints(schema)
    assert schema.__required_keys__ <= content.keys() - set(also) <= hints.keys(), schema
    for key in content.keys() & hints.keys():
        if is_typeddict(hints[key]):
            check(content[key], hints[key])


def check_steps(folder, load=torch.load):
    for path in Path(folder, "checkpoints").glob("step-*.pt"):
        content = load(path)
        check(content, schemas.StepCheckpoint, also=("format", "kept"))
        check(content["state"], schemas.State)
    return content


def test_what_fit_writes():
    with pytest.raises(harness.TrainingFailed):
        loss = on_calls({3}, helpers.nan_loss, on_calls(range(30, 10**6), helpers.nan_loss))
        fit(loss, valid=Blobs(8), run_dir="run", heal={"max_rollbacks": 0})
    check_steps("run")
    check(torch.load("run/checkpoints/best.pt"), schemas.BestCheckpoint, also=["format"])
    bundle = strict_json(Path("run/postmortem/bundle.json").read_text())
    check(bundle, schemas.Bundle)
    check(bundle["incidents"][0], schemas.Incident)


def test_what_protect_writes():
    SchedulerInside().run(steps=3, run_dir="run")
    check(check_steps("run")["user_loop"], schemas.UserLoop)


def test_a_finding_is_stored_under_its_released_names():
    assert [field.name for field in fields(Finding)] == [
        *("operation", "phase", "module", "file", "line", "source", "pattern", "cause", "fix"),
        *("inputs", "samples", "notes"),
    ]


def test_every_old_version_has_a_migration_to_todays_schema():
    formats = schemas.FORMATS.items()
    assert set(MIGRATIONS) == {(name, old) for name, now in formats for old in range(1, now)}
    for folder in (ROOT / "tests/released").rglob("checkpoints"):
        if list(folder.glob("step-*.pt")):
            assert check_steps(folder.parent, load_checkpoint)["format"] == 3


def test_a_numpy_array_in_a_state_is_stored_as_plain_data():
    class Counting(torch.nn.Linear):
        counts = np.zeros(3)

        def forward(self, x):
            self.counts = self.counts + 1
            return super().forward(x)

        def get_extra_state(self):
            return self.counts

        def set_extra_state(self, state):
            self.counts = state

    fit(model=Counting(8, 4), max_steps=5, run_dir="run")
    fit(model=(model := Counting(8, 4)), max_steps=8, resume="run")
    assert model.counts.tolist() == [8, 8, 8]
