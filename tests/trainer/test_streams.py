"""`fit` on a stream."""

import errno
import itertools
import logging
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from harness import InputError
from harness.data.stream_source import StreamSource
from tests.helpers import (
    Blobs,
    bad_label,
    failure_of,
    fit,
    log_of,
    loss_fn,
    nan_input,
    nan_weight,
    on_calls,
    plain_mlp,
    raising,
    unreadable,
    wrong_shape,
)


class Stream(IterableDataset):
    """Shuffled and augmented from the global generators."""

    def __init__(self, size=700, spoil=None):
        self.data, self.reads = Blobs(size, spoil), 0

    def __iter__(self):
        for index in random.sample(range(len(self.data)), len(self.data)):
            self.reads += 1
            yield self.data[index]


class Ordered(Stream):
    """Its iterator survives an exception."""

    def __iter__(self):
        return map(self.data.__getitem__, range(len(self.data)))


class Stateful(Stream):
    start = place = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < len(self.data):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield self.data[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class Unstorable(Stateful):
    def state_dict(self):
        return super().state_dict() | {"generator": random.Random(0)}


def test_it_learns_and_is_read_once_for_each_pass():
    stream = Stream()
    run = fit(data=stream, valid=Blobs(64, seed=1), accumulate=2)
    assert (run.status, run.extra_steps, run.warnings) == ("completed", 0, [])
    assert run.metrics["loss"] < 0.6 and stream.reads == 120 * 32
    assert fit(data=Stream(), accumulate=2, heal=False).weights_sha256 == run.weights_sha256


def test_a_bad_sample_does_not_cost_its_batch():
    sizes = []
    spoil = {3: nan_input, 377: bad_label, 750: unreadable, 1200: wrong_shape}
    run = fit(lambda m, b: sizes.append(len(b[1])) or loss_fn(m, b), Ordered(2000, spoil))
    assert [row["id"] for row in log_of(run, "quarantine")] == [f"item {n}" for n in spoil]
    assert run.incidents == {"bad_sample": 4} and sizes.count(15) >= 4


def test_a_bad_sample_is_named_in_a_batch_of_one_too():
    run = fit(data=Ordered(spoil={30: nan_input}), model=plain_mlp(), batch_size=1, lr=1e-3)
    assert [row["id"] for row in log_of(run, "quarantine")] == ["item 30"]


@pytest.mark.further
def test_a_rollback_ends_with_the_clean_runs_weights():
    run = fit(on_calls({330}, nan_weight), Stream(), max_steps=350)
    assert run.incidents == {"corrupt_state": 1}
    assert run.weights_sha256 == fit(data=Stream(), max_steps=350).weights_sha256


@pytest.mark.further
def test_a_rate_that_is_far_too_high_is_cut():
    options = {"valid": Blobs(200, seed=1), "max_steps": 300, "clip": None}
    run, tuned = (fit(data=Stream(), model=plain_mlp(), lr=lr, **options) for lr in (10, 1e-2))
    assert set(run.incidents) == {"divergence"}
    assert run.metrics["loss"] < tuned.metrics["loss"] + 0.1


@pytest.mark.further
@pytest.mark.parametrize(("heal", "most_steps"), [(True, 155), (False, 3)])
def test_the_window_is_bounded(monkeypatch, heal, most_steps):
    held, load = [], StreamSource.load
    monkeypatch.setattr(
        StreamSource, "load", lambda s, *a: held.append(len(s._items)) or load(s, *a)
    )
    fit(data=Stream(), max_steps=400, heal=heal)
    assert max(held) <= 16 * most_steps


@pytest.mark.further
@pytest.mark.parametrize(
    ("kind", "how"),
    [
        (Stateful, "through its state_dict"),
        (Stream, "are read and skipped"),
        (Unstorable, "skipped"),
    ],
)
def test_it_resumes_exactly_and_says_how(kind, how, caplog):
    options = {"checkpoint_every_steps": 30, "run_dir": "run"}
    with pytest.raises(KeyboardInterrupt):
        fit(on_calls({75}, raising(KeyboardInterrupt())), kind(), **options)
    with caplog.at_level(logging.INFO, "harness"):
        resumed = fit(data=(stream := kind()), resume=True, **options)
    assert resumed.weights_sha256 == fit(data=kind()).weights_sha256
    assert how in caplog.text
    assert stream.reads == 60 * 16 + (0 if kind is Stateful else 60 * 16 - 700)


def test_a_samples_own_key_stays_in_the_logs_after_a_resume():
    class Keyed(Ordered):
        def __iter__(self):
            return ({"__key__": f"k{n}", "pair": pair} for n, pair in enumerate(super().__iter__()))

    options = {"loss": lambda m, b: loss_fn(m, b["pair"]), "run_dir": "run"}
    fit(data=Keyed(5000, {3: nan_input}), max_steps=10, **options)
    run = fit(data=Keyed(5000, {3: nan_input}), max_steps=20, resume=True, **options)
    assert [row["id"] for row in log_of(run, "quarantine")] == ["item 3 (k3)"]


@pytest.mark.further
def test_a_stream_whose_storage_fails_is_opened_again():
    def flaky(*item):
        if next(calls) < 2:
            raise OSError(errno.EIO, "Input/output error")
        return item

    calls = itertools.count()
    run = fit(data=Stream(spoil={100: flaky}))
    assert (run.incidents, run.weights_sha256) == (
        {"storage": 1},
        fit(data=Stream()).weights_sha256,
    )


def test_a_generator_that_raises_does_not_pass_for_one_that_has_ended():
    with pytest.raises(InputError, match=r"raised at item \d+ .*cannot go on past it"):
        fit(data=Stream(spoil={100: unreadable}))


def test_an_iterator_that_cannot_be_opened_again_loses_only_the_item():
    def timing_out(*item):
        raise TimeoutError

    stream = iter(Ordered(50 * 16, {100: timing_out}))
    run = fit(data=stream, max_steps=50)
    assert ([row["id"] for row in log_of(run, "quarantine")], list(stream)) == (["item 100"], [])


@pytest.mark.further
def test_a_loader_gives_it_workers_and_each_pass_its_number():
    stream, epochs = Ordered(), []
    stream.set_epoch = epochs.append
    assert fit(data=DataLoader(stream, None, num_workers=1), max_steps=50).status == "completed"
    assert epochs == [0, 1]


def test_a_failed_run_has_a_postmortem():
    def hopeless(model, batch):
        return (-model(batch[0]).abs()).sqrt().sum()

    assert "sqrt" in failure_of(hopeless, Stream())[0]


def test_lazy_layers_get_their_first_batch():
    assert fit(data=Stream(), model=torch.nn.LazyLinear(4)).status == "completed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"max_steps": None}, "max_steps"),
        (lambda: {"batch_size": None}, "fit makes the batches"),
        (lambda: {"data": iter(())}, "gives no items"),
        (lambda: {"workers": 2}, "batch_size=None, num_workers"),
        (lambda: {"exclude": "q.jsonl"}, "Filter the stream"),
        (lambda: {"valid": Stream()}, "valid is a stream"),
        (lambda: {"data": DataLoader(Blobs(), 4)}, "fit makes the batches"),
        (lambda: {"data": iter(Stream())}, "ended after 700 items, and does not begin again"),
    ],
)
def test_what_a_stream_cannot_do_is_said(options, message):
    with pytest.raises(InputError, match=message):
        fit(**{"data": Stream()} | options())
