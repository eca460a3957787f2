import copy
import math
import os
import random
import signal
from contextlib import nullcontext
from statistics import fmean

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler, default_collate

import harness
from harness.state.parts import weights_sha256
from tests import helpers
from tests.helpers import Blobs, in_a_process, log_of, make_model, on_calls, summary_of, unseen
from tests.integrations.loops import once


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


@pytest.mark.one_in(4)
@SOURCES
@pytest.mark.parametrize("fault", [helpers.nan_weight, helpers.nan_gradient])
def test_a_fault_leaves_the_clean_loops_weights_and_losses(fault, source):
    clean, _, losses = guarded(source=source)
    healed, _, healed_losses = guarded(on_calls({95}, fault), source)
    assert (healed.status, healed.weights_sha256) == ("healed", clean.weights_sha256)
    assert healed_losses == losses


def test_a_loader_meets_a_bad_sample_once_and_a_stream_in_every_epoch(caplog):
    summary, _, _ = guarded(spoil={7: helpers.nan_input})
    assert [row["id"] for row in log_of(summary, "quarantine")] == [7]
    assert "cannot rewind" not in caplog.text
    summary, _, _ = guarded(source=Stream, spoil={7: helpers.nan_input})
    assert summary.incidents == {"bad_sample": 8}
    assert "cannot rewind" in caplog.text


@pytest.mark.further
@SOURCES
def test_a_rate_that_is_far_too_high_is_backed_off(source):
    summary, model, _ = guarded(source=source, lr=30, epochs=15)
    data = Blobs(seed=1)
    assert summary.lr_scale < 0.02
    assert (model.eval()(data.x).argmax(1) == data.y).float().mean() > 0.72


@pytest.mark.further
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


class Augmented(Blobs):
    """It draws from the global generators, and has settings that change from outside."""

    offset, scale = 0.0, 1.0

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return self.scale * x + self.offset, y


def start_worker(number):
    torch.utils.data.get_worker_info().dataset.offset = 0.5


def sorted_by_label(items):
    return default_collate(sorted(items, key=lambda item: item[1]))


LOADERS = {
    "global generator": lambda data: DataLoader(data, 16, shuffle=True),
    "own generator": lambda data: DataLoader(data, 16, True, generator=torch.Generator()),
    "sampler": lambda data: DataLoader(data, 16, sampler=WeightedRandomSampler([1.0] * 320, 320)),
    "workers": lambda data: DataLoader(data, 16, True, num_workers=2, worker_init_fn=start_worker),
    "collate_fn": lambda data: DataLoader(data, 16, shuffle=True, collate_fn=sorted_by_label),
    "stream": lambda data: Stream(DataLoader(data, 16, shuffle=True)),
}


def program(
    loader, loss_fn=helpers.loss_fn, guard=True, spoil=None, epochs=6, after=None, **options
):
    """With dropout, augmentation that changes by epoch, and a scheduler."""
    random.seed(0), np.random.seed(0)
    model, data = make_model(), Augmented(spoil=spoil)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler, batches = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995), loader(data)

    class Plain(nullcontext):
        epoch = 0

        def __iter__(self):
            for batch in batches:
                optimizer.zero_grad()
                loss_fn(model, batch).backward()
                optimizer.step()
                yield

    options = {"quiet": True} | options
    loop = harness.Guard(model, optimizer, loss_fn, batches, **options) if guard else Plain()
    with loop:
        for epoch in range(loop.epoch, epochs):
            data.scale = 1 + epoch / 10
            model.train()
            for _ in loop:
                scheduler.step()
                after and after(loop)
            model.eval()
    return weights_sha256(model), loop


@pytest.mark.further
@pytest.mark.parametrize("name", LOADERS)
def test_the_users_own_loader_and_generators_decide_the_weights(name):
    weights, _ = program(LOADERS[name], guard=False)
    loss = on_calls({30}, helpers.nan_gradient, on_calls({95}, helpers.nan_weight))
    healed, guard = program(LOADERS[name], loss)
    assert (healed, guard.summary.incidents) == (weights, {"transient": 1, "corrupt_state": 1})


