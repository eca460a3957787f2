import contextlib
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from tests.helpers import fit, make_model, strict_json
from tests.tracing.planted import BUGS, Model


def inputs():
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(0))


def mean_output(model, batch):
    return model(batch).mean()


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if line.rstrip().endswith("# here"))


def explained(model, loss, optimizer=None):
    with contextlib.suppress(RuntimeError, IndexError), harness.explain(model) as explanation:
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return explanation.finding


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_named_by_the_report_by_replay_and_by_explain(name):
    bug, pattern, phase = BUGS[name]
    expected = {"line": marked_line(bug), "pattern": pattern, "phase": phase}

    with pytest.raises(harness.TrainingFailed) as caught:
        fit(mean_output, list(inputs()), Model(bug), batch_size=8, heal=False)
    folder = caught.value.postmortem
    verdict = (folder / "report.md").read_text().splitlines()[:5]
    assert f"planted.py:{marked_line(bug)}" in verdict[2]
    stored = strict_json((folder / "bundle.json").read_text())["finding"]

    replay = harness.replay(folder, Model(bug), mean_output)
    assert replay.reproduced

    model = Model(bug)
    own_loop = explained(
        model, lambda: model(inputs()).mean(), torch.optim.Adam(model.parameters())
    )
    for finding in (stored, vars(replay.finding), vars(own_loop)):
        assert {key: finding[key] for key in expected} == expected


def test_a_finding_has_the_module_the_inputs_and_the_samples(capsys):
    model = nn.Sequential(nn.Identity(), Model(BUGS["softmax_over_a_masked_row"][0]))
    finding = explained(model, lambda: model(inputs()).mean())
    assert (finding.operation, finding.module, finding.samples) == ("softmax", "1", [2])
    assert "float32 [8, 6]" in finding.inputs[0]
    assert "1 rows all -inf" in finding.inputs[0]
    assert "F.softmax(scores" in capsys.readouterr().err


@pytest.mark.parametrize("fused", [False, True])
def test_legitimate_infinities_are_not_blamed_and_the_step_is_unchanged(fused):
    def step(traced):
        torch.manual_seed(0)
        layers = nn.TransformerEncoderLayer(8, 2, 16), nn.LSTM(8, 8), nn.BatchNorm1d(3)
        model = nn.ModuleList(layers)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        with harness.explain(model) if traced else contextlib.nullcontext() as explanation:
            mask = nn.Transformer.generate_square_subsequent_mask(10)
            x = model[2](model[1](model[0](torch.randn(10, 3, 8), mask))[0])
            x = x + x.masked_fill(torch.arange(8) > 5, -math.inf).softmax(-1)
            F.ctc_loss(x.log_softmax(-1), torch.ones(3, 2).long(), [10, 8, 5], [2, 2, 1]).backward()
            optimizer.step()
        return explanation, model.state_dict()

    explanation, weights = step(traced=True)
    assert explanation.finding is None
    torch.testing.assert_close(weights, step(traced=False)[1], rtol=0, atol=0)


def test_values_that_were_bad_before_the_step_do_not_blame_the_operation():
    model, x = make_model(), torch.ones(4, 8)
    x[1, 0] = math.nan
    finding = explained(model, lambda: model(x).sum())
    assert (finding.pattern, finding.samples) == ("non_finite_input", [1])
    model = make_model()
    model[4].weight.data[0, 0] = math.nan
    assert "4.weight was not finite" in explained(model, lambda: model(x[2:]).sum()).cause


def test_when_the_evidence_does_not_settle_it_the_finding_says_so():
    model = nn.Linear(2, 2)
    finding = explained(model, lambda: torch.digamma(model(torch.ones(1, 2)) * 0 - 1).sum())
    assert (finding.operation, finding.cause) == ("digamma", "The evidence does not settle why.")


def test_a_parameter_outside_the_model_is_followed_too():
    model, scale = nn.Linear(6, 1), torch.zeros((), requires_grad=True)
    assert explained(model, lambda: model(inputs()).mean() + scale.sqrt()).operation == "sqrt"


def test_renormalising_weights_is_no_fault():
    model = nn.Embedding(4, 8, max_norm=1.0)
    assert explained(model, lambda: model(torch.arange(4)).sum()) is None


def test_a_step_that_skips_its_backward_pass_is_explained_too():
    model = Model(BUGS["sqrt_of_a_negative"][0])
    with harness.explain(model) as explanation:
        assert not model(inputs()).mean().isfinite()
    assert explanation.finding.operation == "sqrt"
