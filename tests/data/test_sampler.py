import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.data.sampler import BatchSampler, padded_size, split_to_fit
from harness.data.samples import DatasetSamples, Draw, flatten
from harness.data.splits import hold_out


def order_of(size, batch, accumulate=1, sizes=None):
    samples = DatasetSamples(range(size), None)
    samples.sizes = sizes
    return BatchSampler(samples, batch, accumulate, seed=0)


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_an_epoch_holds_each_sample_once_and_no_batch_of_one(size, batch, accumulate, bucket):
    order = order_of(size, batch, accumulate, np.arange(1, size + 1) if bucket else None)
    parts = [part for step in range(order.steps_per_epoch) for part in order.layout(step)]
    seen = [draw.sample for draw in flatten(parts)]
    assert (
        len(set(seen))
        == len(seen)
        == size - (size > batch > 1 and size % batch == 1 and not bucket)
    )
    assert all(min(2, batch - bucket, size) <= len(part) <= batch for part in parts)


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


@given(
    st.lists(st.integers(1, 1200), min_size=1, max_size=80), st.integers(1, 3), st.integers(0, 5)
)
def test_no_batch_pads_beyond_the_limit_in_any_epoch_or_process(sizes, processes, epoch):
    samples = DatasetSamples(sizes, None)
    samples.sizes, samples.size_limit = np.array(sizes), 1200
    order = BatchSampler(samples, 8, 1, 0, processes)
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    shards = [
        shard
        for step in steps
        for rank in range(processes)
        for shard in order.shard(order.layout(step), rank, processes)
    ]
    assert sorted(draw.sample for draw in flatten(shards)) == list(range(len(sizes)))
    assert all(padded_size(samples.sizes, shard) <= 1200 for shard in shards)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_any_number_of_processes_shares_out_the_same_batch(ranks):
    order = BatchSampler(DatasetSamples(range(100), None), 8, 1, 0, processes=2)
    shards = [shard for rank in range(ranks) for shard in order.shard(order.layout(0), rank, ranks)]
    assert sorted(flatten(shards)) == sorted(order.layout(0)[0])
    assert max(map(len, shards)) <= 8


def test_a_split_is_stratified_and_ignores_the_order_of_the_rows():
    strata = np.repeat([0, 1, 2], [100, 20, 1])
    names = list(map(str, range(121)))
    held = hold_out(names, 0.1, strata)
    assert strata[held].tolist() == [0] * 10 + [1] * 2
    assert (hold_out(names[::-1], 0.1, strata[::-1]) == held[::-1]).all()


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=1, max_size=200))
def test_a_split_keeps_each_group_on_one_side_and_every_class_in_training(rows):
    groups, strata = map(np.array, zip(*rows, (20, 0), (21, 0), strict=True))
    held = hold_out(map(str, groups), 0.2, strata)
    assert held.any()
    assert not set(groups[held]) & set(groups[~held])
    assert set(strata[~held]) == set(strata)


def test_a_giant_group_does_not_swallow_the_split():
    groups = ["giant"] * 500 + [str(n // 10) for n in range(500)]
    assert hold_out(groups, 0.1).sum() == 100


def in_blocks(count, sized, weighted, processes, size=20):
    """Blocks of 20 samples, shuffled ten at a time."""
    samples, rng = DatasetSamples(range(count), None), np.random.default_rng(0)
    samples.blocks, samples.window = np.arange(count) // size, 10 * size
    samples.sizes = rng.integers(100, 160, count) if sized else None
    samples.size_limit = 1000 if sized else None
    samples.weights = np.where(np.arange(count) < count / 4, 3.0, 1.0) if weighted else None
    sampler = BatchSampler(samples, 8, 1, 0, processes)
    return samples, sampler, [sampler.layout(step) for step in range(sampler.steps_per_epoch)]


@given(st.integers(2, 500), st.booleans(), st.booleans(), st.integers(1, 3))
def test_an_epoch_in_blocks_draws_each_sample_by_its_weight(count, sized, weighted, processes):
    samples, sampler, steps = in_blocks(count, sized, weighted, processes)
    draws = [draw for layout in steps for draw in flatten(layout)]
    assert len(set(draws)) == len(draws) and count - 1 <= len(draws) <= count + 4 * weighted
    assert max(np.bincount([draw.sample for draw in draws])) <= 1 + 3 * weighted
    for layout, rank in itertools.product(steps if sized else (), range(processes)):
        own = sampler.shard(layout, rank, processes)
        assert all(padded_size(samples.sizes, part) <= 1000 for part in own)


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("processes", [1, 4])
def test_each_block_is_read_about_once_by_a_process_that_holds_few(sized, processes):
    samples, sampler, steps = in_blocks(20000, sized, False, processes)
    reads = 0
    for rank in range(processes):
        read = functools.lru_cache(30)(lambda block: None)
        for layout in steps:
            for draw in flatten(sampler.shard(layout, rank, processes)):
                read(samples.blocks[draw.sample])
        reads += read.cache_info().misses
    assert reads < (1.3 * processes if sized else 1.05) * 1000
    first = {samples.blocks[draw.sample] for layout in steps[:5] for draw in flatten(layout)}
    assert len(first) >= 8 and max(first) - min(first) > 500
    assert sampler.layout(sampler.steps_per_epoch) != steps[0]
