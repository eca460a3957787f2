"""A batch is split only in a way that gives the whole batch's gradient."""

import math
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import harness
from tests.helpers import Blobs, fit, log_of, loss_fn, make_model, plain_mlp
from tests.integrations.patterns import descend

SEEDED = torch.Generator().manual_seed(0)
X = torch.randn(160, 6, 8, generator=SEEDED)
LENGTHS = torch.randint(1, 7, (160,), generator=SEEDED)
MASK = torch.arange(6) < LENGTHS[:, None]
Y = X[..., :4].argmax(-1).where(MASK, -100)
ROWS = list(zip(X, Y, MASK.float(), strict=True))
quietly = partial(harness.protect, quiet=True)


def by_position(logits, y):
    return F.cross_entropy(logits.transpose(1, 2), y, reduction="none")


LOSSES = {
    "mean": lambda logits, y, mask: by_position(logits, y).mean(),
    "sum": lambda logits, y, mask: by_position(logits, y).sum() / 50,
    "tokens": lambda logits, y, mask: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
    "next tokens": lambda logits, y, mask: F.cross_entropy(logits[:, :-1].mT, y[:, 1:]),
    "mask": lambda logits, y, mask: (logits.square().sum(-1) * mask).sum() / mask.sum(),
    "known targets": lambda logits, y, mask: (logits[..., 0] - mask)[mask > 0].square().mean(),
    "class weights": lambda logits, y, mask: F.cross_entropy(
        logits.mT, y, torch.tensor([1.0, 9.0, 0.2, 3.0])
    ),
}


def fits(rows, limit):
    if len(rows) > limit:
        raise torch.OutOfMemoryError("CUDA out of memory.")


