"""On a GPU, two runs of a step differ. No verdict may need them to be the same."""

from dataclasses import replace

import pytest
import torch

from harness.healing.trials.decision import decide
from harness.healing.trials.replays import Conclusion, Measurement, ReplayRequest
from tests import helpers
from tests.healing.test_faults import blown_layer
from tests.healing.test_lr_decision import CONTEXT, NAN, RUNAWAY
from tests.helpers import fit, log_of, loss_fn, make_model, on_calls, plain_mlp


def noisy(model, seed=0):
    noise = helpers.unseen(torch.Generator().manual_seed(seed))
    for param in model.parameters():
        param.register_hook(lambda g: g * (1 + 1e-3 * torch.randn(g.shape, generator=noise())))
    return model


@pytest.mark.one_in(4)
@pytest.mark.parametrize("seed", range(4))
def test_a_divergence_is_not_called_corruption(seed):
    model = noisy(plain_mlp(seed), seed)
    run = fit(model=model, optimizer=torch.optim.SGD(model.parameters(), 1, 0.9), clip=None)
    assert set(run.incidents) == {"divergence"}


@pytest.mark.further
@pytest.mark.parametrize("fault", [helpers.nan_weight, blown_layer])
def test_corruption_is_judged_against_how_far_replays_stray(fault):
    run = fit(on_calls({77}, fault, loss_fn), model=noisy(make_model()))
    assert (run.incidents, run.lr_scale) == ({"corrupt_state": 1}, 1)
    assert "Two replays differ by" in log_of(run, "incidents")[0]["evidence"]["tried"][-1]


def conclusion(symptom, own_norm, stray, returns_in=None):
    """Each replay differs from the last by `stray`. Only number `returns_in` has the symptom."""
    original = replace(CONTEXT.original, norms=(own_norm,), symptoms=(symptom,))
    context, measurements, names = replace(CONTEXT, symptom=symptom, original=original), [], {}
    while isinstance(answer := decide(context, measurements), ReplayRequest):
        number = names.setdefault(answer.branch, len(names) + 1)
        shows = number == returns_in and answer.until > symptom.step
        value, steps = 1 + number * stray, range(answer.until)
        measured = dict.fromkeys(steps, 1.0), (symptom,) * shows, 1, 0, dict.fromkeys(steps, value)
        measurements.append(Measurement(0, answer.until, answer.lr_scale or 1, *measured, (value,)))
    return answer.conclusion


@pytest.mark.parametrize(
    ("symptom", "own_norm", "stray", "returns_in", "expected"),
    [
        (RUNAWAY, 1000, 0.001, None, Conclusion.CLEAN_REPLAY),
        (RUNAWAY, 1.01, 0.01, None, Conclusion.RECOVERS),  # It was just over the threshold.
        (NAN, float("nan"), 0.001, None, Conclusion.CLEAN_REPLAY),
        (NAN, float("nan"), 0.3, None, Conclusion.CHANCE),
        (RUNAWAY, 1000, 0.001, 3, Conclusion.RECOVERS),
    ],
)
def test_what_a_clean_replay_proves(symptom, own_norm, stray, returns_in, expected):
    assert conclusion(symptom, own_norm, stray, returns_in) == expected
