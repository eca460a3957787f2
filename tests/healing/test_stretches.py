"""A run of bad batches is passed over. Data that is only new, or harder, stays in."""

from functools import partial
from pathlib import Path

import pytest
import torch

import harness
from harness.state.parts import weights_sha256
from tests.helpers import Blobs, fit, log_of, loss_fn, plain_mlp
from tests.integrations.loops import unprotected
from tests.integrations.patterns import descend

STRETCH = range(90, 110)


def corpus(fault, steps=STRETCH, length=240):
    data = Blobs(16 * length, dict.fromkeys(range(16 * steps.start, 16 * steps.stop), fault))
    data.x += torch.nn.functional.one_hot(data.y, 8)
    return data


def random_label(x, y):
    return x, torch.randint(4, ())


def static(x, y):
    return 10 * torch.randn(8), y


def run_on(data, **options):
    return fit(data=data, model=plain_mlp(), shuffle=False, **{"max_steps": 240} | options)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("fault", [random_label, static, lambda x, y: (x, (y + 1) % 4)])
def test_a_bad_stretch_is_passed_over_and_listed_and_costs_no_cut(fault):
    run = run_on(corpus(fault))
    (incident,) = log_of(run, "incidents")
    assert (incident["cause"], run.lr_scale, run.quarantined) == ("bad_stretch", 1, 0)
    assert incident["evidence"]["steps"] == list(STRETCH)
    assert incident["evidence"]["samples"] == list(range(16 * 90, 16 * 110))


@pytest.mark.further
def test_it_is_passed_over_in_later_epochs_and_after_a_resume():
    data = corpus(random_label, length=150)
    whole = run_on(data, max_steps=280, checkpoint_every_steps=200, run_dir="run")
    assert (whole.incidents, whole.false_alarms) == ({"bad_stretch": 1}, [])
    Path("run/checkpoints/step-00000280.pt").unlink()
    assert run_on(data, max_steps=280, resume="run").weights_sha256 == whole.weights_sha256


@pytest.mark.further
def test_a_users_loop_waits_for_a_long_stretch_to_end():
    model, steps = plain_mlp(), range(90, 150)
    loader = torch.utils.data.DataLoader(corpus(random_label, steps), 16)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with harness.Guard(model, optimizer, loss_fn, loader, run_dir="run", quiet=True) as guard:
        list(guard)
    (incident,) = log_of("run", "incidents")
    assert (incident["cause"], incident["evidence"]["steps"]) == ("bad_stretch", list(steps))


@pytest.mark.further
def test_a_new_class_stays_in():
    blobs = corpus(None, range(0))
    pairs = sorted(zip(blobs.x, blobs.y, strict=True), key=lambda pair: bool(pair[1] == 3))
    data = pairs[:1440] + pairs[-640:] + pairs[1440:2880] + pairs[:320]
    on, off = run_on(data), run_on(data, heal=False)
    assert (on.incidents, on.weights_sha256) == ({}, off.weights_sha256)
    assert "The data changes at step 90" in on.warnings[0]


@pytest.mark.further
def test_data_that_changes_for_good_earns_a_warning_and_no_cut():
    run = run_on(corpus(random_label, range(120, 240)))
    assert (run.incidents, run.lr_scale) == ({}, 1)
    assert "The data changes at step 120" in run.warnings[0]


def test_a_short_block_of_classes_that_take_time_to_learn_stays_in():
    torch.manual_seed(0)
    labels = torch.randint(4, (3840,))
    labels[1440:1632] = 4 + labels[1440:1632] % 2
    data = list(zip(2.5 * torch.eye(8)[labels] + 0.6 * torch.randn(3840, 8), labels, strict=True))
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 6))
    run = fit(data=data, model=model, shuffle=False, max_steps=240)
    assert run.incidents == {}
    assert "in turn" in str(run.false_alarms)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("at", "lr"), [(50, 3e-3), (100, 1e-3), (100, 1e-2), (80, 3e-3)])
def test_a_new_task_early_in_a_run_is_no_reason_for_a_cut(at, lr):
    def run(protect):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 24), torch.nn.ReLU(), torch.nn.Linear(24, 8))
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        with protect(lambda *batch: descend(optimizer, loss_fn(model, batch))) as step:
            for number in range(200):
                x = torch.randn(16, 8)
                x[:, 4:] += number >= at
                step(x, x[:, :4].argmax(1) + 4 * (number >= at))
        return weights_sha256(model)

    assert run(partial(harness.protect, quiet=True)) == run(unprotected)