@pytest.mark.further
def test_a_false_alarm_leaves_the_generators_as_they_were():
    def hard_patch(model, batch):
        return helpers.loss_fn(model, batch) + 10 * (70 < model[1].num_batches_tracked < 76)

    loader = LOADERS["global generator"]
    weights, guard = program(loader, hard_patch, epochs=8)
    assert (guard.summary.status, len(guard.summary.false_alarms)) == ("completed", 1)
    assert weights == program(loader, hard_patch, guard=False, epochs=8)[0]


@pytest.mark.further
@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("name", LOADERS)
def test_a_killed_or_a_finished_run_resumes_to_the_same_weights(name):
    def kill(guard):
        if guard.steps == 70:
            guard._run.checkpointer.store.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    weights, _ = program(LOADERS[name], guard=False)
    assert in_a_process(program, LOADERS[name], after=kill, run_dir="run") == -signal.SIGKILL
    calls = unseen([])
    counted = on_calls(range(10**6), lambda m, b: calls().append(0) or helpers.loss_fn(m, b))
    program(LOADERS[name], counted, epochs=4, resume="run")
    assert len(calls()) == 80 - 50
    resumed, guard = program(LOADERS[name], resume="run")
    assert (resumed, len(guard.losses), guard.summary.steps) == (weights, 120, 120)


@pytest.mark.further
@pytest.mark.parametrize("name", ["global generator", "workers", "collate_fn"])
def test_bad_samples_are_named_by_their_index_whatever_the_loader_does(name):
    spoil = {7: helpers.nan_input, 100: helpers.unreadable, 200: helpers.bad_label}
    _, guard = program(LOADERS[name], spoil=spoil, epochs=2)
    assert sorted(row["id"] for row in log_of(guard.summary, "quarantine")) == sorted(spoil)
    assert guard.summary.incidents == {"bad_sample": 3}


@pytest.mark.further
def test_a_batch_that_is_loaded_again_comes_from_a_worker_that_was_set_up():
    class Marked(Augmented):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.offset

    offsets, (model, optimizer, *_) = set(), parts()
    loader = LOADERS["workers"](Marked(48, {7: helpers.unreadable}))
    loss = on_calls(
        range(10**6), lambda m, b: offsets.update(b[2].tolist()) or helpers.loss_fn(m, b)
    )
    with harness.Guard(model, optimizer, loss, loader, quiet=True) as guard:
        assert len(list(guard)) == 3
    assert (offsets, guard.summary.quarantined) == ({0.5}, 1)


def test_batches_beyond_the_memory_limit_are_loaded_again_for_a_rollback():
    def run(loss):
        model, optimizer, _, loader = parts()
        wide = DataLoader([(*item, torch.zeros(4096)) for item in loader.dataset], 16)
        heal = {"max_recorded_mb": 1}
        with harness.Guard(model, optimizer, loss, wide, heal=heal, quiet=True) as guard:
            records = guard._source.records
            kept = [sum(bool(r.batch) for r in records.values()) for _ in range(5) for _ in guard]
        assert max(kept) <= 4
        return guard.summary.weights_sha256

    assert run(on_calls({90}, helpers.nan_weight)) == run(helpers.loss_fn)


def test_a_data_set_may_grow_between_epochs():
    model, optimizer, _, loader = parts()
    data = loader.dataset[:32]

    def each_loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    with harness.Guard(model, optimizer, each_loss, DataLoader(data, 16), quiet=True) as guard:
        assert len(list(guard)) == 2
        data += loader.dataset[32:64]
        assert len(list(guard)) == 4
    assert len(helpers.table_of(f"{guard.summary.run_dir}/suspects.csv")) == 64


def test_a_break_loses_no_batch_and_a_reused_buffer_is_copied():
    buffer, seen, (model, optimizer, *_) = np.zeros((4, 8), np.float32), unseen([]), parts()

    def stream():
        for number in range(8):
            buffer[:] = number
            yield {"x": buffer}

    def loss(model, batch):
        seen().append(int(batch["x"][0, 0]))
        return model[0](torch.as_tensor(batch["x"])).mean()

    with harness.Guard(model, optimizer, loss, stream(), quiet=True) as guard:
        for _ in guard:
            break
        assert (len(list(guard)), seen()) == (7, list(range(8)))
        model[0].bias.data[0] = float("nan")
    assert seen() == list(range(8)) * 3  # And in two replays, which show that replay is exact.


