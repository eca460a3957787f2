import functools
import gc
import math
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock, create_autospec

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.data.samples import Draw
from harness.loops.recorded_source import RecordedSource
from harness.state.objects import version
from tests.helpers import in_a_process, log_of, strict_json, summary_of
from tests.integrations import loops
from tests.integrations.loops import DATA, PROGRAMS, Program, once, unprotected

EVERY_PROGRAM = pytest.mark.parametrize("kind", PROGRAMS, ids=lambda kind: kind.__name__)


@functools.cache
def plain(kind):
    return kind().run(unprotected)


def also_after(program, action):
    """Add to what the program's loop does between calls."""
    own = program.after
    program.after = lambda it, step: (own(it, step), action(it))
    return program


def with_batches(program, change):
    own = program.batch
    program.batch = lambda it: change(*own(it))
    return program


def nan_weight_after(program, at):
    return also_after(program, lambda it: it == at and program.model[4].weight.data.fill_(math.nan))


@pytest.mark.one_in(13)
@EVERY_PROGRAM
def test_a_healthy_run_is_the_plain_loop(kind):
    run = kind().run()
    assert (run.summary.status, run.summary.extra_steps, run.summary.warnings) == (
        "completed",
        0,
        [],
    )
    assert (run.weights, run.next_draws) == (plain(kind).weights, plain(kind).next_draws)


@pytest.mark.one_in(14)
@EVERY_PROGRAM
def test_a_nan_gradient_reaches_no_optimizer_and_leaves_no_trace(kind):
    program = kind(strikes=once(0, 77))
    for optimizer in (o for o in program.objects if isinstance(o, torch.optim.Optimizer)):
        optimizer.register_step_post_hook(
            lambda *_: all(p.isfinite().all() for p in program.model.parameters()) or pytest.fail()
        )
    run = program.run()
    assert set(run.summary.incidents) == {"transient"}
    assert (run.weights, run.next_draws) == (plain(kind).weights, plain(kind).next_draws)


@pytest.mark.one_in(7)
@EVERY_PROGRAM
def test_a_nan_weight_is_rolled_back(kind):
    run = nan_weight_after(kind(), 88).run()
    assert run.summary.incidents == {"corrupt_state": 1}
    assert (run.weights, run.next_draws) == (plain(kind).weights, plain(kind).next_draws)


@pytest.mark.one_in(13)
@EVERY_PROGRAM
def test_a_killed_run_resumes_to_the_same_weights(kind):
    def killed():
        program = kind()
        store = lambda: program.live._run.checkpointer.store  # noqa: E731
        own = program.after
        program.after = lambda it, step: (own(it, step), setattr(program, "live", step))
        also_after(program, lambda it: it == 110 and (store().wait(), os.kill(os.getpid(), 9)))
        program.run(run_dir="run", resume="auto")

    assert in_a_process(killed) == -signal.SIGKILL
    run = kind().run(run_dir="run", resume="auto")
    assert (run.first, run.summary.status, run.summary.steps) == (100, "completed", 120)
    assert (run.weights, run.next_draws) == (plain(kind).weights, plain(kind).next_draws)
    assert [row["step"] for row in log_of("run", "metrics")] == list(range(10, 130, 10))


@pytest.mark.one_in(13)
@EVERY_PROGRAM
def test_a_finished_run_can_be_extended_and_then_rolled_back(kind):
    kind().run(steps=62, run_dir="run")
    run = nan_weight_after(kind(), 64).run(resume="run")
    assert (run.first, len(run.step.losses)) == (62, 120)
    assert (run.weights, run.next_draws) == (plain(kind).weights, plain(kind).next_draws)


def test_a_blown_layer_is_rolled_back_at_once():
    program = Program()
    run = also_after(program, lambda it: it == 62 and program.model[0].weight.data.mul_(1000)).run()
    assert (run.summary.incidents, run.weights) == ({"corrupt_state": 1}, plain(Program).weights)


class Reinitialises(Program):
    def after(self, it, step):
        if it == 82:
            self.model[4].reset_parameters()


class Prunes(Program):
    def after(self, it, step):
        if it == 82:
            self.model[4].weight.data[:, 2:] = 0


class AddsALossTerm(Program):
    weight = 0

    def after(self, it, step):
        self.weight = 10 * (it > 82)

    def loss(self, x, y, it):
        return super().loss(x, y, it) + self.weight


@pytest.mark.further
@pytest.mark.parametrize("kind", [Reinitialises, Prunes, AddsALossTerm])
def test_what_the_loop_does_on_purpose_is_not_undone(kind):
    run = kind(lr=0.03).run()
    assert (run.summary.status, run.weights) == (
        "completed",
        kind(lr=0.03).run(unprotected).weights,
    )


