import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset, default_collate

from harness.data.fetching import WATCHED_BATCHES, Fetcher
from harness.data.samples import DatasetSamples, Draw, load_batch
from harness.tensors import nest


def putting_the_state_back():
    state = np.random.get_state()
    first = np.random.rand()
    np.random.set_state(state)
    return first


def reseeding():
    value = random.random()
    random.seed(0)
    return value


def failing_by_chance():
    if random.random() < 0.5:
        raise OSError("unlucky")
    return 0.0


USES = [
    lambda: 0.0,
    random.random,
    lambda: random.gauss(0, 1),
    lambda: float(random.getrandbits(1)),
    np.random.rand,
    np.random.randn,
    lambda: torch.rand(()).item(),
    lambda: float(torch.initial_seed()),
    putting_the_state_back,
    reseeding,
    failing_by_chance,
]


class Calls(list):
    def __getitem__(self, index):
        return super().__getitem__(index)()


def outcome(load, *arguments):
    """The batch, and what the generators give afterwards. None if it fails."""
    with suppress(OSError):
        parts = nest.leaves(load(*arguments).parts, torch.is_tensor)
        after = random.random(), np.random.rand(), torch.rand(()).item()
        return [(part.tolist(), part.dtype, part.stride()) for part in parts], after
    return None


def assert_as_fully_seeded(samples):
    draws = [Draw(index, 1) for index in range(len(samples))]
    fetch = Fetcher(samples, 3)
    watched = [[[draws[number % len(draws)]]] for number in range(WATCHED_BATCHES)]
    for layout in [draws[:3]], *watched, [draws], [draws[:1], draws[::-1]]:
        assert outcome(fetch, layout) == outcome(load_batch, samples, 3, layout)


@given(st.lists(st.sampled_from(USES), min_size=1, max_size=9), st.sampled_from(USES[:-1]))
def test_however_a_data_set_draws_its_batches_are_those_of_full_seeding(uses, in_collate):
    def collate(items):
        return default_collate([*items, in_collate()])

    assert_as_fully_seeded(DatasetSamples(Calls(uses), collate))


IMAGES, LABELS = torch.arange(240.0).view(10, 2, 3, 4), torch.arange(10)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(IMAGES, LABELS),
        TensorDataset(IMAGES.to(memory_format=torch.channels_last), LABELS),
        TensorDataset(IMAGES.view(10, 6, 4, 1).permute(0, 3, 1, 2), LABELS),
        Subset(Subset(TensorDataset(IMAGES, LABELS), torch.arange(9).flip(0)), [4, 1, -1, 0]),
        list(zip(IMAGES, range(10), strict=True)),
        Subset(Calls(USES[:5]), [4, 1, 1, 0]),
        Subset(TensorDataset(IMAGES, LABELS), (LABELS < 5).nonzero()),
        Subset(TensorDataset(IMAGES), LABELS.unfold(0, 4, 1)),
        Subset({"1": 0.5, "2b": 1.5}, ["1", "2b"]),
        *(TensorDataset(LABELS.to(dtype)) for dtype in (torch.uint16, torch.uint32)),
    ],
)
def test_fetching_a_batch_at_once_changes_nothing(dataset):
    assert_as_fully_seeded(DatasetSamples(dataset, None))


def test_a_sample_is_loaded_once():
    """A data set may cache what it has drawn."""
    loads = []
    samples = DatasetSamples(Calls([lambda: loads.append(np.random.rand()) or 0] * 4), None)
    fetch = Fetcher(samples, 0)
    for _ in range(2 * WATCHED_BATCHES):
        fetch([[Draw(index, 0) for index in range(4)]])
    assert len(loads) == 8 * WATCHED_BATCHES


@pytest.mark.parametrize("use", [*USES[:7], reseeding, failing_by_chance])
def test_a_sample_that_is_the_first_to_draw_late_in_a_run_gets_its_own_seed(use):
    samples = DatasetSamples(Calls([USES[0], use, use]), None)
    for epoch in range(4):
        fetch, layout = Fetcher(samples, 3), [[Draw(index, epoch) for index in (1, 2, 0)]]
        for _ in range(WATCHED_BATCHES):
            fetch([[Draw(0, 0)]])
        assert outcome(fetch, layout) == outcome(load_batch, samples, 3, layout)


def test_a_generator_that_no_sample_uses_is_seeded_once_for_a_batch(monkeypatch):
    fetch, seeds = Fetcher(DatasetSamples(Calls([np.random.rand] * 8), None), 0), []
    for _ in range(WATCHED_BATCHES):
        fetch([[Draw(0, 0)]])
    monkeypatch.setattr(random, "seed", seeds.append)
    fetch([[Draw(index, 0) for index in range(8)]])
    assert len(seeds) == 1