def test_a_bad_first_batch_of_a_stream_is_passed_over():
    model, optimizer, _, loader = parts()
    batches = [(x.T, y + 100 * (n == 0)) for n, (x, y) in enumerate(loader)]
    with harness.Guard(
        model, optimizer, lambda m, b: helpers.loss_fn(m, (b[0].T, b[1])), batches
    ) as guard:
        assert len(list(guard)) == 20
    assert (guard.summary.incidents, guard.summary.quarantined) == ({"bad_batch": 1}, 0)


@pytest.mark.further
@pytest.mark.parametrize("where", ["in the model", "in a closure", "in the model, with fit"])
def test_a_momentum_teacher_is_updated_once_when_a_step_is_redone(where):
    def run(strikes):
        student, optimizer, _, loader = parts()
        teacher = copy.deepcopy(student).requires_grad_(False)
        model = student if where == "in a closure" else nn.ModuleList([student, teacher])
        steps = once(*strikes)

        def loss(model, batch):
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.data.mul_(0.9).add_(new.data, alpha=0.1)
            value = (
                helpers.loss_fn(student, batch)
                + (student(batch[0]) - teacher(batch[0])).pow(2).mean()
            )
            return value * (math.nan if steps(int(teacher[1].num_batches_tracked)) else 1)

        if "fit" in where:
            summary = helpers.fit(loss, None, model, optimizer, max_steps=80)
        else:
            with harness.Guard(model, optimizer, loss, loader, quiet=True) as guard:
                assert len([loss for _ in range(4) for loss in guard]) == 80
            summary = guard.summary
        return weights_sha256(nn.ModuleList([student, teacher])), summary

    (clean, _), (healed, summary) = run([]), run([56, 70, 75])
    assert (healed, summary.incidents) == (clean, {"transient": 3})
    # Our own loop learns of the write in its first redo, which therefore needs a replay.
    assert summary.extra_steps == (2 + 5 + 1 + 1 if "fit" in where else 3)


def test_a_rollback_leaves_a_module_alone_that_only_the_loop_updates():
    model, optimizer, _, loader = parts()
    target, fault = nn.Linear(1, 1).requires_grad_(False), on_calls({30}, helpers.nan_weight)
    target.bias.zero_()

    def loss(model, batch):
        return fault(model, batch) + 0 * target.bias.sum()

    with harness.Guard(model, optimizer, loss, loader, quiet=True) as guard:
        for _ in (loss for _ in range(3) for loss in guard):
            target.bias += 1
    assert (guard.summary.incidents, target.bias.item()) == ({"corrupt_state": 1}, 60)


@pytest.mark.further
def test_the_loop_can_tell_a_rollback_and_read_the_lr_in_effect():
    model, optimizer, scheduler, loader = parts(lr=30)
    seen, rollbacks = [], []
    with harness.Guard(model, optimizer, helpers.loss_fn, loader, quiet=True, clip=None) as guard:
        for loss in (loss for _ in range(7) for loss in guard):
            seen.append(loss)
            rollbacks += [(guard.steps, guard.rolled_back_to)] * (guard.rolled_back_to is not None)
            assert guard.lr == pytest.approx(scheduler.get_last_lr()[0] * guard.lr_scale)
            scheduler.step()
    assert (rollbacks, guard.lr_scale < 0.02) == ([(120, 0)], True)
    assert (guard.losses[119:], len(guard.losses)) == (seen[119:], 140)
    assert fmean(guard.losses[:20]) < 1.5 < 10 < fmean(seen[:20])


def test_a_seed_makes_the_steps_independent_of_the_global_generators():
    def run(before):
        model, (*_, loader) = make_model(), parts()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(before)
        with harness.Guard(model, optimizer, helpers.loss_fn, loader, seed=3, quiet=True) as guard:
            return list(guard)

    assert run(1) == run(2)


def test_a_guards_postmortem_replays_with_the_same_dropout():
    seen = []

    def loss(model, batch):
        seen.append(model(batch[0]).sum().item())
        return helpers.loss_fn(model, batch) * (
            math.nan if model[1].num_batches_tracked == 30 else 1
        )

    with pytest.raises(harness.TrainingFailed) as failed:
        program(LOADERS["global generator"], loss, heal=False)
    assert harness.replay(failed.value.postmortem, make_model(), loss).reproduced
    assert len(set(seen[14:])) == 1
