"""`fit` finds what its loss function changes, too."""

import copy
import itertools

import pytest
import torch

from tests import helpers
from tests.helpers import Blobs, fit, loss_fn, make_model
from tests.integrations import strict
from tests.integrations.patterns import CentredLoss, outcome
from tests.integrations.test_found_state import assert_same


def annealed(**options):
    """A counter, a generator and a momentum teacher, of which none is a part of the model."""
    model, calls, history = make_model(), 0, []
    teacher, noise = copy.deepcopy(model).eval(), torch.Generator().manual_seed(1)

    def loss(model, batch):
        nonlocal calls
        calls += 1
        x = batch[0] + 0.1 * torch.randn(batch[0].shape, generator=noise)
        with torch.no_grad():
            for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
                old.lerp_(new, 0.1)
            target = teacher(x)
        distance = (model(x) - target).square().mean()
        history.append(calls)
        return loss_fn(model, batch) + min(1, calls / 100) * distance

    summary = fit(loss, None, model, valid=Blobs(32), **{"max_steps": 130} | options)
    return summary, outcome([model, teacher, calls, history])


@pytest.mark.parametrize("snapshots", [3, 1], ids=["from memory", "from disk"])
def test_in_the_test_mode_it_ends_as_it_does_without_healing(snapshots):
    with strict.strictly():
        summary, healed = annealed(heal={"max_rollbacks": 99, "keep_snapshots": snapshots})
    assert set(summary.incidents) == {"transient", "corrupt_state"}
    assert_same(healed, annealed(heal=False)[1])


def test_a_resume_brings_that_state_back():
    annealed(max_steps=60, run_dir="run")
    assert_same(annealed(resume="run")[1], annealed()[1])


def test_a_counter_that_first_moves_in_a_failing_step_is_put_back():
    def run(fault):
        seen, steps = [], helpers.unseen(set())

        def loss(model, batch):
            if batch[0][0, 0].item() in steps():
                seen.append(len(seen))
            return (fault if next(calls()) == 75 else loss_fn)(model, batch)

        calls = helpers.unseen(itertools.count())
        steps().add(first_value_of_step_75)
        return fit(loss).weights_sha256, seen

    values = helpers.unseen([])
    fit(lambda model, batch: values().append(batch[0][0, 0].item()) or loss_fn(model, batch))
    first_value_of_step_75 = values()[75]
    assert run(helpers.nan_gradient) == run(loss_fn)


def test_a_loss_function_that_draws_from_an_iterator_gets_a_lower_rung():
    unlabelled = iter(torch.randn(120, 16, 8))

    def loss(model, batch):
        return loss_fn(model, batch) + 0.01 * model(next(unlabelled)).square().mean()

    summary = fit(helpers.on_calls({40}, lambda *step: loss(*step) * torch.nan, loss))
    assert (summary.incidents, summary.steps, list(unlabelled)) == ({"unknown": 1}, 120, [])
    assert summary.warnings[0].startswith("The step draws from `unlabelled`")


def test_a_resume_brings_back_a_buffer_that_a_loss_module_has_rebound():
    def run(**options):
        criterion = CentredLoss()
        summary = fit(lambda model, batch: criterion(model(batch[0]), batch[1]), **options)
        return summary.weights_sha256

    run(max_steps=60, run_dir="run")
    assert run(resume="run") == run()


def test_a_replay_repeats_what_the_callback_has_changed():
    def run(**options):
        model, weights = make_model(), {"penalty": 0}
        model[0].requires_grad_(False)

        def loss(model, batch):
            return loss_fn(model, batch) + weights["penalty"] * model(batch[0]).square().mean()

        def callback(event, record):
            if event == "train":
                weights["penalty"] = record["step"] >= 40
                model[0].requires_grad_(record["step"] >= 80)

        return fit(loss, None, model, callback=callback, **options).weights_sha256

    with strict.strictly():
        healed = run(**strict.OPTIONS)
    assert healed == run(heal=False)
