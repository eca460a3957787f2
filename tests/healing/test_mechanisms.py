"""A report names how the run went wrong, and a replay reproduces it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.tracing.logits import LogitMeter
from tests import helpers
from tests.helpers import (
    Blobs,
    failure_of,
    fit,
    log_of,
    loss_fn,
    on_calls,
    plain_mlp,
    raising,
    summary_of,
)


def half_loss(model, batch):
    return F.cross_entropy(model(batch[0].half()).float(), batch[1])


class OwnAdagrad(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param -= group["lr"] * param.grad / param.grad.abs()


class Attender(nn.Module):
    def __init__(self, fused):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.fused = nn.Linear(2, 16), nn.Linear(64, 4), fused
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        tokens = self.embed(x.view(-1, 4, 2))
        mixed = self.attention(tokens, tokens, tokens, need_weights=not self.fused)[0]
        return self.head(F.layer_norm(mixed, [16]).flatten(1))


def mechanisms_of(run):
    return " ".join(log_of(run, "incidents")[0]["evidence"]["mechanisms"])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_an_eps_that_is_zero_in_fp16_is_the_optimizers_fault(kind):
    model = plain_mlp().half()
    report, manifest = failure_of(half_loss, None, model, kind(model.parameters(), 1e-3))
    assert summary_of("failed")["incidents"] == {"bad_update": 1, "unhealable": 1}
    assert manifest["finding"]["phase"] == "update"
    assert "eps=1e-08 is 0 in float16" in report
    assert "fp32 weights" in report
    assert "outside the optimizer" not in report
    assert harness.replay("failed", plain_mlp().half(), half_loss).reproduced


def test_a_users_own_optimizer_is_named_by_its_line():
    model = plain_mlp()
    nn.init.constant_(model[0].bias[:1], -100)
    _, manifest = failure_of(loss_fn, None, model, OwnAdagrad(model.parameters()))
    assert manifest["cause"] == "bad_update"
    assert "param.grad.abs()" in manifest["finding"]["source"]


def test_gradients_whose_norm_alone_overflows_are_not_called_infinite():
    def loss(model, batch):
        return (model(batch[0]) + 50).exp().mean()

    report, manifest = failure_of(loss, model=plain_mlp(), heal=False, clip=None)
    assert "infinite gradient" not in report
    assert manifest["finding"]["operation"] == "exp"
    replayed = harness.replay("failed", plain_mlp(), loss)
    assert (replayed.reproduced, replayed.finding.operation) == (True, "exp")


def test_a_variable_that_runs_away_is_named():
    weight = 1.0

    def loss(model, batch):
        nonlocal weight
        weight *= 4
        return loss_fn(model, batch) * weight

    _, manifest = failure_of(loss)
    assert (manifest["cause"], manifest["suspects"]) == ("outside_state", [])
    assert "clean with the first values of `weight`" in manifest["reason"]
    assert summary_of("failed")["incidents"] == {"unhealable": 1}


def test_state_that_cannot_be_found_is_named():
    carried = helpers.unseen([torch.ones(())])

    def loss(model, batch):
        carried()[0] = carried()[0] * 4
        return loss_fn(model, batch) * (1 + 0 * carried()[0])

    report, manifest = failure_of(loss)
    assert (manifest["cause"], manifest["suspects"]) == ("outside_state", [])
    assert "state outside the model has changed" in report
    assert summary_of("failed")["lr_scale"] == 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("heal", [False, "keep_lr"])
def test_after_weights_have_exploded_the_advice_is_about_the_lr(heal):
    def loss(model, batch):
        return (model(batch[0]).exp().sum(1).log() - model(batch[0])[:, 0]).square()

    model = plain_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 300.0)
    report, manifest = failure_of(loss, None, model, optimizer, heal=heal, clip=None)
    verdict = "\n".join(report.splitlines()[:5])
    assert "-fold in 1 steps. That points to an LR that is too high. Try lr=30 " in verdict
    assert (manifest["suspects"], "logsumexp" in report) == ([], False)
    assert harness.replay("failed", plain_mlp(), loss).reproduced


def test_a_run_that_ends_on_an_alarm_can_be_replayed():
    _, manifest = failure_of(lr=30.0, heal={"max_rollbacks": 0}, model=plain_mlp())
    assert manifest["kind"] == "runaway_weights"
    assert harness.replay("failed", plain_mlp(), loss_fn).reproduced


@pytest.mark.further
@pytest.mark.parametrize("fused", [False, True])
def test_attention_logits_that_grow(fused):
    assert "Normalise queries and keys" in mechanisms_of(fit(model=Attender(fused), lr=1.0))


def test_the_logit_meter_sees_through_a_fused_kernel():
    query, key = torch.randn(2, 1, 2, 5, 8)
    with LogitMeter() as meter:
        F.scaled_dot_product_attention(query, key, key)
    assert meter.attention == pytest.approx(float((query @ key.mT).max()) / 8**0.5)


def test_a_softmax_over_classes_is_no_attention():
    with LogitMeter() as meter:
        (1000 * torch.randn(2, 3, 5, 5)).softmax(1).softmax(-1)
    assert meter.attention == 0


@pytest.mark.further
def test_one_hard_batch_before_an_unrelated_error_gives_no_advice_on_the_lr():
    hard = on_calls({29}, lambda *step: 20 * loss_fn(*step))
    _, manifest = failure_of(on_calls(range(30, 10**6), raising(RuntimeError("lost")), hard))
    assert manifest["advice"] == ""


@pytest.mark.further
def test_output_logits_that_drift():
    def loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) - logits.mean() + logits.mean().detach()

    assert "z-loss" in mechanisms_of(fit(loss, model=plain_mlp(), lr=1.0))


@pytest.mark.further
def test_updates_far_above_the_second_moment():
    def loss(model, batch):  # The gradients wake up after a long quiet.
        model.clock += 1
        value = loss_fn(model, batch)
        if model.clock == 158 and optimizer.param_groups[0]["lr"] > 0.002:
            return value * torch.nan
        return value.detach() + (value - value.detach()) * (1 if model.clock > 150 else 1e-3)

    model = plain_mlp()
    model.register_buffer("clock", torch.zeros(()))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    run = fit(loss, None, model, optimizer, max_steps=170, clip=None)
    assert "Lower beta2 from 0.999" in mechanisms_of(run)


def test_an_eps_that_swamps_the_gradients():
    model = plain_mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    run = fit(lambda *step: 1e-11 * loss_fn(*step), Blobs(), model, optimizer, max_steps=40)
    assert "eps of 1e-08 swamps the gradients" in run.warnings[0]


def test_a_loss_scale_at_its_floor():
    run = fit(model=plain_mlp(), lr=3.0, precision="fp16", min_loss_scale=2.0**16, max_steps=70)
    divergence = next(i for i in log_of(run, "incidents") if i["cause"] == "divergence")
    assert "loss scale is at its floor" in divergence["message"]


def test_weight_decay_that_overshoots():
    model = plain_mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=50)
    # A lower LR ends the growth, but so much decay then takes all weights to zero.
    with pytest.raises(harness.TrainingFailed, match=r"Weight decay times the LR is 2\.5"):
        fit(model=model, optimizer=optimizer)


def test_an_ordinary_divergence_gets_no_made_up_mechanism():
    assert mechanisms_of(fit(model=plain_mlp(), lr=1.0)) == ""


@pytest.mark.further
def test_a_write_that_a_lower_rate_only_slows_is_no_divergence():
    def merging(model, batch):  # An adapter is added to its frozen layer in every pass.
        model[0].weight.data += model.adapter
        return F.cross_entropy(model[1:](model[0](batch[0]) + batch[0] @ model.adapter.T), batch[1])

    model = plain_mlp()
    model[0].requires_grad_(False)
    model.adapter = nn.Parameter(torch.zeros(32, 8))
    report, manifest = failure_of(merging, model=model, max_steps=60)
    assert (manifest["cause"], manifest["incidents"]) == ("weight_writes", [])
    assert "(0.weight x" in report