def train(way, loss, limit, run_dir=None, **options):
    """Returns the weights."""
    model, loader = plain_mlp(), DataLoader(ROWS, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def limited(model, batch):
        fits(batch[0], limit)
        return loss(model(batch[0]), *batch[1:])

    def clipping_step(*batch):
        optimizer.zero_grad()
        (value := limited(model, batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        return value

    if way == "fit":
        options = {"max_steps": 10, "accumulate": 2} | options
        fit(limited, ROWS, model, optimizer, run_dir=run_dir, **options)
    elif way == "guard":
        with harness.Guard(model, optimizer, limited, loader, run_dir=run_dir, quiet=True) as guard:
            list(guard)
    else:
        with quietly(clipping_step, run_dir=run_dir) as step:
            for batch in loader:
                step(*batch)
    return parameters_to_vector(model.parameters())


@pytest.mark.parametrize("way", ["fit", "guard", "protect"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_parts_give_the_whole_batchs_weights(name, way):
    torch.testing.assert_close(train(way, LOSSES[name], 4, "run"), train(way, LOSSES[name], 16))
    assert [each["cause"] for each in log_of("run", "incidents")] == ["out_of_memory"]


@pytest.mark.parametrize("way", ["fit", "guard", "protect"])
def test_a_part_without_targets_counts_for_nothing(way):
    def on_long_rows(logits, y, mask):
        return (logits.square().sum(-1) * mask)[:, 1:].sum() / mask[:, 1:].sum()

    assert LENGTHS[:2].tolist() == [1, 1]
    torch.testing.assert_close(train(way, on_long_rows, 3), train(way, on_long_rows, 16))


def test_a_resumed_run_weighs_its_parts_as_before():
    train("fit", LOSSES["sum"], 4, "run", max_steps=5)
    resumed = train("fit", LOSSES["sum"], 4, "run", resume=True)
    torch.testing.assert_close(resumed, train("fit", LOSSES["sum"], 16))


@pytest.mark.parametrize("way", ["fit", "guard", "protect"])
def test_a_loss_that_compares_samples_is_not_split(way):
    def contrastive(logits, y, mask):
        return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(y)))

    with pytest.raises(harness.TrainingFailed, match=r"do not add up.*Lower the batch size"):
        train(way, contrastive, 8)


def test_a_mean_is_not_guessed_at_if_only_single_samples_fit():
    with pytest.raises(harness.TrainingFailed, match="Only single samples fit"):
        train("protect", LOSSES["mask"], 1)


def test_batch_norm_gets_no_tiny_parts():
    def limited(model, batch):
        fits(batch[0], 2)
        return loss_fn(model, batch)

    with pytest.raises(harness.TrainingFailed, match="too few for BatchNorm"):
        fit(limited, batch_size=32)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_steps_own_noise_hides_no_weighing(reduction, generator):
    model, data = make_model(), Blobs()
    optimizer = torch.optim.Adam(model.parameters())

    def train_step(x, y):
        fits(x, 16)
        logits = model.train()(x + torch.randn(x.shape, generator=generator))
        return descend(optimizer, F.cross_entropy(logits, y, reduction=reduction))

    with quietly(train_step, run_dir="run") as step:
        step(data.x[:32], data.y[:32])
    (incident,) = log_of("run", "incidents")
    assert ("added up" in incident["action"]) == (reduction == "sum")


def test_padding_that_reaches_the_loss_is_no_obstacle():
    clips = [(x[:length], y[0]) for x, y, length in zip(X, Y, LENGTHS, strict=True)]

    def collate(items):
        inputs, labels = zip(*items, strict=True)
        return pad_sequence(inputs, batch_first=True), torch.stack(labels)

    def pooled(model, batch):
        fits(batch[0], 4)
        return F.cross_entropy(model(batch[0]).mean(1), batch[1])

    run = fit(pooled, clips, plain_mlp(), collate_fn=collate, max_steps=3)
    assert run.incidents == {"out_of_memory": 1}


def test_two_optimizers_and_a_counter_see_one_step_for_all_parts():
    def run(limit):
        model, seen = plain_mlp(), {"calls": 0}
        optimizers = [torch.optim.SGD(model[layer].parameters(), 0.1) for layer in (0, 2)]

        def train_step(x, y, mask):
            fits(x, limit)
            seen["calls"] += 1
            model.zero_grad()
            (LOSSES["tokens"](model(x), y, mask) / seen["calls"]).backward()
            for optimizer in optimizers:
                optimizer.step()

        with quietly(train_step) as step:
            for batch in DataLoader(ROWS, 16):
                step(*batch)
        return parameters_to_vector(model.parameters()), seen["calls"]

    torch.testing.assert_close(run(4), run(16))


def protected(loss_of, limit, steps=10):
    """`loss_of` gets the model, the optimizer, the step's number and the batch."""
    model, data = make_model(), Blobs()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_step(number, x, y):
        fits(x, limit)
        return descend(optimizer, loss_of(model, optimizer, number, (x, y)))

    with quietly(train_step) as step:
        for number in range(steps):
            by_class = data.y[:64].argsort() + 64 * (number % 5)
            step(number, data.x[by_class], data.y[by_class])
    return (model.eval()(data.x).argmax(1) == data.y).float().mean()


def test_each_part_has_the_batch_norm_statistics_of_a_batch_that_is_sorted_by_class():
    def loss(model, optimizer, number, batch):
        return loss_fn(model, batch)

    assert protected(loss, 16, 60) > protected(loss, 64, 60) - 0.03


def decays_the_lr(model, optimizer, number, batch):
    optimizer.param_groups[0]["lr"] *= 0.97
    return loss_fn(model, batch)


def counts_samples(model, optimizer, number, batch):
    model.seen = getattr(model, "seen", 0) + len(batch[0])
    return loss_fn(model, batch)


def takes_turns(model, optimizer, number, batch):
    return loss_fn(model, batch) * (len(batch[0]) / 50 if number % 5 == 4 else 1)


def has_noisy_views(model, optimizer, number, batch):
    one, other = (model(batch[0] + 2 * torch.randn_like(batch[0])) for _ in range(2))
    return F.cross_entropy(one @ other.T, torch.arange(len(one)))


@pytest.mark.parametrize(
    "loss, reason",
    [
        (decays_the_lr, "step 0: .* would change the LR"),
        (counts_samples, "step 0: .* would change `.*seen`"),
        (takes_turns, "step 4: .* do not add up"),
        (has_noisy_views, "step 0: .* do not add up"),
    ],
)
def test_a_split_that_would_change_the_program_stops_it(loss, reason):
    with pytest.raises(harness.TrainingFailed, match=reason):
        protected(loss, 32)


def time_first(limit=math.inf, spoilt=None, loss="each step", calls=10, **options):
    """Its sequences have 16 steps, and come in batches of 8. Memory holds `limit` steps in all."""
    torch.manual_seed(0)
    model = nn.GRU(1, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_step(x, labels=None):
        fits(x.flatten(0, 1), limit)
        outputs = model(x + torch.randn_like(x) * (loss == "noisy"))[0]
        if loss == "contrastive":
            scores = 30 * outputs[-1] @ outputs[-2].T
            return descend(optimizer, F.cross_entropy(scores, torch.arange(len(scores))))
        if labels is not None:
            return descend(optimizer, F.cross_entropy(outputs[-1], torch.as_tensor(labels)))
        return descend(optimizer, (outputs - x.cumsum(0)).square().mean())

    batches = torch.randn(10, 16, 8, 1)
    with quietly(train_step, run_dir="run", **options) as step:
        for number in range(step.steps, calls):
            x = batches[number]
            x[5, 2] *= math.nan if number == spoilt else 1
            labels = x[-8:, :, 0].argmax(0)
            step(x, {"labels": labels, "listed labels": labels.tolist()}.get(loss))
    return step.summary, parameters_to_vector(model.parameters())


@pytest.mark.parametrize("loss", ["each step", "labels", "listed labels"])
def test_sequences_with_time_first_are_split_along_the_second_axis(loss):
    _, weights = time_first(limit=64, loss=loss)
    assert "cut along the second axis" in log_of("run", "incidents")[0]["message"]
    shutil.rmtree("run")
    torch.testing.assert_close(weights, time_first(loss=loss)[1])


def test_noise_does_not_hide_which_axis_holds_the_samples():
    time_first(limit=64, loss="noisy")
    (incident,) = log_of("run", "incidents")
    assert "second axis" in incident["message"]
    assert "differ by 0.0%" in incident["evidence"]["tried"][-2]


def test_a_resumed_run_splits_along_the_same_axis():
    time_first(limit=64, calls=5)
    _, weights = time_first(limit=64, resume=True)
    shutil.rmtree("run")
    torch.testing.assert_close(weights, time_first()[1])


def test_a_batch_that_no_axis_can_split_stops_the_run():
    with pytest.raises(harness.TrainingFailed, match="do not add up"):
        time_first(limit=64, loss="contrastive")


def test_labels_in_a_list_stay_with_their_rows():
    def weights(limit):
        model = plain_mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def train_step(x, labels):
            fits(x, limit)
            return descend(optimizer, F.cross_entropy(model(x), torch.tensor(labels)))

        with quietly(train_step) as step:
            for x, labels in zip(X[:, 0].split(16), Y[:, 0].split(16), strict=True):
                step(x, labels.tolist())
        return parameters_to_vector(model.parameters())

    torch.testing.assert_close(weights(4), weights(16))


@pytest.mark.parametrize("spoilt", [0, 6])
def test_a_time_step_is_never_left_out_as_a_sample(spoilt):
    summary, _ = time_first(spoilt=spoilt, loss="noisy")
    assert (summary.incidents, summary.quarantined) == ({"bad_batch": 1}, 0)
    assert "whose rows are no samples" in log_of("run", "incidents")[0]["message"]


def test_protect_never_takes_a_feature_for_a_sample():
    model = plain_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    inputs = X[:20, 0].clone()
    inputs[0, 2] = math.nan
    with quietly(lambda x, y: descend(optimizer, F.cross_entropy(model(x), y))) as step:
        for x, y in zip(inputs, Y[:20, 0], strict=True):
            step(x, y)
    assert (step.summary.incidents, step.summary.quarantined) == ({"bad_batch": 1}, 0)
