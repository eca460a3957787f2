import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.data.order import Order, padded_size, split_to_fit
from harness.data.samples import DatasetSamples, Draw, flatten
from harness.data.splits import hold_out


def order_of(size, batch, accumulate=1, sizes=None):
    samples = DatasetSamples(range(size), None)
    samples.sizes = sizes
    return Order(samples, batch, accumulate, seed=0)


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_an_epoch_holds_each_sample_once_and_no_batch_of_one(size, batch, accumulate, bucket):
    order = order_of(size, batch, accumulate, np.arange(1, size + 1) if bucket else None)
    parts = [part for step in range(order.steps_per_epoch) for part in order.layout(step)]
    seen = [draw.sample for draw in flatten(parts)]
    assert len(set(seen)) == len(seen) == size - (size > batch > 1 and size % batch == 1)
    assert all(min(2, batch, size) <= len(part) <= batch for part in parts)


def test_a_step_does_not_depend_on_the_steps_before_it():
    walked = order_of(50, 8)
    layouts = [walked.layout(step) for step in range(30)]
    assert order_of(50, 8).layout(23) == layouts[23] == walked.layout(23)
    assert layouts[0][0][0].sample != layouts[7][0][0].sample


def test_buckets_keep_padding_low():
    sizes = np.random.default_rng(0).integers(50, 1000, 640)
    order = order_of(640, 16, sizes=sizes)
    assert sum(padded_size(sizes, order.layout(s)[0]) for s in range(40)) < 1.2 * sizes.sum()


@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 400))
def test_split_batches_fit_and_keep_their_samples(sizes, limit):
    draws, sizes = [Draw(i, 0) for i in range(len(sizes))], np.array(sizes)
    parts = split_to_fit(sizes, draws, limit)
    assert flatten(parts) == draws
    assert all(len(part) == 1 or padded_size(sizes, part) <= limit for part in parts)


def test_a_split_is_stratified_and_ignores_the_order_of_the_rows():
    items = [
        f"{kind}{n}" for kind, count in (("a", 100), ("b", 20), ("c", 1)) for n in range(count)
    ]
    train, valid = hold_out(items, 0.1, str, lambda item: item[0])
    assert sorted(item[0] for item in valid) == ["a"] * 10 + ["b"] * 2
    assert sorted(train + valid) == sorted(items)
    assert hold_out(items[::-1], 0.1, str, lambda item: item[0])[1] == valid[::-1]