@pytest.mark.further
@pytest.mark.parametrize(("first", "second", "warnings"), [(20, 40, 1), (55, 60, 0)])
def test_growth_from_the_loops_second_edit_is_not_blamed_on_the_rate(first, second, warnings):
    def edit(it):
        if it == first:
            program.model[0].weight.data[:2] = 0
        if it == second:
            program.model[4].weight.data[0, 0] = 1e3

    program = Program()
    said = also_after(program, edit).run().summary.warnings
    assert len(said) == warnings
    assert all(f"Your loop had changed `4.weight` before step {second + 1}" in w for w in said)


def test_nan_rows_of_a_large_batch_are_found_without_loading_each_row(monkeypatch, tmp_path):
    model, x = nn.Linear(2, 1), torch.randn(1000, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    broken = x.clone()
    broken[[0, 700, 999], 1] = math.nan
    monkeypatch.setattr(
        RecordedSource,
        "sample",
        spy := create_autospec(RecordedSource.sample, side_effect=RecordedSource.sample),
    )

    def train(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    with harness.protect(train, run_dir=tmp_path / "run") as step:
        for batch in x, x, x, broken, x:
            step(batch)
    rows = [line["id"].split()[-1] for line in log_of(tmp_path / "run", "quarantine")]
    assert rows == ["0", "700", "999"]
    assert spy.call_count < 200


def test_a_rising_metric_is_no_climbing_loss():
    class Metrics(Program):
        def train_step(self, x, y, it):
            return {"ce": super().train_step(x, y, it), "accuracy": float(it)}

    run = Metrics().run()
    assert (run.summary.extra_steps, run.weights) == (0, plain(Program).weights)


def test_a_nan_loss_with_finite_gradients_blames_nothing():
    def unlabelled(x, y, it):
        return x, y.fill_(-100) if it % 20 == 5 else y, it

    run = with_batches(Program(), unlabelled).run()
    assert run.weights == with_batches(Program(), unlabelled).run(unprotected).weights
    assert (run.summary.quarantined, run.summary.incidents) == (0, {})
    assert "The gradients were finite" in run.summary.warnings[0]
    assert all(map(math.isfinite, run.step.losses))


def test_a_rollback_inside_the_loops_own_autocast():
    def run(at):
        program = Program()
        with harness.protect(program.train_step, *program.objects, quiet=True) as step:
            for it in range(12):
                with torch.autocast("cpu", torch.bfloat16):
                    step(*program.batch(it))
                program.model[4].weight.data[0, 0] *= math.nan if it == at else 1
        return program.weights

    assert run(6) == run(None)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("at", [49, 119], ids=["before a snapshot", "after the last call"])
def test_damage_that_no_call_has_met_yet_is_rolled_back(at):
    run = nan_weight_after(loops.SchedulerOutside(), at).run()
    clean = plain(loops.SchedulerOutside)
    assert (run.weights, run.next_draws) == (clean.weights, clean.next_draws)
    assert run.scheduler.state_dict() == clean.scheduler.state_dict()


def test_a_fault_before_any_update_costs_one_redo_and_a_later_one_a_replay():
    assert Program(strikes=once(77)).run().summary.extra_steps == 1
    assert loops.TwoOptimizers(strikes=once(77)).run().summary.extra_steps == 1 + 27


def test_the_function_gets_the_users_own_objects_and_its_value_comes_back():
    program, seen, notes = Program(), [], []
    x, y, _ = program.batch(0)

    def train_step(batch, notes, *, weights):
        seen.append((batch, weights))
        notes.append(program.train_step(batch["x"], batch["y"], 0))
        return notes[-1], "more"

    batch, weights = {"x": x, "y": y}, list(program.model.parameters())
    with harness.protect(train_step, *program.objects, quiet=True) as step:
        loss, more = step(batch, notes, weights=weights)
    assert (seen[0][0] is batch, seen[0][1][0] is weights[0]) == (True, True)
    assert (loss is notes[0], more, step.losses) == (True, "more", [loss.item()])


def test_arguments_are_copied_before_the_function_or_the_loop_changes_them():
    buffer = np.zeros((16, 8), np.float32)

    class Reusing(Program):
        def batch(self, it):
            x, y, _ = super().batch(it)
            buffer[:] = x
            return buffer, y, it

        def train_step(self, x, y, it):
            return super().train_step(torch.from_numpy(x).mul_(2), y, it)

    run = nan_weight_after(Reusing(strikes=once(30)), 88).run()
    assert run.weights == Reusing().run(unprotected).weights


def test_recorded_arguments_stay_within_their_limit():
    held = []

    class Large(Program):
        def batch(self, it):
            return *super().batch(it), torch.zeros(16, 1024)  # 64 KB

        def train_step(self, x, y, it, padding):
            return super().train_step(x, y, it)

        def after(self, it, step):
            held.append(sum(record.batch["bytes"] for record in step._source.records.values()))

    run = nan_weight_after(Large(), 88).run(heal={"max_recorded_mb": 1})
    assert run.weights == plain(Program).weights
    assert 2**19 < max(held) < 2**21  # Of the 7.5 MB that the run has seen.


def test_a_large_object_that_the_loop_updates_counts_against_that_limit():
    program, records = Program(), []
    program.objects.append(average := loops.Memory(weights=torch.zeros(2**15)))  # 128 KB
    program.after = lambda it, step: (
        average.weights.add_(1),
        records.append(len(step._recorded.records)),
    )
    nan_weight_after(program, 88).run(heal={"max_recorded_mb": 1})
    assert (max(records) < 16, average.weights[0], program.summary.status) == (True, 120, "healed")


def test_no_output_but_the_last_is_kept_alive():
    program, outputs = Program(), []
    with harness.protect(program.train_step, *program.objects, quiet=True) as step:
        outputs += [weakref.ref(step(*program.batch(it))) for it in range(20)]
        gc.collect()
        assert [output() is not None for output in outputs] == [False] * 19 + [True]


def spoil(rows, at):
    def change(x, y, it):
        if it in at:
            x[rows, 0] = math.nan
        return x, y, it

    return change


@pytest.mark.one_in(2)
@pytest.mark.parametrize("at", [0, 40])
def test_guilty_rows_are_named_and_the_rest_is_trained_on(at):
    run = with_batches(Program(), spoil([3, 9], {at})).run()
    assert [row["id"] for row in log_of(run.summary, "quarantine")] == [
        f"call {at}, row 3",
        f"call {at}, row 9",
    ]
    keep = [row for row in range(16) if row not in (3, 9)]
    told = with_batches(
        Program(), lambda x, y, it: (x[keep], y[keep], it) if it == at else (x, y, it)
    )
    assert run.weights == told.run(unprotected).weights


def test_a_label_out_of_range_is_found_among_arrays_and_names():
    class Named(Program):
        def batch(self, it):
            x, y, _ = super().batch(it)
            y[5] += 100 * (it == 20)
            return ({"x": x.numpy(), "y": y, "names": list("abcdefghijklmnop"), "it": it},)

        def train_step(self, batch):
            assert len(batch["names"]) == len(batch["x"])
            return super().train_step(torch.from_numpy(batch["x"]), batch["y"], batch["it"])

    run = Named().run()
    assert [row["id"] for row in log_of(run.summary, "quarantine")] == ["call 20, row 5"]


class ReturnsRows(Program):
    def train_step(self, x, y, it):
        return super().train_step(x, y, it), self.model(x).detach()


class FixedSize(Program):
    def loss(self, x, y, it):
        return super().loss(x * torch.ones(16, 8), y, it)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", [ReturnsRows, FixedSize])
def test_a_step_that_needs_its_batch_size_gets_repeats_for_guilty_rows(kind):
    run = with_batches(kind(), spoil([3], {40, 50})).run()
    assert run.summary.incidents == {"bad_sample": 2}
    assert "repeats" in run.summary.warnings[0]
    assert len({float(loss) for loss in run.step.losses}) == 120
    assert kind is FixedSize or {len(logits) for _, logits in run.returned} == {16}


class NoSharedAxis(Program):
    def train_step(self, x, y, it):
        return super().train_step(x.T, y, it)


class Ragged(Program):
    def train_step(self, x, y, it):
        return super().train_step(x[:, :8], y, it)


@pytest.mark.further
@pytest.mark.parametrize(
    ("kind", "shaped", "cause"),
    [
        (NoSharedAxis, lambda x, y, it: (x.T, y, it), "bad_sample"),
        (Ragged, lambda x, y, it: (F.pad(x, (0, it)), y, it), "bad_batch"),
        (Program, lambda *batch: batch, "bad_sample"),
    ],
)
def test_a_call_with_nothing_to_train_on_is_passed_over(kind, shaped, cause):
    run = with_batches(with_batches(kind(), spoil(slice(None), {40})), shaped).run()
    assert (run.summary.incidents, run.summary.lr_scale) == ({cause: 1}, 1)
    assert run.returned[40] is run.returned[39]
    assert run.accuracy > 0.75


@pytest.mark.further
def test_several_bad_batches_in_a_row_or_just_after_a_resume_blame_no_state():
    Program().run(steps=20, run_dir="run")
    run = with_batches(Program(), spoil(slice(None), {20, *range(100, 105)})).run(resume="run")
    assert run.summary.incidents == {"bad_batch": 1, "bad_sample": 5}


@pytest.mark.further
def test_a_rollback_after_the_last_call_passes_over_a_bad_batch_again():
    def run(at):
        ragged = with_batches(Ragged(), spoil(slice(None), {100}))
        return nan_weight_after(
            with_batches(ragged, lambda x, y, it: (F.pad(x, (0, it)), y, it)), at
        ).run()

    healed = run(119)
    assert healed.summary.incidents == {"bad_batch": 1, "corrupt_state": 1}
    assert healed.weights == run(None).weights


def test_a_step_that_draws_its_own_bad_batch_moves_on(monkeypatch):
    monkeypatch.setattr(DATA, "x", DATA.x.clone())
    DATA.x[7, 0] = math.nan
    run = loops.OwnGenerator().run()
    assert (set(run.summary.incidents), run.summary.quarantined) == ({"bad_batch"}, 0)
    assert run.accuracy > 0.75


def limited(kind, rows, start=0):
    class Limited(kind):
        def loss(self, x, y, it):
            loss = super().loss(x, y, it)
            if len(x) > rows and it >= start:
                raise torch.OutOfMemoryError("out of memory")
            return loss

    return Limited


def test_a_batch_that_does_not_fit_is_split_with_the_same_gradient():
    class Linear(loops.SchedulerInside):
        def loss(self, x, y, it):
            return F.cross_entropy(self.model[4](self.model[0](x)), y) / 100  # Below the clipping.

    split, whole = limited(Linear, 6, start=10)().run(steps=30), Linear().run(unprotected, steps=30)
    assert (split.summary.incidents, split.summary.quarantined) == ({"out_of_memory": 1}, 0)
    assert split.scheduler.last_epoch == 30
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict())


@pytest.mark.one_in(2)
@pytest.mark.parametrize("start", [0, 10])
def test_a_step_that_cannot_be_split_says_so(start):
    with pytest.raises(harness.TrainingFailed, match="cannot be run in parts"):
        limited(ReturnsRows, 6, start)().run()


@pytest.mark.further
@pytest.mark.parametrize(
    "kind", [Program, loops.SchedulerInside, loops.SchedulerOutside, loops.TwoOptimizers]
)
def test_the_backoff_multiplies_the_users_lr_and_their_code_never_sees_it(kind):
    program, used, rollbacks = kind(lr=30.0), [], []
    program.optimizer.register_step_pre_hook(lambda o, *_: used.append(o.param_groups[0]["lr"]))
    own = program.after
    program.after = lambda it, step: (own(it, step), rollbacks.append(step.rolled_back_to))
    run, unhealed = program.run(steps=280), kind(lr=30.0).run(unprotected, steps=280)
    assert set(run.summary.incidents) == {"divergence"}
    assert run.accuracy > 0.75
    assert run.optimizer.param_groups[0]["lr"] == unhealed.optimizer.param_groups[0]["lr"]
    assert (run.step.lr, run.step.lr_scale) == (pytest.approx(used[-1]), run.summary.lr_scale)
    assert [start for start in rollbacks if start is not None][:1] == [0]
    assert fmean(run.step.losses[:100]) < 1.5


def test_a_step_without_a_loss_is_cut_only_for_a_fault():
    class Silent(Program):
        def train_step(self, *batch):
            super().train_step(*batch)

    run = Silent(lr=30.0).run(steps=150)
    assert (run.summary.lr_scale, run.returned[-1]) == (1, None)
    assert "no single loss" in run.summary.warnings[0]


@pytest.mark.further
def test_a_new_lr_on_resume_wins_over_the_saved_one_and_the_backoff():
    first = loops.SchedulerInside(lr=30.0).run(steps=150, run_dir="run")
    resumed = loops.SchedulerInside(lr=0.03).run(steps=160, resume="run")
    unbroken = loops.SchedulerInside(lr=0.03).run(steps=160)
    assert (first.summary.lr_scale < 1, resumed.summary.lr_scale) == (True, 1)
    assert resumed.step.lr == pytest.approx(unbroken.step.lr)


@pytest.mark.one_in(5)
@EVERY_PROGRAM
def test_nothing_has_to_be_listed(kind):
    def unlisted(function, *objects, **options):
        return harness.protect(function, **options)

    run = nan_weight_after(kind(strikes=once(0, 77)), 88).run(unlisted)
    assert (set(run.summary.incidents), run.summary.warnings) == (
        {"transient", "corrupt_state"},
        [],
    )
    assert (run.weights, run.next_draws) == (plain(kind).weights, plain(kind).next_draws)


@pytest.mark.further
def test_what_cannot_be_healed_ends_in_a_postmortem_that_names_the_operation():
    class Doomed(Program):
        def loss(self, x, y, it):
            return super().loss(x, y, it) + (self.model[0].bias * 0 + (it < 30)).sqrt().sum()

    with pytest.raises(harness.TrainingFailed, match="data is lost") as failed:
        Doomed().run(run_dir="run")
    bundle = strict_json((failed.value.postmortem / "bundle.json").read_text())
    assert (bundle["finding"]["operation"], bundle["finding"]["file"]) == ("sqrt", __file__)
    assert (summary_of("run")["status"], summary_of("run")["quarantined"]) == ("failed", 0)
    assert {"config.yaml", "metrics.jsonl", "tensorboard"} <= set(os.listdir("run"))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("start", [0, 30])
def test_a_bug_in_the_step_is_raised_as_it_is(start):
    class Buggy(Program):
        def loss(self, x, y, it):
            return super().loss(x[:, : 8 - (it >= start)], y, it)

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as raised:
        Buggy().run(run_dir="run")
    assert not isinstance(raised.value, harness.TrainingFailed)
    assert (summary_of("run")["steps"], summary_of("run")["quarantined"]) == (start, 0)


def test_with_healing_off_the_first_fault_stops_the_run_before_the_update():
    program = Program(strikes=once(30))
    with pytest.raises(harness.TrainingFailed, match="Healing is off"):
        program.run(heal=False)
    assert program.weights == Program().run(unprotected, steps=30).weights


@pytest.mark.one_in(2)
@pytest.mark.parametrize("inside", [False, True])
def test_ctrl_c_leaves_a_run_that_resumes_exactly(inside):
    def interrupt(it):
        if it == 95:
            raise KeyboardInterrupt

    kind = loops.SchedulerOutside
    with pytest.raises(KeyboardInterrupt):
        (kind(strikes=interrupt) if inside else also_after(kind(), interrupt)).run(run_dir="run")
    assert summary_of("run")["status"] == "interrupted"
    assert kind().run(resume="run").weights == plain(kind).weights


def call_with_nothing_around(function, *arguments):
    with ThreadPoolExecutor() as threads:
        return threads.submit(function, *arguments).result()


def test_bad_arguments():
    program = Program()
    unsafe = loops.Memory(path=Path("a"))
    for arguments, message in {
        (program.model, "text"): r"Object 2 of protect \(str\) has no state_dict",
        (nn.LazyLinear(2), program.optimizer): "lazy layers",
    }.items():
        with pytest.raises(harness.InputError, match=message):
            harness.protect(program.train_step, *arguments)
    with pytest.raises(harness.InputError, match="neither an optimizer nor a weight"):
        call_with_nothing_around(harness.protect, print)
    with pytest.raises(harness.InputError, match="without running code"):
        harness.protect(program.train_step, *program.objects, unsafe)
    with pytest.raises(harness.InputError, match="`with` block"):
        harness.protect(program.train_step, *program.objects)(*program.batch(0))
    program.run(steps=3, run_dir="run")
    with pytest.raises(harness.InputError, match="other objects changed"):
        loops.SchedulerInside().run(resume="run")


def test_torch_still_counts_in_place_writes():
    tensor = torch.zeros(2)
    before = version(tensor)
    tensor.detach()[0].add_(1)
    assert version(tensor) == before + 1


def test_a_healthy_step_looks_at_no_single_row():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train_step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    good = torch.ones(50, 2).cumsum(0) / 50
    spoilt = good.index_fill(0, torch.tensor(3), torch.nan)
    with harness.protect(train_step, run_dir="run", quiet=True) as step:
        for x in good, spoilt, good:
            step(x)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("harness.data.samples.Draw", made := Mock(wraps=Draw))
            step(good)
    assert 0 < made.call_count < 5
    assert step.summary.incidents == {"bad_sample": 1}


def test_a_rollback_says_which_edit_of_the_loop_it_has_undone():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train_step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    with harness.protect(train_step, run_dir="run", quiet=True) as step:
        for number in range(12):
            if number == 10:
                model.weight.data[0, 0], model.bias.data[0] = 0, torch.nan
            step(torch.randn(4, 2))
    (action,) = (each["action"] for each in log_of("run", "incidents"))
    assert "changed `weight` and 1 more before step 10, and the replay did not" in action
