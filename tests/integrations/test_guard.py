import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import harness
from tests import helpers
from tests.helpers import Blobs, log_of, on_calls, summary_of


class Stream:
    """A source that cannot rewind."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def parts(spoil=None, lr=1e-2):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    blobs = Blobs()
    data = [(spoil or {}).get(i, lambda *item: item)(blobs.x[i], blobs.y[i]) for i in range(320)]
    loader = DataLoader(data, 16, shuffle=True, generator=torch.Generator().manual_seed(0))
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995), loader


def guarded(loss_fn=helpers.loss_fn, source=lambda loader: loader, epochs=8, **options):
    model, optimizer, scheduler, loader = parts(**options)
    losses = []
    with harness.Guard(model, optimizer, loss_fn, source(loader), quiet=True, clip=None) as guard:
        for _ in range(epochs):
            for loss in guard:
                scheduler.step()
                losses.append(loss)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(
        options.get("lr", 1e-2) * 0.995 ** len(losses)
    )
    return guard.summary, model, losses


SOURCES = pytest.mark.parametrize(
    "source", [lambda loader: loader, Stream], ids=["loader", "stream"]
)


def test_a_healthy_guarded_loop_equals_the_plain_one():
    model, optimizer, scheduler, loader = parts()
    for _ in range(8):
        for batch in loader:
            optimizer.zero_grad()
            helpers.loss_fn(model, batch).backward()
            optimizer.step()
            scheduler.step()
    summary, same, _ = guarded(source=Stream)
    assert (summary.status, summary.steps) == ("completed", 160)
    torch.testing.assert_close(same.state_dict(), model.state_dict(), atol=0, rtol=0)


@SOURCES
@pytest.mark.parametrize("fault", [helpers.nan_weight, helpers.nan_gradient])
def test_a_fault_leaves_the_clean_loops_weights_and_losses(fault, source):
    clean, _, losses = guarded(source=source)
    healed, _, healed_losses = guarded(on_calls({95}, fault), source)
    assert (healed.status, healed.weights_sha256) == ("healed", clean.weights_sha256)
    assert healed_losses == losses


def test_a_loader_loses_the_sample_and_a_stream_its_batches(caplog):
    summary, _, _ = guarded(spoil={7: helpers.nan_input})
    assert [row["id"] for row in log_of(summary, "quarantine")] == [7]
    assert "cannot rewind" not in caplog.text
    summary, _, _ = guarded(source=Stream, spoil={7: helpers.nan_input})
    assert summary.incidents == {"bad_sample": 8}
    assert "cannot rewind" in caplog.text


@SOURCES
def test_a_rate_that_is_far_too_high_is_backed_off(source):
    summary, model, _ = guarded(source=source, lr=30, epochs=15)
    data = Blobs(seed=1)
    assert summary.lr_scale < 0.02
    assert (model.eval()(data.x).argmax(1) == data.y).float().mean() > 0.72


def test_a_long_stream_keeps_only_its_recent_batches():
    model, optimizer, _, loader = parts()
    loss = on_calls({590}, helpers.nan_weight)
    with harness.Guard(model, optimizer, loss, (b for _ in range(30) for b in loader)) as guard:
        assert max(len(guard._source.records) for _ in guard) < 270
    assert guard.summary.incidents == {"corrupt_state": 1}


def test_what_cannot_be_healed_raises_and_the_users_own_error_passes_through():
    with pytest.raises(harness.TrainingFailed) as failed:
        guarded(on_calls(range(30, 10**6), helpers.nan_loss))
    assert (failed.value.postmortem / "report.md").exists()
    model, optimizer, _, loader = parts()
    guard = harness.Guard(model, optimizer, helpers.loss_fn, loader, run_dir="run")
    with pytest.raises(ZeroDivisionError), guard:
        print([loss / 0 for loss in guard])
    assert summary_of("run")["status"] == "interrupted"


def test_a_replay_after_the_loop_has_switched_to_eval_mode_still_trains():
    def run(spoil):
        model, optimizer, _, loader = parts()
        with harness.Guard(model, optimizer, helpers.loss_fn, loader, quiet=True) as guard:
            assert len(list(guard)) == 20
            model[0].weight.data[0, 0] += spoil
            model.eval()
        assert not model.training
        return guard.summary.weights_sha256

    assert run(float("nan")) == run(0)
