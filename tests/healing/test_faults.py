"""Faults that are no sample's doing."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import harness
from harness.tensors import nest
from tests import helpers
from tests.helpers import Blobs, fit, log_of, loss_fn, make_model, on_calls, raising, summary_of

OOM = torch.OutOfMemoryError("CUDA out of memory")


def blown_layer(model, batch):
    model[0].weight.data *= 1000
    return loss_fn(model, batch)


def zeroed_layer(model, batch):
    model[4].weight.data.zero_()
    return loss_fn(model, batch)


def nan_buffer(model, batch):
    model[1].running_mean[0] = math.nan
    return loss_fn(model, batch)


ONE_OFFS = {
    "nan_loss": (helpers.nan_loss, "transient"),
    "nan_gradient": (helpers.nan_gradient, "transient"),
    "assertion": (raising(RuntimeError("all elements should be between 0 and 1")), "transient"),
    "oom": (raising(OOM), "out_of_memory"),
    "nan_weight": (helpers.nan_weight, "corrupt_state"),
    "blown_layer": (blown_layer, "corrupt_state"),
}


@pytest.mark.one_in(9)
@pytest.mark.parametrize("call", [0, 77, 119])
@pytest.mark.parametrize("name", ONE_OFFS)
def test_a_one_off_ends_with_the_clean_weights(name, call):
    fault, cause = ONE_OFFS[name]
    options = {"average_decay": 0.9, "clip": "adaptive", "schedule": "cosine"}
    run = fit(on_calls({call}, fault), **options)
    assert (run.status, run.incidents, run.lr_scale) == ("healed", {cause: 1}, 1)
    assert run.weights_sha256 == fit(**options).weights_sha256


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fault", [zeroed_layer, nan_buffer])
def test_damage_that_no_loss_shows_is_rolled_back(fault):
    run = fit(on_calls({77}, fault))
    assert run.incidents == {"corrupt_state": 1}
    assert run.weights_sha256 == fit().weights_sha256


@pytest.mark.one_in(6)
@pytest.mark.parametrize("calls", [{3, 9}, {77, 90}, {77, 100, 125}])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.Identity])
def test_a_second_blow_during_the_trial_is_no_divergence(calls, norm):
    def run(loss):
        model = make_model()
        model[1] = norm(16)
        return fit(loss, model=model)

    struck = run(on_calls(calls, blown_layer))
    assert (set(struck.incidents), struck.lr_scale) == ({"corrupt_state"}, 1)
    assert struck.weights_sha256 == run(loss_fn).weights_sha256


def test_corrupt_optimizer_state_is_never_saved():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def freeze_a_weight(model, batch):
        optimizer.state[model[0].weight]["exp_avg_sq"][0, 0] = math.inf
        return loss_fn(model, batch)

    loss = on_calls({110}, freeze_a_weight)
    run = fit(loss, model=model, optimizer=optimizer, checkpoint_every_steps=4)
    assert run.weights_sha256 == fit().weights_sha256
    for path in Path(run.run_dir, "checkpoints").iterdir():
        assert not nest.non_finite(torch.load(path))


def test_with_healing_off_the_state_is_still_checked_every_50_steps():
    with pytest.raises(harness.TrainingFailed, match="step 50: non-finite values in 1"):
        fit(on_calls({30}, nan_buffer), heal=False)


@pytest.mark.further
def test_damage_that_is_older_than_the_snapshots_in_memory_is_undone_from_disk():
    def build():
        model = make_model()
        model.register_buffer("fuse", torch.zeros(()))
        return model

    def burning(model, batch):
        model.fuse += model.fuse > 0
        return loss_fn(model, batch) * (math.nan if model.fuse > 150 else 1)

    def light(model, batch):
        model.fuse += 1
        return burning(model, batch)

    options = {"max_steps": 260, "heal": {"keep_snapshots": 1}}
    run = fit(on_calls({60}, light, burning), model=build(), **options)
    assert (run.incidents, run.lr_scale) == ({"corrupt_state": 1}, 1)
    assert run.weights_sha256 == fit(model=build(), **options).weights_sha256


def test_a_failed_update_is_rolled_back():
    model, calls = make_model(), helpers.unseen(iter(range(10**6)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def fail_once(*arguments):
        if next(calls()) == 80:
            raise OOM

    optimizer.register_step_post_hook(fail_once)
    run = fit(model=model, optimizer=optimizer)
    assert (run.incidents, run.weights_sha256) == ({"out_of_memory": 1}, fit().weights_sha256)


@pytest.mark.further
@pytest.mark.parametrize(
    ("calls", "fault"),
    [({30, 31, 33}, helpers.nan_loss), (range(30, 40), helpers.nan_loss), ({30, 31}, raising(OOM))],
)
def test_a_burst_of_glitches_blames_no_sample_and_cuts_nothing(calls, fault):
    assert fit(on_calls(calls, fault)).weights_sha256 == fit().weights_sha256


def test_a_bug_in_a_rare_branch_is_no_fragile_operation():
    def rare(model, batch):
        return model.typo if (batch[1] == 0).sum() >= 9 else loss_fn(model, batch)

    with pytest.raises(AttributeError, match="typo"):
        fit(rare, max_steps=400)


def test_a_memory_limit_splits_batches_once_and_keeps_the_weighting():
    def limited(model, batch):
        if len(batch[0]) > 5:
            raise OOM
        return loss_fn(model, batch)

    split, whole = nn.Linear(8, 4), nn.Linear(8, 4)
    whole.load_state_dict(split.state_dict())
    run = fit(limited, model=split, batch_size=18, max_steps=40)
    fit(model=whole, batch_size=18, max_steps=40)
    assert (run.incidents, run.quarantined) == ({"out_of_memory": 1}, 0)
    assert run.extra_steps < 35
    assert "weighted by the targets" in log_of(run, "incidents")[0]["action"]
    torch.testing.assert_close(split.weight, whole.weight)


def test_when_nothing_fits_no_sample_is_blamed():
    with pytest.raises(harness.TrainingFailed, match="Not even a single sample fits"):
        fit(raising(OOM), model=nn.Linear(8, 4), run_dir="run")
    assert log_of("run", "quarantine") == []


def test_a_step_that_fails_in_half_precision_is_redone_in_fp32_and_then_stays_there():
    def overflowing(model, batch):
        logits = model(batch[0])
        return nn.functional.cross_entropy(logits, batch[1]) + 0 * (logits * 1e6).sum()

    run = fit(overflowing, precision="fp16", max_steps=30)
    assert [i["action"].split(";")[0] for i in log_of(run, "incidents")] == [
        *["Redone in fp32"] * 2,
        "Staying in fp32",
    ]
    assert log_of(run, "incidents")[0]["evidence"]["operation"]["pattern"] == "fp16_overflow"
    assert run.weights_sha256 == fit(max_steps=30).weights_sha256


def nan_above(optimizer, lr, model):
    """NaN at step 80 for as long as the LR is above `lr`."""

    def loss(_, batch):
        clean = loss_fn(model, batch)
        bad = model[1].num_batches_tracked == 81 and optimizer.param_groups[0]["lr"] > lr
        return clean * math.nan if bad else clean

    return loss


@pytest.mark.one_in(2)
@pytest.mark.parametrize("policy", ["diagnose", "classic"])
def test_backoff_composes_with_the_schedule_and_every_group(policy):
    model, lrs = make_model(), []
    groups = [{"params": model[:2].parameters()}, {"params": model[4].parameters(), "lr": 0.002}]
    optimizer = torch.optim.AdamW(groups, 0.01)
    optimizer.register_step_pre_hook(lambda o, *_: lrs.append([g["lr"] for g in o.param_groups]))
    loss = nan_above(optimizer, 0.004, model)
    run = fit(loss, None, model, optimizer, heal=policy, schedule=lambda step: 1 - step / 1000)
    assert run.incidents == {"divergence": 1}
    assert run.lr_scale <= 1 / 3
    assert lrs[-1] == pytest.approx([base * 0.881 * run.lr_scale for base in (0.01, 0.002)])


@pytest.mark.further
def test_keep_lr_stops_rather_than_cut():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with pytest.raises(harness.TrainingFailed, match="keep_lr rules out"):
        fit(nan_above(optimizer, 0.004, model), None, model, optimizer, heal="keep_lr")


def test_the_classic_policy_cuts_on_any_nan_within_its_budget():
    run = fit(on_calls({77}, helpers.nan_weight), heal="classic")
    assert (run.incidents, run.lr_scale) == ({"divergence": 1}, 1 / 3)
    with pytest.raises(harness.TrainingFailed, match="max_lr_cuts=2"):
        fit(helpers.nan_loss, heal={"policy": "classic", "max_lr_cuts": 2})
    with pytest.raises(harness.TrainingFailed, match=r"min_lr_scale=0\.2"):
        fit(helpers.nan_loss, heal={"policy": "classic", "min_lr_scale": 0.2})


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fault", [helpers.nan_gradient, raising(RuntimeError("glitch"))])
def test_with_healing_off_a_fault_stops_the_run(fault):
    with pytest.raises(harness.TrainingFailed, match="Healing is off") as caught:
        fit(on_calls({90}, fault), heal=False, run_dir="run")
    assert (caught.value.postmortem / "report.md").exists()
    assert (summary_of("run")["status"], summary_of("run")["steps"]) == ("failed", 90)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("bug", "error"),
    [
        (lambda model, batch: model(batch[0]) @ torch.ones(7), RuntimeError),
        (lambda model, batch: undefined_name, NameError),  # noqa: F821
        (lambda model, batch: model.no_such_layer, AttributeError),
    ],
)
@pytest.mark.parametrize("start", [0, 60])
def test_a_programming_error_surfaces_as_it_is(bug, error, start):
    with pytest.raises(error) as caught:
        fit(on_calls(range(start, 10**6), bug), run_dir="run")
    assert not isinstance(caught.value, harness.TrainingFailed)
    assert any(entry.name == "<lambda>" for entry in caught.traceback)
    summary = summary_of("run")
    assert (summary["steps"], summary["quarantined"]) == (start, 0)
    assert summary["incidents"] == {"unhealable": 1}


def test_samples_that_do_not_collate_are_a_programming_error():
    with pytest.raises(RuntimeError, match=r"^stack expects"):
        fit(data=[(torch.ones(n + 1), 0) for n in range(320)], run_dir="run")
    assert "collate_fn" in summary_of("run")["error"]


@pytest.mark.further
def test_endless_glitches_earn_a_warning_and_stop_a_run_only_at_a_limit_of_the_users():
    def glitches():
        return on_calls(range(0, 10**6, 2), helpers.nan_loss)

    run = fit(glitches())
    assert run.weights_sha256 == fit().weights_sha256
    assert "10 transient incidents within 100 steps" in run.warnings[0]
    with pytest.raises(harness.TrainingFailed, match="max_redos=20"):
        fit(glitches(), heal={"max_redos": 20})


@pytest.mark.further
def test_a_failed_run_keeps_its_last_good_state_and_resumes_from_it():
    with pytest.raises(harness.TrainingFailed):
        fit(on_calls(range(90, 10**6), helpers.nan_loss), run_dir="run")
    assert Path("run/checkpoints/step-00000050.pt").exists()
    assert fit(resume="run").weights_sha256 == fit().weights_sha256


def test_an_infinite_mask_in_a_buffer_is_no_corruption():
    model = make_model()
    model.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
    assert fit(model=model, average_decay=0.9).status == "completed"


LOSS_FAULTS = [fault for fault, _ in ONE_OFFS.values()] + [zeroed_layer, nan_buffer]
SAMPLE_FAULTS = [helpers.nan_input, helpers.bad_label, helpers.unreadable, helpers.outlier]


@pytest.mark.further
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(LOSS_FAULTS), st.integers(0, 90), st.sampled_from([1, 2, 5, 10**6])
        ),
        max_size=4,
    ),
    st.dictionaries(st.integers(0, 319), st.sampled_from(SAMPLE_FAULTS), max_size=4),
    st.sampled_from(["diagnose", "diagnose", "keep_lr", "classic"]),
)
def test_any_sequence_of_faults_ends_in_finite_weights_or_a_postmortem(bursts, spoilt, policy):
    def hang(model, batch):
        pytest.exit("healing does not end", 1)

    loss, model = loss_fn, make_model()
    for fault, start, length in bursts:
        loss = on_calls(range(start, start + length), fault, loss)
    try:
        fit(on_calls({5000}, hang, loss), Blobs(spoil=spoilt), model, max_steps=70, heal=policy)
    except harness.TrainingFailed as failure:
        assert (failure.postmortem / "report.md").exists()
    else:
        assert not nest.non_finite(model.state_dict())


def test_a_distribution_that_refuses_nan_is_no_programming_error():
    def loss(model, batch):
        return -torch.distributions.Categorical(logits=model(batch[0])).log_prob(batch[1])

    run = fit(
        on_calls({30}, lambda *step: helpers.nan_weight(*step) + loss(*step), loss), max_steps=40
    )
    assert run.incidents == {"corrupt_state": 1}
